"""The protocol, and what composes it."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.tree import Tree

PerLeaf = (
    Tree | Callable[[Tree], Tree]
)  # a tree like the params, a prefix of one, a dict of globs, or a function to one


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(updates, state, params)` gives `(updates, state)`."""

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]


def stateless(fn: Callable[[Tree, Tree], Tree]) -> GradientTransformation:
    """The part that turns updates into `fn(updates, params)`."""
    return GradientTransformation(lambda params: (), lambda updates, state, params=None: (fn(updates, params), state))


def chain(*parts: GradientTransformation) -> GradientTransformation:
    """Each part transforms the updates of the one before it."""
    check_optimizers("chain()", *parts)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for part, own in zip(parts, state, strict=True):
            updates, own = part.update(updates, own, params)
            states.append(own)
        return updates, tuple(states)

    return GradientTransformation(lambda params: tuple(part.init(params) for part in parts), update)


def partition(transforms: Mapping[Hashable, GradientTransformation], param_labels: PerLeaf) -> GradientTransformation:
    """Each leaf is updated by the transform that its label names, which sees None for all other leaves.

    >>> from colofunc.optim import adamw, muon
    >>> optimizer = partition({"hidden": muon(0.02), "rest": adamw(3e-4)}, {"layers/*/weight": "hidden", "*": "rest"})

    The labels are a tree like the params (or a prefix of one), a dict from globs, or a function from the params to one.
    """
    if not isinstance(transforms, Mapping):
        raise Error(f"partition(): the first argument is a dict from labels to optimizers, not {transforms!r}.")
    check_optimizers("partition()", *transforms.values())
    return _partition("partition()", transforms, param_labels)


def masked(inner: GradientTransformation, mask: PerLeaf) -> GradientTransformation:
    """`inner` on the leaves whose mask is True. The updates of the others pass unchanged."""
    check_optimizers("masked()", inner)
    both = _partition("masked()", {True: inner, False: chain()}, mask)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        updates, states = both.update(updates, {True: state, False: ()}, params)
        return updates, states[True]

    return GradientTransformation(lambda params: both.init(params)[True], update)


def _partition(
    caller: str, parts: Mapping[Hashable, GradientTransformation], labels: PerLeaf
) -> GradientTransformation:
    def only(label: Hashable, found: Tree, leaves: Tree) -> Tree:
        if leaves is None:
            return None
        return tree.tree_map(lambda own, leaf: leaf if own == label else None, found, leaves)

    def init(params: Tree) -> Tree:
        found = per_leaf(caller, labels, params, list(parts))
        return {label: part.init(only(label, found, params)) for label, part in parts.items()}

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        found = per_leaf(caller, labels, updates if params is None else params, list(parts))
        results, states = [], {}
        for label, part in parts.items():
            result, states[label] = part.update(only(label, found, updates), state[label], only(label, found, params))
            results.append(result)
        return tree.tree_map(lambda label, *each: each[list(parts).index(label)], found, *results), states

    return GradientTransformation(init, update)


def per_leaf(caller: str, given: PerLeaf, params: Tree, allowed: list[Any]) -> Tree:
    """A tree like the params, with what `given` says of each leaf."""
    items, layout = tree.flatten(given(params) if callable(given) else given)
    # Leaves that are not trained count as matches, so that freezing one breaks no pattern.
    leaves, structure = tree.flatten(params, none_is_leaf=True)
    names, by_path = tree.paths(structure), dict(zip(layout.paths(), items))
    roots = {path[:1] for path in structure.paths()}
    if all(len(path) == 1 and isinstance(path[0], str) for path in by_path) and not roots.issuperset(by_path):
        globs = layout.unflatten(items)  # in the order given
        found = [globs.get(glob) for glob in tree.first_matches(caller, globs, names)]
    else:
        prefixes = ([path[:length] for length in range(len(path) + 1)] for path in structure.paths())
        found = [next((by_path[prefix] for prefix in each if prefix in by_path), None) for each in prefixes]
    if odd := [
        f"{item!r} for the leaf {name}"
        for name, leaf, item in zip(names, leaves, found)
        if leaf is not None and (item is None or isinstance(item, torch.Tensor) or item not in allowed)
    ]:
        raise Error(f"{caller}: each leaf needs one of {allowed}, but there is:{listing(odd)}".rstrip())
    return structure.unflatten(None if leaf is None else item for leaf, item in zip(leaves, found))


def mask_of(caller: str, mask: PerLeaf, params: Tree) -> Tree:
    """A bool for each leaf. No mask means all."""
    return per_leaf(caller, True if mask is None else mask, params, [True, False])


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf. An update of None leaves its leaf alone."""
    return tree.tree_map(
        lambda param, update: param if update is None else (param + update).to(param.dtype), params, updates
    )


def map_several(count: int, fn: Callable[..., Any], first: Tree, *others: Tree) -> list[Tree]:
    """`tree_map` of a function with `count` results: a tree for each."""
    leaves, structure = tree.flatten(first)
    results = list(map(fn, leaves, *map(structure.flatten_up_to, others)))
    return [structure.unflatten(result[index] for result in results) for index in range(count)]


def new_count(params: Tree) -> torch.Tensor:
    """A count of steps, on the device of the params so that reading it never waits for the host."""
    return torch.zeros((), dtype=torch.int64, device=next((leaf.device for leaf in tree.leaves(params)), None))


def zeros_like(params: Tree) -> Tree:
    return tree.tree_map(torch.zeros_like, params)


def check_range(caller: str, upper: float = math.inf, **numbers: Any) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | float) or not 0 <= number < upper:
            raise Error(f"{caller}: {name} must be a number in [0, {upper}), not {number!r}.")


def check_optimizers(caller: str, *parts: Any) -> None:
    for part in parts:
        if not (callable(getattr(part, "init", None)) and callable(getattr(part, "update", None))):
            raise Error(f"{caller}: an optimizer needs init and update, as cf.optim.adamw(1e-3) has. Got {part!r}.")


def check_params(caller: str, updates: Tree, params: Tree) -> None:
    if params is None and updates is not None:
        raise Error(f"{caller}: update needs the params. Call update(grads, state, params).")
