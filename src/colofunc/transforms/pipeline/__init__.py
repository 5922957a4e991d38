"""`pipeline`: the function cut into stages, through which microbatches flow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from colofunc.api.function import Function, apply
from colofunc.core.errors import Error, check_count
from colofunc.core.mesh import check_axis
from colofunc.graph import trace
from colofunc.graph.microbatch import TimeAxis, mean_over_chunks
from colofunc.graph.transform import Plan, Stages, Transform
from colofunc.schedules.named import ScheduleLike, resolve, validate
from colofunc.transforms.pipeline.cut import costs_of, cut

Anything = TypeVar("Anything")


@dataclass(frozen=True)
class Pipeline(Transform):
    axis: str
    microbatches: int
    schedule: ScheduleLike
    chunks: int | None
    per_microbatch: bool
    cuts: tuple[str, ...] | None = None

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
        placement = resolve(self.schedule, ranks, self.microbatches, self.chunks).placement
        stages = cut(plan, self.axis, placement, self.cuts)
        costs = costs_of(plan, stages, len(placement))
        plan.stages = Stages(
            self.axis, stages, resolve(self.schedule, ranks, self.microbatches, self.chunks, costs), costs
        )


def pipeline(
    fn: Function | None = None,
    *,
    axis: str = "pp",
    microbatches: int,
    schedule: ScheduleLike = "1f1b",
    chunks: int | None = None,
    cuts: Sequence[str] | None = None,
    per_microbatch: bool = False,
) -> Any:
    """The same function, cut into stages over the ranks of `axis`, each of which holds only its stages' params.

    >>> @pipeline(axis="pp", microbatches=8, schedule="1f1b")
    ... def loss(params, batch): ...

    The cuts balance the stages' costs. They fall among the function's `stage_boundary` marks, if it has any.
    `cuts` places them by hand: `["layers/6/*"]` starts the second stage where a param that matches is first read.

    `schedule` is a name from `cf.schedules`, a `Schedule`, or a function that builds one. `chunks` is the number of
    stages on each rank, for the schedules that leave it open. `per_microbatch` is as in `accumulate`.
    """
    check_count("pipeline()", "microbatches", microbatches)
    check_count("pipeline()", "chunks", 1 if chunks is None else chunks)
    validate(schedule)
    if cuts is not None and not (isinstance(cuts, list | tuple) and all(isinstance(each, str) for each in cuts)):
        raise Error(f"pipeline(): cuts is a list of patterns for params' paths, such as ['layers/6/*'], not {cuts!r}.")
    given = None if cuts is None else tuple(cuts)
    return apply("pipeline()", Pipeline(axis, microbatches, schedule, chunks, per_microbatch, given), fn)


def stage_boundary(x: Anything) -> Anything:
    """Returns `x`, and marks this point of the function as a place where `pipeline` may cut it."""
    if tracer := trace.active():
        tracer.boundaries += 1
    return x
