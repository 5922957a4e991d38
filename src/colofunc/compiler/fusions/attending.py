"""What stands around attention: rotary positions, and the softmax of scores that are written out."""

import math
from typing import Any

import torch
from colofunc_kernels import rotary, softmax

from colofunc.compiler.fusions.fusion import Match, fuses
from colofunc.compiler.fusions.patterns import ANY, Op, Term, Var, op
from colofunc.compiler.fusions.terms import number, on_last, tensor, zeros
from colofunc.graph.cost import flops
from colofunc.graph.ir import Node, Value, viewed

Tensor = torch.Tensor


def _is_half(index: int, node: Node) -> bool:
    whole = node.inputs[0]
    last, half = len(whole.shape) - 1, whole.shape[-1] / 2
    return node.args[-4:] == (last, index * half, (index + 1) * half, 1) and not whole.layout.splits(last)


def _halves(x: Term) -> list[Op]:
    return [op("slice", x, when=lambda node, index=index: _is_half(index, node)) for index in (0, 1)]  # type: ignore[misc]


def _joined(*halves: Term) -> Op:
    return op("cat", halves, ANY, when=on_last)


def _written(*halves: Term) -> Op:
    """The two halves side by side, as autograd joins them."""
    first, second = (
        op("write_slice", zeros(), half, when=lambda node, index=index: _is_half(index, node))  # type: ignore[misc]
        for index, half in enumerate(halves)
    )
    return first + second


def _angles(parts: int) -> list[Var]:
    def fits(x: Any, result: Value) -> bool:
        return isinstance(x, Value) and x.dtype.is_floating_point and x.shape[-1:] == (result.shape[-1] / parts,)

    return [Var("cos", fits), Var("sin", fits)]


def _alike(match: Match) -> bool:
    return match["cos"].shape == match["sin"].shape


# Hugging Face's tables have an entry for each feature, and those of `cf.nn.rope` one for each pair.
_x, (_cos, _sin), (_c, _s) = tensor("x"), _angles(1), _angles(2)
(_first, _second), (_low, _high) = _halves(_x), _halves(_x * _sin)


@fuses("rope", _x * _cos + _joined(-_second, _first) * _sin, like=("x",), when=_alike)
@fuses("rope", _joined(_first * _c - _second * _s, _second * _c + _first * _s), like=("x",), when=_alike)
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rotary.rope_forward(x, cos, sin)


@fuses("rope", _written(_high, -_low) + _x * _cos, like=("x",), when=_alike)
@fuses("rope", _written(_second * _s + _first * _c, _second * _c + -_first * _s), like=("x",), when=_alike)
def rope_backward(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rotary.rope_backward(x, cos, sin)


def _scaled(x: Term) -> Term:
    return (x * number("factor")) | (x / Var("divisor", lambda x, _: isinstance(x, int | float) and x != 0))


def _scale(factor: float | None, divisor: float | None) -> float:
    return factor if factor is not None else 1 / (divisor or 1)


_mask = Var("mask", lambda x, _: isinstance(x, Value) and x.dtype.is_floating_point and len(x.shape) > 0)
_hidden = Var("hidden", lambda x, _: len(x.shape) > 0)
_scores = _scaled(_x) | _x
_masked = (_scores + _mask) | op("masked_fill", _scores, _hidden, -math.inf) | _scaled(_x)


def _of_products(match: Match) -> bool:
    """Of a sum's two terms, the scores are the one that a matmul made."""
    return bool((node := viewed(match["x"]).node) and flops(node))


@fuses("masked_softmax", op("_safe_softmax", _masked, ANY, ANY, when=on_last), like=("x",))
def safe_masked_softmax(x: Tensor, mask: Any, hidden: Any, factor: Any, divisor: Any) -> Any:
    return softmax.masked_softmax_forward(x, mask if hidden is None else ~hidden, _scale(factor, divisor))


@fuses("masked_softmax", op("_softmax", _masked, ANY, ANY, when=on_last), like=("x",), when=_of_products)
def masked_softmax(x: Tensor, mask: Any, hidden: Any, factor: Any, divisor: Any) -> Any:
    return softmax.masked_softmax_forward(x, mask if hidden is None else ~hidden, _scale(factor, divisor), safe=False)


@fuses("masked_softmax", _scaled(op("_softmax_backward_data", tensor("grad"), _x, ANY, ANY, when=on_last)), like=("x",))
def masked_softmax_backward(grad: Tensor, x: Tensor, factor: Any, divisor: Any) -> Any:
    return softmax.masked_softmax_backward(grad, x, _scale(factor, divisor))
