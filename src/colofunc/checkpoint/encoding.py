"""A pytree as JSON, with names in place of its tensors. Decoding imports nothing and calls no class of the user's."""

import base64
import functools
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import optree
import torch

from colofunc.checkpoint.files import CHECKSUMS, METADATA
from colofunc.core import tree as trees
from colofunc.core.errors import Error, listing
from colofunc.core.tree import Tree

Tensor = torch.Tensor
Json = Any
Keys = tuple[Any, ...]

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "deque": deque, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict}
_FROM_TEXT: dict[str, Any] = {"float": float, "complex": complex, "bytes": base64.b64decode}


def shown(keys: Keys) -> str:
    return "/".join(map(str, keys)) or "(the only leaf)"


def has_data(leaf: Any) -> bool:
    """Whether the leaf is stored in the data files, and not in the manifest."""
    return isinstance(leaf, Tensor | numpy.ndarray | numpy.generic)


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """A node's keys and children, or None for a leaf. A named tuple's keys are its fields."""
    if node is None or has_data(node):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if optree.is_namedtuple_instance(node):
        return list(zip(node._fields, node))
    if isinstance(node, list | tuple | deque):
        return list(enumerate(node))
    level = trees.one_level(node)
    return None if level.is_leaf() else list(zip(level.entries(), level.flatten_up_to(node)))


def walk(node: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each leaf with its keys. None is a leaf."""
    if (found := children(node)) is None:
        yield keys, node
    for key, child in found or ():
        yield from walk(child, (*keys, key))


def rebuilt(node: Tree, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Tree:
    """The tree, of the same classes, with `change(keys, leaf)` for each leaf of `walk` and each empty container."""
    if not (found := children(node)):
        return change(keys, node)
    new = {key: rebuilt(child, change, (*keys, key)) for key, child in found}
    level = trees.one_level(node)
    if level.is_leaf():  # a subclass of list or tuple
        return type(node)(new.values())
    return level.unflatten([new[key] for key in level.entries()] if isinstance(node, Mapping) else new.values())


def encode(tree: Tree) -> tuple[Json, dict[str, Tensor]]:
    """The JSON, and the tensors by the names that it has for them."""
    tensors, refused = dict[str, Tensor](), []

    def refuse(keys: Keys, node: Any) -> None:
        refused.append(f"{shown(keys)}  ({type(node).__name__})")

    def named(keys: Keys, x: Tensor) -> str:
        name = shown(keys).encode(errors="replace").decode()
        while name in tensors or name in (CHECKSUMS, METADATA):
            name += "'"
        tensors[name] = x
        return name

    def pairs(keys: Keys, items: list[tuple[Any, Any]]) -> Json:
        return [[visit(keys, key, True), visit((*keys, key), child)] for key, child in items]

    def visit(keys: Keys, node: Any, is_key: bool = False) -> Json:
        kind = type(node)
        if node is None or kind in (bool, int, str):
            return node
        if kind in (float, complex):
            return {kind.__name__: repr(node)}
        if kind is bytes:
            return {"bytes": base64.b64encode(node).decode()}
        if isinstance(node, numpy.generic) and (is_key or node.dtype.kind in "US"):
            return visit(keys, node.item())
        if isinstance(node, Tensor):
            return refuse(keys, node) if is_key else {"tensor": named(keys, node)}
        if has_data(node):
            if node.dtype.kind not in "biufc" or node.dtype.char in "gG" or isinstance(node, numpy.ma.MaskedArray):
                return refuse(keys, node)
            x = torch.from_numpy(numpy.array(node, node.dtype.newbyteorder("="), order="C"))
            return {"array" if isinstance(node, numpy.ndarray) else "scalar": named(keys, x)}
        if kind in (set, frozenset):
            return {kind.__name__: sorted((visit(keys, item, True) for item in node), key=repr)}
        if (items := children(node)) is None:
            return refuse(keys, node)
        if optree.is_namedtuple_instance(node):
            return {"named_tuple": [kind.__module__, kind.__name__, pairs(keys, items)]}
        if isinstance(node, list | tuple | deque):
            found = [visit((*keys, index), child, is_key) for index, child in items]
            return found if isinstance(node, list) else {"tuple" if isinstance(node, tuple) else "deque": found}
        return {"ordered_dict" if kind is OrderedDict else "dict": pairs(keys, items)}

    encoded = visit((), tree)
    if refused:
        raise Error(
            f"save(): these leaves or keys could be stored only by pickling them:{listing(refused)}Give tensors, "
            "arrays, numbers, strings, bytes and None, in dicts, lists and tuples. dataclasses.asdict makes a dict."
        )
    return encoded, tensors


def decode(node: Json, leaf: Callable[[str, str], Any]) -> Tree:
    """`leaf(kind, name)` gives a "tensor", or numpy's "array" or "scalar"."""
    if isinstance(node, list):
        return [decode(item, leaf) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in ("tensor", "array", "scalar"):
        return leaf(kind, content)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, leaf))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](decode(content, leaf))
    if kind == "named_tuple":
        items = dict(decode(content[2], leaf))
        return tuple.__new__(_named_tuple(content[0], content[1], tuple(items)), items.values())
    return _FROM_TEXT[kind](content)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class that was saved if this process has defined it, even in another module of its package, or a likeness."""
    kinds, found = type.__subclasses__(tuple), []
    for kind in kinds:
        kinds += type.__subclasses__(kind)
        if kind.__name__ == name and optree.is_namedtuple_class(kind) and kind._fields == fields:  # type: ignore[attr-defined]
            found += [kind] if kind.__module__.partition(".")[0] == module.partition(".")[0] else []
    return max(reversed(found), key=lambda kind: kind.__module__ == module) if found else _likeness(name, fields)


@functools.cache
def _likeness(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
