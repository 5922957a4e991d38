"""A call of a torch function, as a mode sees it. Its arguments are not a user's tree: they nest only plainly."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensor = torch.Tensor

_WRITES = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|[lr]shift)__")


def writes_first(name: str) -> bool:
    """Whether the function of this name works in place, on its first argument."""
    return bool(_WRITES.fullmatch(name))


def listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def found_in(item: Any, kind: type = Tensor) -> list[Any]:
    """The leaves of one kind in a call's arguments or results."""
    if isinstance(item, dict | list | tuple):
        return [leaf for inner in (item.values() if isinstance(item, dict) else item) for leaf in found_in(inner, kind)]
    return [item] if isinstance(item, kind) else []


def mapped(item: Any, fn: Callable[[Any], Any], kind: type = Tensor) -> Any:
    if type(item) is dict:
        return {key: mapped(inner, fn, kind) for key, inner in item.items()}
    if type(item) in (list, tuple):
        return type(item)([mapped(inner, fn, kind) for inner in item])
    if isinstance(item, tuple) and found_in(item, kind):  # a named one
        return mapped(tuple(item), fn, kind)
    return fn(item) if isinstance(item, kind) else item
