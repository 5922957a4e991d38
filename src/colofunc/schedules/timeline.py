"""Checks a schedule, and finds when each of its actions runs."""

from collections import Counter

from colofunc.core.errors import Error, listing
from colofunc.schedules.schedule import Action, Schedule


def _prerequisites(action: Action, stages: int) -> list[Action]:
    """A microbatch goes forward through the stages and back. A stage takes microbatches in order."""
    kind, stage, microbatch = action
    found = [Action(kind, stage, microbatch - 1)] if microbatch else []
    if kind == "F":
        return [*found, Action("F", stage - 1, microbatch)] if stage else found
    return [*found, Action("B", stage + 1, microbatch) if stage + 1 < stages else Action("F", stage, microbatch)]


def timeline(schedule: Schedule, forward: float = 1, backward: float = 2) -> dict[Action, tuple[float, float]]:
    """The start and end of each action. A missing, doubled or deadlocking one is an error."""
    stages, counts = len(schedule.ranks), Counter(action for row in schedule.rows for action in row)
    for stage in range(stages):
        for action in (Action(kind, stage, index) for index in range(schedule.microbatches) for kind in ("F", "B")):
            if counts[action] != 1:
                raise Error(f"The schedule has {action} {counts[action]} times. It needs each action once.")

    times: dict[Action, tuple[float, float]] = {}
    waiting, free = [list(reversed(row)) for row in schedule.rows], [0.0] * len(schedule.rows)
    while any(waiting):
        done = len(times)
        for rank, row in enumerate(waiting):
            while row and all(action in times for action in _prerequisites(row[-1], stages)):
                action = row.pop()
                start = max([free[rank], *(times[earlier][1] for earlier in _prerequisites(action, stages))])
                free[rank] = start + (forward if action.kind == "F" else backward)
                times[action] = start, free[rank]
        if len(times) == done:
            stuck = listing(f"rank {rank} waits at {row[-1]}" for rank, row in enumerate(waiting) if row)
            raise Error(f"The schedule deadlocks:{stuck}Put each action after those that feed it.")
    return times
