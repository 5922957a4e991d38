"""The optimizers. Each equals torch's of the same name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.graph import adamw as fused
from colofunc.graph import trace
from colofunc.optim.base import GradientTransformation, check_range, new_count
from colofunc.optim.rates import Rate, check_rate, rate_at

Tensor = torch.Tensor


class SgdState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    velocity: Tree


class AdamState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def sgd(learning_rate: Rate, momentum: float | None = None, nesterov: bool = False) -> GradientTransformation:
    """`torch.optim.SGD`. The rate may be a function of the step."""
    check_rate("sgd()", learning_rate)
    check_range("sgd()", momentum=0 if momentum is None else momentum)
    if nesterov and not momentum:
        raise Error("sgd(): nesterov=True needs a momentum, such as momentum=0.9.")

    def init(params: Tree) -> SgdState:
        return SgdState(new_count(params), tree.tree_map(torch.zeros_like, params) if momentum else None)

    def pushed(grads: Tree, velocity: Tree) -> Tree:
        return tree.tree_map(lambda grad, old: torch.add(grad, old, alpha=momentum), grads, velocity)

    def update(grads: Tree, state: SgdState, params: Tree = None) -> tuple[Tree, SgdState]:
        rate, velocity = -rate_at(learning_rate, state.count), None
        if momentum:
            velocity = pushed(grads, state.velocity)
            grads = pushed(grads, velocity) if nesterov else velocity
        return tree.tree_map(lambda grad: (grad * rate).to(grad.dtype), grads), SgdState(state.count + 1, velocity)

    return GradientTransformation(init, update)


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.01,
    mask: Tree | Callable[[Tree], Tree] = None,
) -> GradientTransformation:
    """`torch.optim.AdamW`. In a `train_step` it runs as torch's fused kernel, in place, on each rank's pieces.

    `mask` says which leaves decay: a tree of bools (or a prefix of one), or a function from the params to one.

    >>> import optree
    >>> optimizer = adamw(1e-3, mask=lambda params: optree.tree_map(lambda leaf: leaf.dim() > 1, params))
    """
    check_rate("adamw()", learning_rate)
    check_range("adamw()", 1, b1=b1, b2=b2)
    check_range("adamw()", eps=eps, weight_decay=weight_decay)

    def init(params: Tree) -> AdamState:
        return AdamState(new_count(params), *(tree.tree_map(torch.zeros_like, params) for _ in range(2)))

    def update(grads: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        if params is None:
            raise Error("adamw(): update needs the params, for weight decay. Call update(grads, state, params).")
        rate, count = rate_at(learning_rate, state.count), state.count + 1
        weights, structure = tree.flatten(params)
        decays = _decays(mask(params) if callable(mask) else mask, structure)
        results = [
            _adamw(*leaf, count, rate, fused.Settings(b1, b2, eps, weight_decay if decay else 0.0))
            for decay, *leaf in zip(decays, weights, *map(structure.flatten_up_to, (grads, state.mu, state.nu)))
        ]
        updates, mu, nu = (structure.unflatten(result[index] for result in results) for index in range(3))
        return updates, AdamState(count, mu, nu)

    return GradientTransformation(init, update)


def _adamw(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    param, tracer = args[0], trace.active()
    if param.is_complex():
        raise Error("adamw(): complex leaves are not supported. Store the real and imaginary parts.")
    if tracer is None or tracer.role != "update":  # inside a loss it must stay differentiable
        return fused.adamw(*args)
    outs = tuple(torch.empty_like(param) for _ in range(3))
    return tracer.apply(fused.ADAMW, param, args[1].to(param.dtype), *args[2:-1], *args[-1], out=outs)


def _decays(mask: Tree, params: tree.Structure) -> list[bool]:
    flags, structure = tree.flatten(True if mask is None else mask)
    by_path, found = dict(zip(structure.paths(), flags)), []
    for path in params.paths():
        flag = next((by_path[path[:length]] for length in range(len(path) + 1) if path[:length] in by_path), None)
        if not isinstance(flag, bool):
            raise Error(f"adamw(): the mask has {flag!r} for the leaf {'/'.join(map(str, path))}, and needs a bool.")
        found.append(flag)
    return found
