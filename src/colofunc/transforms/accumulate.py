"""`accumulate`: the batch in several passes, with the gradient of one."""

from dataclasses import dataclass
from typing import Any

from colofunc.api.function import Function, apply
from colofunc.core.errors import check_count
from colofunc.graph.microbatch import TimeAxis, mean_over_chunks
from colofunc.graph.transform import Plan, Transform


@dataclass(frozen=True)
class Accumulate(Transform):
    microbatches: int
    per_microbatch: bool

    @property
    def time(self) -> TimeAxis:
        return TimeAxis("accumulate()", self.microbatches, self.per_microbatch)

    def wrap(self, fn: Function) -> Function:
        return mean_over_chunks(fn, self.time) if self.per_microbatch else fn

    def layout(self, plan: Plan) -> None:
        plan.add_time(self.time)


def accumulate(fn: Function | None = None, *, microbatches: int, per_microbatch: bool = False) -> Any:
    """The same function, computed on one microbatch of the batch's rows at a time.

    >>> @accumulate(microbatches=4)
    ... def loss(params, batch): ...

    A masked mean stays exact. A function that couples samples is refused, unless `per_microbatch` asks for the mean
    of the losses of equal, contiguous chunks.
    """
    check_count("accumulate()", "microbatches", microbatches)
    return apply("accumulate()", Accumulate(microbatches, per_microbatch), fn)
