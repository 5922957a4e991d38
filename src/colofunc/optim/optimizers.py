"""The optimizers. Each equals torch's of the same name, or else its paper's. Rates and decays may be schedules."""

from typing import Any

import torch

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.graph import adamw as fused
from colofunc.graph.trace import active
from colofunc.optim import parts
from colofunc.optim.base import GradientTransformation, PerLeaf, chain, check_params, check_range, map_several, mask_of
from colofunc.optim.clipping import square_sum
from colofunc.optim.parts import AdamState, add_decayed_weights, scale_by_learning_rate
from colofunc.optim.rates import Rate, check_rates, rate_at

Tensor = torch.Tensor


def _momentum(caller: str, momentum: Rate | None, nesterov: bool) -> GradientTransformation:
    check_rates(caller, momentum=0 if momentum is None else momentum)
    if nesterov and not momentum:
        raise Error(f"{caller}: nesterov=True needs a momentum, such as momentum=0.9.")
    return parts.trace(momentum, nesterov) if momentum else chain()


def sgd(
    learning_rate: Rate,
    momentum: Rate | None = None,
    nesterov: bool = False,
    *,
    weight_decay: Rate = 0.0,
    mask: PerLeaf = None,
) -> GradientTransformation:
    """`torch.optim.SGD`. The decay is added to the gradient, where `mask` is True."""
    check_rates("sgd()", learning_rate=learning_rate, weight_decay=weight_decay)
    decay = [add_decayed_weights(weight_decay, mask)] if weight_decay else []
    return chain(*decay, _momentum("sgd()", momentum, nesterov), scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: Rate = 0.0,
    mask: PerLeaf = None,
) -> GradientTransformation:
    """`torch.optim.Adam`, in `adamw`'s kernel. The decay is added to the gradient, where `mask` is True."""
    check_rates("adam()", learning_rate=learning_rate, weight_decay=weight_decay)
    parts.check_adam("adam()", b1, b2, eps)
    plain = adamw(learning_rate, b1, b2, eps, weight_decay=0.0)
    return chain(add_decayed_weights(weight_decay, mask), plain) if weight_decay else plain


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: Rate = 0.01,
    mask: PerLeaf = None,
) -> GradientTransformation:
    """`torch.optim.AdamW`: `chain(scale_by_adam(), add_decayed_weights(), scale_by_learning_rate())` in one kernel.

    `mask` says which leaves decay: a tree of bools (or a prefix of one), a dict from globs, or a function from the
    params to one.

    >>> optimizer = adamw(1e-3, mask={"*/bias": False, "*": True})
    """
    check_rates("adamw()", learning_rate=learning_rate, weight_decay=weight_decay)
    parts.check_adam("adamw()", b1, b2, eps)

    def update(grads: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        if weight_decay:
            check_params("adamw()", grads, params)
        params, count = grads if params is None else params, state.count + 1
        rate, decay = rate_at(learning_rate, state.count), rate_at(weight_decay, state.count)

        def leaf(param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, decays: bool) -> tuple[Tensor, ...]:
            settings = fused.Settings(count, rate, b1, b2, eps, decay if decays else 0.0)
            return _adamw(param, grad.to(param.dtype), mu, nu, *settings)

        updates, mu, nu = map_several(3, leaf, params, grads, state.mu, state.nu, mask_of("adamw()", mask, params))
        return updates, AdamState(count, mu, nu)

    return GradientTransformation(parts.init_adam, update)


def _adamw(param: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if (tracer := active()) is None or tracer.role != "update":  # inside a loss it must stay differentiable
        return fused.adamw(param, *args)
    return tracer.apply(fused.ADAMW, param, *args, out=tuple(torch.empty_like(param) for _ in range(3)))


def lamb(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    *,
    weight_decay: Rate = 0.0,
    mask: PerLeaf = None,
) -> GradientTransformation:
    """LAMB (You et al., 2019): AdamW's direction, scaled for each whole leaf to the norm of its weights."""
    check_rates("lamb()", learning_rate=learning_rate, weight_decay=weight_decay)
    parts.check_adam("lamb()", b1, b2, eps)
    return chain(
        parts.scale_by_adam(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        parts.scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def lars(
    learning_rate: Rate,
    weight_decay: Rate = 0.0,
    weight_decay_mask: PerLeaf = True,
    trust_coefficient: float = 0.001,
    eps: float = 0.0,
    trust_ratio_mask: PerLeaf = True,
    momentum: Rate | None = 0.9,
    nesterov: bool = False,
) -> GradientTransformation:
    """LARS (You et al., 2017): momentum on `rate * ratio * (grad + decay * param)`.

    A whole leaf's ratio is `trust_coefficient * |param| / (|grad| + decay * |param| + eps)`. It is 1 if either norm is
    zero, or if the leaf's `trust_ratio_mask` is False.
    """
    check_rates("lars()", learning_rate=learning_rate, weight_decay=weight_decay)
    check_range("lars()", trust_coefficient=trust_coefficient, eps=eps)

    def scaled(decay: Tensor | float, grads: Tree, params: Tree) -> Tree:
        def leaf(grad: Tensor, param: Tensor, decays: bool, adapts: bool) -> Tensor:
            own = decay if decays and weight_decay else None
            update = grad if own is None else grad + (own * param).to(grad.dtype)
            if not adapts:
                return update
            size = square_sum(param).sqrt()
            extra = eps if own is None else own * size + eps
            return parts.trusted(update, size, square_sum(grad).sqrt(), trust_coefficient, extra)

        check_params("lars()", grads, params)
        masks = (mask_of("lars()", mask, params) for mask in (weight_decay_mask, trust_ratio_mask))
        return tree.tree_map(leaf, grads, params, *masks)

    return chain(
        parts.scheduled(weight_decay, scaled),
        scale_by_learning_rate(learning_rate),
        _momentum("lars()", momentum, nesterov),
    )
