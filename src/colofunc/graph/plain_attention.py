"""Attention in plain torch, a block of queries at a time, so that the scores are never held whole.

It serves where no fused kernel does, and for dropout, whose mask it draws by global position as any other op would.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from colofunc_kernels.common import wide

from colofunc.graph.random import DRAW

Tensor = torch.Tensor
# (key, the draw's number, the probability, the global shape of the scores, and the global indices on each of its dims)
Dropout = tuple[Any, ...]

_BLOCK = {True: 1 << 20, False: 1 << 26}  # scores at once, on a CPU and elsewhere


def scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float, first: int = 0) -> Tensor:
    """`first` is the position of the first query."""
    found = (wide(q) * scale) @ wide(k).mT
    if causal:
        later = torch.ones(found.shape[-2:], dtype=torch.bool, device=q.device).triu(1 + first)
        found = found.masked_fill(later, -math.inf)
    return found if mask is None else found + mask


def mask_part(mask: Tensor | None, rows: slice, columns: slice) -> Tensor | None:
    if mask is None:
        return None
    return mask[:, :, rows if mask.shape[2] > 1 else slice(None), columns if mask.shape[3] > 1 else slice(None)]


def dropout_part(dropout: Dropout | None, rows: slice, columns: slice) -> Dropout | None:
    return dropout and (*dropout[:-2], dropout[-2][rows], dropout[-1][columns])


def gradients(
    grad: Tensor, weights: Tensor, kept: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> Any:
    """`weights` is these keys' share of the softmax, `kept` dropout's factor, and `out` the output over all keys."""
    grad = wide(grad)
    spread, dropped = (x if kept is None else x * kept for x in (grad @ wide(v).mT, weights))
    found = weights * (spread - (grad * out).sum(-1, keepdim=True)) * scale
    return (found @ wide(k)).to(q.dtype), found.mT @ wide(q), dropped.mT @ grad


def _blocks(q: Tensor, k: Tensor, mask: Any, causal: bool, scale: float, dropout: Dropout | None) -> Iterator[Any]:
    """For each block: its rows, the columns that it can see, its scores, and dropout's factor."""
    height = max(1, _BLOCK[q.is_cpu] // (q.shape[0] * q.shape[1] * k.shape[2]))
    for first in range(0, q.shape[2], height):
        rows, columns, kept = slice(first, first + height), slice(first + height if causal else None), None
        found = scores(q[:, :, rows], k[:, :, columns], mask_part(mask, rows, columns), causal, scale, first)
        if part := dropout_part(dropout, rows, columns):
            key, number, probability, shape, *positions = part
            kept = DRAW.kernel(key, number, shape, 1 - probability, torch.bool, positions).to(found.dtype)
            kept /= 1 - probability
        yield rows, columns, found, kept


def forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    outs, sums = [], []
    for _, columns, found, kept in _blocks(q, k, *options):
        sums.append(found.logsumexp(-1).nan_to_num_(math.nan, math.inf, 0))  # a query that sees no key gives zeros
        weights = torch.ops.aten._safe_softmax(found, -1)
        outs.append((weights if kept is None else weights.mul_(kept)) @ wide(v[:, :, columns]))
    # Positions before heads, as the fused kernels give it: joining the heads then copies nothing.
    return torch.cat([out.transpose(1, 2) for out in outs], 1).to(q.dtype).transpose(1, 2), torch.cat(sums, 2)


def backward(grad: Tensor, out: Tensor, lse: Tensor, *args: Any) -> Any:
    q, k, v, *options = args
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k, dtype=lse.dtype), torch.zeros_like(v, dtype=lse.dtype)
    for rows, columns, found, kept in _blocks(q, k, *options):
        weights, operands = (
            found.sub_(lse[:, :, rows, None]).exp_(),
            (q[:, :, rows], k[:, :, columns], v[:, :, columns]),
        )
        dq[:, :, rows], *others = gradients(grad[:, :, rows], weights, kept, out[:, :, rows], *operands, options[2])
        for total, part in zip((dk, dv), others):
            total[:, :, columns] += part
    return dq, dk.to(k.dtype), dv.to(v.dtype)
