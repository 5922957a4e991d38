"""Defines ops by simpler ones, so that few need a partitioning rule and no false dependency enters the graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from colofunc.core import compat
from colofunc.graph import random, trace
from colofunc.graph.decompose import indexing, losses, norms, plain, products  # noqa: F401  (they register)
from colofunc.graph.decompose.registry import Definition, definitions
from colofunc.graph.ir import name_of

Tensor = torch.Tensor
aten = torch.ops.aten


@functools.cache
def rewriter(has_rule: Callable[[compat.OpOverload], bool]) -> trace.Rewrite:
    """Our definition of an op if we have one, else torch's if the op has no rule."""

    @functools.cache
    def rewrite(op: compat.OpOverload) -> Definition | None:
        name = name_of(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return random.definition(name)
        if any(argument.is_out for argument in compat.schema(op).arguments):
            return None
        if name in definitions:
            return definitions[name]
        if name.endswith("_") or has_rule(op):
            return None
        if torch.Tag.view_copy in op.tags and name.endswith("_copy") and hasattr(aten, name[:-5]):
            return _by_position(op, getattr(aten, name[:-5]))
        if name.startswith("_foreach_"):
            renamed = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
            single = getattr(aten, renamed.get(name[9:], name[9:]), None)
            return single and _by_position(op, functools.partial(_for_each, single))
        return _by_position(op, compat.decompositions()[op]) if op in compat.decompositions() else trace.opaque

    return rewrite


def _by_position(op: compat.OpOverload, fn: Callable[..., Any]) -> Definition:
    count = sum(not argument.kwarg_only for argument in compat.schema(op).arguments)
    return lambda _, /, **named: fn(*list(named.values())[:count], **dict(list(named.items())[count:]))


def _for_each(op: Any, *given: Any, **kwargs: Any) -> list[Tensor]:
    args = list(given)
    if op in (aten.addcmul, aten.addcdiv):
        op = functools.partial(lambda op, a, b, c, value: op(a, b, c, value=value), op)
    elif op in (aten.add, aten.sub) and len(args) == 3:
        args, kwargs = args[:2], {"alpha": args[2]}
    elif op is aten.linalg_vector_norm:
        kwargs, args = {"dtype": args[2]}, args[:2]
    count = len(next(arg for arg in args if isinstance(arg, list)))
    return [op(*(arg[index] if isinstance(arg, list) else arg for arg in args), **kwargs) for index in range(count)]
