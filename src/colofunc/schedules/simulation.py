"""What a schedule costs in time and memory, with no model and no cluster."""

from dataclasses import dataclass, field

from colofunc.schedules import drawing
from colofunc.schedules.checker import check
from colofunc.schedules.costs import ByStage, Costs, by_stage, peaks
from colofunc.schedules.named import ScheduleLike, resolve
from colofunc.schedules.schedule import Schedule
from colofunc.schedules.timeline import Times, play


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate`. It prints as a timeline, and a notebook draws it."""

    makespan: float  # from the first start to the last end, over all ranks: the time of one step alone
    span: float  # the longest that one rank takes from its first start to its last end: a step, if steps overlap
    bubble: float  # the share of the span that the mean rank is idle
    peak: float  # the most microbatches that any rank holds at once
    peaks: tuple[float, ...] = field(repr=False)  # for each rank
    schedule: Schedule = field(repr=False)
    times: Times = field(repr=False, hash=False)  # each action's start and end

    def _summary(self) -> str:
        return f"makespan {self.makespan:g}, span {self.span:g}, bubble {self.bubble:.2%}, peak {self.peak:g}"

    def __str__(self) -> str:
        return f"{drawing.text(self.schedule, self.times)}\n{self._summary()}"

    def _repr_svg_(self) -> str:
        return drawing.svg(self.schedule, self.times, self._summary())


def simulate(
    schedule_or_name: ScheduleLike,
    ranks: int | None = None,
    microbatches: int | None = None,
    chunks: int | None = None,
    forward: ByStage = 1.0,
    input_grad: ByStage = 1.0,
    weight_grad: ByStage = 1.0,
    link: ByStage = 0,
    memory: float | None = None,
    kept_for_weight_grad: ByStage = 1.0,
) -> Simulation:
    """Times a schedule: each action starts once its rank is free and its input has crossed the link.

    The costs are those of `Costs`. `memory` is the cap of "search", and binds no fixed schedule. A `Schedule` knows
    its own `ranks` and `microbatches`.

    >>> simulate("1f1b", ranks=4, microbatches=12, forward=1, input_grad=1, weight_grad=1)
    Simulation(makespan=45.0, span=45.0, bubble=0.2, peak=4.0)
    """
    if isinstance(schedule_or_name, Schedule):
        ranks = len(check(schedule_or_name).rows) if ranks is None else ranks
        microbatches = schedule_or_name.microbatches if microbatches is None else microbatches
    costs = Costs(forward, input_grad, weight_grad, link, memory, kept_for_weight_grad)
    schedule = resolve(schedule_or_name, ranks, microbatches, chunks, costs)  # type: ignore[arg-type]  # refuses None
    spelled = by_stage(costs, schedule.placement, schedule.kinds)
    clock, times = play(schedule, spelled)
    span, held = max(clock.spans), peaks(schedule, spelled)
    idle = sum(span - own + waited for own, waited in zip(clock.spans, clock.idle)) / len(schedule.rows)
    return Simulation(max(clock.free), span, idle / span if span else 0.0, max(held), held, schedule, times)
