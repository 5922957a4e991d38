"""Rows that move by index within their group, `[groups, rows, width]`, as tokens do to experts and back."""

from typing import Any

import torch
from colofunc_kernels import experts

from colofunc.compiler.fusions.fusion import Match, fuses
from colofunc.compiler.fusions.patterns import ANY, Term, Var, op
from colofunc.compiler.fusions.terms import dims_of, zeros
from colofunc.graph.ir import Node, Value

Tensor = torch.Tensor


def _grouped(name: str, single: bool = False) -> Var:
    """With each group's rows whole on a rank. A `single` one has an entry for each row, not for each feature."""

    def fits(x: Any, result: Value) -> bool:
        ends = result.shape[0], 1 if single else result.shape[-1]
        return isinstance(x, Value) and len(x.shape) == 3 and x.shape[::2] == ends and not x.layout.splits(1)

    return Var(name, fits)


def _by_choice(node: Node) -> bool:
    """Whether a reshape is between `[groups, tokens * choices, width]` and `[groups, tokens, choices, width]`."""
    flat, split = sorted((node.inputs[0].shape, node.outputs[0].shape), key=len)
    return len(split) == 4 and flat == (split[0], split[1] * split[2], split[3])


def _adds_choices(node: Node) -> bool:
    shape = node.inputs[0].shape
    return len(shape) == 3 and node.outputs[0].shape == (*shape[:2], 1, shape[2])


_x, _grad, _index, _weights = _grouped("x"), _grouped("grad"), _grouped("index", True), _grouped("weights", True)
_places = op("expand", _index, when=lambda node: node.outputs[0].shape[:2] == node.inputs[0].shape[:2])
_taken, _base = op("gather", _x, 1, _places), zeros()
_repeated = op("expand", op("reshape", _grad, when=_adds_choices))
_spread = op("reshape", op("clone", _repeated, ANY) | _repeated, when=_by_choice)


def _summed(values: Term) -> Term:
    def whole(node: Node) -> bool:
        return node.args[2].shape == node.args[3].shape and not node.outputs[0].layout.splits(1)

    return op("scatter_add", _base, 1, _places, values, when=whole)


def _checked(index: Tensor, count: int) -> Tensor:
    """The kernels take an index that is out of range as zeros, where torch refuses it."""
    torch.ops.aten._assert_async.msg(((index >= 0) & (index < count)).all(), "gather(): index is out of bounds")
    return index[..., 0]


def _one_weight_each(match: Match) -> bool:
    return match["weights"].shape == match["index"].shape


_by_token = op("reshape", _taken * _weights, when=_by_choice)


@fuses(
    "combine",
    op("sum", _by_token, ANY, when=lambda node: dims_of(node) == {2}),
    like=("x",),
    piece_of=_by_token,
    when=_one_weight_each,
)
def combine(x: Tensor, index: Tensor, weights: Tensor, piece: Any) -> Any:
    slots = _checked(index, x.shape[1]).unflatten(1, piece[0][1:3])
    return experts.combine_forward(x, slots, weights.reshape(slots.shape))


@fuses(
    "combine",
    _summed(_spread * _weights),
    op("sum", _spread * _taken, ANY, True, when=lambda node: dims_of(node) == {2}),
    like=("x",),
    when=lambda match: match["x"] and match["x"].shape == match[_base].shape and _one_weight_each(match),
)
def combine_backward(grad: Tensor, x: Tensor, index: Tensor, weights: Tensor) -> Any:
    slots = index[..., 0].unflatten(1, (grad.shape[1], -1))
    return experts.combine_backward(grad, x, slots, weights.reshape(slots.shape))


@fuses("dispatch", _taken, like=("x",))
def dispatch(x: Tensor, index: Tensor) -> Any:
    return experts.dispatch_forward(x, _checked(index, x.shape[1]))


@fuses("dispatch", _summed(_grad), like=("grad",), piece_of=_base)
def dispatch_backward(grad: Tensor, index: Tensor, piece: Any) -> Any:
    return experts.dispatch_backward(grad, _checked(index, piece[0][1]), piece[0][1])
