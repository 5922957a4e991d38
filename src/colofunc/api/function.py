"""A function with transforms on it, which is still a function."""

import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from colofunc.api.placed import Placed
from colofunc.compiler.tracing import wrapped
from colofunc.core import compat, tree
from colofunc.core.errors import Error, user_line
from colofunc.graph import trace
from colofunc.graph.transform import Transform, in_order

Function = Callable[..., Any]


class Transformed:
    """Runs eagerly on plain tensors, and on their mesh on placed ones."""

    run_placed: ClassVar[Callable[..., Any]]  # set by `api.eager`
    __wrapped__: Function

    def __init__(self, fn: Function, transforms: tuple[Transform, ...]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.transforms = in_order(transforms)
        self.runners: dict[str, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace.active():
            if lost := [transform for transform in self.transforms if not transform.portable]:
                raise Error(
                    f"{user_line()} calls a function that has {lost[0]} from inside the function being run, where it "
                    "would have no effect. Apply the transform to the outermost function."
                )
        elif any(
            isinstance(x, torch.Tensor) and type(compat.unwrapped(x)) is Placed for x in tree.leaves((args, kwargs))
        ):
            return type(self).run_placed(self, args, kwargs)
        return wrapped(self.__wrapped__, self.transforms)(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{getattr(self, '__qualname__', self.__wrapped__)} under {', '.join(map(repr, self.transforms))}>"


def opened(caller: str, fn: Function) -> tuple[Function, tuple[Transform, ...]]:
    """The plain function, and its transforms."""
    if isinstance(fn, Transformed):
        return fn.__wrapped__, fn.transforms
    if isinstance(fn, functools.partial) and isinstance(fn.func, Transformed) and not fn.args:
        return functools.partial(fn.func.__wrapped__, **fn.keywords), fn.func.transforms
    if not callable(fn):
        raise Error(f"{caller}: the first argument must be a function, not {fn!r}. Options are keywords.")
    return fn, ()


def apply(caller: str, transform: Transform, fn: Function | None) -> Any:
    """`fn` under the transform, or with no `fn` the decorator that does that."""
    if fn is None:
        return functools.partial(apply, caller, transform)
    plain, others = opened(caller, fn)
    return Transformed(plain, (*others, transform))
