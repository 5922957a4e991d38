"""Schedules: rates as functions of the step, which is a 0-d tensor that counts from 0. None branches on it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.core.errors import Error
from colofunc.optim.base import check_range

Tensor = torch.Tensor
Schedule = Callable[[Tensor | int], Tensor]
Rate = float | Callable[[Tensor], Tensor | float]


def check_rates(caller: str, **rates: Rate) -> None:
    check_range(caller, **{name: rate for name, rate in rates.items() if not callable(rate)})


def rate_at(rate: Rate, count: Tensor) -> Tensor | float:
    """The step goes in as a float64, so that a schedule's divisions keep full precision."""
    return rate(count.double()) if callable(rate) else rate


def _exact(step: Tensor | int) -> Tensor:
    return torch.as_tensor(step, dtype=torch.float64)


def _line(left: Tensor) -> Tensor:
    return left


def _cosine(left: Tensor) -> Tensor:
    return (1 - torch.cos(math.pi * left)) / 2


_CURVES = {"linear": _line, "cosine": _cosine, "sqrt": lambda left: 1 - (1 - left).sqrt()}


def _between(start: float, end: float, steps: float, curve: Callable[[Tensor], Tensor], begin: float = 0) -> Schedule:
    """`curve` maps the share of the steps that is left to the share of the way that is. No steps give `start`."""

    def schedule(step: Tensor | int) -> Tensor:
        left = 1 - ((_exact(step) - begin) / (steps if steps > 0 else math.inf)).clamp(0, 1)
        return end + (start - end) * curve(left)

    return schedule


def _warmed(init_value: float, peak_value: float, warmup_steps: int, then: Rate) -> Schedule:
    return join_schedules([_between(init_value, peak_value, warmup_steps, _line), then], [warmup_steps])


def join_schedules(schedules: Sequence[Rate], boundaries: Sequence[float]) -> Schedule:
    """Each schedule takes over at its boundary, and counts its steps from there. A number is a constant schedule.

    >>> rate = join_schedules([1.0, linear_schedule(1.0, 0.0, 4)], [10])
    >>> [float(rate(step)) for step in (0, 10, 11, 20)]
    [1.0, 1.0, 0.75, 0.0]
    """
    check_rates("join_schedules()", **{f"schedules[{index}]": each for index, each in enumerate(schedules)})
    check_range("join_schedules()", **{f"boundaries[{index}]": each for index, each in enumerate(boundaries)})
    if len(schedules) != len(boundaries) + 1 or any(a > b for a, b in itertools.pairwise(boundaries)):
        raise Error(
            f"join_schedules(): {len(schedules)} schedules need {len(schedules) - 1} boundaries in rising order, "
            f"counted from step 0, not {list(boundaries)}."
        )

    def schedule(step: Tensor | int) -> Tensor:
        step = _exact(step)
        rate = torch.zeros_like(step) + rate_at(schedules[0], step)
        for boundary, later in zip(boundaries, schedules[1:]):
            rate = torch.where(step < boundary, rate, rate_at(later, (step - boundary).clamp(min=0)))
        return rate

    return schedule


def constant_schedule(value: float) -> Schedule:
    """`value` at every step."""
    check_range("constant_schedule()", value=value)
    return join_schedules([value], [])


def linear_schedule(init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0) -> Schedule:
    """A line from `init_value` at step `transition_begin` to `end_value`, `transition_steps` later: `LinearLR`."""
    check_range("linear_schedule()", **locals())
    return _between(init_value, end_value, transition_steps, _line, transition_begin)


def polynomial_schedule(
    init_value: float, end_value: float, power: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """`end_value + (init_value - end_value) * (1 - step / transition_steps) ** power`: `PolynomialLR`."""
    check_range("polynomial_schedule()", **locals())
    return _between(init_value, end_value, transition_steps, lambda left: left**power, transition_begin)


def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0) -> Schedule:
    """Half a cosine from `init_value` to `alpha * init_value`, where it then stays: `CosineAnnealingLR`."""
    check_range("cosine_decay_schedule()", **locals())
    _check_positive("cosine_decay_schedule()", decay_steps=decay_steps)
    return _between(init_value, alpha * init_value, decay_steps, lambda left: _cosine(left) ** exponent)


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> Schedule:
    """A line from `init_value` to `peak_value`, where it then stays."""
    check_range("warmup_constant_schedule()", **locals())
    return _warmed(init_value, peak_value, warmup_steps, peak_value)


