"""`freeze`: leaves that are read and not trained."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.api.function import Function, apply
from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.graph.transform import Transform


@dataclass(frozen=True)
class Freeze(Transform):
    params: tuple[str, ...]
    keep: tuple[str, ...]

    portable = True

    def wrap(self, fn: Function) -> Function:
        return functools.partial(self._call, fn)

    def _call(self, fn: Function, /, params: Tree, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten(params)
        named, kept = (tree.first_matches("freeze()", x, tree.paths(structure)) for x in (self.params, self.keep))
        leaves = [
            leaf.detach() if frozen is not None and spared is None and isinstance(leaf, torch.Tensor) else leaf
            for leaf, frozen, spared in zip(leaves, named, kept)
        ]
        return fn(structure.unflatten(leaves), *args, **kwargs)


def _globs(name: str, given: Any) -> tuple[str, ...]:
    globs = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | dict) else (given,)
    if not all(isinstance(glob, str) for glob in globs):
        raise Error(f"freeze(): {name} takes a list of patterns, such as ['embed', 'layers/0/*'], not {given!r}.")
    return globs


def freeze(fn: Function | None = None, *, params: str | Iterable[str] = "*", keep: str | Iterable[str] = ()) -> Any:
    """The same function, with the leaves that match `params` and not `keep` detached.

    >>> loss = freeze(lambda params, x: params["base"] * params["adapter"] * x, keep=["adapter"])
    >>> torch.func.grad(loss)({"base": torch.tensor(2.0), "adapter": torch.tensor(3.0)}, 1.0)
    {'base': tensor(0.), 'adapter': tensor(2.)}

    A frozen leaf keeps its bits. It has no optimizer state, decay or gradient traffic, and `zero` still splits it.
    """
    return apply("freeze()", Freeze(_globs("params", params), _globs("keep", keep)), fn)
