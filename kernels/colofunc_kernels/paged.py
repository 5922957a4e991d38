"""A paged cache of keys and values, for decoding: writing to it, and attending to it. Neither has a gradient.

The cache is `keys` and `values`, each `[blocks, block size, key heads, head width]`. A call's tokens lie in one flat
list: first the new tokens of one sequence, then those of the next, and last any padding. `cos` and `sin`, each
`[tokens, head width / 2]`, turn features `i` and `i + head width / 2` of each token's queries and keys, as RoPE does.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.launching import capability


def _turned(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    if cos is None or sin is None:
        return x
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _example(write: Callable[..., Any], attend: Callable[..., Tensor], make: Maker) -> tuple[Tensor, ...]:
    """A chunk of a prompt, a decoded token, an idle row and padding, with grouped heads and turned features."""
    keys, values, q, k, v = make(4, 16, 2, 32), make(4, 16, 2, 32), make(8, 4, 32), make(8, 2, 32), make(8, 2, 32)
    angles = make(8, 16, dtype=torch.float32)
    slots, tables, starts, lengths = (
        torch.tensor(x, dtype=torch.int32, device=make.device)
        for x in ([62, 63, 0, 1, 2, 22, -1, -1], [[3, 0], [1, 0], [0, 0]], [0, 5, 6, 6], [19, 7, 0])
    )
    write(keys, values, k, v, slots, angles.cos(), angles.sin())
    return keys, values, attend(q, keys, values, tables, starts, lengths, angles.cos(), angles.sin())


def _write_example(run: Callable[..., Any], make: Maker) -> tuple[Tensor, ...]:
    return _example(run, paged_attention.torch, make)


def _fits(q: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> bool:
    return q.shape[2] <= 256 and capability(q.device) >= (8, 0)


@kernel("paged", _write_example)
def write_paged(
    keys: Tensor,
    values: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> None:
    """Stores `k`, turned, and `v`, each `[tokens, key heads, head width]`, at `slots: [tokens]`.

    >>> keys, values = torch.zeros(2, 2, 2, 1, 1)
    >>> write_paged(keys, values, torch.ones(2, 1, 1), torch.ones(2, 1, 1), torch.tensor([2, -1]))
    >>> keys.flatten()
    tensor([0., 0., 1., 0.])

    A slot is `block * block size + offset`. A token whose slot is negative is padding, and is not stored.
    """
    if keys.is_meta:
        return
    k, real, size = _turned(k, cos, sin), slots >= 0, keys.shape[1]
    if not real.all():
        k, v, slots = k[real], v[real], slots[real]
    places = slots // size, slots % size
    keys.index_put_(places, k.to(keys.dtype))
    values.index_put_(places, v.to(values.dtype))


@kernel("paged", lambda run, make: _example(write_paged.torch, run, make), _fits)
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    starts: Tensor,
    lengths: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    scale: float | None = None,
) -> Tensor:
    """Causal attention of `q: [tokens, heads, head width]`, turned, to the cache, which already has these tokens too.

    >>> keys, values = torch.zeros(2, 2, 1, 1), torch.tensor([9.0, 9.0, 1.0, 2.0]).view(2, 2, 1, 1)
    >>> tables, starts, lengths = torch.tensor([[1]]), torch.tensor([0, 2]), torch.tensor([2])
    >>> paged_attention(torch.ones(3, 1, 1), keys, values, tables, starts, lengths).flatten()
    tensor([1.0000, 1.5000, 0.0000])

    Sequence `s` has `lengths[s]` tokens, in the blocks `tables[s]`. Its queries are `q[starts[s] : starts[s + 1]]`, and
    belong to its last tokens: one to decode, many for a chunk of a prompt, or none. The tokens from `starts[-1]` on are
    padding, and get zeros. What lies beyond a sequence's length, in the cache or in its table, has no effect, even if
    it is NaN. Each key head serves `heads / key heads` query heads that stand side by side.
    """
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    if q.is_meta:
        return out
    q, (_, size, key_heads, width), bounds = _turned(q, cos, sin), keys.shape, starts.tolist()
    # One sequence at a time: its copy is read while the CPU's cache has it, and no neighbour changes its rounding.
    for row, (start, stop, length) in enumerate(zip(bounds, bounds[1:], lengths.tolist())):
        if not (count := stop - start):
            continue
        blocks = tables[row, : -(-length // size)]
        k, v = (
            x.index_select(0, blocks).view(1, -1, key_heads, width)[:, :length].transpose(1, 2) for x in (keys, values)
        )
        if count == 1:  # a group's heads stand for queries, so each key is read once
            found = F.scaled_dot_product_attention(q[start].reshape(1, key_heads, -1, width), k, v, scale=scale)
            out[start] = found.reshape(-1, width)
            continue
        seen = None if count == length else q.new_ones(count, length, dtype=torch.bool).tril_(length - count)
        own = q[None, start:stop].transpose(1, 2)
        found = F.scaled_dot_product_attention(own, k, v, seen, is_causal=seen is None, scale=scale, enable_gqa=True)
        out[start:stop] = found[0].transpose(0, 1)
    return out
