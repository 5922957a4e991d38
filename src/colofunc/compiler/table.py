"""Which kernel an op gets, by device, dtype and shape."""

import torch

_MOST_CHUNKS = 64  # each is two instructions
_WORTH_REPEATING = 1 << 27  # bytes of logits


def loss_chunks(device: torch.device, rows: int, classes: int, dtype: torch.dtype, once: bool) -> int:
    """In how many runs of rows a linear layer and its loss are computed, or 0 if they stay apart.

    Each run adds a term to the weight's gradient, so runs must be long for that to cost little beside their matmuls.
    Unless the logits are computed `once`, only a large saving pays for the second matmul.
    """
    row = classes * max(dtype.itemsize, 4)
    least, room = (2048, 1 << 28) if device.type == "cuda" else (256 if dtype.itemsize > 2 else 1024, 1 << 23)
    chunks = min(rows // max(least, room // row), _MOST_CHUNKS)
    return chunks if chunks > 1 and (once or rows * row >= _WORTH_REPEATING) else 0
