"""Tensors that live in files. Each is an ordinary CPU tensor over a mapping, so any code can read it.

Programs use `read` and `write`, which go around the mapping: its pages then never count as this process's memory.
The files have no names, so the system removes them however the process ends.
"""

import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy
import torch

from colofunc.core.errors import Error
from colofunc.core.layout import Shape
from colofunc.core.stores import amount

Tensor = torch.Tensor

_PAGE = 4096


class _Block(NamedTuple):
    file: int
    offset: int
    mapping: mmap.mmap


_spare: dict[tuple[str, int], list[_Block]] = defaultdict(list)  # by folder and size; a step needs the same ones again
_taken: dict[int, _Block] = {}  # by address


def _padded(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def reserve(folder: str, counts: Mapping[int, int]) -> None:
    """Makes sure of room for this many more tensors of each size in bytes, so that no later write can lack it."""
    wanted: dict[int, int] = defaultdict(int)
    for size, count in counts.items():
        wanted[_padded(size)] += count
    sizes = [size for size, count in wanted.items() for _ in range(count - len(_spare[folder, size])) if size]
    if not sizes:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix="colofunc-") as temporary:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(temporary.fileno(), 0, sum(sizes))
            temporary.truncate(sum(sizes))
            mapping, file = mmap.mmap(temporary.fileno(), sum(sizes)), os.dup(temporary.fileno())
    except OSError as error:
        raise Error(
            f"offload='disk' cannot get {amount(sum(sizes))} more in {folder}: {error.strerror}. "
            "Make room there, or choose another place with folder=."
        ) from error
    offset = 0
    for size in sizes:
        _spare[folder, size].append(_Block(file, offset, mapping))
        offset += size


def empty(folder: str, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Its room is free for another once it and all its views are gone."""
    if not (size := torch.Size(shape).numel() * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if not (spare := _spare[folder, _padded(size)]):
        reserve(folder, {size: 1})
    block = spare.pop()
    memory = numpy.frombuffer(block.mapping, numpy.uint8, size, block.offset)
    tensor = torch.frombuffer(memory, dtype=dtype).view(shape)
    _taken[address := tensor.data_ptr()] = block
    weakref.finalize(memory, lambda: spare.append(_taken.pop(address))).atexit = False
    return tensor


def holds(x: Tensor) -> bool:
    return x.is_cpu and x.is_contiguous() and x.data_ptr() in _taken


def _transfer(call: Callable[..., int], stored: Tensor, other: Tensor) -> None:
    file, offset, _ = _taken[stored.data_ptr()]
    left = memoryview(other.as_strided((other.numel(),), (1,)).view(torch.uint8).numpy())  # type: ignore[arg-type]
    try:
        while left:
            if not (done := call(file, [left], offset)):
                raise OSError(0, "the file has been cut short")
            left, offset = left[done:], offset + done
    except OSError as error:
        raise Error(f"offload='disk' failed to use its file: {error.strerror}. Check that disk.") from error


def read(stored: Tensor, into: Tensor) -> None:
    """`into` is dense, and on the host."""
    _transfer(os.preadv, stored, into)


def write(stored: Tensor, x: Tensor) -> None:
    _transfer(os.pwritev, stored, x.resolve_conj().resolve_neg().contiguous())
