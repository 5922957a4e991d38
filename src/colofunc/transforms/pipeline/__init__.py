"""`pipeline`: the function cut into stages, through which microbatches flow."""

from dataclasses import dataclass
from typing import Any, TypeVar

from colofunc.api.function import Function, apply
from colofunc.core.errors import Error, check_count
from colofunc.core.mesh import check_axis
from colofunc.graph import trace
from colofunc.graph.microbatch import TimeAxis, mean_over_chunks
from colofunc.graph.transform import Plan, Stages, Transform
from colofunc.schedules.named import resolve
from colofunc.transforms.pipeline.cut import cut

Anything = TypeVar("Anything")


@dataclass(frozen=True)
class Pipeline(Transform):
    axis: str
    microbatches: int
    schedule: str
    per_microbatch: bool

    @property
    def time(self) -> TimeAxis:
        return TimeAxis("pipeline()", self.microbatches, self.per_microbatch)

    def wrap(self, fn: Function) -> Function:
        return mean_over_chunks(fn, self.time) if self.per_microbatch else fn

    def layout(self, plan: Plan) -> None:
        plan.add_time(self.time)

    def cut(self, plan: Plan) -> None:
        ranks = check_axis("pipeline()", plan.sizes, self.axis)
        for leaf in (*plan.params, *plan.batch):
            if leaf.used[self.axis] or leaf.moments[self.axis]:
                raise Error(
                    f"pipeline(): {leaf.path} is split over {self.axis!r}, which the stages need for themselves."
                )
        schedule = resolve(self.schedule, ranks, self.microbatches)
        plan.stages = Stages(self.axis, cut(plan, self.axis, schedule.placement), schedule)


def pipeline(
    fn: Function | None = None,
    *,
    axis: str = "pp",
    microbatches: int,
    schedule: str = "1f1b",
    per_microbatch: bool = False,
) -> Any:
    """The same function, cut into a stage for each rank of `axis`, each of which holds only its own params.

    >>> @pipeline(axis="pp", microbatches=8, schedule="1f1b")
    ... def loss(params, batch): ...

    The cuts balance the stages' costs. They fall among the function's `stage_boundary` marks, if it has any.
    `schedule` is "1f1b" or "gpipe". `per_microbatch` is as in `accumulate`.
    """
    check_count("pipeline()", "microbatches", microbatches)
    if schedule not in (names := ["gpipe", "1f1b"]):
        raise Error(f"pipeline(): there is no schedule {schedule!r}. Choose one of {names}.")
    return apply("pipeline()", Pipeline(axis, microbatches, schedule, per_microbatch), fn)


def stage_boundary(x: Anything) -> Anything:
    """Returns `x`, and marks this point of the function as a place where `pipeline` may cut it."""
    if tracer := trace.active():
        tracer.boundaries += 1
    return x
