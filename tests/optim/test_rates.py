import math

import pytest
import torch
from torch.optim import lr_scheduler as theirs

import colofunc as cf
from colofunc import optim

STEPS = 20


def torchs(make):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 2.0), []
    scheduler = make(optimizer)
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def formula(fn):
    return lambda optimizer: theirs.LambdaLR(optimizer, lambda step: fn(step) / 2)


def one_cycle(**options):
    return lambda optimizer: theirs.OneCycleLR(optimizer, 2, STEPS, cycle_momentum=False, **options)


def cooling(curve):
    return formula(lambda n: n / 2 if n < 4 else 0.2 + 1.8 * curve(min(max(n - 10, 0) / 6, 1)))


SCHEDULES = {
    "constant": (optim.constant_schedule(2), formula(lambda n: 2)),
    "linear": (optim.linear_schedule(0.5, 1.5, 7), lambda x: theirs.LinearLR(x, 0.25, 0.75, 7)),
    "linear, later": (optim.linear_schedule(0, 1, 4, 3), formula(lambda n: min(max(n - 3, 0) / 4, 1))),
    "linear, no steps": (optim.linear_schedule(2, 1, 0), formula(lambda n: 2)),
    "polynomial": (optim.polynomial_schedule(2, 0, 1.5, 9), lambda x: theirs.PolynomialLR(x, 9, 1.5)),
    "cosine": (optim.cosine_decay_schedule(2, STEPS, 0.1), lambda x: theirs.CosineAnnealingLR(x, STEPS, 0.2)),
    "cosine, squared": (
        optim.cosine_decay_schedule(2, 8, exponent=2),
        formula(lambda n: (1 + math.cos(math.pi * min(n / 8, 1))) ** 2 / 2),
    ),
    "warm-up": (optim.warmup_constant_schedule(0.5, 2, 5), lambda x: theirs.LinearLR(x, 0.25, 1, 5)),
    "warm-up and cosine": (
        optim.warmup_cosine_decay_schedule(0.5, 2, 5, STEPS, 0.2),
        lambda x: theirs.SequentialLR(x, [theirs.LinearLR(x, 0.25, 1, 5), theirs.CosineAnnealingLR(x, 15, 0.2)], [5]),
    ),
    "inverse square root": (
        optim.warmup_inverse_sqrt_schedule(0, 2, 4, 1),
        formula(lambda n: n / 2 if n < 4 else max(4 / n**0.5, 1)),
    ),
    "inverse square root alone": (optim.warmup_inverse_sqrt_schedule(0, 2, 0), formula(lambda n: 2 / max(n, 1) ** 0.5)),
    "stable, line": (optim.warmup_stable_decay_schedule(0, 2, 4, 6, 6, 0.2), cooling(lambda t: 1 - t)),
    "stable, root": (
        optim.warmup_stable_decay_schedule(0, 2, 4, 6, 6, 0.2, curve="sqrt"),
        cooling(lambda t: 1 - t**0.5),
    ),
    "one cycle": (optim.cosine_onecycle_schedule(STEPS, 2), one_cycle()),
    "one cycle, no rise": (optim.cosine_onecycle_schedule(STEPS, 2, 0.01), one_cycle(pct_start=0.01)),
    "one cycle of lines": (
        optim.linear_onecycle_schedule(STEPS, 2, 0.33, div_factor=5, final_div_factor=7),
        one_cycle(pct_start=0.33, anneal_strategy="linear", div_factor=5, final_div_factor=7),
    ),
    "range test": (optim.range_test_schedule(2, 4, 0.5), formula(lambda n: 2 + n / 4)),
    "range test in stairs": (optim.range_test_schedule(2, 4, staircase=True), formula(lambda n: 2 + n // 4 * 2)),
    "joined": (
        optim.join_schedules([3, lambda n: n * n, optim.linear_schedule(1, 0, 4)], [2, 6]),
        formula(lambda n: 3 if n < 2 else (n - 2) ** 2 if n < 6 else max(1 - (n - 6) / 4, 0)),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_equals_torchs_eagerly_and_in_a_step(name):
    schedule, expected = SCHEDULES[name][0], pytest.approx(torchs(SCHEDULES[name][1]), rel=1e-9, abs=1e-12)
    assert [float(schedule(step)) for step in range(STEPS)] == expected

    one = torch.ones((), dtype=torch.float64)
    step = cf.train_step(torch.mul, optim.sgd(schedule), metrics=lambda grads, updates, params: {"rate": -updates})
    state, found = step.init(one, one), []
    for _ in range(STEPS):
        state, metrics = step(state, one)
        found.append(metrics["rate"].item())
    assert found == expected


MISTAKES = {
    "includes the warm-up": lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 10),
    "transition_steps": lambda: optim.linear_schedule(0, 1, -1),
    "decay_steps must be a positive": lambda: optim.cosine_decay_schedule(1, 0),
    "curve must be": lambda: optim.warmup_stable_decay_schedule(0, 1, 1, 1, 1, curve="exp"),
    "pct_start": lambda: optim.cosine_onecycle_schedule(10, 1, 30),
    "need 1 boundaries": lambda: optim.join_schedules([1, 2], []),
    "rising order": lambda: optim.join_schedules([1, 2, 3], [5, 2]),
    "init_value": lambda: optim.range_test_schedule(math.nan, 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(cf.Error, match=message):
        MISTAKES[message]()
