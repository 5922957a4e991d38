"""Casts each op's operands as the table says.

It works above autograd, so a cast has a gradient like any op, eagerly, in a trace and under `torch.func`. torch's
autocast flags are raised meanwhile, though its kernels never see them. Code written for autocast then behaves:
`torch.autocast(enabled=False)` keeps rotary angles exact, and `custom_bwd` knows the dtype of its forward pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from colofunc.core import compat, tree
from colofunc.core.arguments import found_in, mapped
from colofunc.graph import trace
from colofunc.graph.ir import Value, viewed
from colofunc.transforms.precision import fp8
from colofunc.transforms.precision.table import kind_of

Tensor = torch.Tensor
Flags = list[tuple[bool, torch.dtype]]


@functools.cache
def _devices() -> tuple[str, ...]:
    return "cpu", getattr(torch.accelerator.current_accelerator(), "type", "cuda")


def _swap_flags(flags: Flags) -> Flags:
    before = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _devices()]
    for device, (enabled, dtype) in zip(_devices(), flags):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    return before


@contextlib.contextmanager
def _autocast(enabled: bool, dtype: torch.dtype) -> Iterator[None]:
    """`torch.autocast` for every device, whether or not this host has one that supports the dtype."""
    flags, cached = _swap_flags([(enabled, dtype)] * len(_devices())), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        _swap_flags(flags)
        torch.set_autocast_cache_enabled(cached)


def _widened(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype.itemsize < dtype.itemsize else x


def _saturated(mask: Any, dtype: torch.dtype) -> Any:
    """A mask's "very negative" must stay finite, or a row that is all padding turns into NaN."""
    least = torch.finfo(dtype).min
    if isinstance(mask, Tensor) and mask.is_floating_point() and mask.dtype != dtype:
        return torch.where(mask.isinf(), mask, mask.clamp(min=max(least, torch.finfo(mask.dtype).min)))
    return max(mask, least) if isinstance(mask, int | float) and mask != -torch.inf else mask


_MASKS = {"scaled_dot_product_attention": (3, "attn_mask"), "masked_fill": (2, "value"), "masked_fill_": (2, "value")}


class Casting(torch.overrides.TorchFunctionMode):
    def __init__(self, compute: torch.dtype) -> None:
        super().__init__()
        self._compute = compute
        self._dtype = torch.bfloat16 if compute == fp8.FORWARD else compute  # of all but fp8's matmuls
        self._casts: dict[Any, tuple[Tensor, Tensor, Value]] = {}

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._dtype.itemsize < 4:
            with _autocast(True, self._dtype), self:
                return fn(*args, **kwargs)
        # A block that asks for full precision gets it for the ops outside the table too.
        given, structure = tree.flatten((args, kwargs))
        wide = [_widened(x, self._dtype) if isinstance(x, Tensor) else x for x in given]
        args, kwargs = structure.unflatten(wide)
        with _autocast(True, self._dtype), self:
            result = fn(*args, **kwargs)
        for x, copy in zip(given, wide):
            if copy is not x and not copy.is_inference() and compat.was_written(copy):
                x.copy_(copy)
        return result

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(fn, "__name__", "").partition(".")[0]
        floats = [x for x in found_in((args, kwargs)) if x.is_floating_point()]
        device = _devices()[any(x.device.type == _devices()[1] for x in floats)]
        if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != self._dtype:
            return fn(*args, **kwargs)  # a block inside this one has decided
        if name == "multi_head_attention_forward" and compat.redispatch_function:
            with self:
                return compat.redispatch_function(fn, types, args, kwargs)
        if fn is torch.ops.higher_order.cond and trace.active():
            args = (args[0], *(functools.partial(self._branch, branch) for branch in args[1:3]), *args[3:])
        with _autocast(False, self._dtype):
            if not floats or kwargs.get("out") is not None:
                return fn(*args, **kwargs)
            return self._call(fn, name, list(args), dict(kwargs), floats)

    def _branch(self, fn: Callable[..., Any], *operands: Any) -> Any:
        """The branches of `torch.cond` must agree on their dtypes, and share no cast."""
        return tree.map_tensors(_widened, Casting(self._compute).run(fn, *operands))

    def _call(self, fn: Any, name: str, args: list[Any], kwargs: dict[str, Any], floats: list[Tensor]) -> Any:
        kind, dtype = kind_of(name), floats[0].dtype
        if name in _MASKS:
            (position, key), limit = _MASKS[name], self._dtype if kind else dtype
            args = [_saturated(x, limit) if index == position else x for index, x in enumerate(args)]
            kwargs = {each: _saturated(x, limit) if each == key else x for each, x in kwargs.items()}
        if kind is None or (kind == "target" and not (args and args[0] is floats[0])):
            return fn(*args, **kwargs)
        if kind == "lookup":  # rounding the rows lets the table be gathered in the compute dtype
            return fn(*args, **kwargs).to(self._dtype).to(dtype)
        if kind == "compute":
            dtype = self._dtype
        elif kind != "target":
            least = torch.float32 if kind == "wide" else dtype
            dtype = functools.reduce(torch.promote_types, (x.dtype for x in floats), least)
        args, kwargs = mapped((args, kwargs), lambda x: self._cast(x, dtype) if x.is_floating_point() else x)
        if self._compute == fp8.FORWARD and (found := fp8.layer(name, args, kwargs)) is not None:
            return found
        return fn(*args, **kwargs)

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """An activation is narrowed once, so that queries, keys and values share what is saved and what is sent.

        A weight is narrowed at each use, so that the gradients of its uses are summed in its own dtype.
        """
        tracer = trace.active()
        if tracer is None or dtype.itemsize >= x.dtype.itemsize or compat.under_torch_func():
            return x.to(dtype)
        if viewed(value := tracer.value(x)).node is None and x.requires_grad:
            return x.to(dtype)
        key = (id(x), value, dtype, x.requires_grad and torch.is_grad_enabled(), tracer.scopes, tracer.boundaries)
        if key not in self._casts or tracer.value(self._casts[key][1]) is not self._casts[key][2]:
            self._casts[key] = x, (cast := x.to(dtype)), tracer.value(cast)
        return self._casts[key][1]
