"""`hashing`, bit for bit. One kernel makes the mask, and drops the input or its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels import hashing
from colofunc_kernels.dropout import scale_of
from colofunc_kernels.gpu.rows import as_rows, dense, grid, lanes, load, own_tile, rows_from, tiling, with_stride
from colofunc_kernels.launching import launch

_BLOCK = 1024


@triton.jit
def _scramble64(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _scramble32(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _hashes(Positions, indices, end, key):
    if Positions is not None:
        indices = tl.load(Positions + indices, indices < end, 0)
    return _scramble32(indices.to(tl.uint32) + key.to(tl.uint32))


@triton.jit(do_not_specialize=["number", "threshold"])
def _dropout(
    Key, number, threshold, Rows, Columns, X, x_stride, Bias, Residual, residual_stride, Out, Sums, scale,
    count, width, lanes, ALL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, columns = own_tile(width, BLOCK)
    key = _scramble64(_scramble64(tl.load(Key).to(tl.uint64) + 0x9E3779B97F4A7C15) + number.to(tl.uint64))
    of_columns, sums = _hashes(Columns, columns, width, key >> 32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(lane * ROWS, count, lanes * ROWS):
        rows = rows_from(first, ROWS)
        inside = (rows < count) & (columns < width)
        bits = _scramble32(_hashes(Rows, rows, count, key) ^ of_columns).to(tl.int32, bitcast=True)
        y = tl.where((bits < threshold) | ALL, 1.0, 0.0)
        if X is not None:
            x = load(X + rows * x_stride + columns, inside)
            if Bias is not None:
                x += load(Bias + columns, columns < width)
            y = x * y * scale
            sums += y
        if Residual is not None:
            y += load(Residual + rows * residual_stride + columns, inside)
        tl.store(Out + rows * width + columns, y, inside)
    if Sums is not None:
        tl.store(Sums + lane * width + columns, tl.sum(sums, 0)[None, :], columns < width)


def _run(out: Tensor, inputs: tuple[Any, Any, Any], summed: bool, keep: float, key: Tensor, *piece: Any) -> Any:
    """Fills `out`, and gives the sums of its columns if `summed`."""
    (number, shape, positions), (x, bias, residual) = piece, inputs
    indices = [
        hashing.flat_indices(key, shape[dims], positions[dims]) if any(p is not None for p in positions[dims]) else None
        for dims in (slice(-1), slice(-1, None))
    ]
    out = as_rows(torch.atleast_1d(out))
    (count, width), tile = out.shape, tiling(out.shape[1], _BLOCK)
    shared = lanes(out, tile)  # few programs, so that each hashes its columns once for many rows
    sums = out.new_empty((shared, width), dtype=torch.float32) if summed else None
    draw = key, number, hashing.threshold(keep), *indices
    args = *with_stride(x), dense(bias), *with_stride(residual), out, sums, scale_of(keep), count, width, shared
    launch(_dropout, grid(shared * tile["ROWS"], width, tile), *draw, *args, ALL=keep >= 1, **tile)
    return None if sums is None else sums.sum(0)


def dropout_mask(keep: float, key: Tensor, number: int, shape: Sequence[int], positions: Any = ()) -> Tensor:
    out = key.new_empty(hashing.piece_shape(shape, positions), dtype=torch.uint8)
    if out.numel():
        _run(out, (None, None, None), False, keep, key, number, shape, positions)
    return out.view(torch.bool)


def bias_dropout_add_forward(
    x: Tensor, bias: Any, residual: Any, keep: float, key: Tensor, number: int, shape: Any = None, positions: Any = ()
) -> Tensor:
    out = x.new_empty(x.shape, dtype=x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    _run(out, (x, bias, residual), False, keep, key, number, shape or x.shape, positions)
    return out


def bias_dropout_add_backward(
    grad: Tensor, keep: float, key: Tensor, number: int, shape: Any = None, positions: Any = (), *, biased: bool = True
) -> tuple[Tensor, Any]:
    out = grad.new_empty(grad.shape)
    return out, _run(out, (grad, None, None), biased, keep, key, number, shape or grad.shape, positions)
