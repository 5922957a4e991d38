"""AdamW as one elementwise op, which the compiler turns into torch's fused kernel on each rank's pieces."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from colofunc.core import compat
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor


class Settings(NamedTuple):
    b1: float
    b2: float
    eps: float
    weight_decay: float


def adamw(
    param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, count: Tensor, rate: Tensor | float, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """The update to add to `param`, and the new moments. `count` includes this step."""
    b1, b2, eps, weight_decay = settings
    mu, nu, count = torch.lerp(mu, grad, 1 - b1), b2 * nu + (1 - b2) * grad * grad, count.double()
    direction = (mu / (1 - b1**count)) / ((nu / (1 - b2**count)).sqrt() + eps)
    return (-rate * (direction + weight_decay * param)).to(param.dtype), mu, nu


ADAMW = Primitive("adamw", lambda p, g, mu, nu, count, rate, *rest: adamw(p, g, mu, nu, count, rate, Settings(*rest)))


def _step_in_place(tensors: Sequence[Tensor], count: Tensor, rate: Tensor | float, *numbers: float) -> list[Tensor]:
    """Takes the `param, mu, nu, grad` of any number of leaves in one list, and gives their new `param, mu, nu`."""
    settings = Settings(*numbers)
    params, mus, nus, grads = ([x.contiguous() for x in tensors[start::4]] for start in range(4))
    if params[0].device.type in compat.fused_adamw_devices:
        if isinstance(rate, Tensor) and not rate.is_cpu:
            rate = rate.float()
        b1, b2, eps, weight_decay = settings
        options = {"beta1": b1, "beta2": b2, "eps": eps, "weight_decay": weight_decay}
        # CUDA's kernel compares strides, which mean nothing in the empty piece of a rank that has no share.
        if leaves := [leaf for leaf in zip(params, grads, mus, nus) if leaf[0].numel()]:
            counts = [count.float()] * len(leaves)
            compat.fused_adamw(*zip(*leaves), [], counts, lr=rate, amsgrad=False, maximize=False, **options)
    else:
        for index, leaf in enumerate(zip(params, grads, mus, nus)):
            update, mus[index], nus[index] = adamw(*leaf, count, rate, settings)
            params[index].add_(update)
    return [x for leaf in zip(params, mus, nus) for x in leaf]


STEP = Primitive("adamw_step", _step_in_place)  # ADAMW and the addition of its update
