"""Lists the plans that fit, fastest first, by the model of layers.

It is a best-first search. A plan starts as a rough bound on its time, gets cuts and a closer bound when that is the
least of all, and only then a simulation. So most plans of a large cluster cost next to nothing.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy

from colofunc.planner import orders
from colofunc.planner.balance import balance
from colofunc.planner.estimate import Estimate, layer_times, microbatch_rows
from colofunc.planner.grid import Grid
from colofunc.planner.layers import Table
from colofunc.planner.plan import Plan
from colofunc.planner.prediction import Prediction, prediction_of
from colofunc.planner.subject import Subject

_SCHEDULES = [("1f1b", None), ("zb-h1", None), ("zb-h2", None), ("zb-v", None), ("interleaved", 2), ("interleaved", 4)]
_MOST_MICROBATCHES = 256  # a program is unrolled over them
_MOST_STAGES = 128
_OF_DEVICE = 0.9  # of its memory, tensors may take; the rest is for kernels' scratch space and the allocator's waste
_OF_ROOM = 0.97  # is remat's budget, which the peak may pass by a little

# Gives closer bounds, each with the step after it; or a time, with its prediction.
Step = Callable[[], Iterable[tuple[float, "Step | Prediction"]]]


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})


class Search:
    def __init__(self, subject: Subject, memory: int | None) -> None:
        self.subject, self._memory, self._training = subject, memory, subject.training
        self._estimates: list[tuple[Estimate, Table, Any]] = []  # all that were weighed, with their limits
        self._at = functools.cache(subject.at)
        self._grid = functools.cache(functools.partial(Grid, subject.cluster))
        self._balanced = functools.cache(balance)

    def limits(self, plan: Plan) -> Any:
        """For each rank along `pp`."""
        if self._memory is not None:
            return numpy.full(plan.pp, self._memory)
        return (_OF_DEVICE * self._grid(plan.pp, plan.dp, plan.tp).memory).astype(int)

    def ranked(self, meshes: Iterable[Plan]) -> Iterator[Prediction]:
        """`meshes` are plans with nothing else chosen."""
        order = itertools.count()
        heap = [(bound, next(order), step) for mesh in meshes for bound, step in self._outlines(mesh)]
        heapq.heapify(heap)
        while heap:
            if isinstance(step := heapq.heappop(heap)[-1], Prediction):
                yield step
            else:
                for bound, closer in step():
                    heapq.heappush(heap, (bound, next(order), closer))

    def smallest(self) -> Iterator[Prediction]:
        """The plans that `ranked` weighed, from the one that overflows least, with all the recomputation that helps."""
        order = itertools.count()
        heap: list[Any] = [
            ((x.state / limits).max(), next(order), x, table, limits) for x, table, limits in self._estimates
        ]
        heapq.heapify(heap)
        while heap:
            _, _, estimate, table, limits = heapq.heappop(heap)
            if isinstance(estimate, functools.partial):
                yield estimate()
                continue
            budgets = [None, *([math.ceil(estimate.least_activations.max())] if estimate.recomputes else [])]
            for budget in budgets:
                share = (sum(estimate.memory(budget).values()) / limits).max()
                made = functools.partial(prediction_of, estimate, table, budget, limits)
                heapq.heappush(heap, (share, next(order), made, table, limits))

    def _outlines(self, mesh: Plan) -> Iterator[tuple[float, Any]]:
        if mesh.pp == 1 or "pipeline" not in self.subject.refusals:
            for layouts, table in self._at(mesh.tp):
                yield from self._scheduled(replace(mesh, layouts=layouts), table)

    def _scheduled(self, mesh: Plan, table: Table) -> Iterator[tuple[float, Any]]:
        """Microbatches and schedules. The bound is that of equal stages on the fastest rank, with no traffic."""
        refusals, rows = self.subject.refusals, -(-self._training.rows // mesh.dp)
        grid = self._grid(mesh.pp, mesh.dp, mesh.tp)
        counts = {*divisors(rows), *(2**power for power in range(rows.bit_length()))}
        for count in [1] if "microbatches" in refusals else sorted(x for x in counts if x <= _MOST_MICROBATCHES):
            times = [layer_times(table, grid, rank, rows / count) for rank in grid.kinds]
            forward, backward = numpy.min(times, 0).sum(1)
            for name, chunks in _SCHEDULES[: None if mesh.pp > 1 and count > 1 else 1]:
                stages = mesh.pp * (chunks or 1 + (name == "zb-v"))
                if stages <= min(len(table), _MOST_STAGES):
                    plan = replace(mesh, microbatches=count, schedule=name, chunks=chunks)
                    bound = max(count * (forward + backward) / mesh.pp, forward)
                    yield bound, functools.partial(self._sharded, plan, table, grid)

    def _sharded(self, outline: Plan, table: Table, grid: Grid) -> Iterator[tuple[float, Step]]:
        """Cuts and ZeRO's stages. With one microbatch, stages 1 and 2 are the same program."""
        options = [
            (0, "action"),
            (1, "action"),
            *[(2, "action")] * (outline.microbatches > 1),
            (3, "action"),
            (3, "step"),
        ]
        starts = self._balanced(table, grid, self._placement(outline), microbatch_rows(outline, self._training))
        for stage, keep in options[: 1 if outline.dp == 1 or "zero" in self.subject.refusals else None]:
            estimate = Estimate(replace(outline, zero=stage, keep=keep), starts or (0,), table, grid, self._training)
            yield estimate.least_time(), functools.partial(self._fitted, estimate, table, grid)

    def _placement(self, plan: Plan) -> tuple[int, ...]:
        return orders.outline(plan.schedule, plan.pp, plan.chunks)[0]

    def _fitted(self, estimate: Estimate, table: Table, grid: Grid) -> Iterator[tuple[float, Prediction]]:
        """The plan as it is, if it fits. Else with recomputation, and with cuts that spare the fullest ranks."""
        limits = self.limits(estimate.plan)
        found = self._within(estimate, table, limits)
        # Other cuts only move bytes between ranks.
        if estimate.plan.pp > 1 and (not found or found[0].plan.remat) and estimate.state.sum() < limits.sum():
            for recomputing in (False, True) if not found and estimate.recomputes else (False,):
                rows, (loads, room) = (
                    microbatch_rows(estimate.plan, self._training),
                    estimate.loads(limits, recomputing),
                )
                starts = balance(table, grid, self._placement(estimate.plan), rows, loads, room)
                if starts not in (None, estimate.starts):
                    found += self._within(Estimate(estimate.plan, starts, table, grid, self._training), table, limits)
        return ((prediction.seconds, prediction) for prediction in found)

    def _within(self, estimate: Estimate, table: Table, limits: Any) -> list[Prediction]:
        self._estimates.append((estimate, table, limits))
        if (estimate.state - estimate.gradients > limits).any():
            return []
        if not (over := sum(estimate.memory(None).values()) > limits).any():
            return [prediction_of(estimate, table, None, limits)]
        budget = int(_OF_ROOM * (limits - estimate.state)[over].min())
        if estimate.recomputes and budget >= estimate.least_activations.max():
            return [prediction_of(estimate, table, budget, limits)]
        return []
