"""Fills, copies, and ops that are others under another name."""

import functools
from typing import Any

import torch

from colofunc.graph import ops, random, trace
from colofunc.graph.decompose.registry import defines

Tensor = torch.Tensor


def _filled(fill: Any, follows: bool, out: Tensor, /, **named: Any) -> Tensor:
    """In a loss, `ones_like(x)` must not wait for `x`, which may be a sum over microbatches still to come."""
    tracer, fill = trace.current(), named.get(fill, fill)
    if isinstance(fill, Tensor):
        return fill
    result = tracer.tensor(tracer.builder.full(tuple(out.shape), fill, out.dtype))
    if follows and tracer.role == "update":
        return tracer.apply(ops.FULL_LIKE, named["self"], fill, dtype=out.dtype, out=result)
    return result


for _fill, _plain, _like in [
    (0, "empty empty_strided empty_permuted new_empty new_empty_strided", "empty_like"),
    (0, "zeros new_zeros _efficientzerotensor", "zeros_like zero zero_"),
    (1, "ones new_ones", "ones_like"),
    ("fill_value", "full new_full", "full_like"),
    ("value", "", "fill fill_"),
    ("s", "scalar_tensor", ""),
]:
    defines(_plain)(functools.partial(_filled, _fill, False))
    defines(_like)(functools.partial(_filled, _fill, True))

defines("_to_copy lift_fresh_copy _unsafe_view")(
    lambda out, self, **_: self.reshape(out.shape) if isinstance(self, Tensor) else out.new_full((), self)
)
defines("copy copy_")(lambda out, src, **_: src)
defines("dist")(lambda out, self, other, p: torch.linalg.vector_norm(self - other, p))
defines("max")(lambda out, self, **named: NotImplemented if named else self.amax())
defines("min")(lambda out, self, **named: NotImplemented if named else self.amin())
defines("stack")(lambda out, tensors, dim: torch.cat([x.unsqueeze(dim) for x in tensors], dim))


@defines("cat")
def _cat(out: Tensor, tensors: list[Tensor], dim: int) -> Any:
    kept = [x for x in tensors if x.numel()]
    return kept[0] if len(kept) == 1 else NotImplemented if len(kept) == len(tensors) else torch.cat(kept, dim)


@defines("lt")
def _less(out: Tensor, self: Tensor, other: Any) -> Any:
    """Many models branch on `torch.rand(()) < rate` to skip a layer, with a rate of zero."""
    draw = trace.current().value(self).made_by(random.DRAW)
    never = draw is not None and draw.args[3] == "uniform" and not isinstance(other, Tensor) and other <= 0
    return None if never else NotImplemented
