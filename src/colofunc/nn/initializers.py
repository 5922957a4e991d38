"""Random weights. Inside `step.init` each rank draws only its own piece, and the whole is the same on every mesh."""

import math

import torch
from torch import Tensor


def normal(*shape: int, std: float = 0.02) -> Tensor:
    """`torch.randn(shape) * std`.

    >>> normal(2, 3).shape
    torch.Size([2, 3])
    """
    return torch.randn(shape) * std


def truncated_normal(*shape: int, std: float = 0.02) -> Tensor:
    """`normal`, given that each element is within `2 * std` of zero.

    >>> truncated_normal(100, std=1.0).abs().max() <= 2
    tensor(True)
    """
    # The inverse of the distribution function, since a loop that draws again would depend on the data.
    centred = (2 * torch.rand(shape) - 1) * math.erf(math.sqrt(2))
    return (centred.erfinv() * math.sqrt(2)).clamp(-2, 2) * std
