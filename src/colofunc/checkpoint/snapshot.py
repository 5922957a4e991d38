"""The copy that a background save makes before training goes on."""

import torch

from colofunc.core.lazy import Lazy

Tensor = torch.Tensor


def snapshot(pieces: dict[str, Tensor]) -> dict[str, Tensor]:
    """Dense copies on the host. A lazy leaf cannot change, and stays on disk."""
    copies = {
        name: x
        if isinstance(x, Lazy)
        else torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda).copy_(x.detach(), x.is_cuda)
        for name, x in pieces.items()
    }
    for device in {x.device for x in pieces.values() if x.is_cuda}:
        torch.cuda.synchronize(device)
    return copies
