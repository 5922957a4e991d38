"""A forward gathers rows. So does its transpose, once the indices are sorted, and nothing needs atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import dense, grid, load, own_rows, own_tile, row_sums, rows_from, tiling, with_stride
from colofunc_kernels.launching import launch

_BLOCK = 2048


@triton.jit
def _named(X, stride, Indices, entries, live, asked, held, columns, width):
    """The rows that some entries of `Indices` name. A group has `asked` entries, and `held` rows of `X`."""
    indices = tl.load(Indices + entries, live, -1).to(tl.int64)
    inside = (indices >= 0) & (indices < held) & (columns < width)
    return load(X + (entries // asked * held + indices) * stride + columns, inside)


@triton.jit
def _gather(X, stride, Indices, Weights, Out, count, width, asked, held, k, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lane, columns = own_tile(width, BLOCK)
    rows, total = rows_from(lane * ROWS, ROWS), tl.zeros((ROWS, BLOCK), tl.float32)
    for choice in range(k):
        x = _named(X, stride, Indices, rows * k + choice, rows < count, asked, held, columns, width)
        if Weights is not None:
            x *= load(Weights + rows * k + choice, rows < count)
        total += x
    tl.store(Out + rows * width + columns, total, (rows < count) & (columns < width))


@triton.jit
def _spread(Grad, stride, Order, Starts, Weights, Out, count, width, k, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The entries that named a row are `Order[Starts[row]:Starts[row + 1]]`."""
    lane, columns = own_tile(width, BLOCK)
    rows, total = rows_from(lane * ROWS, ROWS), tl.zeros((ROWS, BLOCK), tl.float32)
    starts = tl.load(Starts + rows, rows < count, 0)
    askers = tl.load(Starts + rows + 1, rows < count, 0) - starts
    for turn in range(tl.max(askers)):
        entries = tl.load(Order + starts + turn, turn < askers, 0)
        grad = load(Grad + entries // k * stride + columns, (turn < askers) & (columns < width))
        if Weights is not None:
            grad *= load(Weights + entries, turn < askers)
        total += grad
    tl.store(Out + rows * width + columns, total, (rows < count) & (columns < width))


@triton.jit
def _weight_gradient(
    Grad, grad_stride, X, stride, Indices, Out, count, width, asked, held, k, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    entries, total = own_rows(ROWS), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        grad = load(Grad + entries // k * grad_stride + columns, (entries < count) & (columns < width))
        total += grad * _named(X, stride, Indices, entries, entries < count, asked, held, columns, width)
    tl.store(Out + entries, row_sums(total), entries < count)


def _gathered(x: Tensor, indices: Tensor, weights: Any) -> Tensor:
    (held, width), (tokens, k) = x.shape[-2:], indices.shape[-2:]
    out, count, tile = x.new_empty((*indices.shape[:-1], width)), indices.numel() // k, tiling(width, _BLOCK)
    args = *with_stride(x), indices.contiguous(), dense(weights), out, count, width, tokens * k, held, k
    launch(_gather, grid(count, width, tile), *args, **tile)
    return out


def _transposed(grad: Tensor, indices: Tensor, weights: Any, held: int, dtype: torch.dtype) -> Tensor:
    width, k, groups = grad.shape[-1], indices.shape[-1], indices.shape[:-2].numel()
    count, tile, indices = groups * held, tiling(width, _BLOCK), indices.reshape(groups, -1)
    rows = torch.arange(count + 1, device=grad.device)
    named = (indices + rows[:-1:held, None]).where((indices >= 0) & (indices < held), count)
    ordered, order = named.flatten().sort(stable=True)
    out = grad.new_empty((*grad.shape[:-2], held, width), dtype=dtype)
    args = *with_stride(grad), order, torch.searchsorted(ordered, rows), dense(weights), out, count, width, k
    launch(_spread, grid(count, width, tile), *args, **tile)
    return out


def dispatch_forward(x: Tensor, sources: Tensor) -> Tensor:
    return _gathered(x, sources[..., None], None)


def dispatch_backward(grad: Tensor, sources: Tensor, tokens: int) -> Tensor:
    return _transposed(grad, sources[..., None], None, tokens, grad.dtype)


def combine_forward(outputs: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return _gathered(outputs, slots, weights)


def combine_backward(grad: Tensor, outputs: Tensor, slots: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    (held, width), (tokens, k) = outputs.shape[-2:], slots.shape[-2:]
    out, tile = weights.new_empty(weights.shape), tiling(width, _BLOCK)
    args = *with_stride(grad), *with_stride(outputs), slots.contiguous(), out, out.numel(), width, tokens * k, held, k
    launch(_weight_gradient, (triton.cdiv(out.numel(), tile["ROWS"]),), *args, **tile)
    return _transposed(grad, slots, weights, held, outputs.dtype), out
