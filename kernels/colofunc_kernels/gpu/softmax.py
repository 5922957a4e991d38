"""As in the norms, a row's first tile stays in registers, and the others are read twice."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import by_head, head_offsets, load, merged, own_rows, row_sums, tiling, with_stride
from colofunc_kernels.launching import launch

_BLOCK = 8192


@triton.jit
def _scores(X, Mask, mask_rows, mask_stride, columns, live, ends, width, scale):
    read = live & (columns < tl.minimum((ends + 15) // 16 * 16, width))  # a ragged end would be read one by one
    x, seen = load(X + columns, read) * scale, live & (columns < ends)
    if Mask is not None:
        mask = tl.load(Mask + mask_rows + columns.to(tl.int64) * mask_stride, read, 0)
        if Mask.dtype.element_ty == tl.uint8:
            seen &= mask != 0
        else:
            x += mask.to(tl.float32)
    return tl.where(seen, x, float("-inf"))


@triton.jit
def _softmax(
    X, x_stride, Mask, mask0, mask1, mask2, mask_stride, Out, count, heads, length, width, scale, blind,
    CAUSAL: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, first = own_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    live, mask_rows = rows < count, head_offsets(rows, heads, length, mask0, mask1, mask2)
    ends = width
    if CAUSAL:
        ends = tl.minimum(rows % length + 1, width)
    X += rows * x_stride
    Out += rows * width
    x = _scores(X, Mask, mask_rows, mask_stride, first, live, ends, width, scale)
    top, total = merged(tl.full((ROWS, 1), float("-inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32), x)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            more = _scores(X, Mask, mask_rows, mask_stride, start + first, live, ends, width, scale)
            top, total = merged(top, total, more)
    shift, factor = tl.where(top == float("-inf"), 0.0, top), tl.where(total == 0, blind, 1 / total)
    tl.store(Out + first, tl.exp(x - shift) * factor, live & (first < width))
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            more = _scores(X, Mask, mask_rows, mask_stride, start + first, live, ends, width, scale)
            tl.store(Out + start + first, tl.exp(more - shift) * factor, live & (start + first < width))


@triton.jit
def _softmax_gradient(
    Grad, grad_stride, Y, y_stride, Out, count, width, scale,
    WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, first = own_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    live = rows < count
    Grad += rows * grad_stride + first
    Y += rows * y_stride + first
    Out += rows * width + first
    grad, y = load(Grad, live & (first < width)), load(Y, live & (first < width))
    along = row_sums(grad * y)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            inside = live & (start + first < width)
            along += row_sums(load(Grad + start, inside) * load(Y + start, inside))
        for start in range(BLOCK, width, BLOCK):
            inside = live & (start + first < width)
            tl.store(Out + start, load(Y + start, inside) * (load(Grad + start, inside) - along) * scale, inside)
    tl.store(Out, y * (grad - along) * scale, live & (first < width))


def masked_softmax_forward(
    x: Tensor, mask: Any = None, scale: float = 1.0, causal: bool = False, *, safe: bool = True
) -> Tensor:
    count, width, out, tile = x.shape[:-1].numel(), x.shape[-1], x.new_empty(x.shape), tiling(x.shape[-1], _BLOCK)
    if mask is not None:
        mask = by_head((mask.view(torch.uint8) if mask.dtype == torch.bool else mask).expand(x.shape), x.shape[:-1])
    inputs = *with_stride(x), mask, *((0, 0, 0, 0) if mask is None else mask.stride())
    sizes, grid = (count, *(1, 1, *x.shape)[-3:]), (triton.cdiv(count, tile["ROWS"]),)
    numbers = float(scale), 0.0 if safe else torch.nan
    launch(_softmax, grid, *inputs, out, *sizes, *numbers, CAUSAL=bool(causal), WIDE=width > _BLOCK, **tile)
    return out


def masked_softmax_backward(grad: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    count, width, out, tile = y.shape[:-1].numel(), y.shape[-1], y.new_empty(y.shape), tiling(y.shape[-1], _BLOCK)
    args = *with_stride(grad), *with_stride(y), out, count, width, float(scale)
    launch(_softmax_gradient, (triton.cdiv(count, tile["ROWS"]),), *args, WIDE=width > _BLOCK, **tile)
    return out
