"""AdamW as one elementwise op, which the compiler turns into torch's fused kernel on each rank's pieces."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from colofunc_kernels import optimizers
from colofunc_kernels.common import wide_dtype

from colofunc.core import compat
from colofunc.graph import table
from colofunc.graph.ir import Node, Primitive, Value

Tensor = torch.Tensor


class Settings(NamedTuple):
    """What a step's leaves share."""

    step: Tensor  # counted from 1
    rate: Tensor | float
    b1: float
    b2: float
    eps: float
    weight_decay: Tensor | float
    conditions: tuple[Tensor, ...] = ()  # unless all are true, the step changes nothing
    loss_scale: Tensor | None = None  # these two only for `STEP`: what the gradients must still be divided by,
    trusted: bool = False  # and whether each direction is scaled to its leaf's norm, as in LAMB


def corrections(step: Tensor, b1: float, b2: float) -> tuple[Tensor, Tensor]:
    """The share of their true size that the moments have reached, having started at zero."""
    return 1 - b1 ** step.double(), 1 - b2 ** step.double()


def moments(
    grad: Tensor, mu: Tensor, nu: Tensor, reached: tuple[Tensor, Tensor], b1: float, b2: float, eps: float
) -> tuple[Tensor, ...]:
    """Adam's direction, and the new moments. It works in fp32 at least, as the fused kernel does."""
    dtype = mu.dtype
    grad, mu, nu = [x.to(wide_dtype(mu)) for x in (grad, mu, nu)]
    mu, nu = torch.lerp(mu, grad, 1 - b1), torch.addcmul(b2 * nu, grad, grad, value=1 - b2)
    return tuple(x.to(dtype) for x in ((mu / reached[0]) / ((nu / reached[1]).sqrt() + eps), mu, nu))


def adamw(param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """The update to add to `param`, and the new moments."""
    step, rate, b1, b2, eps, weight_decay, conditions, *_ = Settings(*settings)
    direction, *new = moments(grad, mu, nu, corrections(step, b1, b2), b1, b2, eps)
    results = (-rate * (direction + weight_decay * param)).to(param.dtype), *new
    for condition in conditions:
        results = tuple(torch.where(condition, x, old) for x, old in zip(results, (mu.new_zeros(()), mu, nu)))
    return results


ADAMW = Primitive("adamw", adamw)


def make_conditional(nodes: Sequence[Node], condition: Value) -> dict[Value, Value | None]:
    """Adds a condition to the AdamW ops among `nodes`. Gives what each of their results is if it fails; None for 0."""
    fallen: dict[Value, Value | None] = {}
    for node in nodes:
        if node.op is ADAMW:
            settings: Any = Settings(*node.args[4:])
            node.args = (*node.args[:4], *settings._replace(conditions=(*settings.conditions, condition)))
            node.inputs.append(condition)
            fallen.update(zip(node.outputs, (None, *node.args[2:4])))
    return fallen


def _step_in_place(tensors: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    """Takes the `param, mu, nu, grad` of any number of leaves in one list, and gives their new `param, mu, nu`."""
    params, mus, nus, grads = ([x.contiguous() for x in tensors[start::4]] for start in range(4))
    if params[0].device.type not in compat.fused_adamw_devices:
        for param, grad, mu, nu in zip(params, grads, mus, nus):
            update, *new = adamw(param, grad, mu, nu, *settings)
            param.add_(update)
            compat.copy_each([mu, nu], new)
    # CUDA's kernel compares strides, which mean nothing in the empty piece of a rank that has no share.
    elif leaves := [leaf for leaf in zip(params, grads, mus, nus) if leaf[0].numel()]:
        _fused(list(zip(*leaves)), Settings(*settings))
    return [x for leaf in zip(params, mus, nus) for x in leaf]


def _fused(lists: list[tuple[Tensor, ...]], settings: Settings) -> None:
    step, rate, b1, b2, eps, decay, conditions, scale, trusted = settings
    skipped = ~functools.reduce(torch.logical_and, conditions) if conditions else None
    first = lists[0][0]
    if trusted or scale is not None or table.ours("adamw", first.device, first.dtype, first.shape):
        update = optimizers.lamb_update if trusted else optimizers.adamw_update
        return update(*lists, optimizers.Settings(step, rate, b1, b2, eps, decay, scale, skipped))
    if isinstance(decay, Tensor):  # the kernel takes only a number, and reading one would wait for the device
        kept = (1 - rate * decay).to(wide_dtype(first))
        compat.scale_each(lists[0], kept if skipped is None else kept.masked_fill(skipped, 1))
        decay = 0.0
    compat.fused_adamw(
        *lists,
        [],
        [step.float()] * len(lists[0]),
        lr=rate.float() if isinstance(rate, Tensor) and not rate.is_cpu else rate,
        beta1=b1,
        beta2=b2,
        eps=eps,
        weight_decay=decay,
        amsgrad=False,
        maximize=False,
        found_inf=None if skipped is None else skipped.float(),
    )


STEP = Primitive("adamw_step", _step_in_place)  # ADAMW and the addition of its update
