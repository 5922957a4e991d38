"""`colofunc train`: reads the settings, plans the run in one process, and starts the ranks."""

import argparse
import contextlib
import os
import time
from typing import Any

import colofunc as cf
from colofunc.cli import folder, options, ranks, train
from colofunc.cli.job import Job, plan
from colofunc.cli.settings import Settings
from colofunc.cli.text import say


def add_parser(commands: Any) -> None:
    about = "Train a language model, or go on with the run that is in --out."
    parser = commands.add_parser("train", help=about, description=about, usage="%(prog)s [--config FILE] [settings]")
    parser.set_defaults(run=_train)
    options.add_flags(parser)


def _train(arguments: argparse.Namespace) -> None:
    given = options.given(arguments)
    asked = Settings(**given)
    deadline = None if asked.time_limit is None else time.time() + options.seconds_in(asked.time_limit)
    mesh = ranks.mesh_of(asked.mesh, pipelined=bool({"microbatches", "schedule", "chunks"} & set(given)))
    if not asked.out and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise cf.Error("Under torchrun --max-restarts, give --out: each restart would otherwise begin a new run.")
    with contextlib.ExitStack() as stack:
        if asked.debug_nans:
            os.environ["COLOFUNC_DEBUG_NANS"] = "1"
        out = ranks.on_rank_0(mesh, lambda: stack.enter_context(folder.claimed(asked.out)))
        checkpoint = cf.checkpoint.latest(out / folder.CHECKPOINTS)
        job = ranks.on_rank_0(mesh, lambda: plan(given, mesh, out, checkpoint))
        if job.start >= job.settings.steps:
            return say(f"The run in {out} has made {job.start} steps. To go on, give more --steps.")
        if job.checkpoint:
            _say_resumed(job)
        ranks.run(mesh, train.run, job, deadline)


def _say_resumed(job: Job) -> None:
    settings = job.settings
    say(f"Resuming from {job.checkpoint}, with that run's settings.")
    if settings.steps != settings.decay_steps and settings.lr_schedule in ("cosine", "linear", "wsd"):
        say(
            f"The learning rate keeps its schedule, which ends at step {settings.decay_steps} with {settings.min_lr:g}."
        )
