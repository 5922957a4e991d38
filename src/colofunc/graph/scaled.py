"""The product of two fp8 matrices, with a scale for each row of the first and each column of the second."""

import functools

import torch

from colofunc.core import compat
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor

_TILE = 16  # the kernel's inner and last dims are multiples of this


def emulated(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """float32 holds the product of two fp8 numbers exactly, so only the order of the sum differs from the kernel's."""
    return (a.float() @ b.float() * rows * columns).bfloat16()


def native(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    scales = (x.flatten().contiguous().view(x.shape) for x in (rows, columns))  # it reads the strides of every dim
    return compat.scaled_mm(a.contiguous(), b.T.contiguous().T, *scales, out_dtype=torch.bfloat16)


@functools.cache
def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the chip, the driver and torch's build, so it is tried."""
    ones = torch.ones(2 * _TILE, 2 * _TILE, device=device)
    try:
        native(ones.to(dtype), ones.to(torch.float8_e4m3fn), ones[:, :1], ones[:1])
    except RuntimeError:
        return False
    return True


def _product(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    fits = not any(length % _TILE for length in b.shape) and has_kernel(a.device, a.dtype)
    return (native if fits else emulated)(a, b, rows, columns)


SCALED_MM = Primitive("scaled_mm", _product)
