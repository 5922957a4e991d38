"""fp8 is rounded with integer ops, to torch's bits: Triton has no e4m3 type before sm_89."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import load, own_rows, tiling
from colofunc_kernels.launching import launch
from colofunc_kernels.quantize import NEGLIGIBLE

_BYTES = 512  # packed by one program


@triton.jit
def _magnitude(x):
    """The bits of `abs(x)`. They are ordered as the numbers are, with NaN on top."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _fp8_codes(x, DIGITS: tl.constexpr, BIAS: tl.constexpr):
    """To the nearest, and ties to even, in a format with that many bits after the point and that exponent bias."""
    bits = _magnitude(x)
    rounded = (bits + (bits >> (23 - DIGITS) & 1) + ((1 << (22 - DIGITS)) - 1)) >> (23 - DIGITS)
    # Adding a number whose last place is the format's least step rounds a subnormal.
    anchor = tl.full(x.shape, (151 - BIAS - DIGITS) << 23, tl.int32)
    subnormal = _magnitude(bits.to(tl.float32, bitcast=True) + anchor.to(tl.float32, bitcast=True)) - anchor
    codes = tl.where(bits < ((128 - BIAS) << 23), subnormal, rounded - ((127 - BIAS) << DIGITS))
    return tl.where(bits > 0x7F800000, 0x7F, codes) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)


@triton.jit
def _fp8(
    X, row_stride, column_stride, Codes, Factors, count, width, largest, negligible,
    DIGITS: tl.constexpr, BIAS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, top = own_rows(ROWS), tl.zeros((ROWS, BLOCK), tl.int32)
    X += rows * row_stride
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        top = tl.maximum(top, _magnitude(load(X + columns * column_stride, (rows < count) & (columns < width))))
    amax, one = tl.max(top, 1)[:, None].to(tl.float32, bitcast=True), tl.full((ROWS, 1), 1.0, tl.float32)
    scale = tl.div_rn(one, tl.where(amax < negligible, one, amax)) * largest  # as torch divides a number by a tensor
    tl.store(Factors + rows, tl.div_rn(one, scale), rows < count)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        inside = (rows < count) & (columns < width)
        codes = _fp8_codes(load(X + columns * column_stride, inside) * scale, DIGITS, BIAS)
        tl.store(Codes + rows * width + columns, codes, inside)


@triton.jit
def _pack(Bools, Bytes, count, ROWS: tl.constexpr):
    rows, places = own_rows(ROWS), tl.arange(0, 8)[None, :]
    bits = tl.load(Bools + 8 * rows + places, 8 * rows + places < count, 0) != 0
    tl.store(Bytes + rows, tl.sum(bits.to(tl.int32) << places, 1)[:, None], 8 * rows < count)


@triton.jit
def _unpack(Bytes, Bools, count, ROWS: tl.constexpr):
    rows, places = own_rows(ROWS), tl.arange(0, 8)[None, :]
    bits = tl.load(Bytes + rows, 8 * rows < count, 0).to(tl.int32) >> places & 1
    tl.store(Bools + 8 * rows + places, bits, 8 * rows + places < count)


def fp8_forward(x: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes are contiguous along `dim`, as a scaled matmul wants both of its operands."""
    moved = x.movedim(dim, -1)
    rows = moved.reshape(-1, x.shape[dim])
    codes = x.new_empty(moved.shape, dtype=torch.uint8)
    factors = x.new_empty((*moved.shape[:-1], 1), dtype=torch.float32)
    tile = tiling(rows.shape[1], 2048 if rows.stride(1) == 1 else 64)
    args = rows, *rows.stride(), codes, factors, *rows.shape, torch.finfo(dtype).max, NEGLIGIBLE
    digits, bias = {torch.float8_e4m3fn: (3, 7), torch.float8_e5m2: (2, 15)}[dtype]
    launch(_fp8, (triton.cdiv(len(rows), tile["ROWS"]),), *args, DIGITS=digits, BIAS=bias, **tile)
    return codes.view(dtype).movedim(-1, dim), factors.movedim(-1, dim)


def pack_bits(x: Tensor) -> Tensor:
    out = x.new_empty(triton.cdiv(x.numel(), 8), dtype=torch.uint8)
    launch(_pack, (triton.cdiv(len(out), _BYTES),), x.contiguous().view(torch.uint8), out, x.numel(), ROWS=_BYTES)
    return out


def unpack_bits(packed: Tensor, count: int) -> Tensor:
    out = packed.new_empty(count)
    launch(_unpack, (triton.cdiv(count, 8 * _BYTES),), packed.contiguous(), out, count, ROWS=_BYTES)
    return out.view(torch.bool)
