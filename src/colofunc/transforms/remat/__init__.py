"""`remat`: compute again in the backward pass, and keep less from the forward one."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from colofunc.api.function import Function, apply
from colofunc.core import compat, tree
from colofunc.core.errors import Error, user_line
from colofunc.core.stores import Store, bytes_in, store_for
from colofunc.graph import trace
from colofunc.graph.ir import Scope, viewed
from colofunc.graph.transform import Transform
from colofunc.transforms.remat import policies
from colofunc.transforms.remat.eager import recomputed

Anything = TypeVar("Anything")


@dataclass(frozen=True)
class Remat(Transform):
    policy: Any
    budget: int | None
    store: Store | None

    portable = True

    def wrap(self, fn: Function) -> Function:
        return functools.partial(self._call, fn)

    def _call(self, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := trace.active()) is None:
            return recomputed(fn, *args, **kwargs)
        start = len(tracer.graph.nodes)
        with tracer.scope(Scope(policies.keeps_for(self.policy), self.budget, self.store)):
            result = fn(*args, **kwargs)
        if wanted := policies.names_in(self.policy):
            given = {name for node in tracer.graph.nodes[start:] for name in node.origin.names}
            if not wanted <= given:
                raise Error(
                    f"remat() at {user_line()}: the policy keeps {sorted(wanted - given)}, but the values that the "
                    f"function computes have the names {sorted(given)}. Mark them with cf.named(x, name)."
                )
        return result


def remat(
    fn: Function | None = None,
    *,
    policy: str | Collection[str] | Callable[[Any], bool] | None = None,
    budget: int | str | None = None,
    offload: str | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Any:
    """The same function, whose backward pass keeps only its inputs and computes the rest again.

    >>> @remat(policy="keep_matmuls")
    ... def block(layer, x): ...

    It goes on any function, inside or around the loss, and nests. Dropout repeats its mask.

    `policy` says what is computed again: "everything", all but matmuls ("keep_matmuls"), only "attention", or
    "nothing". It may also list the names (see `named`) of values to keep, or be a function that says of an op whether
    to keep its result. In its place, `budget` asks for the least recomputation that holds a rank's activations within
    that many bytes. `offload` moves what is kept to the "cpu", or to the "disk" in `folder`. All three are plans for a
    runner: an eager call computes everything again.
    """
    policies.keeps_for(policy)
    if policy is not None and budget is not None:
        raise Error("remat(): a budget chooses what to keep, and so does a policy. Give one, or nest two remats.")
    return apply("remat()", Remat(policy, bytes_in("remat()", budget), store_for("remat()", offload, folder)), fn)


def named(x: Anything, name: str) -> Anything:
    """Returns `x`, a tensor or a tree of them, and gives it a name by which a `remat` policy can keep it.

    >>> block = remat(lambda w, x: named(x @ w, "hidden").tanh(), policy=["hidden"])
    """
    if not isinstance(name, str):
        raise Error(f"named(): the second argument is the name, a string, not {name!r}.")
    for leaf in tree.leaves(x) if (tracer := trace.active()) else ():
        if tracer and isinstance(leaf, torch.Tensor) and (node := viewed(tracer.value(compat.unwrapped(leaf))).node):
            node.origin = dataclasses.replace(node.origin, names=(*node.origin.names, name))
    return x
