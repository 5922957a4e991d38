"""`colofunc train`: reads the settings, plans the run in one process, and starts the ranks."""

import argparse
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import colofunc as cf
from colofunc.cli import folder, options, train
from colofunc.cli.job import Job, plan
from colofunc.cli.report import say
from colofunc.cli.settings import Settings
from colofunc.runtime import world

Result = TypeVar("Result")

_AXES = {"dp": "data", "tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "experts"}


def add_parser(commands: Any) -> None:
    about = "Train a language model, or go on with the run that is in --out."
    parser = commands.add_parser("train", help=about, description=about, usage="%(prog)s [--config FILE] [settings]")
    parser.set_defaults(run=_train)
    options.add_flags(parser)


def _train(arguments: argparse.Namespace) -> None:
    given = options.given(arguments)
    asked = Settings(**given)
    deadline = None if asked.time_limit is None else time.time() + options.seconds_in(asked.time_limit)
    mesh = _mesh(asked.mesh, pipelined=bool({"microbatches", "schedule", "chunks"} & set(given)))
    if not asked.out and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise cf.Error("Under torchrun --max-restarts, give --out: each restart would otherwise begin a new run.")
    with contextlib.ExitStack() as stack:
        if asked.debug_nans:
            os.environ["COLOFUNC_DEBUG_NANS"] = "1"
        out = _on_rank_0(mesh, lambda: stack.enter_context(folder.claimed(asked.out)))
        checkpoint = cf.checkpoint.latest(out / folder.CHECKPOINTS)
        job = _on_rank_0(mesh, lambda: plan(given, mesh, out, checkpoint))
        if job.start >= job.settings.steps:
            return say(f"The run in {out} has made {job.start} steps. To go on, give more --steps.")
        if job.checkpoint:
            _say_resumed(job)
        if mesh.size == 1 or _already_a_rank():
            train.run(job, deadline)
        else:
            cf.launch(train.run, mesh.size, job, deadline)


def _already_a_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _mesh(given: str, pipelined: bool) -> cf.Mesh:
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
    if _already_a_rank() and mesh.size != cf.world_size():
        raise cf.Error(f"--mesh {given} has {mesh.size} ranks, but the launcher started {cf.world_size()}.")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _already_a_rank() else mesh.size
    # An axis asks for its transform. Those that the flags ask for need an axis, if only of one rank.
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    sizes |= {axis: 1 for axis in ("dp", "pp")[: 1 + pipelined] if axis not in sizes}
    return cf.Mesh("cuda" if torch.cuda.device_count() >= local_ranks else "cpu", **sizes)


def _on_rank_0(mesh: cf.Mesh, work: Callable[[], Result]) -> Result:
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


def _say_resumed(job: Job) -> None:
    settings = job.settings
    say(f"Resuming from {job.checkpoint}, with that run's settings.")
    if settings.steps != settings.decay_steps and settings.lr_schedule in ("cosine", "linear", "wsd"):
        say(
            f"The learning rate keeps its schedule, which ends at step {settings.decay_steps} with {settings.min_lr:g}."
        )
