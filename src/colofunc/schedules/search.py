"""Looks for the schedule with the shortest span, for given costs and under a memory cap.

Follow one microbatch alone through the stages and back, and note when each action starts. Let a new microbatch enter
every `period`, and sort all actions by those times. That order never deadlocks, and its one number covers the field: a
period of 0 is GPipe, one of F + B is 1F1B, and one near F holds twice as much and has almost no bubble. The search
tries a ladder of periods, from the shortest that fits in memory, and scores each order once `fill` has added the Ws.

Every rank must find the same schedule, so effort is counted in actions, and never in seconds.
"""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator

from colofunc.schedules import presets
from colofunc.schedules.checker import global_order
from colofunc.schedules.combinators import alternate
from colofunc.schedules.costs import Costs, StageCosts, by_stage, peaks
from colofunc.schedules.gaps import DRIFT, fill
from colofunc.schedules.schedule import Action, Schedule
from colofunc.schedules.timeline import Clock, play

_EFFORT = 100_000  # Fs and Bs, over all rungs of the ladder
_FEWEST_RUNGS, _MOST_RUNGS = 2, 16
_REACH = 16  # how many actions of its row one may overtake


@functools.lru_cache(maxsize=16)
def search(ranks: int, microbatches: int, chunks: int = 1, costs: Costs | None = None) -> Schedule:
    """Chunks fold back and forth over the ranks, so two make a V. The cap defaults to 1F1B's: `ranks` microbatches."""
    costs = costs or Costs()
    placement = [rank for chunk in range(chunks) for rank in range(ranks)[:: -1 if chunk % 2 else 1]]
    spelled, memory = by_stage(costs, placement, "FBW"), min(costs.memory or ranks, microbatches)
    slots = int(memory * chunks + DRIFT)  # the Fs that a rank may have run without their Bs

    def candidates() -> Iterator[Clock]:
        published = list(_published(ranks, microbatches, chunks, slots))
        for schedule in published:
            if "W" in schedule.kinds and max(peaks(schedule, spelled)) <= memory:
                yield play(schedule, spelled)[0]
        orders = [global_order(schedule.only("FB")) for schedule in published]
        for order in itertools.chain(orders, _ladder(spelled, microbatches, slots)):
            if _fits(order, spelled, slots):
                yield fill(order, spelled, memory)
                yield fill(_hasten(order, spelled, memory, slots), spelled, memory)

    return Schedule(min(candidates(), key=_score).rows)


def _score(clock: Clock) -> list[float]:
    """The span and then the makespan, rounded so that drift breaks no tie."""
    return [float(f"{time:.10g}") for time in (max(clock.spans), max(clock.free))]


def _published(p: int, m: int, chunks: int, slots: int) -> Iterator[Schedule]:
    """With these among the candidates, the search never loses to one of them that fits."""
    if chunks == 1:
        yield from (presets.zb_h1(p, m), presets.zb_h2(p, m))
        if slots < p:  # 1F1B, cut down to fit
            yield alternate(presets.gpipe(p, m), warmup=lambda rank: min(p - rank, slots) - 1)
    if chunks == 2:
        yield from (presets.zb_v(p, m), presets.dualpipe_v(p, m))


def _ladder(costs: StageCosts, microbatches: int, slots: int) -> Iterator[list[Action]]:
    """The orders of periods from the shortest that fits up to one in which the busiest rank can keep up."""
    time, stages = costs.time, range(len(costs.placement))
    # The last stage has nothing to wait for between its F and its B.
    hops = [*map(sum, zip(time["F"], costs.link)), 0, *reversed([*map(sum, zip(time["B"][1:], costs.link))])]
    starts = list(itertools.accumulate(hops, initial=0.0))
    trip = [*(Action("F", stage, 0) for stage in stages), *(Action("B", stage, 0) for stage in reversed(stages))]
    actions = [Action(kind, stage, index) for index in range(microbatches) for kind, stage, _ in trip]

    def order(period: float) -> list[Action]:  # the sort is stable, so a tie never puts an action before its feeder
        keys = [start + index * period for index in range(microbatches) for start in starts]
        return [actions[position] for position in sorted(range(len(keys)), key=keys.__getitem__)]

    loads = dict.fromkeys(costs.placement, 0.0)
    for stage, rank in enumerate(costs.placement):
        loads[rank] += time["F"][stage] + time["B"][stage] + time["W"][stage]
    busiest = max(loads.values()) or 1.0

    short, fitting = busiest / 8, 2 * starts[-1] + busiest  # the latter has one microbatch in flight, so it fits
    for _ in range(14):
        period = math.sqrt(short * fitting)
        short, fitting = (short, period) if _fits(order(period), costs, slots) else (period, fitting)
    rungs = max(_FEWEST_RUNGS, min(_EFFORT // len(actions), _MOST_RUNGS))
    longest, previous = max(busiest, 1.3 * fitting), None
    for rung in range(rungs):  # the best is mostly near the shortest, so the rungs crowd there
        if (found := order(fitting + (longest - fitting) * rung * rung / (rungs * rungs))) != previous:
            yield (previous := found)


def _fits(order: list[Action], costs: StageCosts, slots: int) -> bool:
    held = dict.fromkeys(costs.placement, 0)
    for kind, stage, _ in order:
        rank = costs.placement[stage]
        held[rank] += 1 if kind == "F" else -1
        if held[rank] > slots:
            return False
    return True


def _hasten(order: list[Action], costs: StageCosts, memory: float, slots: int) -> list[Action]:
    """Runs an order in time, letting a rank whose next action has no input yet take a later one that has."""
    clock, placement, hastened = Clock(costs), costs.placement, []
    left: list[deque[Action]] = [deque() for _ in clock.rows]
    owed: list[deque[Action]] = [deque() for _ in clock.rows]
    for action in order:
        left[placement[action.stage]].append(action)
    spare, wakes = [slots] * len(left), [(0.0, placement[0])]
    while wakes:
        now, rank = heapq.heappop(wakes)
        if now < clock.free[rank]:
            continue
        ready = _first_ready(left[rank], clock, now, spare[rank])
        if owed[rank] and (not ready or clock.held[rank] + costs.growth[ready.kind][ready.stage] > memory + DRIFT):
            ready = owed[rank].popleft()  # only to keep the time realistic: `fill` places the Ws afresh
        if not ready:
            continue
        clock.run(ready, now)
        heapq.heappush(wakes, (clock.free[rank], rank))
        kind, stage, microbatch = ready
        if kind == "W":
            continue
        left[rank].remove(ready)
        hastened.append(ready)
        spare[rank] += -1 if kind == "F" else 1
        if kind == "B":
            owed[rank].append(Action("W", stage, microbatch))
        if 0 <= (fed := stage + 1 if kind == "F" else stage - 1) < len(placement):
            heapq.heappush(wakes, (clock.free[rank] + costs.link[min(stage, fed)], placement[fed]))
    return hastened


def _first_ready(row: deque[Action], clock: Clock, now: float, spare: int) -> Action | None:
    """An F may overtake others only if there is room for it all the way, so the rest of the row still fits."""
    room = spare
    for action in itertools.islice(row, _REACH):
        kind, stage, microbatch = action
        is_next = microbatch == len(clock.ends[kind][stage])
        if is_next and (kind == "B" or room > 0) and clock.arrival(action) <= now:
            return action
        spare += -1 if kind == "F" else 1
        room = min(room, spare)
    return None
