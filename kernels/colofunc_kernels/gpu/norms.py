"""Both norms are one pair of kernels: an RMS norm has no `Mean`.

A row of up to `_BLOCK` features stays in registers and is read once. A wider one is read again in each pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import (
    as_rows,
    dense,
    lanes,
    load,
    own_rows,
    own_tile,
    row_sums,
    rows_from,
    tiling,
    with_stride,
)  # fmt: skip
from colofunc_kernels.launching import launch

_BLOCK = 8192


@triton.jit
def _total(X, x_stride, Residual, residual_stride, Y, rows, columns, inside):
    x = load(X + rows * x_stride + columns, inside)
    if Residual is not None:  # rounded, since the backward will see it so
        x = (x + load(Residual + rows * residual_stride + columns, inside)).to(Y.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _write(x, normal, Weight, Bias, Y, Total, rows, columns, live, width):
    if Weight is not None:
        normal *= load(Weight + columns, columns < width)
    if Bias is not None:
        normal += load(Bias + columns, columns < width)
    tl.store(Y + rows * width + columns, normal, live & (columns < width))
    if Total is not None:
        tl.store(Total + rows * width + columns, x, live & (columns < width))


@triton.jit
def _norm(
    X, x_stride, Residual, residual_stride, Weight, Bias, Y, Total, Mean, Rstd, count, width, eps,
    WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, first = own_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    live = rows < count
    x = _total(X, x_stride, Residual, residual_stride, Y, rows, first, live & (first < width))

    mean = tl.zeros((ROWS, 1), tl.float32)
    if Mean is not None:
        mean = row_sums(x)
        if WIDE:
            for start in range(BLOCK, width, BLOCK):
                inside = live & (start + first < width)
                mean += row_sums(_total(X, x_stride, Residual, residual_stride, Y, rows, start + first, inside))
        mean = tl.div_rn(mean, tl.full((ROWS, 1), width, tl.float32))
        tl.store(Mean + rows, mean, live)

    centred = tl.where(first < width, x - mean, 0.0)
    squares = row_sums(centred * centred)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            inside = live & (start + first < width)
            more = _total(X, x_stride, Residual, residual_stride, Y, rows, start + first, inside)
            squares += row_sums(tl.where(inside, (more - mean) * (more - mean), 0.0))
    rstd = tl.rsqrt(squares / width + eps)
    tl.store(Rstd + rows, rstd, live)

    _write(x, centred * rstd, Weight, Bias, Y, Total, rows, first, live, width)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            inside = live & (start + first < width)
            more = _total(X, x_stride, Residual, residual_stride, Y, rows, start + first, inside)
            _write(more, (more - mean) * rstd, Weight, Bias, Y, Total, rows, start + first, live, width)


@triton.jit
def _terms(Grad, grad_stride, X, x_stride, Weight, Mean, Rstd, rows, columns, count, width):
    """The gradient, the same times the weight, the normalised input, and `rstd`."""
    inside = (rows < count) & (columns < width)
    grad, x = load(Grad + rows * grad_stride + columns, inside), load(X + rows * x_stride + columns, inside)
    rstd, weighted = load(Rstd + rows, rows < count), grad
    if Mean is not None:
        x -= load(Mean + rows, rows < count)
    if Weight is not None:
        weighted = grad * load(Weight + columns, columns < width)
    return grad, weighted, x * rstd, rstd


@triton.jit
def _norm_dots(
    Grad, grad_stride, X, x_stride, Weight, Mean, Rstd, Dots, count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """The two sums along a row that its gradient needs, where the row is wider than a tile."""
    rows = own_rows(ROWS)
    along, plain = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        _, weighted, normal, _ = _terms(Grad, grad_stride, X, x_stride, Weight, Mean, Rstd, rows, columns, count, width)
        along += row_sums(weighted * normal)
        plain += row_sums(weighted)
    tl.store(Dots + 2 * rows, along, rows < count)
    tl.store(Dots + 2 * rows + 1, plain, rows < count)


@triton.jit
def _norm_gradient(
    Grad, grad_stride, X, x_stride, Weight, Mean, Rstd, Dots, Extra, extra_stride, Out, OfWeight, OfBias,
    count, width, lanes, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, columns = own_tile(width, BLOCK)
    of_weight, of_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(lane * ROWS, count, lanes * ROWS):
        rows = rows_from(first, ROWS)
        inside = (rows < count) & (columns < width)
        grad, weighted, normal, rstd = _terms(
            Grad, grad_stride, X, x_stride, Weight, Mean, Rstd, rows, columns, count, width
        )
        if Dots is None:
            along, plain = row_sums(weighted * normal), row_sums(weighted)
        else:
            along, plain = load(Dots + 2 * rows, rows < count), load(Dots + 2 * rows + 1, rows < count)
        if Mean is not None:
            weighted -= plain / width
        found = (weighted - normal * (along / width)) * rstd
        if Extra is not None:
            found += load(Extra + rows * extra_stride + columns, inside)
        tl.store(Out + rows * width + columns, found, inside)
        of_weight += grad * normal
        of_bias += grad
    if OfWeight is not None:
        tl.store(OfWeight + lane * width + columns, tl.sum(of_weight, 0)[None, :], columns < width)
    if OfBias is not None:
        tl.store(OfBias + lane * width + columns, tl.sum(of_bias, 0)[None, :], columns < width)


def _forward(x: Tensor, weight: Any, bias: Any, eps: float, residual: Any, centred: bool) -> tuple[Any, ...]:
    count, width = x.shape[:-1].numel(), x.shape[-1]
    y = x.new_empty(x.shape, dtype=x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    total = None if residual is None else torch.empty_like(y)
    rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    mean, tile = torch.empty_like(rstd) if centred else None, tiling(width, _BLOCK)
    inputs = *with_stride(x), *with_stride(residual), dense(weight), dense(bias)
    grid = (triton.cdiv(count, tile["ROWS"]),)
    launch(_norm, grid, *inputs, y, total, mean, rstd, count, width, float(eps), WIDE=width > _BLOCK, **tile)
    return y, mean, rstd, x if total is None else total


def _backward(grad: Tensor, total: Tensor, weight: Any, mean: Any, rstd: Tensor, extra: Any, affine: bool) -> Any:
    x, out, dots = as_rows(total), total.new_empty(total.shape), None
    (count, width), tile = x.shape, tiling(x.shape[1], _BLOCK)
    inputs = *with_stride(grad), x, x.stride(0), dense(weight), dense(mean), dense(rstd)
    if width > _BLOCK:
        dots, tile = x.new_empty((count, 2), dtype=torch.float32), tiling(width, _BLOCK // 4)
        launch(_norm_dots, (triton.cdiv(count, tile["ROWS"]),), *inputs, dots, count, width, **tile)
    shared, vectors = lanes(x, tile), (1 if mean is None else 2) * affine
    sums = x.new_empty((vectors, shared, width), dtype=torch.float32)
    outputs = [out, *sums, None, None][:3]
    grid = (shared * triton.cdiv(width, tile["BLOCK"]),)
    launch(_norm_gradient, grid, *inputs, dots, *with_stride(extra), *outputs, count, width, shared, **tile)
    return out, *(None if each is None else each.sum(0) for each in outputs[1:])


def layer_norm_forward(x: Tensor, weight: Any, bias: Any, eps: float, residual: Any = None) -> tuple[Any, ...]:
    return _forward(x, weight, bias, eps, residual, True)


def layer_norm_backward(
    grad: Tensor, total: Tensor, weight: Any, mean: Tensor, rstd: Tensor, grad_total: Any = None, *, affine: bool = True
) -> tuple[Any, ...]:
    return _backward(grad, total, weight, mean, rstd, grad_total, affine)


def rms_norm_forward(x: Tensor, weight: Any, eps: float, residual: Any = None) -> tuple[Any, ...]:
    y, _, rstd, total = _forward(x, weight, None, eps, residual, False)
    return y, rstd, total


def rms_norm_backward(
    grad: Tensor, total: Tensor, weight: Any, rstd: Tensor, grad_total: Any = None, *, affine: bool = True
) -> tuple[Any, ...]:
    return _backward(grad, total, weight, None, rstd, grad_total, affine)[:2]
