"""The kinds of operands, and the pieces that several patterns share."""

from typing import Any

from colofunc.compiler.fusions.patterns import ANY, Op, Term, Var, op
from colofunc.graph.ir import Node, Value


def _floats(x: Any) -> bool:
    return isinstance(x, Value) and x.dtype.is_floating_point


def tensor(name: str) -> Var:
    """Of the result's shape."""
    return Var(name, lambda x, result: _floats(x) and x.shape == result.shape)


def rows(name: str) -> Var:
    """The same, but for how the leading dims are grouped."""
    return Var(name, lambda x, result: _floats(x) and (x.numel, x.shape[-1:]) == (result.numel, result.shape[-1:]))


def vector(name: str) -> Var:
    return Var(name, lambda x, result: _floats(x) and x.shape == result.shape[-1:])


def statistic(name: str) -> Var:
    return Var(name, lambda x, result: _floats(x) and x.shape == (*result.shape[:-1], 1))


def number(name: str) -> Var:
    return Var(name, lambda x, _: isinstance(x, int | float))


def anything(name: str) -> Var:
    return Var(name, lambda *_: True)


def optional(x: Var) -> Var:
    return Var(x.name, lambda item, result: item is None or x.fits(item, result))


def dims_of(node: Node) -> set[int]:
    """Those that an ATen op works along."""
    dims, rank = node.arg("dim"), len(node.inputs[0].shape)
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))} if rank else set()


def on_last(node: Node) -> bool:
    return dims_of(node) == {len(node.inputs[0].shape) - 1}


def regrouped(x: Term) -> Term:
    """`x`, maybe with its leading dims grouped in another way."""
    return op("reshape", x, when=lambda node: node.inputs[0].shape[-1:] == node.outputs[0].shape[-1:]) | x


def column_sums(x: Term) -> Op:
    return op("sum", regrouped(x), ANY, ANY, when=lambda node: dims_of(node) == {*range(len(node.inputs[0].shape) - 1)})


def zeros() -> Op:
    return op("full", ANY, 0)
