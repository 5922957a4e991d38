"""Notes when each stretch of each program ends, while the user's loop runs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from colofunc.api.compiled import Compiled
from colofunc.core.program import Program
from colofunc.planner.profiling.clocks import CudaClock, HostClock, clock_for
from colofunc.planner.profiling.live import Live, Storage, storages
from colofunc.planner.profiling.script import Script

MOST_MARKS = 1_000_000  # on one rank


class Run:
    """One run of a program. Its first also notes the tensors' memory, which takes a little time."""

    def __init__(self, script: Script, ends: list[bool], mark: Callable[[], Any], inputs: list[Any] | None) -> None:
        self.script, self._ends, self._mark, self.finished = script, ends, mark, False
        self.seen: list[list[Storage | None]] | None = None if inputs is None else [storages(inputs)]
        self.marks = [mark()]  # at the start, and after each stretch. Seconds, once the recording has ended.

    def after(self, index: int, *results: Any) -> None:
        if self.seen is not None:
            self.seen.append(storages(results))
        if self._ends[index]:
            self.marks.append(self._mark())

    def finish(self) -> None:
        self.finished = True


class Recording:
    def __init__(self, ops: bool) -> None:
        self.runs: list[Run] = []
        self.live: dict[Script, Live] = {}
        self._ops, self._marks = ops, 0
        self._scripts: dict[Compiled, tuple[Script, list[bool]]] = {}
        self._clocks: dict[torch.device, HostClock | CudaClock] = {}

    def __call__(self, compiled: Compiled) -> Callable[..., Run] | None:
        """The watcher for the executor."""
        return functools.partial(self._start, compiled) if self._marks < MOST_MARKS else None

    def _start(self, compiled: Compiled, program: Program, inputs: list[Any]) -> Run:
        if first := compiled not in self._scripts:
            script, ends = Script(compiled, self._ops), [False] * len(program.instructions)
            for stretch in script.stretches:
                ends[stretch.last] = True
            self._scripts[compiled] = script, ends
            self._clocks.setdefault(compiled.device, clock_for(compiled.device))
        script, ends = self._scripts[compiled]
        self._marks += len(script.stretches) + 1
        self.runs.append(run := Run(script, ends, self._clocks[compiled.device].mark, inputs if first else None))
        return run

    def end(self) -> None:
        if self._marks >= MOST_MARKS:
            warnings.warn(
                f"profile() stopped after {MOST_MARKS} readings of the clock, and covers only the steps until then. "
                "Put fewer steps in the block.",
                stacklevel=4,
            )
        self.runs = [run for run in self.runs if run.finished]  # the loop may have caught an error, and gone on
        for device, clock in self._clocks.items():
            own = [run for run in self.runs if run.script.device == device]
            for run, seconds in zip(own, clock.read([run.marks for run in own])):
                run.marks = seconds
        self.live = {run.script: Live(run.script, run.seen) for run in self.runs if run.seen}

    @functools.cached_property
    def steps(self) -> list[Run]:
        """The runs that take a gradient; if none does, those that multiply matrices; or else all."""
        training = [run for run in self.runs if run.script.trains]
        return training or [run for run in self.runs if run.script.model_flops] or self.runs
