"""`Transform`: the base of a user's own transform."""

import re

from colofunc.api.function import Function, apply
from colofunc.core.errors import Error
from colofunc.graph import transform as protocol

_PASSES = ("scaling", "layout", "storage", "cut", "wire")


class Transform(protocol.Transform):
    """The base of your own transforms. Override any of `wrap`, `layout` and `storage`. An instance is a decorator.

    >>> class Doubled(Transform):
    ...     def wrap(self, fn):
    ...         return lambda params, batch: 2 * fn(params, batch)
    >>> Doubled()(lambda params, batch: params * batch)(3, 4)
    24

    However they are stacked, yours wrap the function before colofunc's do, and their passes run after colofunc's.
    """

    def __call__(self, fn: Function) -> Function:
        """`fn` under this transform, and under those that it already has."""
        name = f"{type(self).__name__}()"
        if not callable(fn):
            raise Error(f"{name}: a transform takes a function, not {fn!r}. Options go to its constructor.")
        if taken := [hook for hook in ("order", "wrap", *_PASSES) if not callable(getattr(self, hook))]:
            raise Error(f"{name}: {taken[0]} is a method of every transform. Give your attribute another name.")
        return apply(name, self, fn)

    def wrap(self, fn: Function) -> Function:
        """The function to call or trace in the place of `fn`."""
        return fn

    def layout(self, plan: protocol.Plan) -> None:
        """Says how leaves are used, with `plan.use(leaf, P(...))`."""

    def storage(self, plan: protocol.Plan) -> None:
        """Says where params, gradients and moments are kept, with `plan.store(leaf, axis, stage=)`."""

    @property
    def portable(self) -> bool:  # type: ignore[override]
        return all(getattr(type(self), hook) is getattr(Transform, hook) for hook in _PASSES)

    def order(self) -> tuple[str, ...]:
        """After all of ours, whose keys are class names. An address would differ between ranks."""
        return ("~", type(self).__name__, re.sub(r" at 0x\w+", "", repr(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in vars(self).items())})"
