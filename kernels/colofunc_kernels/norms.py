"""Layer and RMS norms over the last dim, with the addition of a residual before them.

As in ATen, `mean` and `rstd` are `[..., 1]`. They, and the gradients of weights and biases, are float32 at least.
"""

from typing import Any

import torch
from torch import Tensor

from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import check_floats, check_shapes, column_sums, differentiable, filled, wide


def _input_gradient(grad: Tensor, normal: Tensor, weight: Tensor | None, rstd: Tensor, centred: bool) -> Tensor:
    grad = wide(grad) if weight is None else wide(grad) * weight
    found = grad - normal * (grad * normal).mean(-1, keepdim=True)
    return (found - grad.mean(-1, keepdim=True) if centred else found) * rstd


@kernel("norms", lambda run, make: run(make(5, 130), make(130), make(130), 1e-5, make(5, 130)), filled)
def layer_norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(y, mean, rstd, total)`, where `total` is `x + residual`, or `x`, and `y` is its norm, in its dtype."""
    total = x if residual is None else x + residual
    inputs = wide(total)
    weight, bias = (each if each is None else each.to(inputs.dtype) for each in (weight, bias))
    y, mean, rstd = torch.native_layer_norm(inputs, x.shape[-1:], weight, bias, eps)
    return y.to(total.dtype), mean, rstd, total


def _statistic(make: Maker) -> Tensor:
    return make(5, 1, dtype=torch.float32)


@kernel(
    "norms", lambda run, make: run(make(5, 130), make(5, 130), make(130), _statistic(make), _statistic(make)), filled
)
def layer_norm_backward(
    grad: Tensor,
    total: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    grad_total: Tensor | None = None,
    *,
    affine: bool = True,
) -> tuple[Tensor, Any, Any]:
    """The gradients of `total` (with `grad_total` added), the weight and the bias; the last two only if `affine`."""
    normal = (wide(total) - mean) * rstd
    found = _input_gradient(grad, normal, weight, rstd, True)
    found = (found if grad_total is None else found + grad_total).to(total.dtype)
    return (found, column_sums(grad * normal), column_sums(grad)) if affine else (found, None, None)


@kernel("norms", lambda run, make: run(make(5, 130), make(130), 1e-5, make(5, 130)), filled)
def rms_norm_forward(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`(y, rstd, total)`, where `total` is `x + residual`, or `x`, and `y` is its norm, in its dtype."""
    total = x if residual is None else x + residual
    inputs = wide(total)
    rstd = (inputs.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (inputs * rstd if weight is None else inputs * rstd * weight).to(total.dtype), rstd, total


@kernel("norms", lambda run, make: run(make(5, 130), make(5, 130), make(130), _statistic(make)), filled)
def rms_norm_backward(
    grad: Tensor,
    total: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    grad_total: Tensor | None = None,
    *,
    affine: bool = True,
) -> tuple[Tensor, Any]:
    """The gradients of `total` (with `grad_total` added) and, if `affine`, of the weight."""
    normal = wide(total) * rstd
    found = _input_gradient(grad, normal, weight, rstd, False)
    found = (found if grad_total is None else found + grad_total).to(total.dtype)
    return found, column_sums(grad * normal) if affine else None


def _check(caller: str, x: Tensor, eps: float, residual: Tensor | None, **vectors: Tensor | None) -> None:
    check_floats(caller, "x", x)
    check_shapes(caller, x.shape[-1:], **vectors)
    check_shapes(caller, x.shape, residual=residual)
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ValueError(f"{caller}(): eps must be a number that is not negative, such as 1e-5, not {eps!r}.")


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """`F.layer_norm` over the last dim. With a `residual`, the pair `layer_norm(x + residual), x + residual`.

    >>> layer_norm(torch.tensor([1.0, 5.0]), torch.ones(2), torch.zeros(2), 0.0)
    tensor([-1.,  1.])
    """
    _check("layer_norm", x, eps, residual, weight=weight, bias=bias)
    affine = any(each is not None and each.requires_grad for each in (weight, bias))

    def forward(*_: Any) -> Any:
        y, mean, rstd, total = layer_norm_forward(x, weight, bias, eps, residual)
        return y if residual is None else (y, total), (total, weight, mean, rstd)

    def backward(grad: Tensor, *rest: Any) -> Any:
        grads = layer_norm_backward(grad, *rest[-4:], *rest[:-4], affine=affine)
        return *grads, grads[0]

    if not layer_norm_forward.chosen(x, weight, bias, eps, residual):
        return forward()[0]
    return differentiable(forward, backward, x, weight, bias, residual)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None) -> Any:
    """`F.rms_norm` over the last dim. With a `residual`, the pair `rms_norm(x + residual), x + residual`.

    >>> rms_norm(torch.tensor([-5.0, 3.0]), torch.ones(2), 0.0, residual=torch.ones(2))
    (tensor([-1.,  1.]), tensor([-4.,  4.]))
    """
    _check("rms_norm", x, eps, residual, weight=weight)
    affine = weight is not None and weight.requires_grad

    def forward(*_: Any) -> Any:
        y, rstd, total = rms_norm_forward(x, weight, eps, residual)
        return y if residual is None else (y, total), (total, weight, rstd)

    def backward(grad: Tensor, *rest: Any) -> Any:
        grads = rms_norm_backward(grad, *rest[-3:], *rest[:-3], affine=affine)
        return *grads, grads[0]

    if not rms_norm_forward.chosen(x, weight, eps, residual):
        return forward()[0]
    return differentiable(forward, backward, x, weight, residual)
