"""Flash attention, which never holds the scores whole."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels import attending
from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import wide

# int32 [batch or 1, length, 2]: the first key that each query sees and one past its last; and the same for each key.
Spans = tuple[Tensor, Tensor]

_SCORES = {True: 1 << 20, False: 1 << 26}  # that the torch form holds at once, on a CPU and elsewhere


def _example(run: Callable[..., Any], make: Maker) -> Any:
    return run(make(1, 2, 70, 24), make(1, 1, 70, 24), make(1, 1, 70, 24), None, True, 0.2)


def _backward_example(run: Callable[..., Any], make: Maker) -> Any:
    return _example(lambda *args: run(make(1, 2, 70, 24), *attention_forward.torch(*args), *args), make)


def _outside(spans: Tensor, columns: Tensor) -> Tensor:
    return (columns < spans[:, None, :, :1]) | (columns >= spans[:, None, :, 1:])


def _pieces(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, spans: Spans | None) -> Iterator[Any]:
    """For each run of queries: its rows, the columns that it can see, and their scores. Both come as `_grouped`."""
    (batch, key_heads, group, queries, _), keys = q.shape, k.shape[3]
    height = max(1, _SCORES[q.is_cpu] // max(1, batch * key_heads * group * keys))
    for first in range(0, queries if batch * key_heads * group else 0, height):
        rows, start, stop = slice(first, first + height), 0, min(first + height, keys) if causal else keys
        if spans and q.is_cpu and type(q) is Tensor:  # on a GPU, looking would wait for it
            start, stop = int(spans[0][:, rows, 0].min()), min(stop, int(spans[0][:, rows, 1].max()))
        if start >= stop:
            continue
        scores = q[:, :, :, rows] @ k[:, :, :, start:stop].mT
        by_head, columns = scores.flatten(1, 2), torch.arange(start, stop, device=q.device)
        if mask is not None:
            by_head += mask.expand(-1, -1, queries, keys)[:, :, rows, start:stop]
        if causal:
            by_head.masked_fill_(columns > first + torch.arange(scores.shape[3], device=q.device)[:, None], -math.inf)
        if spans:
            by_head.masked_fill_(_outside(spans[0][:, rows], columns), -math.inf)
        yield rows, slice(start, stop), scores


def _grouped(k: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Each as `[batch, key heads, heads in a group, ...]`, and in float32 at least."""
    return [wide(x).unflatten(1, (k.shape[1], x.shape[1] // max(1, k.shape[1]))) for x in tensors]


@kernel("flash", _example, lambda *args, **_: attending.fits_tiles(*args[:3]))
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    /,
    *,
    spans: Spans | None = None,
    unseen: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores. A query that sees no key gives zeros, and `unseen`.

    `mask` has four dims, and is added to the scores. With `spans`, which say all, `causal` must be False.
    """
    out, lse = attending.outputs_for(q, v)
    out.zero_(), lse.fill_(unseen)
    q, k, v = _grouped(k, wide(q) * scale, k, v)
    for rows, columns, scores in _pieces(q, k, mask, causal, spans):
        found = attending.averaged(scores, v[:, :, :, columns], unseen)
        out[:, :, rows], lse[:, :, rows] = (x.flatten(1, 2) for x in found)
    return out, lse


@kernel("flash", _backward_example, lambda *args, **_: attending.fits_tiles(*args[3:6]))
def attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    /,
    *,
    spans: Spans | None = None,
    lse_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`. `out` and `lse` may be over more keys than these, as in ring attention."""
    dtype, terms = q.dtype, attending.row_terms(grad, out, lse, lse_grad)
    grad, terms, q, k, v = _grouped(k, grad, terms, wide(q) * scale, k, v)
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for rows, columns, scores in _pieces(q, k, mask, causal, spans):
        pieces = *(x[:, :, :, rows] for x in (grad, terms, q)), k[:, :, :, columns], v[:, :, :, columns]
        dq[:, :, :, rows], *others = attending.pulled_back(scores, *pieces)
        for total, part in zip((dk, dv), others):
            total[:, :, :, columns] += part.sum(2, keepdim=True)
    return (dq * scale).flatten(1, 2).to(dtype), dk[:, :, 0].to(dtype), dv[:, :, 0].to(dtype)


def _spans(own: Tensor, other: Tensor, length: int, limit: int, causal: bool, of_keys: bool) -> Tensor:
    """From the boundaries of the sequences on this side and on the other. A position in none meets nothing."""
    at = torch.arange(length, device=own.device).repeat(len(own), 1)
    after = torch.searchsorted(own.contiguous(), at, right=True)
    index, within = (after - 1).clamp(min=0), (after > 0) & (after < own.shape[1])
    first, last = other.gather(1, index), other.gather(1, after.clamp(max=own.shape[1] - 1))
    if causal:
        diagonal = first + at - own.gather(1, index)
        first, last = (diagonal, last) if of_keys else (first, last.minimum(diagonal + 1))
    return torch.stack([first, last.where(within, first)], 2).clamp(0, limit).int()


def _boundaries(name: str, given: Any, x: Tensor) -> Tensor:
    found = torch.as_tensor(given)
    fits = found.dim() == 1 or (found.dim() == 2 and len(found) == len(x))
    if found.dtype not in (torch.int32, torch.int64) or not fits or not found.shape[-1]:
        raise ValueError(
            f"attention(): {name} must be integers of [sequences + 1] or [{len(x)}, sequences + 1], such as "
            f"[0, 3, 8], not {found.dtype}{list(found.shape)}."
        )
    readable = found.is_cpu and type(found) is Tensor and not torch.compiler.is_compiling()
    if readable and (found.diff().lt(0).any() or found.lt(0).any() or found.gt(x.shape[2]).any()):
        raise ValueError(f"attention(): {name} must rise from 0 to at most the length, {x.shape[2]}. Got {found}.")
    return torch.atleast_2d(found).to(x.device, torch.int64)


def _packed(q: Tensor, k: Tensor, causal: bool, cu_seqlens: Any, cu_seqlens_k: Any) -> Spans:
    if cu_seqlens is None or (cu_seqlens_k is None and q.shape[2] != k.shape[2]):
        raise ValueError(
            "attention(): where queries and keys are packed differently, give cu_seqlens and cu_seqlens_k."
        )
    rows = _boundaries("cu_seqlens", cu_seqlens, q)
    columns = rows if cu_seqlens_k is None else _boundaries("cu_seqlens_k", cu_seqlens_k, k)
    if rows.shape != columns.shape:
        raise ValueError(f"attention(): cu_seqlens is {list(rows.shape)}, but cu_seqlens_k {list(columns.shape)}.")
    queries, keys = q.shape[2], k.shape[2]
    return _spans(rows, columns, queries, keys, causal, False), _spans(columns, rows, keys, queries, causal, True)


def _checked_mask(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    shape = (*q.shape[:3], k.shape[2])
    fits = mask.dim() <= 4 and all(size in (1, wanted) for size, wanted in zip(mask.shape[::-1], shape[::-1]))
    if not fits or not (mask.dtype == torch.bool or mask.is_floating_point()) or mask.device != q.device:
        raise ValueError(
            f"attention(): the mask must be bools or floats on {q.device} that broadcast to {list(shape)}, "
            f"not {mask.dtype}{list(mask.shape)} on {mask.device}."
        )
    return attending.as_bias(mask, q.dtype)[(None,) * (4 - mask.dim())]


def _differentiable(causal: bool, scale: float) -> attending.Attention:
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, *spans: Any) -> Any:
        return attention_forward(q, k, v, mask, causal, scale, spans=spans or None, unseen=-math.inf)

    def backward(grad: Tensor, lse_grad: Any, *saved: Any) -> Any:
        return attention_backward(grad, *saved[:6], causal, scale, spans=saved[6:] or None, lse_grad=lse_grad)

    def definition(q: Tensor, k: Tensor, v: Tensor, mask: Any, *spans: Any) -> Any:
        rows, columns = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        hidden = _outside(spans[0], columns) if spans else (columns > rows[:, None]) & causal
        return attending.written_out(q, k, v, torch.where(hidden, -math.inf, 0 if mask is None else mask), scale)

    return attending.Attention(forward, backward, definition)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Any = None,
    cu_seqlens_k: Any = None,
    return_lse: bool = False,
) -> Any:
    """`F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)`.

    >>> q = k = torch.zeros(1, 1, 4, 8)  # [batch, heads, length, dim]
    >>> v = torch.arange(4.0).view(1, 1, 4, 1)
    >>> attention(q, k, v, causal=True).flatten()
    tensor([0.0000, 0.5000, 1.0000, 1.5000])
    >>> attention(q, k, v, causal=True, cu_seqlens=[0, 2, 4]).flatten()
    tensor([0.0000, 0.5000, 2.0000, 2.5000])

    `cu_seqlens` has the boundaries of sequences that are packed along the length, for all rows of the batch or for
    each; `cu_seqlens_k` has those of the keys, if they differ. As in torch, `causal` lets a sequence's query `i` see
    its keys up to `i`. `return_lse` adds the log-sum-exp of each query's scores, in float32 at least, with a gradient.
    A query that sees no key gives zeros, and -inf there.
    """
    q, k, v = attending.checked("attention()", q, k, v)
    scale, causal = max(1, q.shape[3]) ** -0.5 if scale is None else float(scale), bool(causal)
    mask = None if mask is None else _checked_mask(mask, q, k)
    spans = () if cu_seqlens is None and cu_seqlens_k is None else _packed(q, k, causal, cu_seqlens, cu_seqlens_k)
    usual = not (return_lse or spans) and mask is None and q.numel() and k.numel()
    if usual and not attention_forward.chosen(q, k, v, mask, causal, scale):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    kernels = _differentiable(causal and not spans, scale)
    learned = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    out, lse = (kernels.definition if learned else kernels)(q, k, v, mask, *spans)
    return (out, lse) if return_lse else out
