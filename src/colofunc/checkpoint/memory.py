"""Host memory for loads and snapshots. Touching new memory a page at a time costs far more than filling it."""

import contextlib
import functools
import math
import mmap
import tempfile
from typing import IO, Any

import torch

from colofunc.checkpoint.files import bytes_of
from colofunc.core.errors import Error
from colofunc.core.layout import Box, Shape
from colofunc.core.lazy import Lazy
from colofunc.runtime import spill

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


def _read_back(file: Any, start: int, shape: Shape, dtype: torch.dtype, whole: Box) -> Tensor:
    file.seek(start)
    if file.readinto(bytes_of(x := empty(shape, dtype))) != x.nbytes:
        raise OSError(0, "the copy of the offloaded state has been cut short")
    return x


class Snapshot:
    """Dense copies of pieces: on the host, or on the offload disk if they lie there. A lazy leaf cannot change."""

    def __init__(self, pieces: dict[str, Tensor]) -> None:
        self.pieces, offsets, size = dict(pieces), {}, 0
        self._files: dict[str, IO[bytes]] = {}
        for name, x in pieces.items():
            if folder := spill.folder_of(x):
                self.pieces[name] = self._on_disk(name, x, folder)
            elif x.is_cuda:  # torch keeps pinned memory for reuse itself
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

    def _on_disk(self, name: str, x: Tensor, folder: str) -> Lazy:
        """In a file of our own, since the room that `disk` has to spare is what the next step counts on."""
        try:
            if folder not in self._files:
                self._files[folder] = tempfile.TemporaryFile(dir=folder, prefix="colofunc-")  # noqa: SIM115
            start = (file := self._files[folder]).tell()
            file.write(bytes_of(spill.fetched(x)).data)
            file.flush()
        except OSError as error:
            self._close()
            raise Error(
                f"save(): cannot copy the offloaded state in {folder}: {error.strerror}. "
                "Make room there, or save without background=True, which needs no copy."
            ) from error
        return Lazy(tuple(x.shape), x.dtype, functools.partial(_read_back, file, start, tuple(x.shape), x.dtype), name)

    def _close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # from flushing what nobody will read
                file.close()

    def release(self) -> None:
        """Leaves the memory to the next snapshot."""
        self._close()
        if self._memory is not None:
            _spare[:], self._memory, self.pieces = [self._memory], None, {}
