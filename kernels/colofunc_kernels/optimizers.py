"""AdamW and LAMB on many tensors at once, in place. No choice is made on the host, so it never waits."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import check_floats, check_shapes, describe, wide

Tensors = Sequence[Tensor]
Number = Tensor | float  # a tensor is 0-d


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the tensors of a step share."""

    step: Number  # counted from 1
    rate: Number
    b1: float
    b2: float
    eps: float
    weight_decay: Number
    loss_scale: Number | None = None  # divides the gradients
    skip: Tensor | None = None  # a bool: if true, nothing changes

    def numbers(self, device: torch.device) -> Tensor:
        """In float64: the rate, the decay, the moments' two corrections, the loss scale, and whether to skip."""
        given = self.step, self.rate, self.weight_decay, 1 if self.loss_scale is None else self.loss_scale
        step, rate, decay, scale, skip = (
            x.to(device, torch.float64, non_blocking=x.is_cpu).reshape(())
            if isinstance(x, Tensor)
            else torch.full((), x, dtype=torch.float64, device=device)
            for x in (*given, 0 if self.skip is None else self.skip)
        )
        return torch.stack([rate, decay, 1 - self.b1**step, 1 - self.b2**step, scale, skip])


def _lists(make: Maker) -> list[list[Tensor]]:
    return [[make(length).abs() + 0.5 for length in (3, 0, 130, 128)] for _ in range(4)]


def _example(run: Any, make: Maker) -> Any:
    run(*(lists := _lists(make)), Settings(2, 0.5, 0.5, 0.75, 1e-6, 0.1, 0.5))
    return lists


def _not_capturing(*_: Any, **__: Any) -> bool:
    """A CUDA graph would keep the address of a table of pointers that is freed after the call."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@kernel("optimizers", lambda run, make: [run([make(3), make(128) / x]) for x in (1, 0)], _not_capturing)
def overflowed(tensors: Tensors) -> Tensor:
    """Whether any of the tensors holds an infinity or a NaN, as a 0-d bool on their device.

    >>> overflowed([torch.ones(2), torch.tensor([1.0, torch.inf])])
    tensor(True)
    """
    return ~torch.stack([x.isfinite().all() for x in tensors]).all() if tensors else torch.tensor(False)


def _directions(params: Tensors, grads: Tensors, mus: Tensors, nus: Tensors, settings: Settings) -> Iterator[Tensor]:
    """Updates the moments as it goes."""
    _, decay, first, second, scale, skip = settings.numbers(params[0].device)
    for param, grad, mu, nu in zip(params, grads, mus, nus):
        grad = wide(grad) / scale
        mean = wide(mu) + (1 - settings.b1) * (grad - mu)
        square = settings.b2 * wide(nu) + (1 - settings.b2) * grad * grad
        mu.copy_(mean.where(skip == 0, mu))
        nu.copy_(square.where(skip == 0, nu))
        yield (mean / first / ((square / second).sqrt() + settings.eps) + decay * wide(param)).where(skip == 0, 0)


@kernel("optimizers", _example, _not_capturing)
def adamw_update(params: Tensors, grads: Tensors, mus: Tensors, nus: Tensors, settings: Settings) -> None:
    for param, direction in zip(params, _directions(params, grads, mus, nus, settings)):
        param.copy_(param - settings.rate * direction)


def trust_ratios(squares: Tensor) -> Tensor:
    """From the squared norms of each tensor and its direction, `[tensors, 2]`."""
    return (squares[:, 0].sqrt() / squares[:, 1].sqrt()).where((squares != 0).all(1), 1)


@kernel("optimizers", _example, _not_capturing)
def lamb_update(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    settings: Settings,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> None:
    directions = list(_directions(params, grads, mus, nus, settings))
    squares = torch.stack([wide(x).square().sum() for pair in zip(params, directions) for x in pair]).view(-1, 2)
    for param, direction, ratio in zip(params, directions, trust_ratios(reduce(squares) if reduce else squares)):
        param.copy_(param - settings.rate * ratio * direction)


def _step(caller: str, update: Any, lists: list[Tensors], settings: Settings, *rest: Any) -> Tensor | None:
    lists = [list(each) for each in lists]
    if len(set(counts := [len(each) for each in lists])) > 1:
        raise ValueError(
            f"{caller}(): params, grads, mus and nus must be equally long, but they have {counts} tensors."
        )
    for index, leaf in enumerate(zip(*lists)):
        named = {f"{name}[{index}]": x for name, x in zip(("params", "grads", "mus", "nus"), leaf)}
        for name, x in named.items():
            check_floats(caller, name, x, 0)
        check_shapes(caller, leaf[0].shape, **named)
    for name, x in vars(settings).items():
        if isinstance(x, Tensor) and x.numel() != 1:
            raise ValueError(f"{caller}(): {name} must be one number, not {describe(x)}.")
    if not (0 <= settings.b1 < 1 and 0 <= settings.b2 < 1):
        raise ValueError(f"{caller}(): b1 and b2 must be at least 0 and below 1, not {settings.b1} and {settings.b2}.")
    if not isinstance(settings.step, Tensor) and settings.step < 1:
        raise ValueError(f"{caller}(): step counts from 1, but it is {settings.step}.")
    with torch.no_grad():
        if settings.loss_scale is not None and settings.skip is None:
            settings = dataclasses.replace(settings, skip=overflowed(lists[1]))
        if lists[0]:
            update(*lists, settings, *rest)
    return settings.skip


def adamw_step(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    step: Number,
    learning_rate: Number,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: Number = 0.01,
    loss_scale: Number | None = None,
    skip: Tensor | None = None,
) -> Tensor | None:
    """Step number `step`, counted from 1, of `torch.optim.AdamW`. It changes the params and their moments in place.

    >>> param, grad, mu, nu = torch.ones(1), torch.ones(1), torch.zeros(1), torch.zeros(1)
    >>> adamw_step([param], [grad], [mu], [nu], 1, 0.25, weight_decay=0.0, loss_scale=8.0), param
    (tensor(False), tensor([0.7500]))

    The gradients are divided by `loss_scale`. Nothing changes if the 0-d bool `skip` is true, and with a loss scale
    that is by default `overflowed(grads)`. It returns `skip`.
    """
    settings = Settings(step, learning_rate, b1, b2, eps, weight_decay, loss_scale, skip)
    return _step("adamw_step", adamw_update, [params, grads, mus, nus], settings)


def lamb_step(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    step: Number,
    learning_rate: Number,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    weight_decay: Number = 0.0,
    loss_scale: Number | None = None,
    skip: Tensor | None = None,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> Tensor | None:
    """`adamw_step`, with each tensor's direction scaled to that tensor's norm, unless either is zero (LAMB).

    >>> param, grad, mu, nu = torch.tensor([4.0]), torch.ones(1), torch.zeros(1), torch.zeros(1)
    >>> lamb_step([param], [grad], [mu], [nu], 1, 0.25)
    >>> param
    tensor([3.])

    If the tensors are pieces, `reduce` gets their squared norms, `[tensors, 2]`, and returns the sum over all pieces.
    """
    settings = Settings(step, learning_rate, b1, b2, eps, weight_decay, loss_scale, skip)
    return _step("lamb_step", lamb_update, [params, grads, mus, nus], settings, reduce)
