"""The arguments of one call, flattened: its tensors, and the key under which its program is cached."""

import copy
from collections.abc import Hashable, Iterable
from typing import Any

import numpy
import torch

from colofunc.api.placed import Form, Placed, form_of
from colofunc.core import compat, tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import Layout
from colofunc.graph.ir import Value

Tensor = torch.Tensor


class Static:
    """A leaf that is not a tensor, compared by value even if it cannot be hashed. 1, 1.0 and True differ."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash = hash(value)
        except TypeError:
            self._hash, self.value = hash(type(value)), copy.deepcopy(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        equal = self.value is other.value or self.value == other.value
        return isinstance(equal, bool | numpy.bool_) and bool(equal)

    def __repr__(self) -> str:
        return repr(self.value)


def _describe(leaf: Any) -> Form | Static:
    if type(leaf) is Placed:
        return leaf.form
    return form_of(leaf.shape, leaf.dtype, None, None) if isinstance(leaf, Tensor) else Static(leaf)


def values_of(abstract: tree.Tree) -> list[Value]:
    return [leaf for leaf in tree.leaves(abstract) if isinstance(leaf, Value)]


def filled(template: tree.Tree, items: Iterable[Any], statics: bool = True) -> tree.Tree:
    """The template with `items` for its Values, and None for its static leaves unless `statics`."""
    given = iter(items)
    return tree.tree_map(lambda leaf: next(given) if isinstance(leaf, Value) else leaf if statics else None, template)


class Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        self.leaves, self.structure = tree.flatten((args, kwargs or {}))
        self.described = tuple(map(_describe, self.leaves))
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def key(self) -> Hashable:
        return self.structure, self.described

    @property
    def forms(self) -> list[Form]:
        return [form for form in self.described if isinstance(form, Form)]

    @property
    def layouts(self) -> list[Layout | None]:
        return [form.layout for form in self.forms]

    def paths(self) -> list[str]:
        """Of the leaves, as `argument 0: layers/0/up`."""
        return [f"argument {path[1]}: {'/'.join(map(str, path[2:]))}".rstrip(": ") for path in self.structure.paths()]

    def abstract(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with a Value for each tensor."""
        return self.structure.unflatten(
            Value(form.shape, form.dtype) if isinstance(form, Form) else leaf
            for leaf, form in zip(self.leaves, self.described)
        )

    def check(self, caller: str) -> None:
        named = list(zip(self.paths(), self.leaves))
        hidden = [
            f"{path}  ({type(leaf).__name__})"
            for path, leaf in named
            if isinstance(leaf, numpy.ndarray) or (not isinstance(leaf, Tensor) and tree.hides_tensors(leaf))
        ]
        if hidden:
            raise Error(
                f"{caller}: these leaves hold data that a trace would freeze:{listing(hidden)}Pass tensors in dicts, "
                "lists or tuples. torch.from_numpy converts an array, and cf.from_module a module."
            )
        odd = [
            path
            for path, leaf in named
            if isinstance(leaf, Tensor) and (leaf.layout != torch.strided or leaf.is_nested)
        ]
        if odd:
            raise Error(f"{caller}: these tensors are sparse or nested:{listing(odd)}Pass dense ones.")

    def check_has_data(self, caller: str) -> None:
        if meta := [path for path, leaf in zip(self.paths(), self.leaves) if isinstance(leaf, Tensor) and leaf.is_meta]:
            raise Error(
                f"{caller}: these tensors are on the meta device, and have no values:{listing(meta)}"
                "Put values in their place. step.init makes them for the leaves that cf.from_module returns, if those "
                "are passed unchanged, and also takes a function of no arguments that builds the params."
            )

    def check_concrete(self, caller: str) -> None:
        if compat.under_torch_func():
            raise Error(f"{caller} cannot run under a torch.func transform. Apply that to the function itself.")
        if any(isinstance(tensor, compat.FakeTensor) for tensor in self.tensors):
            raise Error(f"{caller} cannot run inside a traced function. Use torch.func there.")
