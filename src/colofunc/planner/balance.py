"""Cuts a chain of layers into stages that take equally long on their own ranks, and that fit there."""

from collections.abc import Sequence
from typing import Any

import numpy

from colofunc.planner.estimate import layer_times
from colofunc.planner.grid import Grid
from colofunc.planner.layers import Table

_POWER = 8  # the sum of so high a power of the stages' times is least where the slowest is fastest


def balance(
    table: Table, grid: Grid, placement: Sequence[int], rows: float, loads: Any = None, room: Any = None
) -> tuple[int, ...] | None:
    """The first layer of each stage, or None if no cuts fit.

    With `loads`, the sum of `loads[stage]` over a stage's layers is at most `room[stage]`.
    """
    count = len(table)
    times = {rank: numpy.append(0, layer_times(table, grid, rank, rows).sum(0).cumsum()) for rank in set(placement)}
    unit = max(min(each[-1] for each in times.values()) / len(placement), 1e-12)
    crossing = rows * numpy.concatenate([[0], table["output"][:-1], [0]])
    empty = numpy.tri(count + 1, dtype=bool)

    best, choices = numpy.where(numpy.arange(count + 1), numpy.inf, 0), []
    for stage, rank in enumerate(placement):
        before, after = (grid.between(rank, placement[min(max(stage + x, 0), len(placement) - 1)]) for x in (-1, 1))
        spans = (times[rank] + after.beta * crossing)[None] - (times[rank] - before.beta * crossing)[:, None]
        # A slow rank's term counts for less, so that equal times stay the best.
        prices = (spans / unit) ** _POWER * unit / max(times[rank][-1], 1e-12)
        barred = empty
        if loads is not None:
            totals = numpy.append(0, loads[stage].cumsum())
            barred = empty | (totals[None] - totals[:, None] > room[stage])
        prices = numpy.where(barred, numpy.inf, best[:, None] + prices)
        best = prices.min(0)
        choices.append(prices.argmin(0))
    if best[-1] == numpy.inf:
        return None
    starts = [count]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return tuple(starts[:0:-1])
