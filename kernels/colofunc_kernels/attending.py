"""What dense and block-sparse attention share: checks, the arithmetic of one piece of the scores, and autograd."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colofunc_kernels.common import wide, wide_dtype
from colofunc_kernels.launching import capability

aten = torch.ops.aten

_WIDE = 16  # keys. With fewer than a vector of them, torch's fused kernel turns a row of NaN into zeros.
_TALL = 32  # queries. With fewer, torch's fused backward pass spends its time on zeroing the keys' gradients.


def checked(caller: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three, in autocast's dtype if it is on."""
    if not all(isinstance(x, Tensor) and x.dim() == 4 and x.is_floating_point() for x in (q, k, v)):
        found = [f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__ for x in (q, k, v)]
        raise ValueError(f"{caller}: q, k and v must be floats of [batch, heads, length, dim], not {', '.join(found)}.")
    grouped = q.shape[1] % k.shape[1] == 0 if k.shape[1] else not q.shape[1]
    if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or not grouped:
        raise ValueError(
            f"{caller}: q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit. They share a batch, q "
            "and k a dim, and k and v a length and a number of heads that divides q's."
        )
    if torch.is_autocast_enabled(kind := _autocast_kind(q)) and {q.dtype, k.dtype, v.dtype} != {torch.float64}:
        q, k, v = (x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
    if len(found := [*{f"{x.dtype} on {x.device}": None for x in (q, k, v)}]) > 1:
        raise ValueError(f"{caller}: q, k and v must have one dtype and device, not {' and '.join(found)}.")
    return q, k, v


def _autocast_kind(x: Tensor) -> str:
    return "cpu" if x.is_meta else x.device.type


def fits_tiles(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the Triton kernels take these. Positions are 32-bit there, though offsets are not."""
    small = max(q.shape[3], v.shape[3]) <= 256 and q.shape[2] + k.shape[2] < 2**30
    return small and q.dtype == k.dtype == v.dtype and capability(q.device) >= (8, 0)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool mask as one to add."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask


def outputs_for(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Positions come before heads in memory, as in torch's kernels: joining the heads then copies nothing."""
    batch, heads, length, _ = q.shape
    out = torch.empty_permuted((batch, heads, length, v.shape[3]), (0, 2, 1, 3), dtype=q.dtype, device=q.device)
    return out, q.new_empty(q.shape[:3], dtype=wide_dtype(q))


def averaged(scores: Tensor, v: Tensor, unseen: float) -> tuple[Tensor, Tensor]:
    """`softmax(scores) @ v` and the log-sum-exp, or zeros and `unseen` for a row of -inf. It overwrites `scores`."""
    top = scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0)
    total = _exp_(scores.sub_(top)).sum(-1, keepdim=True)
    empty = total == 0
    return (scores @ v).div_(total + empty), total.log().add_(top).masked_fill_(empty, unseen)[..., 0]


def _exp_(x: Tensor) -> Tensor:
    """A CPU's `exp` is several times slower on what underflows, as masked scores do. Its `exp2` is not."""
    return x.mul_(math.log2(math.e)).exp2_()


def row_terms(grad: Tensor, out: Tensor, lse: Tensor, lse_grad: Tensor | None) -> Tensor:
    """`[..., 2]`: what `pulled_back` takes from each row's scores, and from the gradients of its weights."""
    delta = (wide(grad) * out).sum(-1)
    return torch.stack([lse.masked_fill(lse == -math.inf, 0), delta if lse_grad is None else delta - lse_grad], -1)


def pulled_back(
    scores: Tensor, grad: Tensor, terms: Tensor, q: Tensor, k: Tensor, v: Tensor, *, in_place: bool = False
) -> Sequence[Tensor]:
    """The gradients of `q`, `k` and `v` through this piece of `q @ k.mT`. It overwrites `scores`.

    With `in_place`, `k` and `v` become their gradients.
    """
    weights = _exp_(scores.sub_(terms[..., :1]))
    spread = (grad @ v.mT).sub_(terms[..., 1:]).mul_(weights)
    dk, dv = (k, v) if in_place else (None, None)
    return spread @ k, torch.matmul(spread.mT, q, out=dk), torch.matmul(weights.mT, grad, out=dv)


def _fuses(q: Tensor, v: Tensor) -> bool:
    """Whether torch's fused CPU kernel takes these. It saves a dozen passes over the scores, and as many calls."""
    return q.is_cpu and q.shape[3] == v.shape[3] > 0 and v.shape[2] >= _WIDE


def _scores(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    return q @ k.mT if bias is None else (q @ k.mT).add_(bias)


def solved(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of a dense piece, in float32 or float64."""
    if _fuses(q, v):
        return aten._scaled_dot_product_flash_attention_for_cpu.default(q, k, v, attn_mask=bias, scale=scale)
    return averaged(_scores(q * scale, k, bias), v, 0)


def solved_back(
    grad: Tensor, out: Tensor, terms: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> Sequence[Tensor]:
    """The gradients of `q`, `k` and `v` through `solved` with a scale of 1. It may overwrite `k` and `v`."""
    if _fuses(q, v) and q.shape[2] >= _TALL:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return backward(grad, q, k, v, out, terms[..., 0].contiguous(), 0.0, False, attn_mask=bias, scale=1.0)
    return pulled_back(_scores(q, k, bias), grad, terms, q, k, v, in_place=True)


def written_out(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The definition, which holds all the scores. Any derivative of it can be taken."""
    k, v = (wide(x).repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    scores = wide(q) * scale @ k.mT + bias
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out, lse = scores.softmax(-1) @ v, scores.logsumexp(-1)
    return out.masked_fill(empty, 0).to(q.dtype), lse.masked_fill(empty[..., 0], -math.inf)


@dataclass(frozen=True)
class Attention:
    """Makes a pair of kernels differentiable. `rest` is Nones, and constant tensors that start with a batch dim.

    The kernels serve for values and first gradients, also under `torch.func`. Forward mode and second derivatives go
    through `definition`.
    """

    forward: Callable[..., Any]  # (q, k, v, *rest) -> (out, lse)
    backward: Callable[..., Any]  # (grad, lse_grad or None, out, lse, q, k, v, *rest) -> (dq, dk, dv)
    definition: Callable[..., Any]  # as `forward`

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> tuple[Tensor, Tensor]:
        return _Forward.apply(self, q, k, v, *rest)


def _uncast(fn: Callable[..., Any], *tensors: Any) -> Any:
    with torch.autocast(_autocast_kind(tensors[0]), enabled=False):
        return fn(*tensors)


def _filled(given: Sequence[Tensor | None], likes: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(torch.zeros_like(like) if x is None else x for x, like in zip(given, likes))


def _pushed(fn: Callable[..., Any], primals: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> Any:
    """`jvp` as the transpose of `vjp`, since forward mode does not nest."""
    results, pull = torch.func.vjp(fn, *primals)[:2]
    return torch.func.vjp(pull, tuple(map(torch.zeros_like, results)))[1](_filled(tangents, primals))[0]


def _in_one_batch(function: Any, size: int, dims: Sequence[int | None], kernels: Attention, *tensors: Any) -> Any:
    """The rule of `vmap`: its dim joins the batch."""
    batch = tensors[0].shape[dims[1] == 0]

    def joined(x: Tensor, dim: int | None) -> Tensor:
        x = x[None] if dim is None else x.movedim(dim, 0)
        return x.expand(size, batch, *x.shape[2:]).flatten(0, 1)

    results = function.apply(kernels, *(x if x is None else joined(x, dim) for x, dim in zip(tensors, dims[1:])))
    return tuple(x.unflatten(0, (size, batch)) for x in results), (0,) * len(results)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(kernels: Attention, *tensors: Any) -> Any:
        return _uncast(kernels.forward, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.kernels = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output, *inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> Any:
        out, lse, *inputs = ctx.saved_tensors
        grads = _Backward.apply(ctx.kernels, *_filled([grad], [out]), lse_grad, out.detach(), lse.detach(), *inputs)
        return None, *grads, *[None] * (len(inputs) - 3)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        inputs = ctx.saved_tensors
        return _pushed(lambda *qkv: _uncast(ctx.kernels.definition, *qkv, *inputs[3:]), inputs[:3], tangents[1:4])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        return _in_one_batch(_Forward, info.batch_size, in_dims, *args)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(kernels: Attention, *tensors: Any) -> Any:
        return tuple(x.detach() for x in _uncast(kernels.backward, *tensors))  # forward mode trips over a view

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.kernels = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def _defined(ctx: Any) -> tuple[Callable[..., Any], tuple[Tensor, ...]]:
        """The gradients as a function of the two cotangents, `q`, `k` and `v`; and those five."""
        grad, lse_grad, _, lse, q, k, v, *rest = ctx.saved_tensors

        def gradients(grad: Tensor, lse_grad: Tensor, *qkv: Tensor) -> Any:
            return torch.func.vjp(lambda *qkv: _uncast(ctx.kernels.definition, *qkv, *rest), *qkv)[1]((grad, lse_grad))

        return gradients, (grad, *_filled([lse_grad], [lse]), q, k, v)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        gradients, primals = _Backward._defined(ctx)
        grad, lse_grad, *qkv = torch.func.vjp(gradients, *primals)[1](cotangents)
        saved = ctx.saved_tensors
        return None, grad, None if saved[1] is None else lse_grad, None, None, *qkv, *[None] * (len(saved) - 7)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _pushed(*_Backward._defined(ctx), (*tangents[1:3], *tangents[5:8]))

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        return _in_one_batch(_Backward, info.batch_size, in_dims, *args)
