"""Learning rates as functions of the step, which is a 0-d tensor that counts from 0."""

import math
from collections.abc import Callable

import torch

from colofunc.core.errors import Error
from colofunc.optim.base import check_range

Tensor = torch.Tensor
Rate = float | Callable[[Tensor], Tensor | float]


def check_rate(caller: str, rate: Rate) -> None:
    if not callable(rate):
        check_range(caller, learning_rate=rate)


def rate_at(rate: Rate, count: Tensor) -> Tensor | float:
    """The step goes in as a float64, so that a schedule's divisions keep full precision."""
    return rate(count.double()) if callable(rate) else rate


def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Callable[[Tensor | int], Tensor]:
    """A line from `init_value` to `peak_value`, then half a cosine that reaches `end_value` at step `decay_steps`.

    >>> rate = warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=10, decay_steps=110)
    >>> [round(float(rate(step)), 3) for step in (5, 10, 60, 200)]
    [0.5, 1.0, 0.5, 0.0]
    """
    caller = "warmup_cosine_decay_schedule()"
    check_range(caller, init_value=init_value, peak_value=peak_value, end_value=end_value, warmup_steps=warmup_steps)
    if decay_steps <= warmup_steps:
        raise Error(f"{caller}: decay_steps ({decay_steps}) includes the warm-up, so it must exceed {warmup_steps}.")

    def schedule(step: Tensor | int) -> Tensor:
        step = torch.as_tensor(step).double()
        rising = init_value + (peak_value - init_value) * step / max(warmup_steps, 1)
        progress = ((step - warmup_steps) / (decay_steps - warmup_steps)).clamp(0, 1)
        falling = end_value + (peak_value - end_value) * (1 + torch.cos(math.pi * progress)) / 2
        return torch.where(step < warmup_steps, rising, falling)

    return schedule
