"""`shard`: the layouts in which a function uses its params and its batch."""

from dataclasses import dataclass
from typing import Any

import torch

from colofunc.api.function import Function, apply
from colofunc.core.errors import Error
from colofunc.core.spec import Specs, assign, check_specs
from colofunc.graph.transform import Plan, Transform


@dataclass(frozen=True, eq=False)
class Shard(Transform):
    params: Specs | None
    batch: Specs | None
    attention: str | None

    def layout(self, plan: Plan) -> None:
        if self.attention and plan.attention not in (None, self.attention):
            raise Error("shard(): one shard asks for ring attention, and another for ulysses. Choose one.")
        plan.attention = self.attention or plan.attention
        for specs, leaves in ((self.params, plan.params), (self.batch, plan.batch)):
            if specs is not None and leaves:
                shown = [torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") for leaf in leaves]
                found = assign("shard()", specs, [leaf.path for leaf in leaves], shown, plan.sizes)
                for leaf, axes in zip(leaves, found):
                    plan.merge("shard()", leaf, axes)


def shard(
    fn: Function | None = None, *, params: Specs | None = None, batch: Specs | None = None, attention: str | None = None
) -> Any:
    """The same function, computed on split params and a split batch.

    >>> from colofunc import P
    >>> @shard(params={"*/up": P(None, "tp"), "*/down": P("tp")}, batch=P("dp"))
    ... def loss(params, batch): ...

    Each option is one P for all leaves, a dict from globs to P (the first match wins, and other leaves are
    replicated), or a function `(path, leaf) -> P`. Stacked shards merge.

    `attention` says how attention runs on a split sequence: "ring" (the default) passes keys and values around, and
    "ulysses" trades the split of the sequence for one of the heads.
    """
    if attention not in (None, "ring", "ulysses"):
        raise Error(f"shard(): attention must be 'ring' or 'ulysses', not {attention!r}.")
    if params is None and batch is None and attention is None:
        raise Error("shard(): give params=, batch= or both. shard(batch=P('dp')) is data parallelism.")
    for specs in (params, batch):
        if specs is not None:
            check_specs("shard()", specs)
    return apply("shard()", Shard(params, batch, attention), fn)
