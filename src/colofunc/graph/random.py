"""Random ops as pure functions of a key, the op's number in the trace, and each element's global position.

So any piece of a draw can be made alone, the same on every mesh, and making it twice gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from colofunc_kernels import hashing
from colofunc_kernels.common import wide_dtype

from colofunc.core.errors import Error, user_line
from colofunc.core.layout import Shape
from colofunc.graph import redraw, trace
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor
Kind = Literal["uniform", "normal"] | float  # a number is the probability of True


def _convert(bits: Tensor, kind: Kind, dtype: torch.dtype) -> Tensor:
    if not isinstance(kind, str):
        return bits < hashing.threshold(kind) if kind < 1 else torch.ones_like(bits)
    kept, wide = (32, dtype) if dtype == torch.float64 else (23, torch.float32)
    centred = (bits >> 32 - kept).to(wide).add_(0.5).mul_(2.0 ** (1 - kept))  # strictly inside (-1, 1)
    if kind == "normal":
        return centred.erfinv_().mul_(math.sqrt(2))
    return centred.add_(1).mul_(0.5).clamp_(max=1 - torch.finfo(dtype).eps / 2)


def _draw(
    key: Tensor, number: int, shape: Shape, kind: Kind, dtype: torch.dtype, positions: Sequence[Tensor | None] = ()
) -> Tensor:
    """The piece of a draw at `positions`, which lists the wanted indices of each dim (None for all)."""
    out = key.new_empty(hashing.piece_shape(shape, positions), dtype=dtype)
    for part, bits in hashing.blocks(key, number, shape, positions, out):
        part.copy_(_convert(bits, kind, dtype))
    return out


FOLD = Primitive("fold", hashing.fold)
DRAW = Primitive("draw", _draw)


def fold(key: Tensor, data: Tensor) -> Tensor:
    """A new key for each value of `data`."""
    return trace.current().apply(FOLD, key, data, out=torch.empty((), dtype=torch.int64))


def next_draw() -> tuple[Tensor, int]:
    """The key and the number of the next random op."""
    tracer = trace.current()
    if tracer.key is None:
        raise Error(
            f"{user_line()} draws random numbers, and this call has no seed. "
            "Pass seed= to jit, grad or value_and_grad's function; train_step has its own."
        )
    tracer.draws += 1
    return tracer.key, tracer.draws


def _sample(shape: Sequence[int], kind: Kind, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        raise Error(f"{user_line()} draws complex numbers. Draw the real and imaginary parts.")
    return trace.current().apply(DRAW, *next_draw(), tuple(shape), kind, dtype, out=torch.empty(shape, dtype=dtype))


def _uniform(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _sample(like.shape, "uniform", dtype or like.dtype)


def _wide(like: Tensor) -> Tensor:
    return _uniform(like, wide_dtype(like))


def _normal(out: Tensor, mean: Any = 0, std: Any = 1, **_: Any) -> Tensor:
    noise = _sample(out.shape, "normal", out.dtype)
    noise = noise if isinstance(std, int | float) and std == 1 else noise * std
    return noise if isinstance(mean, int | float) and mean == 0 else noise + mean


def truncated_normal(like: Tensor, mean: float, std: float, low: float, high: float) -> Tensor:
    """`nn.init.trunc_normal_`'s distribution, by the inverse of its distribution function."""
    first, last = (low - mean) / std, (high - mean) / std
    if first <= -1 and last >= 1:
        start, end = (math.erf(bound / math.sqrt(2)) for bound in (first, last))
        noise = (_wide(like) * (end - start) + start).erfinv() * math.sqrt(2)
    else:  # a narrow part or a tail needs more digits, and has most of them on the left
        sign = -1 if first > 0 else 1
        start, end = (math.erfc(-sign * bound / math.sqrt(2)) / 2 for bound in (first, last))
        noise = torch.special.ndtri(_uniform(like, torch.float64) * (end - start) + start) * sign
    return (noise * std + mean).clamp(low, high)


