"""A command's ranks: its `--mesh` or `--ranks`, and local ones unless a launcher has started them."""

import argparse
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import colofunc as cf
from colofunc.cli.options import number
from colofunc.runtime import world

Result = TypeVar("Result")

_AXES = {"dp": "data", "tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "experts"}
_MOST_RANKS = 256  # that --ranks starts


def already_a_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _here(ranks: int) -> int:
    """How many of a job's ranks are on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if already_a_rank() else ranks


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
    # An axis asks for its transform. Those that the flags ask for need an axis, if only of one rank.
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    sizes |= {axis: 1 for axis in ("dp", "pp")[: 1 + pipelined] if axis not in sizes}
    return cf.Mesh("cuda" if torch.cuda.device_count() >= _here(mesh.size) else "cpu", **sizes)


def add_flags(parser: argparse.ArgumentParser, usual: str) -> None:
    """For a command that needs only a number of ranks. `usual` says what that is with no GPU."""
    add, default = parser.add_argument, f"the launcher's, else one for each GPU, else {usual}"
    add("--ranks", metavar="N", type=number(int, 1, _MOST_RANKS), help=f"local ones to start (default: {default})")
    add("--device", choices=("cuda", "cpu"), help="(default: cuda if this host has a GPU)")


def from_flags(arguments: argparse.Namespace, on_cpu: int) -> cf.Mesh:
    """With more ranks than GPUs it raises, where `mesh_of` would take the CPU."""
    gpus = torch.cuda.device_count()
    device = arguments.device or ("cuda" if gpus else "cpu")
    if already_a_rank() and arguments.ranks not in (None, cf.world_size()):
        raise cf.Error(f"--ranks is {arguments.ranks}, but the launcher started {cf.world_size()}. Leave it out.")
    count = cf.world_size() if already_a_rank() else arguments.ranks or (max(gpus, 1) if device == "cuda" else on_cpu)
    if device == "cuda" and (here := _here(count)) > gpus:
        raise cf.Error(f"This host has {here} ranks for {gpus} GPUs. Start one for each, or give --device cpu.")
    return cf.Mesh(device, dp=count)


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
