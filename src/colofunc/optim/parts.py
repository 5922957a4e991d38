"""The parts that optimizers are chains of."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.graph import adamw
from colofunc.optim.base import (
    GradientTransformation,
    PerLeaf,
    check_params,
    check_range,
    map_several,
    mask_of,
    new_count,
    stateless,
    zeros_like,
)
from colofunc.optim.clipping import square_sum
from colofunc.optim.rates import Rate, check_rates, rate_at

Tensor = torch.Tensor


class CountState(NamedTuple):
    count: Tensor  # type: ignore[assignment]


class TraceState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    trace: Tree


class AdamState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def scheduled(rate: Rate, fn: Callable[[Tensor | float, Tree, Tree], Tree]) -> GradientTransformation:
    """The part that turns updates into `fn(this step's rate, updates, params)`.

    It counts steps for a constant rate too, so that a saved state still loads when the rate becomes a schedule.
    """

    def update(updates: Tree, state: CountState, params: Tree = None) -> tuple[Tree, CountState]:
        return fn(rate_at(rate, state.count), updates, params), CountState(state.count + 1)

    return GradientTransformation(lambda params: CountState(new_count(params)), update)


def _times(x: Tensor, factor: Tensor | float) -> Tensor:
    return (x * factor).to(x.dtype)


def _plus(x: Tensor, other: Tensor, factor: Tensor | float) -> Tensor:
    return x + _times(other, factor) if isinstance(factor, Tensor) else torch.add(x, other, alpha=factor)


def scale(step_size: float) -> GradientTransformation:
    """Multiplies the updates by a number."""
    if not isinstance(step_size, int | float):
        raise Error(f"scale(): step_size must be a number, not {step_size!r}. scale_by_learning_rate takes schedules.")
    return stateless(lambda updates, params: tree.tree_map(lambda x: x * step_size, updates))


def set_to_zero() -> GradientTransformation:
    """Updates of zero. The gradients are still computed, which `cf.freeze` saves."""
    return stateless(lambda updates, params: zeros_like(updates))


def scale_by_learning_rate(learning_rate: Rate) -> GradientTransformation:
    """Multiplies the updates by minus the rate, which makes a step of a gradient."""
    check_rates("scale_by_learning_rate()", learning_rate=learning_rate)

    def scaled(rate: Tensor | float, updates: Tree, params: Tree) -> Tree:
        factor = -rate
        return tree.tree_map(lambda x: _times(x, factor), updates)

    return scheduled(learning_rate, scaled)


def add_decayed_weights(weight_decay: Rate = 0.0, mask: PerLeaf = None) -> GradientTransformation:
    """Adds `weight_decay * param` to the updates of the leaves whose mask is True. The decay may be a schedule."""
    check_rates("add_decayed_weights()", weight_decay=weight_decay)

    def decayed(decay: Tensor | float, updates: Tree, params: Tree) -> Tree:
        if not weight_decay:
            return updates
        check_params("Weight decay", updates, params)
        flags = mask_of("The mask of weight decay", mask, params)
        return tree.tree_map(lambda x, param, on: _plus(x, param, decay) if on else x, updates, params, flags)

    return scheduled(weight_decay, decayed)


def trace(decay: Rate, nesterov: bool = False) -> GradientTransformation:
    """Momentum, as `torch.optim.SGD` has it: `trace = decay * trace + update`. The decay may be a schedule."""
    check_rates("trace()", decay=decay)

    def update(updates: Tree, state: TraceState, params: Tree = None) -> tuple[Tree, TraceState]:
        now = rate_at(decay, state.count)
        new = tree.tree_map(lambda x, old: _times(old, now) + x, updates, state.trace)
        updates = tree.tree_map(lambda x, own: _plus(x, own, now), updates, new) if nesterov else new
        return updates, TraceState(state.count + 1, new)

    return GradientTransformation(lambda params: TraceState(new_count(params), zeros_like(params)), update)


def init_adam(params: Tree) -> AdamState:
    if any(leaf.is_complex() for leaf in tree.leaves(params)):
        raise Error("Adam: complex leaves are not supported. Store the real and imaginary parts.")
    return AdamState(new_count(params), zeros_like(params), zeros_like(params))


def check_adam(caller: str, b1: float, b2: float, eps: float) -> None:
    check_range(caller, 1, b1=b1, b2=b2)
    check_range(caller, eps=eps)


def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> GradientTransformation:
    """Adam's direction, `mu / (sqrt(nu) + eps)`, from moments that are corrected for their start at zero."""
    check_adam("scale_by_adam()", b1, b2, eps)

    def update(updates: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        count = state.count + 1
        corrections = adamw.corrections(count, b1, b2)

        def leaf(grad: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
            return adamw.moments(grad, mu, nu, corrections, b1, b2, eps)

        updates, mu, nu = map_several(3, leaf, updates, state.mu, state.nu)
        return updates, AdamState(count, mu, nu)

    return GradientTransformation(init_adam, update)


def trusted(
    update: Tensor, weight_norm: Tensor, update_norm: Tensor, coefficient: float, extra: Tensor | float
) -> Tensor:
    """The update times `coefficient * weight_norm / (update_norm + extra)`, or times 1 if either norm is zero."""
    ratio = coefficient * weight_norm / (update_norm + extra)
    return _times(update, torch.where((weight_norm == 0) | (update_norm == 0), 1, ratio))


def scale_by_trust_ratio(*, trust_coefficient: float = 1.0, eps: float = 0.0) -> GradientTransformation:
    """Multiplies a whole leaf's update by `trust_coefficient * |param| / (|update| + eps)`, or 1 if a norm is 0."""
    check_range("scale_by_trust_ratio()", trust_coefficient=trust_coefficient, eps=eps)

    def leaf(update: Tensor, param: Tensor) -> Tensor:
        return trusted(update, square_sum(param).sqrt(), square_sum(update).sqrt(), trust_coefficient, eps)

    def scaled(updates: Tree, params: Tree) -> Tree:
        check_params("scale_by_trust_ratio()", updates, params)
        return tree.tree_map(leaf, updates, params)

    return stateless(scaled)
