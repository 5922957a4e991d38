"""Host memory for loads and snapshots. Touching new memory a page at a time costs far more than filling it."""

import contextlib
import math
import mmap

import torch

from colofunc.core.layout import Shape
from colofunc.core.lazy import Lazy

Tensor = torch.Tensor

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64

_spare: list[mmap.mmap] = []  # the last snapshot's memory, for the next one


def _ask_for_huge_pages(memory: mmap.mmap, *span: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE, *span)


def empty(shape: Shape, dtype: torch.dtype) -> Tensor:
    """A tensor that is about to be filled, on huge pages if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)  # what is never touched takes no memory
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    _ask_for_huge_pages(memory, start, size)
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start).view(shape).detach()


class Snapshot:
    """Dense copies of pieces on the host. A lazy leaf cannot change, and stays on disk."""

    def __init__(self, pieces: dict[str, Tensor]) -> None:
        self.pieces, offsets, size = dict(pieces), {}, 0
        for name, x in pieces.items():
            if x.is_cuda:  # torch keeps pinned memory for reuse itself
                pinned = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
                self.pieces[name] = pinned.copy_(x.detach(), non_blocking=True)
            elif not isinstance(x, Lazy):
                offsets[name], size = size, size + x.nbytes + -x.nbytes % _ALIGNMENT
        self._memory = _spare.pop() if _spare else None
        if self._memory is None or len(self._memory) < size:
            self._memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
            _ask_for_huge_pages(self._memory)
        for name, offset in offsets.items():
            x = pieces[name].detach()
            copy = torch.frombuffer(self._memory, dtype=x.dtype, count=x.numel(), offset=offset)
            self.pieces[name] = copy.view(x.shape).copy_(x)
        for device in {x.device for x in pieces.values() if x.is_cuda}:
            torch.cuda.synchronize(device)

    def release(self) -> None:
        """Leaves the memory to the next snapshot."""
        if self._memory is not None:
            _spare[:], self._memory, self.pieces = [self._memory], None, {}
