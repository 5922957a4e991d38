"""What one rank's recording comes to, for each step."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from colofunc.planner.presets import preset_of
from colofunc.planner.profiling.live import Tensors
from colofunc.planner.profiling.recording import Recording

PHASES = ("forward", "backward", "recompute", "optimizer", "waiting", "outside")
MOST_TENSORS = 100


@dataclass
class Account:
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    layers: dict[str, list[float]] = field(default_factory=lambda: defaultdict(_pair))  # for a microbatch
    flops: dict[torch.dtype, float] = field(default_factory=lambda: defaultdict(float))  # of all ranks
    rows: float = 0
    tokens: float = 0
    peak_bytes: int = 0
    memory: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    tensors: list[Tensors] = field(default_factory=list)
    preset: str | None = None  # of its GPU


def _pair() -> list[float]:
    return [0.0, 0.0]


def account_of(recording: Recording) -> Account:
    """A program's first run, and the time before it, hold compiling and warming up. They count only for want of more.

    Any other run counts with the time since the one before, in which the loop fetched its batch.
    """
    runs, steps = recording.runs, set(recording.steps)
    counted = [(run, run.marks[0] - before.marks[-1]) for before, run in itertools.pairwise(runs) if not run.seen]
    if not any(run in steps for run, _ in counted):
        counted = [(run, 0.0) for run in itertools.dropwhile(lambda run: run not in steps, runs)]
    found = Account(sum(run in steps for run, _ in counted))
    for run, gap in counted:
        script, share = run.script, 1 / found.steps
        found.seconds["outside"] += gap * share
        for (label, _, _), (start, end) in zip(script.stretches, itertools.pairwise(run.marks)):
            found.seconds[label.phase] += (end - start) * share
            if run in steps and label.layer and label.phase in ("forward", "backward"):
                each = (end - start) * share / script.planned.schedule.microbatches
                found.layers[label.layer][label.phase == "backward"] += each
        if run in steps:
            rows, tokens = script.batch
            found.rows += (rows or 0) * share
            found.tokens += (tokens or 0) * share
            for dtype, count in script.model_flops.items():
                found.flops[dtype] += count * share

    if lives := [live for script, live in recording.live.items() if any(run.script is script for run in steps)]:
        fullest = max(lives, key=lambda live: live.peak)
        tensors = fullest.at_peak()
        found.peak_bytes, found.tensors = fullest.peak, tensors[:MOST_TENSORS]
        for each in tensors:
            found.memory[each.kind] += each.bytes
    if steps and (device := recording.steps[0].script.device).type == "cuda":
        found.preset = preset_of(torch.cuda.get_device_name(device))
    return found
