"""Fewer bits: floats as fp8, and bools eight to a byte."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import check_floats, describe, filled

NEGLIGIBLE = 1e-30  # a smaller amax counts as 1, as 0 does: the scale would overflow
_GATHER = 0x0102040810204080  # times eight bytes of 0 or 1, it has them as the bits of its top byte


def _fp8_example(run: Any, make: Maker) -> Any:
    return run(make(5, 130), 1, torch.float8_e4m3fn)


@kernel("quantize", _fp8_example, filled)
def fp8_forward(x: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = (x.abs().amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True)).float()
    scale = torch.finfo(dtype).max / torch.where(amax < NEGLIGIBLE, 1.0, amax)
    return (x * scale).to(dtype), scale.reciprocal()


def quantize_fp8(x: Tensor, dim: int = -1, *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """`x` scaled to fill the format along `dim`, and the float32 factors that undo the scales. It has no gradient.

    >>> codes, factors = quantize_fp8(torch.tensor([[7.0, -3.5]]))
    >>> codes.float(), codes.float() * factors
    (tensor([[ 448., -224.]]), tensor([[ 7.0000, -3.5000]]))
    """
    check_floats("quantize_fp8", "x", x)
    if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise ValueError(f"quantize_fp8(): dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype}.")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"quantize_fp8(): {describe(x)} has no dim {dim!r}.")
    return fp8_forward(x.detach(), dim, dtype)


@kernel("quantize", lambda run, make: run(make(5, 27) > 0), lambda x: x.dtype == torch.bool)
def pack_bits(x: Tensor) -> Tensor:
    """The bools of `x`, flattened, eight to a byte with the first in the lowest bit.

    >>> pack_bits(torch.tensor([-1.0, 2.0, 3.0]) > 0)
    tensor([6], dtype=torch.uint8)
    """
    if x.dtype != torch.bool:
        raise ValueError(f"pack_bits(): x must hold bools, such as x > 0, but it is {describe(x)}.")
    flat = x.reshape(-1).to(torch.uint8)
    words = F.pad(flat, (0, -len(flat) % 8)).view(torch.int64) if len(flat) else flat.long()
    return (words * _GATHER >> 56).to(torch.uint8)


def _holds(packed: Tensor, count: int) -> bool:
    return packed.dtype == torch.uint8 and packed.dim() == 1 and 0 <= count <= 8 * len(packed)


@kernel("quantize", lambda run, make: run(make.integers(256, 17, dtype=torch.uint8), 130), _holds)
def unpack_bits(packed: Tensor, count: int) -> Tensor:
    """The first `count` bools of what `pack_bits` gave.

    >>> unpack_bits(torch.tensor([6], dtype=torch.uint8), 3)
    tensor([False,  True,  True])
    """
    if not _holds(packed, count):
        raise ValueError(f"unpack_bits(): packed must be a row of uint8 with {count} bits, not {describe(packed)}.")
    places = 1 << torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] & places).view(-1)[:count].bool()
