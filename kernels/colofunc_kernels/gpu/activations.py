from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import as_rows, dense, grid, lanes, load, own_tile, rows_from, tiling, with_stride
from colofunc_kernels.launching import launch

_BLOCK = 1024


@triton.jit
def _share(x, TANH: tl.constexpr):
    """`gelu(x) / x`, and its derivative."""
    if TANH:  # (1 + tanh(z)) / 2 is sigmoid(2z)
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return share, slope


@triton.jit
def _gelu(X, x_stride, Bias, Out, count, width, TANH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lane, columns = own_tile(width, BLOCK)
    rows = rows_from(lane * ROWS, ROWS)
    inside = (rows < count) & (columns < width)
    x = load(X + rows * x_stride + columns, inside)
    if Bias is not None:
        x += load(Bias + columns, columns < width)
    share, _ = _share(x, TANH)
    tl.store(Out + rows * width + columns, x * share, inside)


@triton.jit
def _gelu_gradient(
    Grad, grad_stride, X, x_stride, Bias, Out, OfBias, count, width, lanes,
    TANH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, columns = own_tile(width, BLOCK)
    of_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(lane * ROWS, count, lanes * ROWS):
        rows = rows_from(first, ROWS)
        inside = (rows < count) & (columns < width)
        x = load(X + rows * x_stride + columns, inside)
        if Bias is not None:
            x += load(Bias + columns, columns < width)
        share, slope = _share(x, TANH)
        found = load(Grad + rows * grad_stride + columns, inside) * (share + x * slope)
        tl.store(Out + rows * width + columns, found, inside)
        of_bias += found
    if OfBias is not None:
        tl.store(OfBias + lane * width + columns, tl.sum(of_bias, 0)[None, :], columns < width)


@triton.jit
def _swiglu(Gate, gate_stride, Up, up_stride, Out, count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lane, columns = own_tile(width, BLOCK)
    rows = rows_from(lane * ROWS, ROWS)
    inside = (rows < count) & (columns < width)
    gate, up = load(Gate + rows * gate_stride + columns, inside), load(Up + rows * up_stride + columns, inside)
    tl.store(Out + rows * width + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _swiglu_gradient(
    Grad, grad_stride, Gate, gate_stride, Up, up_stride, OfGate, OfUp, count, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, columns = own_tile(width, BLOCK)
    rows = rows_from(lane * ROWS, ROWS)
    inside = (rows < count) & (columns < width)
    gate, up = load(Gate + rows * gate_stride + columns, inside), load(Up + rows * up_stride + columns, inside)
    share = tl.sigmoid(gate)
    grad = load(Grad + rows * grad_stride + columns, inside) * share
    tl.store(OfGate + rows * width + columns, grad * up * (1 + gate * (1 - share)), inside)
    tl.store(OfUp + rows * width + columns, grad * gate, inside)


def _over_tiles(kernel: Any, like: Tensor, *args: Any, **options: Any) -> None:
    size, tile = (like.shape[:-1].numel(), like.shape[-1]), tiling(like.shape[-1], _BLOCK)
    launch(kernel, grid(*size, tile), *args, *size, **options, **tile)


def bias_gelu_forward(x: Tensor, bias: Any, approximate: str = "none") -> Tensor:
    _over_tiles(_gelu, x, *with_stride(x), dense(bias), out := x.new_empty(x.shape), TANH=approximate == "tanh")
    return out


def bias_gelu_backward(grad: Tensor, x: Tensor, bias: Any, approximate: str = "none") -> tuple[Tensor, Any]:
    rows, out, tile = as_rows(x), x.new_empty(x.shape), tiling(x.shape[-1], _BLOCK)
    shared = lanes(rows, tile)
    sums = None if bias is None else x.new_empty((shared, x.shape[-1]), dtype=torch.float32)
    args = *with_stride(grad), *with_stride(rows), dense(bias), out, sums, *rows.shape, shared
    launch(_gelu_gradient, grid(shared * tile["ROWS"], x.shape[-1], tile), *args, TANH=approximate == "tanh", **tile)
    return out, None if sums is None else sums.sum(0)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))
    _over_tiles(_swiglu, gate, *with_stride(gate), *with_stride(up), out)
    return out


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _over_tiles(_swiglu_gradient, gate, *with_stride(grad), *with_stride(gate), *with_stride(up), *grads)
    return grads
