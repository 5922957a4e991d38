"""Where the Ws go, once the order of Fs and Bs is settled.

Nothing waits for a W, so it can fill a gap. One that is longer than its gap delays the next action, which is harmless
exactly when that action has slack. So one pass, from the end, finds each action's deadline, and a second adds the Ws.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence

from colofunc.schedules.costs import StageCosts
from colofunc.schedules.schedule import Action
from colofunc.schedules.timeline import Clock

DRIFT = 1e-9  # allowed to sums of floats


def fill(order: Sequence[Action], costs: StageCosts, memory: float) -> Clock:
    """Times a global order of Fs and Bs, and adds the Ws so that no rank holds more than `memory`."""
    clock = Clock(costs)
    owed: list[deque[Action]] = [deque() for _ in clock.rows]
    for action, deadline in zip(order, _deadlines(order, costs, memory)):
        kind, stage, microbatch = action
        rank, arrival = costs.placement[stage], clock.arrival(action)
        waiting, room = owed[rank], memory + DRIFT - costs.growth[kind][stage]
        while waiting:
            now, length = clock.free[rank], costs.time["W"][waiting[0].stage] * (1 - DRIFT)
            harmless = now + length <= arrival or (now < arrival * (1 - DRIFT) and now + length <= deadline)
            if not harmless and clock.held[rank] <= room:
                break
            clock.run(waiting.popleft(), 0.0)
        clock.run(action, arrival)
        if kind == "B":
            waiting.append(Action("W", stage, microbatch))
    for action in itertools.chain(*owed):
        clock.run(action, 0.0)
    return clock


def _deadlines(order: Sequence[Action], costs: StageCosts, memory: float) -> list[float]:
    """The latest start of each action that does not lengthen the span."""
    began: dict[int, float] = {}
    for rank, time in zip(costs.placement, itertools.accumulate(map(sum, zip(costs.time["F"], costs.link)), initial=0)):
        began.setdefault(rank, time)

    # Time is counted as if the span were 0, so that each rank must end when it began.
    following, remaining = dict(began), dict(began)  # a rank's deadline by its next action, and by all its work left
    wanted: dict[tuple[str, int, int], float] = {}  # when another stage needs an action's result to be sent
    latest = []
    for action, forced in zip(reversed(order), reversed(_forced(order, costs, memory))):
        kind, stage, microbatch = action
        rank, length = costs.placement[stage], costs.time[kind][stage]
        remaining[rank] -= length + (costs.time["W"][stage] if kind == "B" else 0)
        start = min(remaining[rank], min(following[rank], wanted.pop(action, math.inf)) - length)
        following[rank] = start - forced
        if kind == "F" and stage:
            wanted["F", stage - 1, microbatch] = start - costs.link[stage - 1]
        elif kind == "B" and stage < len(costs.link):
            wanted["B", stage + 1, microbatch] = start - costs.link[stage]
        latest.append(start)
    return [start - latest[-1] for start in reversed(latest)]


def _forced(order: Sequence[Action], costs: StageCosts, memory: float) -> list[float]:
    """The time of the Ws that must run just before each action to make room for it, if none ran earlier."""
    held = dict.fromkeys(costs.placement, 0.0)
    owed: dict[int, deque[int]] = {rank: deque() for rank in held}
    found = []
    for kind, stage, _ in order:
        rank, time = costs.placement[stage], 0.0
        held[rank] += costs.growth[kind][stage]
        while held[rank] > memory + DRIFT and owed[rank]:
            oldest = owed[rank].popleft()
            held[rank] += costs.growth["W"][oldest]
            time += costs.time["W"][oldest]
        if kind == "B":
            owed[rank].append(stage)
        found.append(time)
    return found
