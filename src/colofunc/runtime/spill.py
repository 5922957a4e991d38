"""Brings pieces from elsewhere to the offload disk and back, one at a time, since all of them may not fit in memory."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from colofunc.runtime import disk

Tensor = torch.Tensor


def folder_of(x: Tensor | None) -> str | None:
    """An offload folder on the disk that holds `x`, or None if it is not on one."""
    if type(x) is not Tensor or not disk.holds(x):
        return None
    device, found = os.fstat(disk._taken[x.data_ptr()].file).st_dev, ""
    # The files have no names, so two folders of one disk are alike. One that was deleted is made again.
    for found in dict.fromkeys(folder for folder, _ in reversed(list(disk._spare))):
        with contextlib.suppress(OSError):
            if os.stat(found).st_dev == device:
                break
    return found


def reserve(wanted: Iterable[tuple[str, int]]) -> None:
    """Room for tensors, each given by its folder and bytes. One by one, each would keep a file open."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for folder, size in wanted:
        counts[folder][size] += 1
    for folder, own in counts.items():
        disk.reserve(folder, own)


def stored(x: Tensor, folder: str) -> Tensor:
    """A copy of a host tensor on the disk."""
    copy = disk.empty(folder, tuple(x.shape), x.dtype)
    if x.numel():
        disk.write(copy, x)
    return copy


def fetched(x: Tensor) -> Tensor:
    """`x`, or a copy in memory if it is on the disk."""
    if type(x) is not Tensor or not disk.holds(x):
        return x
    disk.read(x, copy := torch.empty(x.shape, dtype=x.dtype, device="cpu"))
    return copy
