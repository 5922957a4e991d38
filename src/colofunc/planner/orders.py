"""What the model of a plan needs of its schedule. Each is worked out once, and for few microbatches."""

import functools
from typing import Any

import numpy

from colofunc.schedules import Action, Costs, Schedule
from colofunc.schedules.checker import global_order
from colofunc.schedules.costs import by_stage
from colofunc.schedules.named import resolve
from colofunc.schedules.timeline import Clock

_ROUNDS = 2  # of as many microbatches as ranks, after which a schedule is in its steady state


@functools.lru_cache(256)
def outline(name: str, ranks: int, chunks: int | None) -> tuple[tuple[int, ...], str]:
    """The rank of each stage, and the kinds of action."""
    schedule = resolve(name, ranks, 1, chunks)
    return schedule.placement, schedule.kinds


def shortened(name: str, ranks: int, microbatches: int) -> int:
    """The microbatches to simulate. Each of the others adds only the work of the busiest rank."""
    return microbatches if name == "gpipe" else min(microbatches, (_ROUNDS + 1) * ranks + microbatches % ranks)


class Order:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._actions = schedule, global_order(schedule)
        self._moments = [self._held(row) for row in schedule.rows]

    def _held(self, row: tuple[Action, ...]) -> tuple[list[int], Any]:
        """A rank's stages; and at each moment, how many microbatches wait in each for their B, and for their W."""
        stages = sorted({action.stage for action in row})
        steps = {"F": (1, 0), "B": (-1, "W" in self._schedule.kinds), "W": (0, -1)}
        changes = numpy.zeros((len(row), 2, len(stages)))
        for index, (kind, stage, _) in enumerate(row):
            changes[index, :, stages.index(stage)] = steps[kind]
        return stages, numpy.unique(changes.cumsum(0).reshape(len(row), -1), axis=0)

    def peaks(self, until_b: Any, until_w: Any) -> Any:
        """The most that each rank holds, given what a microbatch leaves in each stage until its B, and then its W."""
        return numpy.array([(held @ [*until_b[own], *until_w[own]]).max() for own, held in self._moments])

    def ends(self, costs: Costs) -> Any:
        """When each rank has finished its actions."""
        clock = Clock(by_stage(costs, self._schedule.placement, self._schedule.kinds))
        for action in self._actions:
            clock.run(action, clock.arrival(action))
        return numpy.array(clock.free)


@functools.lru_cache(256)
def order_of(name: str, ranks: int, microbatches: int, chunks: int | None) -> Order:
    return Order(resolve(name, ranks, microbatches, chunks))
