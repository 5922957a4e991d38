"""Plain torch's ops on placed tensors. Importing this also lets transformed functions take them."""

import functools
import operator
from typing import Any

import torch

from colofunc.api.function import Transformed
from colofunc.api.jit import forward_job, run
from colofunc.api.placed import Placed
from colofunc.api.placement import unshard
from colofunc.api.pullback import run_placed
from colofunc.api.runner import Runner
from colofunc.core import compat, tree
from colofunc.core.errors import Error
from colofunc.graph.ir import name_of

Tensor = torch.Tensor

_ops = Runner("An op on placed tensors", None, casual=True)
_NEEDS_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mutable: bool) -> Any:
    make = functools.partial(forward_job, _call, (), (1, 2) if mutable else (), role="update")
    return run(_ops, functools.partial(_keeping_arguments, make), (op, args, kwargs), {}, None)


def _run_op(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One op is a cached `jit` of that op."""
    tensors = [x for x in tree.leaves((args, kwargs)) if isinstance(x, Tensor)]
    needs_data = any(tag in op.tags for tag in _NEEDS_DATA)
    if name_of(op) == "index":
        needs_data = any(x.dtype == torch.bool for x in tensors[1:])
    if needs_data or kwargs.get("device") not in (None, tensors[0].device):
        return _call(op, *unshard((args, kwargs)))
    if torch.Tag.inplace_view in op.tags:
        raise Error(f"{name_of(op)} would change the shape of a placed tensor in place. Use its out-of-place form.")

    mutable = compat.schema(op).is_mutable
    result = _run(op, args, kwargs, mutable)
    for x in tree.leaves(result) if op.is_view else ():
        if isinstance(x, Placed):
            x.cell.base = args[0].cell.base or (args[0].cell, args[0].cell.writes)
    if mutable and isinstance(result, Tensor):
        return kwargs.get("out", args[0])
    return result


def _write(x: Placed, index: Any, value: Any) -> None:
    if torch.is_grad_enabled() and (x.requires_grad or getattr(value, "requires_grad", False)):
        raise Error(f"A write to part of {x!r} has no gradient. Use torch.where, or write under torch.no_grad().")
    _run(operator.setitem, (x, index, value), {}, mutable=True)


def _keeping_arguments(make: Any, *args: Any) -> Any:
    job = make(*args)
    job.donated = {value: None for value in job.donated if value in job.written}
    return job


Placed.run_op = staticmethod(_run_op)
Placed.write = _write
Transformed.run_placed = staticmethod(run_placed)
