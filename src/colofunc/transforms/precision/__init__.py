"""`precision`: matmuls in a narrow dtype, on weights that are kept, and whose gradients are summed, in their own."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.api.function import Function, apply, opened
from colofunc.core.errors import Error
from colofunc.graph import trace
from colofunc.graph.transform import Transform
from colofunc.transforms.precision import fp8
from colofunc.transforms.precision.casting import Casting
from colofunc.transforms.precision.eager import with_scaled_backward
from colofunc.transforms.precision.scaling import DynamicScale, LossScale, resolve

__all__ = ["DynamicScale", "precision"]

_DTYPES = (torch.bfloat16, torch.float16, fp8.FORWARD, torch.float32, torch.float64)


@dataclass(frozen=True)
class Precision(Transform):
    compute: torch.dtype
    loss_scale: LossScale | None

    @property
    def portable(self) -> bool:  # type: ignore[override]
        return self.loss_scale is None

    def wrap(self, fn: Function) -> Function:
        return functools.partial(self._run, fn)

    def scaling(self) -> LossScale | None:
        return self.loss_scale

    def _run(self, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        cast = functools.partial(Casting(self.compute).run, fn)
        if self.loss_scale and not self.loss_scale.dynamic and not trace.active():
            return with_scaled_backward(cast, self.loss_scale.initial, args, kwargs)
        return cast(*args, **kwargs)


def precision(
    fn: Function | None = None, *, compute: torch.dtype, loss_scale: float | str | DynamicScale | None = None
) -> Any:
    """The function with its matmuls, convolutions and attention in `compute`, and its norms and sums in float32.

    >>> linear = precision(lambda w, x: x @ w, compute=torch.bfloat16)
    >>> linear(torch.ones(2, 2), torch.ones(2))
    tensor([2., 2.], dtype=torch.bfloat16)

    `compute` is bfloat16, float16, or `torch.float8_e4m3fn` for scaled fp8 in linear layers and bfloat16 elsewhere.
    It also goes on functions inside the loss, and the innermost wins: float32 exempts a block.

    `loss_scale` keeps small gradients from vanishing in float16: a number, "dynamic" or a `DynamicScale`. Gradients
    come back without it. `train_step` then skips a step that overflows on any rank, and reports "loss_scale" and
    "skipped" in its metrics.
    """
    if compute not in _DTYPES:
        raise Error(f"precision(): compute must be one of {', '.join(map(str, _DTYPES))}, not {compute!r}.")
    transform = Precision(compute, resolve(loss_scale))
    if fn is None:
        return functools.partial(precision, compute=compute, loss_scale=loss_scale)
    if any(isinstance(other, Precision) for other in opened("precision()", fn)[1]):
        raise Error("precision() is applied twice to one function. Keep one, or put the other on a part of it.")
    return apply("precision()", transform, fn)
