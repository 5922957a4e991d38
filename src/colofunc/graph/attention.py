"""Attention as one op for every device. The kernel is picked when it runs, after partitioning."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from colofunc_kernels import attending, flash
from colofunc_kernels.common import wide_dtype

from colofunc.core import compat
from colofunc.graph import plain_attention as plain
from colofunc.graph import random, table, trace
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor
aten = torch.ops.aten


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    if x.shape[-3] == q.shape[-3]:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], q.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)


def _per_key_head(grad: Tensor, k: Tensor) -> Tensor:
    return grad if grad.shape[1] == k.shape[1] else grad.unflatten(1, (k.shape[1], -1)).sum(2)


def backend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> str:
    vendor = _vendor(q, k, v, mask, causal)
    ours = table.ours("attention", q.device, q.dtype, q.shape, rival=vendor != "plain")
    return "triton" if ours and attending.fits_tiles(q, k, v) else vendor


def _vendor(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> str:
    width = q.shape[-1]
    if q.is_cpu or q.is_meta:  # a dry run on meta tensors then holds what a fused kernel does
        return "cpu" if width == v.shape[-1] else "plain"
    if not q.is_cuda or q.dtype == torch.float64 or width % 8 or v.shape[-1] % 8 or torch.version.hip:
        return "plain"
    recent = torch.cuda.get_device_capability(q.device)[0] >= 8
    fits = mask is None and width == v.shape[-1] and width <= 128 and (not causal or q.shape[2] == k.shape[2])
    if recent and fits and q.dtype != torch.float32:
        return "flash"
    return "efficient" if recent or q.dtype != torch.bfloat16 else "plain"


def _operands(kernel: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    """As the kernel wants them: flash attention alone takes grouped keys, and the efficient one aligned masks."""
    if kernel != "flash":
        k, v = _per_query_head(k, q), _per_query_head(v, q)
    if kernel == "efficient" and mask is not None:
        keys = k.shape[2]
        mask = F.pad(mask.expand(-1, -1, -1, keys), (0, -keys % 16)).contiguous()[..., :keys].expand(*q.shape[:3], keys)
    return (*(x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)), mask)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float, dropout: Any = None
) -> tuple[Tensor, Tensor]:
    kernel = "plain" if dropout else backend(q, k, v, mask, causal)
    if kernel == "triton":
        return flash.attention_forward(q, k, v, mask, causal, scale)
    q, k, v, mask = _operands(kernel, q, k, v, mask)
    if kernel == "cpu":
        return compat.cpu_attention(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    if kernel == "efficient":
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, causal, scale=scale)
        return out, lse[..., : q.shape[2]]
    return plain.forward(q, k, v, mask, causal, scale, dropout)


def _attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    causal: bool,
    scale: float,
    dropout: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = "plain" if dropout else backend(q, k, v, mask, causal)
    if kernel == "triton":
        return flash.attention_backward(grad, out, lse, q, k, v, mask, causal, scale)
    *qkv, mask = _operands(kernel, q, k, v, mask)
    if kernel == "plain":
        grads = plain.backward(grad, out, lse, *qkv, mask, causal, scale, dropout)
    elif kernel == "cpu":
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        out = out if out.stride(-1) == 1 else out.contiguous()
        grads = backward(grad, *qkv, out, lse, 0.0, causal, attn_mask=mask, scale=scale)
    else:
        out, seed = out.transpose(1, 2).contiguous().transpose(1, 2), q.new_empty(2, dtype=torch.int64)  # no dropout
        if kernel == "flash":
            backward, lengths = aten._scaled_dot_product_flash_attention_backward, (q.shape[2], k.shape[2])
            rest: tuple[Any, ...] = (out, lse.contiguous(), None, None, *lengths, 0.0, causal, seed, seed[0])
        else:
            backward, lse = aten._scaled_dot_product_efficient_attention_backward, F.pad(lse, (0, -q.shape[2] % 32))
            rest = (mask, out, lse.contiguous(), seed[0], seed[1], 0.0, [True, True, True, False], causal)
        grads = backward(grad, *qkv, *rest, scale=scale)
    return grads[0], _per_key_head(grads[1], k), _per_key_head(grads[2], k)


ATTENTION = Primitive("attention", _attention)  # gives the output, and the log-sum-exp of each query's scores
ATTENTION_BACKWARD = Primitive("attention_backward", _attention_backward)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float, p: float) -> Tensor:
        out = torch.empty_like(q) if q.shape[-1] == v.shape[-1] else q.new_empty(*q.shape[:3], v.shape[-1])
        lse = q.new_empty(q.shape[:3], dtype=wide_dtype(q))
        shape = (*q.shape[:3], k.shape[2])
        ctx.options = causal, scale
        ctx.dropout = {"dropout": (*random.next_draw(), p, shape, *map(torch.arange, shape))} if p else {}
        trace.current().apply(ATTENTION, q, k, v, mask, causal, scale, out=(out, lse), **ctx.dropout)
        ctx.save_for_backward(out, lse, q, k, v, mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        out, _, q, k, v, mask = saved = ctx.saved_tensors
        apply, others = trace.current().apply, (None,) * 4
        if not torch.is_grad_enabled():
            grads = tuple(map(torch.empty_like, (q, k, v)))
            return *apply(ATTENTION_BACKWARD, grad, *saved, *ctx.options, out=grads, **ctx.dropout), *others
        # Someone will differentiate this gradient, so it is written out.
        keys, values, kept = _per_query_head(k, q), _per_query_head(v, q), None
        weights = aten._safe_softmax(plain.scores(q, keys, mask, *ctx.options), -1)
        if ctx.dropout:
            key, number, p, shape = ctx.dropout["dropout"][:4]
            kept = apply(random.DRAW, key, number, shape, 1 - p, torch.bool, out=torch.empty(shape, dtype=torch.bool))
            kept = kept.to(weights.dtype) / (1 - p)
        dq, dk, dv = plain.gradients(grad, weights, kept, out, q, keys, values, ctx.options[1])
        return dq, _per_key_head(dk, k).to(k.dtype), _per_key_head(dv, k).to(v.dtype), *others


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What torch's function means in a trace. A learned bias and torch.func need the scores written out."""
    q, k, v, mask = query, key, value, attn_mask
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    regular = q.dim() == k.dim() == 4 and k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and k.numel() > 0
    written = not 0 <= dropout_p < 1 or compat.under_torch_func() or (mask is not None and mask.requires_grad)
    if regular and not written and q.numel() > 0 and (enable_gqa or q.shape[1] == k.shape[1]):
        mask = None if mask is None else mask.to(q.dtype)[(None,) * (4 - mask.dim())]
        return _Fused.apply(q, k, v, mask, is_causal, scale, dropout_p)
    if enable_gqa:
        k, v = _per_query_head(k, q), _per_query_head(v, q)
    weights = aten._safe_softmax(plain.scores(q, k, mask, is_causal, scale), -1).to(q.dtype)
    return (torch.native_dropout(weights, dropout_p, True)[0] if dropout_p else weights) @ v
