"""A command's ranks: its `--mesh`, and local ones unless a launcher has started them."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import colofunc as cf
from colofunc.runtime import world

Result = TypeVar("Result")

_AXES = {"dp": "data", "tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "experts"}


def already_a_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def mesh_of(given: str, pipelined: bool = False) -> cf.Mesh:
    sizes: dict[str, int] = {}
    for entry in given.split(","):
        axis, _, size = map(str.strip, entry.partition("="))
        if not (size.isdecimal() and int(size) > 0) and size != "-1":
            raise cf.Error(f"--mesh: {entry!r} is not an axis with a positive size. Write it as in pp=2,dp=2,tp=2.")
        if axis not in _AXES:
            known = ", ".join(f"{name} ({meaning})" for name, meaning in _AXES.items())
            raise cf.Error(f"--mesh: there is no axis {axis!r}. The axes are {known}.")
        if axis in sizes:
            raise cf.Error(f"--mesh: {axis!r} is given twice.")
        sizes[axis] = int(size)
    mesh = cf.Mesh(None, **sizes)
    if already_a_rank() and mesh.size != cf.world_size():
        raise cf.Error(f"--mesh {given} has {mesh.size} ranks, but the launcher started {cf.world_size()}.")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if already_a_rank() else mesh.size
    # An axis asks for its transform. Those that the flags ask for need an axis, if only of one rank.
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    sizes |= {axis: 1 for axis in ("dp", "pp")[: 1 + pipelined] if axis not in sizes}
    return cf.Mesh("cuda" if torch.cuda.device_count() >= local_ranks else "cpu", **sizes)


def on_rank_0(mesh: cf.Mesh, work: Callable[[], Result]) -> Result:
    """Under torchrun, every rank gets what rank 0 gets: the result or the error."""
    if cf.world_size() == 1:
        return work()
    world.bind(mesh)
    try:
        found = work() if cf.rank() == 0 else None
    except (cf.Error, OSError) as error:
        world.from_all(error)
        raise
    if isinstance(found := world.from_all(found)[0], Exception):
        raise found
    return found


def run(mesh: cf.Mesh, work: Callable[..., Result], *args: Any) -> Result:
    """`work(*args)` on every rank of the mesh. It gives this rank's result, or that of the first that it starts."""
    return work(*args) if mesh.size == 1 or already_a_rank() else cf.launch(work, mesh.size, *args)[0]
