"""Alternates the contenders' steps in the same processes, and checks that they train alike."""

import dataclasses
import gc
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import colofunc as cf
from benchmarks import meters
from benchmarks.comparisons import LIMIT, is_metered
from benchmarks.peers import Contender, Step
from benchmarks.workload import NotApplicable, Workload
from colofunc.core import tree
from colofunc.runtime.world import from_all

WARM_UP = 3  # steps; DDP settles its buckets in the third


@dataclass
class Record:
    """One contender's measurements, the same on every rank."""

    seconds: list[float] = field(default_factory=list)  # each timed round's, on the slowest rank
    losses: list[float] = field(default_factory=list)  # every step's, from the first
    first_step_seconds: float | None = None
    peak_bytes: int | None = None  # on the fullest rank
    bytes_sent: int | None = None  # by all ranks in one step
    not_applicable: str | None = None


def race(
    contenders: Mapping[str, Contender], workload: Workload, mesh: cf.Mesh, *, rounds: int, tolerance: float
) -> dict[str, Record]:
    """Measures each contender. Every rank of the job calls it."""
    batches = tree.map_tensors(lambda leaf: leaf.to(mesh.device), list(workload.batches))
    workload = dataclasses.replace(workload, batches=batches)
    records = {name: Record() for name in contenders}
    steps: dict[str, Step] = {}

    def advance(name: str) -> float:
        losses = records[name].losses
        seconds, loss = meters.timed(partial(steps[name], len(losses) % len(batches)), mesh.device)
        reports = from_all((seconds, None if loss is None else float(loss)))
        losses.append(statistics.fmean(loss for _, loss in reports if loss is not None))
        return max(seconds for seconds, _ in reports)

    for name, contender in contenders.items():
        try:
            seconds, steps[name] = meters.timed(partial(contender, workload, mesh), mesh.device)
        except NotApplicable as reason:
            records[name].not_applicable = str(reason)
        else:
            records[name].first_step_seconds = max(from_all(seconds)) + advance(name)
    names, order = list(steps), deque(steps)
    gc.collect()

    for number in range(1, WARM_UP + rounds):
        order.rotate()
        for name in order:
            seconds = advance(name)
            if number >= WARM_UP:
                records[name].seconds.append(seconds)
        check_losses({name: records[name].losses for name in names if name != LIMIT}, tolerance)

    for name in names:
        sent = from_all(meters.bytes_sent(partial(steps.pop(name), 0), mesh.device))
        records[name].bytes_sent = None if None in sent else sum(sent)
    for name in (name for name in names if is_metered(name, mesh.device)):  # built anew and alone
        peak = meters.peak_bytes(partial(_warmed, contenders[name], workload, mesh), mesh.device)
        records[name].peak_bytes = max(from_all(peak))
    return records


def _warmed(contender: Contender, workload: Workload, mesh: cf.Mesh) -> Callable[[], Any]:
    run = partial(contender(workload, mesh), 0)
    for _ in range(WARM_UP):
        run()
    return run


def check_losses(losses: Mapping[str, list[float]], tolerance: float) -> None:
    for index, found in enumerate(zip(*losses.values())):
        shown = ", ".join(f"{name} {loss:.7g}" for name, loss in zip(losses, found))
        if not all(map(math.isfinite, found)):
            raise cf.Error(f"a loss is not finite at step {index + 1}: {shown}. Check the workload's learning_rate.")
        if not math.isclose(min(found), max(found), rel_tol=tolerance):
            raise cf.Error(
                f"the losses disagree at step {index + 1}: {shown}. Times of different math cannot be compared.\n"
                "The peers average the losses of equal parts of the batch and draw their own random numbers, so a "
                f"masked mean or dropout differs. If it is only rounding, raise --tolerance from {tolerance:g}."
            )
