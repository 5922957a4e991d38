"""A paged cache of keys and values, for decoding: writing to it, and attending to it. Neither has a gradient.

The cache is `keys` and `values`, each `[blocks, block size, key heads, head width]`. A call's tokens lie in one flat
list: first the new tokens of one sequence, then those of the next, and last any padding. `cos` and `sin`, each
`[tokens, head width / 2]`, turn features `i` and `i + head width / 2` of each token's queries and keys, as RoPE does.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels import ragged
from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.launching import capability

_GATHERED = 1 << 21  # bytes of keys that the torch form copies at once, to read them while a CPU's cache has them


def _turned(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    if cos is None or sin is None:
        return x
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _is_flat(cache: Tensor) -> bool:
    """Whether its blocks follow each other as their tokens do."""
    return cache.stride(0) == cache.shape[1] * cache.stride(1)


def _tokens(cache: Tensor, block: int, length: int) -> Tensor:
    """Of a flat cache, from that block on: `[1, key heads, length, head width]`."""
    (_, _, heads, width), (each, token, head, feature) = cache.shape, cache.stride()
    return cache.as_strided((1, heads, length, width), (0, head, token, feature), cache.storage_offset() + block * each)


def _listed(tables: Tensor, lengths: dict[int, int], count: int, size: int) -> dict[int, list[int]]:
    """The blocks of these rows, in a cache of `count`."""
    listed = tables[:, : -(-max(lengths.values(), default=0) // size)].tolist()
    found = {row: listed[row][: -(-length // size)] for row, length in lengths.items()}
    for row, blocks in found.items():
        if len(blocks) * size < lengths[row] or min(blocks) < 0 or max(blocks) >= count:
            raise IndexError(
                f"paged_attention(): tables[{row}] must list blocks below {count} for {lengths[row]} tokens."
            )
    return found


def _sequences(
    keys: Tensor, values: Tensor, listed: dict[int, list[int]], lengths: dict[int, int]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each one's row, keys and values: in place if its blocks are in a row, and else gathered with some others'."""
    flat, waiting, wanted = _is_flat(keys) and _is_flat(values), list[tuple[int, int]](), list[int]()
    for done, (row, blocks) in enumerate(listed.items(), 1):
        if flat and blocks == [*range(blocks[0], blocks[0] + len(blocks))]:
            yield row, _tokens(keys, blocks[0], lengths[row]), _tokens(values, blocks[0], lengths[row])
        else:
            waiting.append((row, len(wanted)))
            wanted += blocks
        if wanted and (done == len(listed) or len(wanted) * keys.nbytes >= _GATHERED * len(keys)):
            index = torch.tensor(wanted, device=keys.device)
            k, v = (x.index_select(0, index).contiguous() for x in (keys, values))
            yield from ((at, _tokens(k, first, lengths[at]), _tokens(v, first, lengths[at])) for at, first in waiting)
            waiting, wanted = [], []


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
    k = _turned(k, cos, sin)
    if min(slots.tolist(), default=0) < 0:
        real = (slots >= 0).nonzero()[:, 0]
        k, v, slots = (x.index_select(0, real) for x in (k, v, slots))
    for cache, new in ((keys, k), (values, v)):
        blocks, size, *rest = cache.shape
        new = new if new.dtype == cache.dtype else new.to(cache.dtype)
        if _is_flat(cache):
            cache.view(blocks * size, *rest).index_put_((slots,), new)
        else:
            cache.index_put_((slots // size, slots % size), new)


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
    q, (blocks, size, key_heads, width), bounds = _turned(q, cos, sin), keys.shape, starts.tolist()
    busy = {row: length for row, length in enumerate(lengths.tolist()) if length and bounds[row + 1] > bounds[row]}
    listed, single = _listed(tables, busy, blocks, size), [row for row in busy if bounds[row + 1] - bounds[row] == 1]
    if ragged.pays(len(single), q, keys, values):
        places = torch.tensor([bounds[row] for row in single], device="cpu")
        scaled = q.index_select(0, places) * (width**-0.5 if scale is None else scale)
        where = tuple(tuple(listed.pop(row)) for row in single), tuple(busy[row] for row in single)
        out.index_copy_(0, places, ragged.attend(scaled, keys, values, *where))
    grouped = q.shape[0], key_heads, q.shape[1] // max(1, key_heads), width
    queries, results = q.view(grouped), out.view(grouped)
    # One sequence at a time, so that no neighbour changes its rounding, which is coarse in 16 bits.
    for row, k, v in _sequences(keys, values, listed, busy):
        start, stop, length = bounds[row], bounds[row + 1], busy[row]
        if (count := stop - start) == 1:  # a group's heads stand for queries, so each key is read once
            results[start:stop] = F.scaled_dot_product_attention(queries[start:stop], k, v, scale=scale)
            continue
        seen = None if count == length else q.new_ones(count, length, dtype=torch.bool).tril_(length - count)
        own = q[None, start:stop].transpose(1, 2)
        found = F.scaled_dot_product_attention(own, k, v, seen, is_causal=seen is None, scale=scale, enable_gqa=True)
        out[start:stop] = found[0].transpose(0, 1)
    return out
