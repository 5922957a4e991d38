"""Microbatches as one more axis, laid out in time.

By default the partitioner splits the batch over that axis like any other, and the function keeps its meaning.
`mean_over_chunks` is the other meaning, where each microbatch is a batch of its own.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.core import tree
from colofunc.core.errors import Error, describe, listing
from colofunc.graph import ops, random, trace
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor


@dataclass(frozen=True)
class TimeAxis:
    name: str  # as errors show it
    size: int
    chunked: bool  # whether each index is a contiguous chunk with a loss of its own


# Each takes (x, axis name), and changes only how x lies on that axis. `shard_map` uses them on the mesh's axes.
ENTER = Primitive("enter", ops.identity, view=True, per_rank=True)  # a batch's rows -> each one's own chunk
LEAVE = Primitive("leave", ops.identity, view=True, per_rank=True)  # and back
VARY = Primitive("vary", ops.identity, view=True)  # one value -> each microbatch's own copy
TOTAL = Primitive("total", ops.identity, view=True, per_rank=True)  # each one's own value -> their sum
# Takes (changed, copy, axis name), where `copy` came from VARY. Each microbatch's copy is then what the one before
# left in `changed`, and the result is what the last one left.
CARRY = Primitive("carry", ops.identity, view=True)

TRANSPOSES = {ENTER: LEAVE, LEAVE: ENTER, VARY: TOTAL, TOTAL: VARY}


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Primitive, axis: TimeAxis) -> Tensor:
        ctx.op, ctx.axis, shape = op, axis, list(x.shape)
        if op in (ENTER, LEAVE):
            shape[0] = shape[0] // axis.size if op is ENTER else shape[0] * axis.size
        return trace.current().apply(op, x, axis.name, out=x.new_empty(shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Cross.apply(grad, TRANSPOSES[ctx.op], ctx.axis), None, None


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def mean_over_chunks(fn: Callable[..., Any], axis: TimeAxis) -> Callable[..., Any]:
    """Calls `fn` on equal, contiguous chunks of the batch. Scalar results are averaged and the others concatenated."""

    def chunked(params: tree.Tree, batch: tree.Tree, *rest: Any, **options: Any) -> Any:
        leaves, structure = tree.flatten(batch)
        if odd := [
            f"{path or '(the batch)'}  {describe(leaf.dtype, leaf.shape)}"
            for path, leaf in zip(tree.paths(structure), leaves)
            if _has_rows(leaf) and len(leaf) % axis.size
        ]:
            raise Error(
                f"{axis.name}: per_microbatch=True needs {axis.size} equal chunks, but these have other numbers of "
                f"rows:{listing(odd)}Change the batch size, or the number of microbatches."
            )

        def call(params: tree.Tree, chunk: Callable[[Tensor], Tensor]) -> Any:
            return fn(params, structure.unflatten(chunk(x) if _has_rows(x) else x for x in leaves), *rest, **options)

        if trace.active():
            return _traced(call, params, axis)
        results = [call(params, functools.partial(_chunk, index, axis.size)) for index in range(axis.size)]
        return tree.tree_map(_join, *results)

    return chunked if axis.size > 1 else fn


def _chunk(index: int, count: int, x: Tensor) -> Tensor:
    return x.chunk(count)[index]


def _join(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    return torch.cat(parts) if parts[0].dim() else torch.stack(parts).sum() / len(parts)


def _traced(call: Callable[..., Any], params: tree.Tree, axis: TimeAxis) -> Any:
    tracer = trace.current()

    def cross(op: Primitive, x: Tensor) -> Tensor:
        return _Cross.apply(x, op, axis)

    copies = tree.map_tensors(functools.partial(cross, VARY), params)
    pairs = [pair for pair in zip(tree.leaves(params), tree.leaves(copies)) if isinstance(pair[0], Tensor)]
    before, key = [tracer.value(copy) for _, copy in pairs], tracer.key
    if key is not None:
        tracer.key = random.fold(key, cross(ENTER, torch.arange(axis.size))[0])
    results = call(copies, functools.partial(cross, ENTER))
    tracer.key = key
    for (leaf, copy), start in zip(pairs, before):
        if tracer.value(copy) is not start:
            tracer.assign(
                leaf, tracer.builder.add(CARRY, (tracer.value(copy), start, axis.name), start.shape, start.dtype)
            )
    return tree.map_tensors(lambda x: cross(LEAVE, x) if x.dim() else cross(TOTAL, x / axis.size), results)
