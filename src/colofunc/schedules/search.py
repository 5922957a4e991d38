"""Builds a schedule for given costs, under a memory cap."""

import math

from colofunc.schedules.checker import global_order
from colofunc.schedules.combinators import alternate, fill, in_rounds, place
from colofunc.schedules.costs import Costs, by_stage, peaks
from colofunc.schedules.presets import zb_v
from colofunc.schedules.schedule import Schedule


def search(ranks: int, microbatches: int, chunks: int = 1, costs: Costs | None = None) -> Schedule:
    costs = costs or Costs()
    placement = [rank for chunk in range(chunks) for rank in range(ranks)[:: -1 if chunk % 2 else 1]]
    memory, start = costs.memory or ranks, place(placement, microbatches)
    orders = [in_rounds(start, microbatches)]
    if chunks == 1:
        most = int(min(memory, microbatches))
        orders += [
            alternate(start, [min(most - 1, k * (ranks - 1 - r)) for r in range(ranks)].__getitem__) for k in (1, 2)
        ]
    if chunks == 2:
        orders.append(zb_v(ranks, microbatches).only("FB"))
    whole, split = by_stage(costs, placement, "FB"), by_stage(costs, placement, "FBW")
    clocks = [
        fill(global_order(order), split, memory, patience)
        for order in orders
        if max(peaks(order, whole)) <= memory
        for patience in (0, math.inf)
    ]
    return Schedule(min(clocks, key=lambda clock: max(clock.spans)).rows)
