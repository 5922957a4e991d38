"""A tensor that stays on disk, so that each rank can read only its own piece."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.core import compat, tree
from colofunc.core.errors import Error, describe
from colofunc.core.layout import REPLICATED, At, Box, Layout, Shape, Sizes, shape_of

Tensor = torch.Tensor
aten = torch.ops.aten


class Lazy(Tensor):
    """`source(box)` reads a part of it into new memory. `origin` says which tensor it is, alike on every rank.

    A cast stays lazy. Any other torch op reads the whole tensor, and gives a plain result.
    """

    source: Callable[[Box], Tensor]
    origin: str
    fill: Callable[[Box, Tensor], Tensor] | None = None  # reads a part into a dense host tensor, if the source can

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, shape: Shape, dtype: torch.dtype, source: Callable[[Box], Tensor], origin: str) -> "Lazy":
        lazy = compat.make_wrapper(cls, shape, dtype=dtype, device="cpu")
        lazy.source, lazy.origin = source, origin
        return lazy

    def __init__(self, *_: Any) -> None:
        pass

    def piece(self, layout: Layout, sizes: Sizes, at: At) -> Tensor:
        return self.source(layout.box(tuple(self.shape), sizes, at))

    def whole(self) -> Tensor:
        return self.piece(REPLICATED, {}, {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in (aten.detach.default, aten.alias.default):
            return Lazy(args[0].shape, args[0].dtype, args[0].source, args[0].origin)
        if op is aten._to_copy.default and str(kwargs.get("device") or "cpu") == "cpu" and not kwargs.get("pin_memory"):
            x, dtype = args[0], kwargs.get("dtype") or args[0].dtype
            return Lazy(x.shape, dtype, functools.partial(_cast, x.source, dtype), x.origin)
        for index, argument in enumerate(compat.schema(op).arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            for x in tree.leaves(given) if argument.is_write else ():
                if isinstance(x, Lazy):
                    x.refuse_write()
        args, kwargs = tree.map_tensors(loaded, (args, kwargs))
        return op(*args, **kwargs)

    def refuse_write(self, *_: Any) -> None:
        raise Error(f"{self!r} is on disk, and cannot be written to. Change x.clone(), which is in memory.")

    __setitem__ = refuse_write  # torch's own would write to a view, which is a copy here

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Lazy({describe(self.dtype, self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Lazy, (tuple(self.shape), self.dtype, self.source, self.origin)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy()

    def tolist(self) -> Any:
        return self.whole().tolist()


def loaded(x: Tensor) -> Tensor:
    return x.whole() if isinstance(x, Lazy) else x


def _cast(source: Callable[[Box], Tensor], dtype: torch.dtype, box: Box) -> Tensor:
    return source(box).to(dtype)


def deferred(fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`fn(*inputs)`. If they are lazy so is the result, and reading any part of it reads them whole."""
    if not all(isinstance(x, Lazy) for x in inputs):
        return fn(*inputs)
    result = fn(*(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in inputs))
    origin = " ".join(x.origin for x in inputs if isinstance(x, Lazy))
    return Lazy(tuple(result.shape), result.dtype, functools.partial(_computed, fn, inputs), origin)


def _computed(fn: Callable[..., Tensor], inputs: Sequence[Tensor], box: Box) -> Tensor:
    factors = [factor for dim in box for factor in dim]
    whole = fn(*map(loaded, inputs)).reshape([factor.size for factor in factors])
    part = whole[tuple(slice(factor.start, factor.start + factor.length) for factor in factors)]
    return part.clone(memory_format=torch.contiguous_format).view(shape_of(box))
