"""The rules that a schedule must keep.

Links have no tags and no buffers: a message is matched by its position alone, and a send waits for its receive. Two
rules make that safe. Each stage takes its microbatches in order, so both ends of a link agree on what comes next. And
all actions fit into one global order. Every rank then posts its sends and receives in that order, and the earliest
message that is left always finds both of its ends waiting for it.
"""

from collections import Counter
from itertools import pairwise

from colofunc.core.errors import Error, listing
from colofunc.schedules.schedule import KINDS, Action, Kind, Schedule, check_schedule

Stream = tuple[Kind, int]  # the actions of one kind on one stage


def feeder(kind: Kind, stage: int, stages: int) -> Stream | None:
    """What an action waits for, on the same microbatch: that goes forward through the stages and then back."""
    if kind == "F":
        return ("F", stage - 1) if stage else None
    if kind == "B":
        return ("B", stage + 1) if stage + 1 < stages else ("F", stage)
    return "B", stage


def check(schedule: Schedule) -> Schedule:
    """Returns `schedule`, or raises `cf.Error` naming its missing, doubled, misordered or deadlocking actions.

    >>> check(Schedule([[("F", 0, 0), ("B", 0, 0)]])).microbatches
    1
    """
    global_order(schedule)
    return schedule


def global_order(schedule: Schedule) -> list[Action]:
    """Checks a schedule, and lists its actions so that each follows its feeder and those before it on its rank."""
    check_schedule("check()", schedule)
    stages = len(schedule.placement)
    kinds = KINDS[: 1 + KINDS.index(schedule.kinds[-1])]
    feeders = {(kind, stage): feeder(kind, stage, stages) for kind in kinds for stage in range(stages)}
    _check_streams(schedule, list(feeders))

    order: list[Action] = []
    done, left = dict.fromkeys(feeders, 0), [list(reversed(row)) for row in schedule.rows]
    while any(left):
        before = len(order)
        for row in left:
            while row and ((source := feeders[row[-1][:2]]) is None or done[source] > row[-1].microbatch):
                done[row[-1][:2]] += 1
                order.append(row.pop())
        if len(order) == before:
            raise _deadlock(schedule, {rank: row[-1] for rank, row in enumerate(left) if row})
    return order


def _check_streams(schedule: Schedule, streams: list[Stream]) -> None:
    taken: dict[Stream, list[int]] = {stream: [] for stream in streams}
    for row in schedule.rows:
        for kind, stage, microbatch in row:
            taken[kind, stage].append(microbatch)
    wanted, faults = list(range(schedule.microbatches)), []
    for stream, found in taken.items():
        if found == wanted:
            continue
        counts = Counter(found)
        faults += [f"{Action(*stream, index)} is missing" for index in wanted if not counts[index]]
        faults += [f"{Action(*stream, index)} is there {counts[index]} times" for index in wanted if counts[index] > 1]
        if len(counts) == len(found):
            faults += [f"{Action(*stream, a)} comes before {stream[0]}{b}" for a, b in pairwise(found) if a > b]
    if faults:
        raise Error(f"In the schedule,{listing(faults)}Give each stage each action once, in the order of microbatches.")


def _deadlock(schedule: Schedule, stuck: dict[int, Action]) -> Error:
    """Names one cycle of waiting ranks, and leaves out those that merely queue behind it."""
    waits: dict[int, str] = {}
    rank = min(stuck)
    while rank not in waits:
        action = stuck[rank]
        source = feeder(action.kind, action.stage, len(schedule.placement))
        assert source is not None
        other = schedule.placement[source[1]]
        waits[rank] = f"rank {rank} waits at {action} for {Action(*source, action.microbatch)}, on rank {other}"
        rank = other
    cycle = list(waits.values())[list(waits).index(rank) :]
    return Error(f"The schedule deadlocks:{listing(cycle)}Move one of these actions after the one that it holds up.")
