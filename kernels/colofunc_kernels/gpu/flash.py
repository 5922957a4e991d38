"""Launches the kernels of `tiles`, for dense, packed and block-sparse attention."""

import functools
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from colofunc_kernels.attending import outputs_for
from colofunc_kernels.gpu import tiles
from colofunc_kernels.launching import capability, launch
from colofunc_kernels.patterns import Pattern, table

# (own rows, step, warps, stages) of `attend`, `query_gradients` and `key_gradients`, by bytes an element and width.
_SHAPES = {
    (2, 64): [(128, 64, 4, 3), (128, 32, 4, 3), (64, 64, 4, 3)],
    (2, 128): [(128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)],
    (2, 256): [(64, 32, 4, 2), (64, 32, 8, 2), (32, 32, 8, 2)],
    (4, 64): [(64, 32, 8, 2), (32, 32, 4, 2), (32, 32, 4, 2)],
    (4, 128): [(32, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)],
    (4, 256): [(32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2)],
}
_KERNELS = [tiles.attend, tiles.query_gradients, tiles.key_gradients]
_ROOMY = ((8, 0), (9, 0), (10, 0), (10, 3))  # other cards give a block 99 KB of shared memory: too little to prefetch


def padded(width: int) -> int:
    """`tl.dot` takes powers of two from 16."""
    return max(16, 1 << (width - 1).bit_length())


def dot_precision(dtype: torch.dtype) -> str:
    """Triton's own default is TF32, whatever torch's flag says."""
    return "tf32" if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@functools.lru_cache(64)
def _steps(pattern: Pattern, length: int, causal: bool, tile: int, by_keys: bool, device: Any) -> tuple[Tensor, Tensor]:
    """Where the list of each layout's each row of tiles starts, and the lists. They go to the device once."""
    count, times = -(-length // tile), pattern.block // tile
    found = table(pattern, length, causal).repeat(times, 1).repeat(times, 2)[:, :count, :count]
    found = numpy.tril(found) if causal else found
    rows = (found.transpose(0, 2, 1) if by_keys else found).reshape(-1, count)
    starts, steps = numpy.append(0, rows.sum(1).cumsum()), numpy.append(rows.nonzero()[1], 0)  # never empty
    return torch.tensor(starts, device=device), torch.tensor(steps, dtype=torch.int32, device=device)


@functools.lru_cache(64)
def _layouts(heads: tuple[int, ...], count: int, device: Any) -> Tensor:
    return torch.tensor([head % count for head in heads], device=device)


def _strided(*tensors: Tensor | None) -> list[Any]:
    return [item for x in tensors for item in (x, None if x is None else x.stride())]


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    spans: tuple[Tensor, Tensor] | None = None
    pattern: Pattern | None = None
    heads: tuple[int, ...] | None = None

    def launch(self, kernel: Any, *own_args: Any) -> None:
        q, k, v, mask, causal, scale, spans, pattern, numbers = self
        (batch, heads, queries, width), keys, by_keys = q.shape, k.shape[2], kernel is tiles.key_gradients
        sides = k if by_keys else q
        if not sides.shape[:3].numel():
            return
        widest = max(64, padded(width), padded(v.shape[3]))
        own, step, warps, stages = _SHAPES[q.element_size(), widest][_KERNELS.index(kernel)]
        before, after = pattern.reach(keys, causal) if pattern else (queries, 0 if causal else keys)
        lists: tuple[Any, ...] = (None, None, None)
        if pattern and not pattern.is_band:
            own = step = min(own, 64 if widest * q.element_size() <= 256 else 32, pattern.block & -pattern.block)
            warps, stages = min(warps, own * widest // 1024), 2
            layouts = _layouts(numbers or tuple(range(heads)), len(table(pattern, keys, causal)), q.device)
            lists = *_steps(pattern, keys, causal, own, by_keys, q.device), layouts
        if mask is not None:
            mask = mask.expand(batch, heads, queries, keys)
            mask, stages = mask.mT if by_keys else mask, 2  # its tiles are prefetched too
            # Its 64-bit offsets would otherwise push the sums out of registers.
            step, warps = min(step, 32), 8 if by_keys and own * widest >= 8192 else warps
        launch(
            kernel,
            (batch * sides.shape[1] * -(-sides.shape[2] // own),),
            *_strided(q, k, v, mask),
            *own_args,
            spans and spans[by_keys].expand(batch, -1, -1).contiguous(),
            *lists,
            *(heads, heads // k.shape[1], queries, keys, before, after, float(scale)),
            D=width,
            PAD_D=padded(width),
            E=v.shape[3],
            PAD_E=padded(v.shape[3]),
            OWN=own,
            STEP=step,
            PRECISION=dot_precision(q.dtype),
            num_warps=warps,
            num_stages=stages if capability(q.device) in _ROOMY else 1,
        )


def attention_forward(*args: Any, unseen: float = 0.0, **options: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*args, **options)
    out, lse = outputs_for(call.q, call.v)
    call.launch(tiles.attend, *_strided(out), lse, float(unseen))
    return out, lse


def attention_backward(
    grad: Tensor, out: Tensor, lse: Tensor, *args: Any, lse_grad: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    call, lse = _Call(*args, **options), lse.contiguous()
    dq, dk, dv, delta = map(torch.empty_like, (call.q, call.k, call.v, lse))
    shared, lse_grad = (*_strided(grad.to(dq.dtype)), lse, delta), None if lse_grad is None else lse_grad.contiguous()
    call.launch(tiles.query_gradients, *shared, *_strided(out), lse_grad, *_strided(dq))
    call.launch(tiles.key_gradients, *shared, *_strided(dk, dv))
    return dq, dk, dv


sparse_attention_forward, sparse_attention_backward = attention_forward, attention_backward
