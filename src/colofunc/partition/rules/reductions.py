"""Ops that reduce, scan or sort along some dims. Many have a second form, in sums, for when such a dim is split."""

import math
from collections.abc import Callable
from typing import Any

import torch
from colofunc_kernels.common import wide, wide_dtype

from colofunc.graph.ir import Node, name_of
from colofunc.partition.rule import Rule, dims_of, rule_of

Tensor = torch.Tensor


def _reduced(node: Node) -> list[int]:
    rank = len(node.inputs[0].shape)
    dims = None if name_of(node.op) == "colofunc::square_sum" else node.arg("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % rank for dim in dims] if rank else []


def _remaining(node: Node) -> list[int | None]:
    rank, reduced = len(node.inputs[0].shape), _reduced(node)
    kept = [None if dim in reduced else dim for dim in range(rank)]
    return kept if len(node.outputs[0].shape) == rank else [dim for dim in kept if dim is not None]


@rule_of("sum amax amin colofunc::square_sum")
def _pending(node: Node) -> Rule:
    name, x, out = name_of(node.op), node.inputs[0], node.outputs[0]
    dims = dims_of(x, _reduced(node) if out.dtype == torch.bool else [])
    linear = [(0,)] if name == "sum" and x.dtype == out.dtype else []
    return Rule([dims], [_remaining(node)], op=name[1:] if name in ("amax", "amin") else "sum", linear=linear)


def _mean(x: Tensor, dims: list[int], **_: Any) -> Tensor:
    return x.sum(dims, keepdim=True, dtype=wide_dtype(x)) / math.prod(x.shape[dim] for dim in dims)


def _var_mean(x: Tensor, dims: list[int], correction: float | None, **_: Any) -> tuple[Tensor, Tensor]:
    mean, count = _mean(x, dims), math.prod(x.shape[dim] for dim in dims)
    distances = (x - mean).abs() if x.is_complex() else x - mean
    return distances.square().sum(dims) / max(0, count - (1 if correction is None else correction)), mean


def _norm(x: Tensor, dims: list[int], ord: float, **_: Any) -> Tensor:
    if math.isinf(ord):
        return x.abs().amax(dims) if ord > 0 else x.abs().amin(dims)
    return (x != 0).sum(dims) if ord == 0 else (wide(x.abs()) ** ord).sum(dims) ** (1 / ord)


def _shift(x: Tensor, dims: list[int]) -> Tensor:
    return wide(x.real.amax(dims, keepdim=True)).nan_to_num(math.nan, 0, 0)


def _logsumexp(x: Tensor, dims: list[int], **_: Any) -> Tensor:
    shift = _shift(x, dims)
    return (x - shift).exp().sum(dims, keepdim=True).log() + shift


def _extreme(pick: Callable[..., Tensor], x: Tensor, dims: list[int], **_: Any) -> tuple[Tensor, Tensor]:
    """The value, and the first index that has it."""
    shape = [length if dim in dims else 1 for dim, length in enumerate(x.shape)]
    best, count = pick(x, dims, keepdim=True), math.prod(shape)
    return best, torch.where((x == best) | (x != x), torch.arange(count).view(shape), count).amin(dims)


def _softmax(x: Tensor, dims: list[int], safe: bool = False, **_: Any) -> Tensor:
    weights = (x - _shift(x, dims)).exp()
    total = weights.sum(dims, keepdim=True)
    return weights / (total.masked_fill(total == 0, 1) if safe else total)


_IN_SUMS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": lambda x, dims, **named: _var_mean(x, dims, **named)[0],
    "var_mean": _var_mean,
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "any": lambda x, dims, **_: (x != 0).sum(dims) > 0,
    "all": lambda x, dims, **_: (x == 0).sum(dims) == 0,
    "max": lambda x, dims, **_: _extreme(torch.amax, x, dims),
    "min": lambda x, dims, **_: _extreme(torch.amin, x, dims),
    "argmax": lambda x, dims, **_: _extreme(torch.amax, x, dims)[1],
    "argmin": lambda x, dims, **_: _extreme(torch.amin, x, dims)[1],
    "_softmax": _softmax,
    "_safe_softmax": lambda x, dims, **_: _softmax(x, dims, safe=True),
    "_log_softmax": lambda x, dims, **_: x - _logsumexp(x, dims),
    "_softmax_backward_data": lambda x, dims, output, **_: output * (x - (x * output).sum(dims, keepdim=True)),
    "_log_softmax_backward_data": lambda x, dims, output, **_: x - output.exp() * x.sum(dims, keepdim=True),
}


def _in_sums(node: Node) -> Callable[..., Any] | None:
    def expand(**named: Any) -> Any:
        x = next(iter(named.values()))
        return _IN_SUMS[name_of(node.op)](x.to(named.get("dtype") or x.dtype), _reduced(node), **named)

    return expand if name_of(node.op) in _IN_SUMS else None


@rule_of("mean var var_mean linalg_vector_norm logsumexp any all max min argmax argmin prod median kthvalue mode")
def _whole(node: Node) -> Rule:
    return Rule([dims_of(node.inputs[0], _reduced(node))], [_remaining(node)] * 2, expand=_in_sums(node))


@rule_of("""
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward _fft_c2c _fft_r2c _fft_c2r
""")
def _along(node: Node) -> Rule:
    dims = dims_of(node.inputs[0], _reduced(node))
    return Rule([dims] * len(node.inputs), [dims] * 2, expand=_in_sums(node))
