"""GELU and dropout with the bias before them, SwiGLU, and fp8's scaling."""

import math
from typing import Any

import torch
from colofunc_kernels import activations, dropout, hashing, quantize

from colofunc.compiler.fusions.fusion import Match, fuses
from colofunc.compiler.fusions.patterns import ANY, Term, op
from colofunc.compiler.fusions.terms import anything, column_sums, number, regrouped, rows, tensor, vector

Tensor = torch.Tensor

_x, _grad, _approximate = rows("x"), tensor("grad"), anything("approximate")
_biased = regrouped(_x + vector("bias"))
_input = _biased | _x

# GPT-2's GELU is written by hand.
_half, _root = _input * 0.5, math.sqrt(2 / math.pi)
_tanh = op("tanh", (_input + _input**3 * 0.044715) * _root)
_gate = _tanh + 1
_inner = op("tanh_backward", _grad * _half, _tanh) * _root
_written = _inner + _inner * 0.044715 * (_input**2 * 3) + _grad * _gate * 0.5
_native = op("gelu_backward", _grad, _biased, _approximate)


def _has_bias_if_summed(match: Match) -> bool:
    return match["bias"] is not None or match.results[1] is None


@fuses("bias_gelu", op("gelu", _biased, _approximate) | (_half * _gate), like=("x",))
def bias_gelu(x: Tensor, bias: Any, approximate: str | None) -> Any:
    return activations.bias_gelu_forward(x, bias, approximate or "tanh")


@fuses("bias_gelu", _native, column_sums(_native), like=("x",))
@fuses("bias_gelu", _written, column_sums(_written), like=("x",), when=_has_bias_if_summed)
def bias_gelu_backward(grad: Tensor, x: Tensor, bias: Any, approximate: str | None) -> Any:
    return activations.bias_gelu_backward(grad.reshape(x.shape), x, bias, approximate or "tanh")


_gates, _up = tensor("gate"), tensor("up")
_silu = op("silu", _gates)


@fuses("swiglu", _silu * _up, like=("gate", "up"))
def swiglu(gate: Tensor, up: Tensor) -> Any:
    return activations.swiglu_forward(gate, up)


def _one_dtype(match: Match) -> bool:
    return match["gate"].dtype == match["up"].dtype


@fuses("swiglu", op("silu_backward", _grad * _up, _gates), _grad * _silu, like=("gate",), when=_one_dtype)
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Any:
    return activations.swiglu_backward(grad, gate, up)


# The kernels hash the mask again, so it is never stored.
_mask = op("draw", anything("key"), anything("count"), ANY, number("keep"), torch.bool)


def _dropped(x: Term) -> Term:
    return op("native_dropout_backward", x, _mask, number("scale"))


def _is_dropout(match: Match) -> bool:
    result = match.makers[0].outputs[0]
    return match["scale"] == dropout.scale_of(match["keep"]) and match[_mask].shape == result.shape


_kept, _kept_grad = _dropped(_input), _dropped(_grad)


@fuses(
    "bias_dropout_add",
    _kept_grad,
    column_sums(_kept_grad),
    like=("grad",),
    piece_of=_mask,
    when=lambda match: match.results[1] and _is_dropout(match),
)
def bias_dropout_add_backward(grad: Tensor, keep: float, key: Tensor, count: int, piece: Any) -> Any:
    return dropout.bias_dropout_add_backward(grad, keep, key, count, *piece)


@fuses("bias_dropout_add", (_kept + tensor("other")) | _kept, like=("x", "other"), piece_of=_mask, when=_is_dropout)
def bias_dropout_add(x: Tensor, bias: Any, other: Any, keep: float, key: Tensor, count: int, piece: Any) -> Any:
    return dropout.bias_dropout_add_forward(
        x.reshape(hashing.piece_shape(*piece)), bias, other, keep, key, count, *piece
    )


_whole = tensor("x")
_peak = op("amax", op("abs", _whole), (number("dim"),), True)
_scale = op("reciprocal", op("where", op("lt", _peak, quantize.NEGLIGIBLE), op("full", (), 1), _peak)) * number("most")


def _fills_format(match: Match) -> bool:
    formats = (torch.float8_e4m3fn, torch.float8_e5m2)
    return (
        match["dtype"] in formats
        and match["most"] == torch.finfo(match["dtype"]).max
        and match[_scale].dtype.itemsize == 4
    )


@fuses("fp8", op("cast", _whole * _scale, anything("dtype")), op("reciprocal", _scale), when=_fills_format)
def quantize_fp8(x: Tensor, dim: int, dtype: torch.dtype) -> Any:
    return quantize.fp8_forward(x, dim, dtype)
