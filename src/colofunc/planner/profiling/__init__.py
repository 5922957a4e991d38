"""`profile`: where the time and the memory of a real run go."""

import math
import os
from typing import Any

from colofunc.api.compiled import profiler
from colofunc.core.errors import Error
from colofunc.core.mesh import rank
from colofunc.planner.hardware import Cluster
from colofunc.planner.output import write_text
from colofunc.planner.presets import DEVICES, cluster_for
from colofunc.planner.profiling.account import account_of
from colofunc.planner.profiling.clocks import shift_to_first_rank
from colofunc.planner.profiling.recording import Recording
from colofunc.planner.profiling.report import Report, fields_of
from colofunc.planner.profiling.trace import document, packed_events
from colofunc.runtime import nans, world
from colofunc.runtime.agreement import together

Path = str | os.PathLike[str]


class Profile(Report):
    """A block to run steps in, and once it has ended the report on them, which is the same on every rank."""

    def __init__(
        self, trace: Path | None, ops: bool, cluster: Cluster | Path | None, peak: float | None, tokens: float | None
    ) -> None:
        self._trace, self._ops, self._cluster, self._peak, self._tokens = trace, ops, cluster, peak, tokens

    def __enter__(self) -> "Profile":
        if profiler.get() is not None:
            raise Error("profile(): another profile is already running. End its block first.")
        if nans.wanted():
            raise Error("profile(): COLOFUNC_DEBUG_NANS reads every tensor, so the times would mean nothing. Unset it.")
        recording = Recording(self._ops)
        self._running = recording, profiler.set(recording)
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        recording, token = vars(self).pop("_running")
        profiler.reset(token)
        if kind is None:  # after an error, the other ranks may never come
            self._finish(recording)

    def _finish(self, recording: Recording) -> None:
        recording.end()
        if not recording.runs:
            raise Error("profile(): nothing ran in the block. Call a train_step, a gradient or a jit function in it.")
        shared = any(run.script.ranks > 1 for run in recording.runs)
        from_all = world.from_all if shared else lambda item: [item]
        accounts = from_all(account_of(recording))
        devices = [DEVICES[account.preset] for account in accounts if account.preset]
        vars(self).update(fields_of(accounts, devices * (len(devices) == len(accounts)), self._peak, self._tokens))
        if self._cluster is not None:  # if it is too small, the rest of the report is still there
            cluster = cluster_for("profile()", self._cluster, len(accounts))
            vars(self).update(fields_of(accounts, [*map(cluster.device, range(len(accounts)))], None, self._tokens))
        if any(from_all(self._trace is not None)):
            shift = shift_to_first_rank() if shared else 0.0
            origin = min(from_all(recording.runs[0].marks[0] + shift))
            packed = from_all(packed_events(recording, rank(), origin - shift))
            with together(shared):
                if self._trace is not None and (rank() == 0 or not shared):
                    write_text(self._trace, document(packed))

    def __getattr__(self, name: str) -> Any:
        if name in Report.__annotations__:
            raise Error(f"A profile has its {name} only once its `with` block has ended without an error.")
        raise AttributeError(name)

    def __repr__(self) -> str:
        return super().__repr__() if "steps" in vars(self) else "<a profile whose block has not ended>"


def profile(
    *,
    trace: Path | None = None,
    ops: bool = False,
    cluster: Cluster | Path | None = None,
    peak: float | None = None,
    tokens: float | None = None,
) -> Profile:
    """Measures the steps that run in a `with` block, and changes none of their results. Every rank enters it.

    >>> import torch
    >>> import colofunc as cf
    >>> step = cf.train_step(lambda w, x: (x @ w).square().sum(), cf.optim.sgd(0.1))
    >>> state = step.init(torch.ones(8, 2), batch := torch.ones(4, 8))
    >>> with cf.profile() as found:
    ...     for _ in range(4):
    ...         state, metrics = step(state, batch)
    >>> found.steps, found.model_flops, found.times["waiting"].most
    (3, 256, 0.0)

    The first step warms up, and is not counted unless it is the only one. `print(found)` gives the report.

    Rank 0 writes all ranks' timelines to the file `trace`, for Perfetto. They show layers, and with `ops` each op.
    Utilisation is of `peak` FLOP/s a rank, or of the devices of `cluster` (as in `explain`), or else of the GPUs at
    hand if they have a preset. `tokens` is the number in a step of all ranks, where the batch's shape does not show it.
    """
    for name, number in {"peak": peak, "tokens": tokens}.items():
        if number is not None and (
            type(number) is bool or not isinstance(number, int | float) or not 0 < number < math.inf
        ):
            raise Error(f"profile(): {name} must be a positive number, not {number!r:.60}.")
    if not isinstance(ops, bool):
        raise Error(f"profile(): ops must be True or False, not {ops!r:.60}.")
    if trace is not None and (not isinstance(trace, str | os.PathLike) or not str(trace) or "\0" in str(trace)):
        raise Error(f"profile(): trace is the path of a file to write, such as 'trace.json', not {trace!r:.60}.")
    if cluster is not None:
        if peak is not None:
            raise Error("profile(): peak= and cluster= both give the devices' speed. Give one.")
        cluster_for("profile()", cluster, 1)
    return Profile(trace, ops, cluster, peak, tokens)
