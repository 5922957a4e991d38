"""Dropout between a bias and a residual. Its mask is hashed from a key, so the backward makes it again.

`key`, `number`, `shape` and `positions` name a piece of a draw (see `hashing`); by default, `shape` is the input's.
`keep` is `1 - p`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from colofunc_kernels import hashing
from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import check_floats, check_shapes, column_sums, describe, differentiable, filled, wide
from colofunc_kernels.hashing import Positions


def _piece(make: Maker) -> tuple[Any, ...]:
    return make.integers(2**62), 3, (9, 130), (make.integers(9, 5), None)


def scale_of(keep: float) -> float:
    return 1 / keep if keep else 0.0


@kernel("dropout", lambda run, make: run(0.7, *_piece(make)))
def dropout_mask(keep: float, key: Tensor, number: int, shape: Sequence[int], positions: Positions = ()) -> Tensor:
    """True with the probability `keep`."""
    out = key.new_ones(hashing.piece_shape(shape, positions), dtype=torch.bool)
    for part, bits in hashing.blocks(key, number, shape, positions, out) if keep < 1 else ():
        part.copy_(bits < hashing.threshold(keep))
    return out


@kernel("dropout", lambda run, make: run(make(5, 130), make(130), make(5, 130), 0.7, *_piece(make)), filled)
def bias_dropout_add_forward(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    keep: float,
    key: Tensor,
    number: int,
    shape: Sequence[int] | None = None,
    positions: Positions = (),
) -> Tensor:
    """In the dtype of `x + residual`."""
    kept = dropout_mask.torch(keep, key, number, shape or x.shape, positions)
    y = (wide(x) if bias is None else wide(x) + bias) * kept * scale_of(keep)
    return y.to(x.dtype) if residual is None else (y + residual).to(torch.promote_types(x.dtype, residual.dtype))


@kernel("dropout", lambda run, make: run(make(5, 130), 0.7, *_piece(make)), filled)
def bias_dropout_add_backward(
    grad: Tensor,
    keep: float,
    key: Tensor,
    number: int,
    shape: Sequence[int] | None = None,
    positions: Positions = (),
    *,
    biased: bool = True,
) -> tuple[Tensor, Any]:
    """The gradients of `x` and, if `biased`, of the bias, in float32 at least. The residual's is `grad`."""
    found = wide(grad) * dropout_mask.torch(keep, key, number, shape or grad.shape, positions) * scale_of(keep)
    return found.to(grad.dtype), column_sums(found) if biased else None


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float, *, key: Tensor | int, number: int = 0
) -> Tensor:
    """`F.dropout(x + bias, p) + residual`, with a mask that depends only on `key`, `number` and the shape.

    >>> bias_dropout_add(torch.ones(6), torch.ones(6), torch.ones(6), 0.5, key=7).unique()
    tensor([1., 5.])

    `key` is an int or a 0-d int64 tensor. Give each step its own key, and each dropout in a step its own `number`.
    """
    check_floats("bias_dropout_add", "x", x)
    check_shapes("bias_dropout_add", x.shape[-1:], bias=bias)
    check_shapes("bias_dropout_add", x.shape, residual=residual)
    if not 0 <= p <= 1:
        raise ValueError(f"bias_dropout_add(): p must be from 0 to 1, not {p!r}.")
    if not isinstance(number, int) or not 0 <= number < 2**31:
        raise ValueError(f"bias_dropout_add(): number must be an int from 0 to 2**31 - 1, not {number!r}.")
    if isinstance(key, int) and -(2**63) <= key < 2**63:
        key = torch.full((), key, dtype=torch.int64, device=x.device)
    if not isinstance(key, Tensor) or key.dim() or key.dtype != torch.int64:
        raise ValueError(f"bias_dropout_add(): key must be an int64, or a 0-d tensor of one, not {describe(key)}.")
    keep, key, biased = 1.0 - p, key.to(x.device), bias is not None and bias.requires_grad
    if not bias_dropout_add_forward.chosen(x, bias, residual, keep, key, number):
        return bias_dropout_add_forward.torch(x, bias, residual, keep, key, number)
    return differentiable(
        lambda *inputs: (bias_dropout_add_forward.triton(*inputs, keep, key, number), [key]),
        lambda grad, key: (*bias_dropout_add_backward(grad, keep, key, number, biased=biased), grad),
        x,
        bias,
        residual,
    )
