"""`remat`: compute again in the backward pass, and keep less from the forward one."""

import functools
from dataclasses import dataclass
from typing import Any

from colofunc.api.function import Function, apply
from colofunc.graph import trace
from colofunc.graph.transform import Transform
from colofunc.transforms.remat.eager import recomputed


@dataclass(frozen=True)
class Remat(Transform):
    portable = True

    def wrap(self, fn: Function) -> Function:
        return functools.partial(_in_scope, fn)


def _in_scope(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (tracer := trace.active()) is None:
        return recomputed(fn, *args, **kwargs)
    with tracer.scope():
        return fn(*args, **kwargs)


def remat(fn: Function | None = None) -> Any:
    """The same function, whose backward pass keeps only its inputs and computes the rest again.

    >>> @remat
    ... def block(layer, x): ...

    It goes on any function, inside or around the loss, and nests. Dropout repeats its mask. Outside a runner it
    saves nothing, and only calls the function.
    """
    return apply("remat()", Remat(), fn)
