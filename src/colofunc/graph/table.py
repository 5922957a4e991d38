"""Which kernel an op gets, by device, dtype and shape. No device is asked, so any machine can build a program."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import colofunc_kernels
import torch

from colofunc.core.errors import Error
from colofunc.core.layout import Shape

PREFER = "COLOFUNC_PREFER"
_MOST_CHUNKS = 64  # each is a dozen instructions
_WORTH_FUSING, _WORTH_REPEATING = 1 << 25, 1 << 27  # bytes of logits


class Row(NamedTuple):
    vendor: bool = (
        False  # whether torch has a tuned kernel, which stays the default until ours is measured to be faster
    )
    fits: Callable[[Shape], bool] = lambda shape: len(shape) > 0 and math.prod(shape) > 0


TABLE = {
    "layer_norm": Row(),
    "rms_norm": Row(),
    "bias_gelu": Row(),
    "swiglu": Row(),
    "bias_dropout_add": Row(),
    "rope": Row(),
    "masked_softmax": Row(),
    "cross_entropy": Row(),
    "fp8": Row(),
    "dispatch": Row(),
    "combine": Row(),
    "overflow": Row(),
    "lamb": Row(),
    "adamw": Row(vendor=True, fits=lambda shape: True),
    "attention": Row(vendor=True),
}


def _preferred() -> list[str]:
    names = os.environ.get(PREFER, "").replace(",", " ").split()
    if odd := [name for name in names if name not in TABLE]:
        rivals = ",".join(name for name, row in TABLE.items() if row.vendor)
        raise Error(f"{PREFER} names {odd[0]!r}, which is no kernel. It takes a list such as {rivals}.")
    return names


def ours(op: str, device: torch.device, dtype: torch.dtype, shape: Shape, *, rival: bool = True) -> bool:
    """Whether `op` gets its Triton kernel. `rival` is False if torch's tuned kernel cannot take this call."""
    wanted = not (TABLE[op].vendor and rival) or op in _preferred()
    return wanted and colofunc_kernels.available(device, dtype) and TABLE[op].fits(shape)


def loss_chunks(device: torch.device, rows: int, classes: int, dtype: torch.dtype, once: bool) -> int:
    """In how many runs of rows a linear layer and its loss are computed, or 0 if they stay apart.

    Each run adds a term to the weight's gradient, so runs must be long for that to cost little beside their matmuls.
    Unless the logits are computed `once`, only a large saving pays for the second matmul.
    """
    row = classes * max(dtype.itemsize, 4)
    least, room = (2048, 1 << 28) if device.type == "cuda" else (256 if dtype.itemsize > 2 else 1024, 1 << 23)
    chunks = min(rows // max(least, room // row), _MOST_CHUNKS)
    return chunks if chunks > 1 and rows * row >= (_WORTH_FUSING if once else _WORTH_REPEATING) else 0
