"""Catches the torch functions that would trace differently on each device, or not at all, before torch runs them."""

import functools
from typing import Any

import numpy
import torch
import torch.nn.functional as F

from colofunc.core import compat, tree
from colofunc.graph import trace
from colofunc.graph.attention import scaled_dot_product_attention
from colofunc.graph.cond import cond
from colofunc.graph.recurrent import RECURRENT

Tensor = torch.Tensor


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    if not training or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    dropped = torch.native_dropout(input, p, True)[0]
    return input.copy_(dropped) if inplace else dropped


def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False) -> Any:
    slope = torch.empty_like(x).uniform_(lower, upper) if training else (lower + upper) / 2
    y = torch.where(x > 0, x, x * slope)
    return x.copy_(y) if inplace else y


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return y if bias is None else y + bias


def _dense(lookup: Any, *args: Any, **options: Any) -> Tensor:
    """A sparse gradient is the same gradient."""
    return lookup(*args, **options | {"sparse": False})


def _numpy(x: Tensor, dtype: Any = None, **_: Any) -> Any:
    contents = trace.current().contents(x, "numpy")
    with compat.outside_trace():
        return numpy.array(contents.numpy(), dtype)


def _tensor(make: Any, data: Any, *args: Any, **options: Any) -> Tensor:
    """`torch.tensor([a, b])` reads the numbers out of `a` and `b`."""
    if isinstance(data, list | tuple) and any(isinstance(x, Tensor) for x in tree.leaves(data)):
        parts = [x.detach().reshape(()) if isinstance(x, Tensor) else _tensor(make, x, *args, **options) for x in data]
        joined = torch.as_tensor(torch.stack(parts).detach(), dtype=args[0] if args else options.get("dtype"))
        return joined.requires_grad_(options.get("requires_grad", False))
    return make(data, *args, **options)


_CAPTURED: dict[Any, Any] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    F.rrelu: _rrelu,
    F.bilinear: _bilinear,
    **{lookup: functools.partial(_dense, lookup) for lookup in (F.embedding, F.embedding_bag)},
    **{make: functools.partial(_tensor, make) for make in (torch.tensor, torch.as_tensor)},
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _numpy),
    **RECURRENT,
}


class Capture(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is F.multi_head_attention_forward and compat.redispatch_function:
            with self:
                return compat.redispatch_function(fn, types, args, kwargs or {})
        if fn is torch.ops.higher_order.cond:
            with self:
                return cond(*args)
        return _CAPTURED.get(fn, fn)(*args, **(kwargs or {}))
