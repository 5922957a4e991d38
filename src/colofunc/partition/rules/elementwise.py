"""Ops that treat each element alone, and those that make a tensor from nothing."""

import torch

from colofunc.core.layout import Partial, Split, Varying
from colofunc.graph import microbatch
from colofunc.graph.ir import Node, name_of
from colofunc.partition.rule import Call, Piece, Rule, broadcast, dims_of, rule_of, with_args


@rule_of("""
    colofunc::cast colofunc::dense colofunc::full_like colofunc::place colofunc::constrain colofunc::deal
    colofunc::ppermute colofunc::adamw colofunc::fold colofunc::keep
    masked_fill floor_divide rsub hardswish hardswish_backward hardsigmoid_backward hardtanh_backward elu_backward
    leaky_relu leaky_relu_backward softplus_backward mish_backward hardshrink_backward softshrink_backward complex polar
    __lshift__ __rshift__ _prelu_kernel _prelu_kernel_backward
    _standard_gamma_grad _dirichlet_grad
""")
def elementwise(node: Node) -> Rule:
    shape, dims = node.outputs[0].shape, dims_of(node.outputs[0])
    inputs = [broadcast(value, shape, dims) for value in node.inputs]
    return Rule(inputs, [dims] * len(node.outputs), linear=_linear(node))


def _linear(node: Node) -> list[tuple[int, ...]]:
    name, out = name_of(node.op), node.outputs[0]
    alike = [index for index, x in enumerate(node.inputs) if (x.numel, x.dtype) == (out.numel, out.dtype)]
    if out.dtype == torch.bool:
        return []
    if name in ("add", "sub"):
        return [(0, 1)] if alike == [0, 1] else []
    if name == "div" and node.arg("rounding_mode") is None:
        return [(0,)] if 0 in alike and node.args[0] is node.inputs[0] else []
    return [(index,) for index in alike] if name in ("mul", "neg", "clone") else []


@rule_of("colofunc::full")
def _full(node: Node) -> Rule:
    return Rule(
        [], [dims_of(node.outputs[0])], local=lambda node, piece: with_args(node, {0: piece.shape(node.outputs[0])})
    )


@rule_of("colofunc::draw colofunc::redraw")
def _draw(node: Node) -> Rule:
    def local(node: Node, piece: Piece) -> Call:
        out = node.outputs[0]
        return node.op.kernel, (*node.args, tuple(piece.positions(out, dim) for dim in range(len(out.shape))))

    return Rule([()], [dims_of(node.outputs[0])], local=local)


@rule_of("colofunc::enter colofunc::leave colofunc::vary colofunc::total colofunc::carry")
def _microbatch(node: Node) -> Rule:
    own, x, out = Varying(), node.inputs[0], node.outputs[0]
    dims, axis = dims_of(out), node.args[-1]
    if node.op is microbatch.CARRY:
        return Rule([dims, dims], [dims], given={axis: (own, own, None)}, like=1)
    if node.op in (microbatch.VARY, microbatch.TOTAL):
        ends = (None, own) if node.op is microbatch.VARY else (own, Partial())
        return Rule([dims], [dims], linear=[(0,)], given={axis: ends})
    chunk, whole = sorted((x.shape[0], out.shape[0]))
    rows = Split(0, whole // chunk, chunk)
    return Rule([dims], [dims], given={axis: (rows, own) if node.op is microbatch.ENTER else (own, rows)})


@rule_of("colofunc::terms")
def _terms(node: Node) -> Rule:
    x, axis, count = node.args
    return Rule([dims_of(x)], [[None, *dims_of(x)]], given={axis: (Partial(), Split(0, count, 1))})