def _bernoulli(out: Tensor, self: Tensor, p: Any = None, **_: Any) -> Tensor:
    p = self if p is None else p
    return _wide(out) < p if isinstance(p, Tensor) else _sample(out.shape, float(p), torch.bool)


def _dropout(out: Any, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    kept = _sample(input.shape, 1.0 - p, torch.bool)
    return torch.ops.aten.native_dropout_backward(input, kept, 1 / (1 - p) if p < 1 else 0.0), kept


def _integers(out: Tensor, **named: Any) -> Tensor:
    low, high = named.get("low", named.get("from", 0)), named.get("high", named.get("to"))
    if high is None:
        floats = out.is_floating_point()  # up to the last integer that the dtype can hold exactly
        high = 1 + (
            2 / torch.finfo(out.dtype).eps if floats else 1 if out.dtype == torch.bool else torch.iinfo(out.dtype).max
        )
    if (span := int(high) - low) > 2**63:
        return NotImplemented
    upper, lower = ((_uniform(out, torch.float64) * 2**bits).long() for bits in (32, 31))
    return (upper * 2**31 + lower if span == 2**63 else (upper * 2**31 + lower) % span) + low


def _log_gamma(shape: Tensor) -> Tensor:
    """Marsaglia and Tsang's rejection method for `shape + 1`, scaled down. Eight tries fail once in 10**10."""
    d = shape.double() + 2 / 3
    found = d
    for _ in range(8):
        noise = _normal(d)
        cube = (1 + noise * (9 * d).rsqrt()) ** 3
        found = torch.where(_uniform(d).log() < noise.square() / 2 + d * (1 - cube + cube.log()), d * cube, found)
    return found.log() + _uniform(d).log() / shape


def _positive(x: Tensor, like: Tensor) -> Tensor:
    return x.clamp(min=torch.finfo(like.dtype).tiny)


def _dirichlet(out: Tensor, self: Tensor, **_: Any) -> Tensor:
    return _positive(_log_gamma(self).softmax(-1), out).clamp(max=1 - torch.finfo(out.dtype).eps / 2)


def _multinomial(out: Tensor, self: Tensor, num_samples: int, replacement: bool, **_: Any) -> Tensor:
    if not replacement or num_samples == 1:
        return (self / -_wide(self).log()).topk(num_samples).indices
    totals = self.double().cumsum(-1)
    return torch.searchsorted(totals, _uniform(out, torch.float64) * totals[..., -1:])


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda out, **_: _uniform(out)),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "uniform": lambda out, **named: _uniform(out) * (named["to"] - named["from"]) + named["from"],
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    "multinomial": _multinomial,
    "randperm": lambda out, **_: _uniform(out, torch.float64).argsort(stable=True),
    "exponential": lambda out, lambd, **_: -_wide(out).log() / lambd,
    "log_normal": lambda out, **named: _normal(out, **named).exp(),
    "cauchy": lambda out, median, sigma, **_: median + sigma * (math.pi * (_wide(out) - 0.5)).tan(),
    "_standard_gamma": lambda out, self, **_: _positive(_log_gamma(self).exp(), out),
    "_sample_dirichlet": _dirichlet,
    "geometric": lambda out, p, **_: (_wide(out).log() / math.log1p(-p)).ceil(),
}


def definition(name: str) -> Callable[..., Any]:
    """The keyed form of one of torch's seeded ops."""

    def keyed(out: Any, /, **named: Any) -> Any:
        if named.get("generator") is not None:
            return redraw.of_op(name, out, named)
        if named.get("dropout_p") == 0 or named.get("training") is False:
            return NotImplemented  # it draws nothing
        named.pop("out", None)
        found = _DEFINITIONS.get(name.removesuffix("_"), lambda out, **_: NotImplemented)(out, **named)
        if found is NotImplemented:
            raise Error(f"{user_line()} calls the random op {name}, which has no keyed form. Build it on torch.rand.")
        return found

    return keyed
