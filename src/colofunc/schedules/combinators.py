"""The pure functions that schedules are built from: `place` makes one, and each of the others reorders one."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from colofunc.core.errors import Error, check_count
from colofunc.schedules.checker import global_order
from colofunc.schedules.costs import Costs, by_stage, check_costs, peaks, unit_costs
from colofunc.schedules.gaps import DRIFT, fill
from colofunc.schedules.schedule import Action, Schedule, check_schedule, is_index

Turn = str | tuple[str, int]  # a kind, or a kind and one of the rank's chunks


def place(placement: Iterable[int], microbatches: int) -> Schedule:
    """Puts stage `s` on rank `placement[s]`. Each rank runs all its forwards, then all its backwards.

    A rank's stages are its chunks: `[0, 1, 0, 1]` loops twice over two ranks, and `[0, 1, 1, 0]` is a V.

    >>> print(place([0, 1], 2))
    rank 0  F0 F1 .  .  .  B0--- B1---
    rank 1  .  F0 F1 B0--- B1---
    """
    check_count("place()", "microbatches", microbatches)
    ranks = list(placement) if isinstance(placement, Iterable) else []
    if not ranks or not all(map(is_index, ranks)) or set(ranks) != set(range(max(ranks) + 1)):
        raise Error(f"place() takes the rank of each stage, with no rank left out, as in [0, 1, 0], not {placement!r}.")
    chunks = [[stage for stage, owner in enumerate(ranks) if owner == rank] for rank in range(max(ranks) + 1)]
    return Schedule(
        [Action("F", stage, index) for stage in stages for index in range(microbatches)]
        + [Action("B", stage, index) for stage in reversed(stages) for index in range(microbatches)]
        for stages in chunks
    )


def in_rounds(schedule: Schedule, rounds: int) -> Schedule:
    """Divides the microbatches into `rounds` nearly equal groups. Each rank ends one group before it starts the next.

    >>> print(in_rounds(place([0, 0], 2), 2).only("F"))
    rank 0  F0  F0' F1  F1'
    """
    check_schedule("in_rounds()", schedule)
    check_count("in_rounds()", "rounds", rounds)
    return Schedule(
        sorted(row, key=lambda action: action.microbatch * rounds // schedule.microbatches) for row in schedule.rows
    )


def alternate(
    schedule: Schedule,
    warmup: int | Sequence[Turn] | Callable[[int], int | Sequence[Turn]] = 0,
    steady: Sequence[Turn] | Callable[[int], Sequence[Turn]] = ("F", "B"),
) -> Schedule:
    """Each rank takes the turns of `warmup` once, and then those of `steady` until it has nothing left.

    The turn `"F"` takes the rank's next forward, and `("F", 1)` the next forward of its chunk 1. A turn that finds
    nothing left is skipped, so a pattern serves any number of microbatches. A `warmup` of `n` is `n` forwards. Either
    may be a function of the rank.

    >>> print(alternate(place([0, 1], 3), warmup=lambda rank: 1 - rank))
    rank 0  F0 F1 .  .  B0--- F2 B1--- .  B2---
    rank 1  .  F0 B0--- F1 B1--- F2 B2---
    """
    check_schedule("alternate()", schedule)
    rows = []
    for rank, row in enumerate(schedule.rows):
        first = warmup(rank) if callable(warmup) else warmup
        if not isinstance(first, Sequence):
            first = "F" * _whole("alternate()", "warmup", first, rank)
        rows.append(_take_turns(row, first, steady(rank) if callable(steady) else steady, rank))
    return Schedule(rows)


def _take_turns(row: Sequence[Action], warmup: Sequence[Turn], steady: Sequence[Turn], rank: int) -> list[Action]:
    chunks = {stage: chunk for chunk, stage in enumerate(sorted({action.stage for action in row}))}
    queues: dict[Turn, deque[int]] = {}
    for position, (kind, stage, _) in enumerate(row):
        for turn in (kind, (kind, chunks[stage])):
            queues.setdefault(turn, deque()).append(position)
    known = list(queues)
    if odd := [turn for turn in (*warmup, *steady) if turn not in known] if isinstance(steady, Sequence) else [steady]:
        raise Error(f"alternate(): rank {rank} has no turn {odd[0]!r}. Give a sequence of these: {known}.")

    taken: dict[int, Action] = {}

    def take(turns: Sequence[Turn]) -> bool:
        before = len(taken)
        for queue in map(queues.__getitem__, turns):
            while queue and queue[0] in taken:
                queue.popleft()
            if queue:
                taken[queue[0]] = row[queue[0]]
        return len(taken) > before

    take(warmup)
    while take(steady):
        pass
    if left := [action for position, action in enumerate(row) if position not in taken]:
        raise Error(f"alternate(): no turn takes {left[0]}. Add {left[0].kind!r} to steady={steady!r}.")
    return list(taken.values())


def split_backward(schedule: Schedule, lag: int | Callable[[int], int] = 0) -> Schedule:
    """Splits each backward pass into B, which the stage before waits for, and W, which nothing waits for.

    A rank runs each W after `lag` more of its Bs. `lag` may be a function of the rank.

    >>> print(split_backward(place([0], 3), lag=1))
    rank 0  F0 F1 F2 B0 B1 W0 B2 W1 W2
    """
    check_schedule("split_backward()", schedule)
    _check_backward("split_backward()", schedule)
    rows: list[list[Action]] = []
    for rank, row in enumerate(schedule.only("FB").rows):
        behind = _whole("split_backward()", "lag", lag(rank) if callable(lag) else lag, rank)
        owed: deque[Action] = deque()
        rows.append([])
        for action in row:
            rows[-1].append(action)
            if action.kind == "B":
                owed.append(Action("W", action.stage, action.microbatch))
            if len(owed) > behind:
                rows[-1].append(owed.popleft())
        rows[-1].extend(owed)
    return Schedule(rows)


def fill_gaps(schedule: Schedule, costs: Costs | None = None) -> Schedule:
    """Splits the backward pass, and puts off each W until its rank would idle or a forward needs its memory.

    F and B keep their order. The cap is `costs.memory`, or else the most that any rank of `schedule` holds already.

    >>> print(fill_gaps(alternate(place([0, 1], 3), warmup=lambda rank: 1 - rank)))
    rank 0  F0 F1 .  B0 W0 F2 B1 W1 B2 W2
    rank 1  .  F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    check_schedule("fill_gaps()", schedule)
    check_costs("fill_gaps()", costs)
    _check_backward("fill_gaps()", schedule)
    costs, whole = costs or unit_costs(schedule), schedule.only("FB")
    memory = costs.memory or max(peaks(schedule, by_stage(costs, schedule.placement, schedule.kinds)))
    if (least := max(peaks(whole, by_stage(costs, whole.placement, "FB")))) > memory + DRIFT:
        raise Error(f"fill_gaps(): F and B alone hold {least:g} microbatches. Raise memory={memory}, or warm up less.")
    return Schedule(fill(global_order(whole), by_stage(costs, whole.placement, "FBW"), memory).rows)


def _whole(caller: str, name: str, count: Any, rank: int) -> int:
    if not is_index(count):
        raise Error(f"{caller}: {name} must be a whole number, 0 or more, but for rank {rank} it is {count!r}.")
    return int(count)


def _check_backward(caller: str, schedule: Schedule) -> None:
    if "B" not in schedule.kinds:
        raise Error(f"{caller}: the schedule has no backward pass to split. Give it one that has B actions.")
