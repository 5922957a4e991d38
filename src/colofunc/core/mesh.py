"""Named axes over the ranks of a job."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist

from colofunc.core.errors import Error, check_count


def rank() -> int:
    """This process's rank in the job: 0 outside `launch` and `torchrun`."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    """The number of ranks in the job: 1 outside `launch` and `torchrun`."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """The ranks of a job as a grid with named axes, the last one fastest.

    >>> Mesh(pp=2, dp=4).shape
    {'pp': 2, 'dp': 4}

    One size may be -1, for the ranks that the others leave. The device defaults to this rank's GPU, else the CPU.
    A mesh is a plain value: making one starts nothing.
    """

    _sizes: tuple[tuple[str, int], ...]
    _device: torch.device | None

    def __init__(self, device: torch.device | str | None = None, **sizes: int) -> None:
        for axis, size in sizes.items():
            if size != -1:
                check_count("Mesh()", f"the size of {axis!r}", size)
        if list(sizes.values()).count(-1) > 1:
            raise Error(f"Mesh(): only one size may be -1, but the sizes are {sizes}.")
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise Error(f"Mesh(): {device!r} is not a device. Axes are keywords, as in Mesh(dp=2).") from error
        object.__setattr__(self, "_sizes", tuple(sizes.items()))
        object.__setattr__(self, "_device", device)

    @property
    def shape(self) -> dict[str, int]:
        """Each axis's size."""
        sizes = dict(self._sizes)
        if -1 not in sizes.values():
            return sizes
        left, remainder = divmod(world_size(), -math.prod(sizes.values()))
        if remainder:
            raise Error(f"{self} does not fit the job's {world_size()} ranks: its other sizes must divide that number.")
        return {axis: left if size == -1 else size for axis, size in sizes.items()}

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape.values())

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        device = self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        return device

    def __repr__(self) -> str:
        device = [] if self._device is None else [f"device={str(self._device)!r}"]
        return f"Mesh({', '.join(device + [f'{axis}={size}' for axis, size in self._sizes])})"


def check_axis(caller: str, sizes: Mapping[str, int], axis: str) -> int:
    """The size of an axis that a user named. Without a mesh every axis has size 1."""
    if sizes and axis not in sizes:
        raise Error(f"{caller}: the mesh has no axis {axis!r}. Name one of {list(sizes)}, or add it to the mesh.")
    return sizes.get(axis, 1)


def coordinates(sizes: Mapping[str, int], rank: int) -> dict[str, int]:
    found = {}
    for axis in reversed(list(sizes)):
        rank, found[axis] = divmod(rank, sizes[axis])
    return found


def rank_at(sizes: Mapping[str, int], at: Mapping[str, int]) -> int:
    found = 0
    for axis, size in sizes.items():
        found = found * size + at[axis]
    return found
