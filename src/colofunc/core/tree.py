"""Pytrees: optree's, with every Mapping as a node, paths joined by `/`, and globs over those paths."""

import contextlib
import difflib
import fnmatch
import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import optree
import torch

from colofunc.core.errors import Error, listing

Tree = Any
Structure = Any  # optree's PyTreeSpec, whose annotations do not fit trees of mixed leaves

_NAMESPACE = "colofunc"


def _open_mapping(mapping: Any) -> tuple[list[Any], "_Keys", tuple[Any, ...]]:
    keys = _Keys(optree.utils.total_order_sorted(mapping))
    keys.given = tuple(mapping)
    return [mapping[key] for key in keys], keys, tuple(keys)


class _Keys(tuple[Any, ...]):
    """Sorted keys, which compare equal in any order but remember the one given: a ModelOutput is indexed by it."""

    given: tuple[Any, ...]


def _close_mapping(kind: type, keys: Any, children: Iterable[Any]) -> Any:
    found = dict(zip(keys, children))
    items = {key: found[key] for key in keys.given}
    for build in (lambda: kind(items), lambda: kind(**items)):
        with contextlib.suppress(TypeError, ValueError):
            if set(rebuilt := build()) == set(items):
                return rebuilt
    return items


def flatten(tree: Tree, none_is_leaf: bool = False) -> tuple[list[Any], Structure]:
    while True:
        leaves, structure = optree.tree_flatten(tree, none_is_leaf=none_is_leaf, namespace=_NAMESPACE)
        unopened = [kind for kind in set(map(type, leaves)) if issubclass(kind, Mapping)]
        if not unopened:
            return leaves, structure
        for kind in unopened:  # optree goes by exact class, so each Mapping is registered when first met
            close = functools.partial(_close_mapping, kind)
            optree.register_pytree_node(kind, _open_mapping, close, namespace=_NAMESPACE)


def one_level(node: Tree) -> Structure:
    """The structure of a node alone, with a leaf for each child."""
    flatten(node)  # registers a new Mapping
    return optree.tree_structure(node, lambda x: x is not node, none_is_leaf=True, namespace=_NAMESPACE)


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def paths(structure: Structure) -> list[str]:
    return ["/".join(map(str, path)) for path in structure.paths()]


def tree_map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`fn` of each leaf of `tree` and of what the other trees hold at the same path."""
    found, structure = flatten(tree)
    return structure.unflatten(map(fn, found, *map(structure.flatten_up_to, others)))


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: Tree) -> Tree:
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def matches(glob: str, path: str) -> bool:
    """fnmatch's rules: `*` crosses separators. `.` equals `/`."""
    return fnmatch.fnmatchcase(path.replace(".", "/"), glob.replace(".", "/"))


def first_matches(caller: str, globs: Iterable[str], names: Sequence[str]) -> list[str | None]:
    """For each name, the first glob that it matches. A glob that matches nothing is an error."""
    globs = list(globs)
    if odd := [glob for glob in globs if not isinstance(glob, str)]:
        raise Error(f"{caller}: patterns are strings such as 'layers/*/up', not {odd[0]!r}.")
    if unmatched := [glob for glob in globs if not any(matches(glob, name) for name in names)]:
        nearest = difflib.get_close_matches(unmatched[0], names, n=5, cutoff=0)
        raise Error(
            f"{caller}: these patterns match nothing:{listing(map(repr, unmatched))}"
            f"Correct or remove them. The nearest paths are:{listing(nearest)}".rstrip()
        )
    return [next((glob for glob in globs if matches(glob, name)), None) for name in names]


def hides_tensors(leaf: Any) -> bool:
    """Whether a tensor can be reached through the attributes or items of a leaf that is not one."""
    seen, stack = {}, [leaf]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor):
            return True
        if id(item) in seen or isinstance(item, str | int | float | type | ModuleType | FunctionType | MethodType):
            continue
        seen[id(item)] = item
        if isinstance(item, Mapping):
            stack.extend(item.values())
        elif isinstance(item, list | tuple | set | frozenset | deque):
            stack.extend(item)
        stack.extend(getattr(item, "__dict__", {}).values())
        for fields in map(vars, type(item).__mro__):
            slots = [name for name, x in fields.items() if isinstance(x, MemberDescriptorType)]
            stack.extend(getattr(item, slot, None) for slot in slots if "__slots__" in fields)
    return False
