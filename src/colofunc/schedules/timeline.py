"""When each action runs: as soon as its rank is free and its input has arrived."""

from dataclasses import replace

from colofunc.schedules.checker import feeder, global_order
from colofunc.schedules.costs import Costs, StageCosts, by_stage, unit_costs
from colofunc.schedules.schedule import KINDS, Action, Kind, Schedule

Times = dict[Action, tuple[float, float]]


class Clock:
    """The state of all ranks while actions are timed one by one, each after its feeder.

    A link delays the receiver and does not occupy the sender.
    """

    def __init__(self, costs: StageCosts) -> None:
        stages, ranks = len(costs.placement), 1 + max(costs.placement)
        self.costs = costs
        self.rows: list[list[Action]] = [[] for _ in range(ranks)]
        self.began, self.free = [0.0] * ranks, [0.0] * ranks
        self.idle, self.held = [0.0] * ranks, [0.0] * ranks  # since the rank began; microbatches
        self.ends: dict[Kind, list[list[float]]] = {kind: [[] for _ in range(stages)] for kind in KINDS}
        self._inputs = {kind: [self._input(kind, stage) for stage in range(stages)] for kind in KINDS}

    def _input(self, kind: Kind, stage: int) -> tuple[list[float] | None, float]:
        if (source := feeder(kind, stage, len(self.costs.placement))) is None:
            return None, 0.0
        return self.ends[source[0]][source[1]], 0.0 if source[1] == stage else self.costs.link[min(stage, source[1])]

    def arrival(self, action: Action) -> float:
        """When the action's input is there: infinity, while its feeder has not been timed."""
        kind, stage, microbatch = action
        ends, link = self._inputs[kind][stage]
        return 0.0 if ends is None else ends[microbatch] + link if microbatch < len(ends) else float("inf")

    def run(self, action: Action, arrival: float) -> float:
        """Adds the action to its rank's row, and gives its start."""
        kind, stage, _ = action
        rank = self.costs.placement[stage]
        start, row = self.free[rank], self.rows[rank]
        if arrival > start:
            if row:
                self.idle[rank] += arrival - start
            else:
                self.began[rank] = arrival
            start = arrival
        self.free[rank] = end = start + self.costs.time[kind][stage]
        self.held[rank] += self.costs.growth[kind][stage]
        self.ends[kind][stage].append(end)
        row.append(action)
        return start

    @property
    def spans(self) -> list[float]:
        """For each rank, the time from its first start to its last end."""
        return [free - began for began, free in zip(self.began, self.free)]


def play(schedule: Schedule, costs: StageCosts) -> tuple[Clock, Times]:
    clock, times = Clock(costs), {}
    for action in global_order(schedule):
        times[action] = clock.run(action, clock.arrival(action)), clock.free[costs.placement[action.stage]]
    return clock, times


def timeline(schedule: Schedule, costs: Costs | None = None) -> Times:
    """Checks a schedule, and gives each action's start and end. Sorted by either, they are in a global order.

    By default F, B and W take 1 each, and a B that is the whole backward pass takes 2.
    """
    spelled = by_stage(costs or unit_costs(schedule), schedule.placement, schedule.kinds)
    # An action of no length would tie with the one that it feeds, and leave their order open.
    least = 1e-6 * max(*spelled.link, *(max(times) for times in spelled.time.values())) or 1.0
    lasting = {kind: [max(time, least) for time in times] for kind, times in spelled.time.items()}
    return play(schedule, replace(spelled, time=lasting))[1]