def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """A line from `init_value` to `peak_value`, then half a cosine that reaches `end_value` at step `decay_steps`.

    >>> rate = warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=10, decay_steps=110)
    >>> [round(float(rate(step)), 3) for step in (5, 10, 60, 200)]
    [0.5, 1.0, 0.5, 0.0]
    """
    check_range("warmup_cosine_decay_schedule()", **locals())
    if decay_steps <= warmup_steps:
        raise Error(
            f"warmup_cosine_decay_schedule(): decay_steps ({decay_steps}) includes the warm-up, so it must exceed "
            f"{warmup_steps}."
        )
    falling = _between(peak_value, end_value, decay_steps - warmup_steps, _cosine)
    return _warmed(init_value, peak_value, warmup_steps, falling)


def warmup_inverse_sqrt_schedule(
    init_value: float, peak_value: float, warmup_steps: int, end_value: float = 0.0
) -> Schedule:
    """A line from `init_value` to `peak_value`, then `peak_value * sqrt(warmup_steps / step)`, down to `end_value`.

    >>> float(warmup_inverse_sqrt_schedule(0.0, 1.0, warmup_steps=100)(400))
    0.5
    """
    check_range("warmup_inverse_sqrt_schedule()", **locals())

    def falling(step: Tensor) -> Tensor:
        return (peak_value * (max(warmup_steps, 1) / (step + warmup_steps).clamp(min=1)).sqrt()).clamp(min=end_value)

    return _warmed(init_value, peak_value, warmup_steps, falling)


def warmup_stable_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    stable_steps: int,
    cooldown_steps: int,
    end_value: float = 0.0,
    *,
    curve: str = "linear",
) -> Schedule:
    """A line up to `peak_value`, `stable_steps` there, and `cooldown_steps` down to `end_value`.

    >>> rate = warmup_stable_decay_schedule(0.0, 1.0, 10, 80, 10)
    >>> [float(rate(step)) for step in (5, 50, 95, 100)]
    [0.5, 1.0, 0.5, 0.0]

    The cooldown's `curve` is "linear", "cosine" or "sqrt", which is `1 - sqrt(progress)`.
    """
    numbers: dict[str, Any] = {name: number for name, number in locals().items() if name != "curve"}
    check_range(caller := "warmup_stable_decay_schedule()", **numbers)
    _check_positive(caller, cooldown_steps=cooldown_steps)
    if curve not in list(_CURVES):
        raise Error(f"{caller}: curve must be one of {list(_CURVES)}, not {curve!r}.")
    falling = _between(peak_value, end_value, cooldown_steps, _CURVES[curve], stable_steps)
    return _warmed(init_value, peak_value, warmup_steps, falling)


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """`OneCycleLR`: from `peak_value / div_factor` up to `peak_value`, then to `final_div_factor` below the start."""
    return _one_cycle("cosine", transition_steps, peak_value, pct_start, div_factor, final_div_factor)


def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    *,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """`OneCycleLR(anneal_strategy="linear")`: `cosine_onecycle_schedule` in straight lines."""
    return _one_cycle("linear", transition_steps, peak_value, pct_start, div_factor, final_div_factor)


def _one_cycle(curve: str, steps: int, peak: float, rising: float, first: float, last: float) -> Schedule:
    caller = f"{curve}_onecycle_schedule()"
    _check_positive(caller, transition_steps=steps, div_factor=first, final_div_factor=last)
    check_range(caller, peak_value=peak)
    check_range(caller, 1, pct_start=rising)
    top = rising * steps - 1  # torch counts the first step as one of those that rise
    up = _between(peak / first, peak, top, _CURVES[curve])
    down = _between(peak, peak / first / last, steps - 1 - top, _CURVES[curve], min(top, 0))
    return join_schedules([up, down], [max(top, 0)])


def range_test_schedule(
    init_value: float, step_size: int, step_rate: float = 1.0, *, staircase: bool = False
) -> Schedule:
    """`init_value * (1 + step_rate * step / step_size)`, which rises until training diverges: Smith's range test.

    >>> float(range_test_schedule(0.5, step_size=10, staircase=True)(25))
    1.5
    """
    check_range("range_test_schedule()", init_value=init_value, step_rate=step_rate)
    _check_positive("range_test_schedule()", step_size=step_size)

    def schedule(step: Tensor | int) -> Tensor:
        intervals = _exact(step) / step_size
        return init_value * (1 + step_rate * (intervals.floor() if staircase else intervals))

    return schedule


def _check_positive(caller: str, **numbers: Any) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            raise Error(f"{caller}: {name} must be a positive number, not {number!r}.")
