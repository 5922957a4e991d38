"""`zero`: the state of data parallelism, stored once and not on every rank."""

import os
from dataclasses import dataclass
from typing import Any

from colofunc.api.function import Function, apply
from colofunc.core.errors import Error
from colofunc.core.mesh import check_axis
from colofunc.core.stores import bytes_in, store_for
from colofunc.graph.transform import Offload, Plan, Transform


@dataclass(frozen=True)
class Zero(Transform):
    axis: str
    stage: int
    keep: str
    offload: Offload | None

    def order(self) -> tuple[str, ...]:
        return (*super().order(), str(-self.stage), self.axis)

    def storage(self, plan: Plan) -> None:
        if self.offload and plan.offload not in (None, self.offload):
            raise Error("zero(): two zeros offload in different ways. Give offload=, folder= and budget= to one.")
        plan.offload = self.offload or plan.offload
        if check_axis("zero()", plan.sizes, self.axis) == 1:
            return
        for leaf in plan.batch:
            if leaf.axes is None and leaf.value.shape:
                leaf.axes, leaf.by_default = {}, True
            if leaf.by_default:
                leaf.axes = {axis: 0 for axis in plan.sizes if axis == self.axis or axis in (leaf.axes or ())}
        if self.keep == "step":
            plan.gathered_once.add(self.axis)
        for leaf in plan.params:
            plan.store(leaf, self.axis, stage=self.stage)


def zero(
    fn: Function | None = None,
    *,
    axis: str = "dp",
    stage: int = 3,
    keep: str = "action",
    offload: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    budget: int | str | None = None,
) -> Any:
    """The same function, with its optimizer state (stage 1), gradients too (2) and params too (3) split over `axis`.

    >>> @zero(axis="dp", stage=3)
    ... def loss(params, batch): ...

    It splits the batch's first dim over `axis` as well, unless `shard` lays the batch out.

    `keep` says how long whole weights and gradients live. With "action", weights are gathered for each forward and
    backward pass, and each microbatch's gradients are reduced at once. With "step", each happens once a step: less
    traffic, and more memory.

    `offload="cpu"` keeps weights, moments and gradients on the host, and updates them there. "disk" streams them
    through files in `folder`. With a `budget` of bytes for the device, only what does not fit there is offloaded.
    """
    if isinstance(stage, bool) or stage not in (1, 2, 3):
        raise Error(f"zero(): stage must be 1, 2 or 3, not {stage!r}. Stage 0 is shard(batch=P({axis!r})).")
    if not isinstance(axis, str):
        raise Error(f"zero(): axis must be one axis's name, not {axis!r}. Stack one zero for each axis.")
    if keep not in ("action", "step"):
        raise Error(f"zero(): keep must be 'action' or 'step', not {keep!r}.")
    store, limit = store_for("zero()", offload, folder), bytes_in("zero()", budget)
    if limit is not None and store is None:
        raise Error("zero(): a budget needs a place for what does not fit. Pass offload='cpu' or offload='disk'.")
    return apply("zero()", Zero(axis, stage, keep, Offload(store, limit) if store else None), fn)
