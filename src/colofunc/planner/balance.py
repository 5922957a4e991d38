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
    # reach[stage][i] is where a stage that starts at layer i must end at the latest.
    reach, furthest = numpy.full((len(placement), count + 1), count), 0
    for stage in range(len(placement)) if loads is not None else ():
        totals = numpy.append(0, loads[stage].cumsum())
        reach[stage] = numpy.searchsorted(totals, totals + room[stage], "right") - 1
        furthest = reach[stage, : furthest + 1].max()
    if len(placement) > count or (loads is not None and furthest < count):
        return None

    times: dict[int, Any] = {}
    for first, alike in grid.kinds.items():
        times |= dict.fromkeys(alike, numpy.append(0, layer_times(table, grid, first, rows).sum(0).cumsum()))
    unit = max(min(each[-1] for each in times.values()) / len(placement), 1e-12)
    crossing, ends = rows * numpy.concatenate([[0], table["output"][:-1], [0]]), numpy.arange(count + 1)
    empty = numpy.tri(count + 1, dtype=bool)

    best, choices, known = numpy.where(ends, numpy.inf, 0), [], dict[Any, Any]()
    for stage, rank in enumerate(placement):
        before, after = (grid.between(rank, placement[min(max(stage + x, 0), len(placement) - 1)]) for x in (-1, 1))
        if (key := (id(own := times[rank]), before, after)) not in known:
            spans = (own + after.beta * crossing)[None] - (own - before.beta * crossing)[:, None]
            # A slow rank's term counts for less, so that equal times stay the best.
            known[key] = numpy.where(empty, numpy.inf, (spans / unit) ** _POWER * unit / max(own[-1], 1e-12))
        prices = best[:, None] + known[key]
        if loads is not None:
            prices[ends > reach[stage][:, None]] = numpy.inf
        choices.append(prices.argmin(0))
        best = prices[choices[-1], ends]
    if best[-1] == numpy.inf:
        return None
    starts = [count]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return tuple(starts[:0:-1])
