"""Ops that move elements and compute nothing."""

import math

from colofunc.graph.ir import Node
from colofunc.partition.rule import Call, Piece, Rule, broadcast, dims_of, flat_parts, rule_of, with_args


def _to_local_shape(node: Node, piece: Piece) -> Call:
    return with_args(node, {1: piece.shape(node.outputs[0])})


@rule_of("colofunc::reshape")
def _reshape(node: Node) -> Rule:
    return Rule([flat_parts(node.inputs[0])], [flat_parts(node.outputs[0])], linear=[(0,)], local=_to_local_shape)


@rule_of("colofunc::permute")
def _permute(node: Node) -> Rule:
    return Rule([dims_of(node.inputs[0])], [node.args[1]], linear=[(0,)])


@rule_of("colofunc::expand")
def _expand(node: Node) -> Rule:
    out = node.outputs[0]
    return Rule([broadcast(node.inputs[0], out.shape, dims_of(out))], [dims_of(out)], local=_to_local_shape)


@rule_of("colofunc::slice colofunc::write_slice")
def _slice(node: Node) -> Rule:
    """A dim may stay split under a slice that takes whole periods of the split, as q from a fused qkv."""
    dim, start, stop, step = node.args[-4:]

    def local(node: Node, piece: Piece) -> Call:
        own, whole, first = piece.shape(node.inputs[0])[dim], node.inputs[0].shape[dim] or 1, len(node.args) - 3
        return with_args(node, {first: start * own // whole, first + 1: stop * own // whole})

    dims = dims_of(node.inputs[0], [dim] if step > 1 else [])
    linear = [(0,)] if len(node.inputs) == 1 else []
    return Rule([dims] * len(node.inputs), [dims], linear=linear, periods={dim: math.gcd(start, stop)}, local=local)


@rule_of("cat")
def _cat(node: Node) -> Rule:
    out = node.outputs[0]
    inputs = [dims_of(x) for x in node.inputs]
    return Rule(
        inputs, [dims_of(out)], linear=[range(len(inputs))] if {x.dtype for x in node.inputs} == {out.dtype} else []
    )


@rule_of("constant_pad_nd")
def _pad(node: Node) -> Rule:
    pad = node.arg("pad")
    dims = dims_of(node.inputs[0], [-1 - index // 2 for index, amount in enumerate(pad) if amount])
    return Rule([dims], [dims])


@rule_of("flip roll")
def _reorder(node: Node) -> Rule:
    x = node.inputs[0]
    dims = dims_of(x, node.arg("dims") or range(len(x.shape)))
    return Rule([dims], [dims])


@rule_of("tril triu")
def _triangle(node: Node) -> Rule:
    dims = dims_of(node.inputs[0], [-2, -1])
    return Rule([dims], [dims])


@rule_of("repeat")
def _repeat(node: Node) -> Rule:
    x, out = node.inputs[0], node.outputs[0]
    lead = len(out.shape) - len(x.shape)
    return Rule([dims_of(x)], [[None] * lead + dims_of(x)])


@rule_of("colofunc::retype")
def _retype(node: Node) -> Rule:
    x, out = node.inputs[0], node.outputs[0]

    def dims(rank: int) -> list[int | None]:
        return [dim if x.shape[dim : dim + 1] == out.shape[dim : dim + 1] else None for dim in range(rank)]

    return Rule([dims(len(x.shape))], [dims(len(out.shape))], local=_to_local_shape)


@rule_of("diagonal diagonal_scatter")
def _diagonal(node: Node) -> Rule:
    dims = dims_of(node.inputs[0], [node.arg("dim1"), node.arg("dim2")])
    diagonal = [*(dim for dim in dims if dim is not None), None]
    return Rule([dims], [diagonal]) if len(node.inputs) == 1 else Rule([dims, diagonal], [dims])


@rule_of("unfold")
def _unfold(node: Node) -> Rule:
    dims = dims_of(node.inputs[0], [node.arg("dimension")])
    return Rule([dims], [[*dims, None]])
