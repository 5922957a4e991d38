"""Rotary positions. Features `i` and `i + d/2` are a pair.

`cos` and `sin` broadcast against `x`. Their last dim has an entry a pair or, as in Hugging Face, a feature.
"""

import torch
from torch import Tensor

from colofunc_kernels.choice import kernel
from colofunc_kernels.common import check_broadcasts, check_floats, describe, differentiable, filled, needs_grad, wide


def _halves(x: Tensor, *others: Tensor) -> list[Tensor]:
    half = x.shape[-1] // 2
    return [part for each in (wide(x), *others) for part in (each[..., :half], each[..., each.shape[-1] - half :])]


@kernel("rotary", lambda run, make: run(make(2, 3, 5, 12), make(5, 6), make(5, 6)), filled)
def rope_forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """In the dtype of `x`."""
    first, second, cos1, cos2, sin1, sin2 = _halves(x, cos, sin)
    return torch.cat([first * cos1 - second * sin1, second * cos2 + first * sin2], -1).to(x.dtype)


@kernel("rotary", rope_forward.example, filled)
def rope_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradient of `x`."""
    first, second, cos1, cos2, sin1, sin2 = _halves(grad, cos, sin)
    return torch.cat([first * cos1 + second * sin2, second * cos2 - first * sin1], -1).to(grad.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns features `i` and `i + d/2` of `x: [..., d]` by the angles of `cos` and `sin: [..., d/2 or d]`.

    >>> rope(torch.tensor([1.0, 2.0]), cos=torch.zeros(1), sin=torch.ones(1))
    tensor([-2.,  1.])
    """
    for name, each in {"x": x, "cos": cos, "sin": sin}.items():
        check_floats("rope", name, each)
    if x.shape[-1] % 2:
        raise ValueError(f"rope(): features turn in pairs, but {describe(x)} has an odd number of them.")
    if cos.shape != sin.shape or cos.shape[-1] not in (x.shape[-1] // 2, x.shape[-1]):
        raise ValueError(
            f"rope(): cos and sin must have one shape, which ends in {x.shape[-1] // 2} or {x.shape[-1]}, "
            f"but they are {describe(cos)} and {describe(sin)}."
        )
    check_broadcasts("rope", (*x.shape[:-1], cos.shape[-1]), cos=cos)
    if needs_grad(cos, sin) or not rope_forward.chosen(x, cos, sin):
        return rope_forward.torch(x, cos, sin)
    return differentiable(
        lambda x: (rope_forward.triton(x, cos, sin), (cos, sin)), lambda *saved: [rope_backward(*saved)], x
    )
