"""Lowers the nodes that communicate."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from colofunc.compiler.chunked import class_axes
from colofunc.compiler.emitter import Emitter, members
from colofunc.compiler.ring import ring_axis
from colofunc.core.layout import At, Cut, Shape, holders, share
from colofunc.core.mesh import rank_at
from colofunc.core.program import Group, Part, Register, Start
from colofunc.graph import ops
from colofunc.graph.ir import Node
from colofunc.partition.route import LOCAL, move_of, renaming


def participants(node: Node, mesh: dict[str, int]) -> dict[str, Sequence[int]]:
    """For each axis along which a node communicates, the indices that take part."""
    if move_of(node) not in (None, *LOCAL, "send"):
        return {axis: holders(node.args[0].layout[axis], mesh[axis]) for axis in node.args[2]}
    axes = node.args[2] if move_of(node) == "send" or node.op is ops.PPERMUTE else filter(None, [ring_axis(node)])
    return {axis: range(mesh[axis]) for axis in (*axes, *class_axes(node))}


def group_of(node: Node, mesh: dict[str, int], at: At) -> Group:
    return tuple(sorted(members(mesh, at, participants(node, mesh))))


def reshard(to: Emitter, node: Node, own: Any, at: At, into: Register | None) -> Register | None:
    """`own` is this rank's piece, if it has one. A gather may put its result in `into`.

    The node's option `wire`, if it has one, is a dtype to round the messages to.
    """
    (x, move, axes), out = node.args, node.outputs[0]
    result, axis, group = to.register(out, at), axes[0], group_of(node, to.mesh, to.at)
    wire = node.kwargs.get("wire")
    wire = wire if wire and wire.itemsize < out.dtype.itemsize else None
    part = functools.partial(Part, out.dtype, result.shape, wire=wire)
    if move == "send":
        sources, targets = (holders(value.layout[axis], to.sizes[axis]) for value in (x, out))
        for source, target in [(sources[target % len(sources)], target) for target in targets if target not in sources]:
            if at[axis] == source:
                to.emit(Start("exchange", group, (part(to=target),)), (own,), [])
            elif at[axis] == target:
                own = to.emit(Start("exchange", group, (part(source=source),)), (), [result])[0]
        return own if at[axis] in targets else None
    if move == "permute":
        names = renaming(x.layout, out.layout, to.sizes)
        source = rank_at(to.mesh, {**at, **{old: at[new] for old, new in names.items()}})
        target = rank_at(to.mesh, {**at, **{new: at[old] for old, new in names.items()}})
        return to.shift(own, group, target, source, result.shape)

    scatter = out.layout.cut(axis, x.shape, to.sizes, at) if move == "reduce_scatter" else None
    gather = x.layout.cut(axis, x.shape, to.sizes, at) if move == "all_gather" else None
    if move == "all_to_all":  # what is dealt is already split on the old factor, and what is joined on the new
        sizes, twice = {**to.sizes, "": to.sizes[axis]}, {**at, "": at[axis]}
        scatter = out.layout.set("", x.layout[axis]).cut(axis, x.shape, sizes, twice)
        gather = x.layout.set("", out.layout[axis]).cut(axis, x.shape, sizes, twice)
    known: dict[str, Any] = {"weight": max(to.register(value, {}).bytes for value in (x, out))}
    if move == "all_reduce" and wire:  # in its two halves, so that one rank sums each element and all get its bits
        lengths = tuple(share(math.prod(result.shape), len(group), index)[1] for index in range(len(group)))
        cut, summed = Cut(1, lengths, 1), Register((lengths[group.index(to.rank)],), out.dtype)
        to.emit(
            Start("reduce_scatter", group, (Part(out.dtype, summed.shape, cut, wire=wire),)), (own,), [summed], **known
        )
        return to.emit(Start("all_gather", group, (part(gather=cut),)), (summed,), [result], **known)[0]
    if move == "all_reduce":
        known["overwrites"] = [(own, result)]
    elif move == "all_gather" and into:
        known["into"] = {result: into}
    start = Start(move, group, (part(scatter, gather),), getattr(x.layout[axis], "op", "sum"))
    return to.emit(start, (own,), [result], **known)[0]


def _or_zeros(received: torch.Tensor, shape: Shape) -> torch.Tensor:
    return received if received.shape == shape else received.new_zeros(shape)


def ppermute(to: Emitter, node: Node, own: Register) -> Register:
    _, pairs, axes = node.args
    ranks = to.line(*axes)
    targets = {ranks[source]: ranks[target] for source, target in pairs}
    sources = {target: source for source, target in targets.items()}
    received = to.shift(own, ranks, targets.get(to.rank), sources.get(to.rank), own.shape)
    return to.emit(_or_zeros, (received, own.shape), Register(own.shape, own.dtype), view="plain")
