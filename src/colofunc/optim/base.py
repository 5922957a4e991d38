"""The protocol, and what composes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(updates, state, params)` gives `(updates, state)`."""

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]


def chain(*parts: GradientTransformation) -> GradientTransformation:
    """Each part transforms the updates of the one before it."""

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for part, own in zip(parts, state, strict=True):
            updates, own = part.update(updates, own, params)
            states.append(own)
        return updates, tuple(states)

    return GradientTransformation(lambda params: tuple(part.init(params) for part in parts), update)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf. An update of None leaves its leaf alone."""
    return tree.tree_map(
        lambda param, update: param if update is None else (param + update).to(param.dtype), params, updates
    )


def new_count(params: Tree) -> torch.Tensor:
    """A count of steps, on the device of the params so that reading it never waits for the host."""
    return torch.zeros((), dtype=torch.int64, device=next((leaf.device for leaf in tree.leaves(params)), None))


def check_range(caller: str, upper: float = float("inf"), **numbers: Any) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | float) or not 0 <= number < upper:
            raise Error(f"{caller}: {name} must be a number in [0, {upper}), not {number!r}.")
