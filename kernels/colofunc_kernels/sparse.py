"""Block-sparse attention. Its torch form gathers the blocks that are seen, so it too skips the others."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels import attending
from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import wide
from colofunc_kernels.patterns import Fixed, Pattern, table

_ELEMENTS = {True: 1 << 19, False: 1 << 26}  # of scores and gathered keys at once: a CPU's cache, and elsewhere
_TALLEST = 256  # queries that share one gathering of keys
_GATHERING = 32  # what that costs, as a number of further queries
_MOST_WORK = 1.25  # as a multiple of the work on the blocks that are seen


class _Bucket(NamedTuple):
    """Problems of one shape, for a batched matmul. In each, some blocks of queries meet some blocks of keys."""

    heads: Tensor
    rows: Tensor  # [problems, blocks of queries]
    columns: Tensor  # [problems, blocks of keys]
    hidden: Tensor  # bool [problems, queries, the last keys]: the blocks that are not seen whole come last


def _problems(grid: numpy.ndarray, block: int) -> Iterator[list[int]]:
    """Runs of rows that see nearly the same keys. A CPU multiplies a matrix of few rows at a fraction of its speed."""
    rows, union, useful = list[int](), numpy.zeros(len(grid), bool), 0
    for row in numpy.flatnonzero(grid.any(1)).tolist():
        own, before, after = (int(numpy.count_nonzero(x)) for x in (grid[row], union, union | grid[row]))
        apart = before * (len(rows) * block + _GATHERING) + own * (block + _GATHERING)
        height = (len(rows) + 1) * block
        worth = after * (height + _GATHERING) < 0.9 * apart and after * (len(rows) + 1) <= _MOST_WORK * (useful + own)
        if rows and not (worth and height <= _TALLEST):
            yield rows
            rows, union, useful = [], numpy.zeros_like(union), 0
        rows, union, useful = [*rows, row], union | grid[row], useful + own
    yield from [rows] if rows else []


def _hidden(grid: Any, rows: Any, columns: Any, pattern: Pattern, length: int, causal: bool) -> numpy.ndarray:
    block, (before, after) = pattern.block, pattern.reach(length, causal)
    own, others = ((x[:, :, None] * block + numpy.arange(block)).reshape(len(x), -1) for x in (rows, columns))
    own, others = own[:, :, None], others[:, None]
    return ~grid[own // block, others // block] | (others < own - before) | (others > own + after) | (others >= length)


@functools.lru_cache(16)
def _buckets(pattern: Pattern, length: int, causal: bool, heads: tuple[int, ...], device: Any) -> list[_Bucket]:
    layouts, block, (before, after) = table(pattern, length, causal), pattern.block, pattern.reach(length, causal)
    found = []
    for layout in sorted({head % len(layouts) for head in heads}):
        grid, shapes = layouts[layout], defaultdict(list)
        for rows in _problems(grid, block):
            columns = grid[rows].any(0).nonzero()[0]
            ragged = ~grid[rows].all(0)[columns] | (columns * block < (rows[-1] + 1) * block - 1 - before)
            ragged |= (columns + 1) * block > min(length, rows[0] * block + after + 1)
            shapes[len(rows), len(columns)].append((rows, columns[ragged.argsort(kind="stable")], ragged.sum()))
        own = torch.tensor([at for at, head in enumerate(heads) if head % len(layouts) == layout], device=device)
        for problems in shapes.values():
            tops, lefts, counts = map(numpy.array, zip(*problems))
            hidden = _hidden(grid, tops, lefts[:, lefts.shape[1] - counts.max() :], pattern, length, causal)
            found.append(_Bucket(own, *(torch.tensor(x, device=device) for x in (tops, lefts, hidden))))
    return found


class _Blocks:
    """One call's tensors as flat lists of blocks, which can be gathered in any order."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, pattern: Pattern) -> None:
        self._pattern, self._count = pattern, -(-q.shape[2] // pattern.block)
        (self._batch, self._heads, self._length, _), self._key_heads = q.shape, k.shape[1]
        self.q, self.k, self.v = self.listed(wide(q) * scale), self.listed(k), self.listed(v)
        self._mask = None if mask is None else self.listed(mask.mT.expand(*k.shape[:3], 1))

    def listed(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, extra)) if (extra := -self._length % self._pattern.block) else x
        return wide(x).contiguous().unflatten(2, (self._count, self._pattern.block)).flatten(0, 2)

    def whole(self, x: Tensor, like: Tensor) -> Tensor:
        return x.unflatten(0, (*like.shape[:2], self._count)).flatten(2, 3)[:, :, : self._length].to(like.dtype)

    def pieces(self, causal: bool, heads: tuple[int, ...] | None) -> Iterator[tuple[Tensor, ...]]:
        """For each piece: its blocks of queries and of keys, its scores, and its `q`, `k` and `v`."""
        block, device = self._pattern.block, self.q.device
        plan = _buckets if type(self.q) is Tensor else _buckets.__wrapped__  # a trace's tensors must not be kept
        entries = torch.arange(self._batch, device=device)[:, None]
        for bucket in plan(self._pattern, self._length, causal, heads or tuple(range(self._heads)), device):
            key_heads = bucket.heads // (self._heads // self._key_heads)
            firsts = entries * self._heads + bucket.heads, entries * self._key_heads + key_heads
            indices = [(x.view(-1, 1, 1) * self._count + at).flatten(0, 1) for x, at in zip(firsts, bucket[1:3])]
            indices.append(torch.arange(len(indices[0]), device=device) % len(bucket.rows))
            each = bucket.columns.shape[1] * block * (bucket.rows.shape[1] * block + self.k.shape[2] + self.v.shape[2])
            for rows, columns, which in zip(*(x.split(max(1, _ELEMENTS[self.q.is_cpu] // each)) for x in indices)):
                q, k, v = _gathered(self.q, rows), _gathered(self.k, columns), _gathered(self.v, columns)
                scores = q @ k.mT
                if ragged := bucket.hidden.shape[2]:
                    scores[:, :, -ragged:].masked_fill_(bucket.hidden.index_select(0, which), -math.inf)
                if self._mask is not None:
                    scores += _gathered(self._mask, columns).mT
                yield rows, columns, scores, q, k, v


def _gathered(blocks: Tensor, index: Tensor) -> Tensor:
    return blocks.index_select(0, index.flatten()).unflatten(0, index.shape).flatten(1, 2)


def _as_blocks(x: Tensor, index: Tensor) -> tuple[int, Tensor, Tensor]:
    """The arguments of `index_copy_` or `index_add_` that undo `_gathered`."""
    return 0, index.flatten(), x.unflatten(1, (index.shape[1], x.shape[1] // index.shape[1])).flatten(0, 1)


_EXAMPLE = Fixed(window_blocks=2, layouts=2)


def _example(run: Callable[..., Any], make: Maker) -> Any:
    return run(make(1, 2, 40, 24), make(1, 1, 40, 24), make(1, 1, 40, 24), None, True, 0.2, pattern=_EXAMPLE)


def _backward_example(run: Callable[..., Any], make: Maker) -> Any:
    def backward(*args: Any, **options: Any) -> Any:
        return run(make(1, 2, 40, 24), *sparse_attention_forward.torch(*args, **options), *args, **options)

    return _example(backward, make)


def _takes(*args: Any, pattern: Pattern, **_: Any) -> bool:
    return attending.fits_tiles(*args[-6:-3]) and (pattern.is_band or pattern.block % 16 == 0)


@kernel("flash", _example, _takes)
def sparse_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    /,
    *,
    pattern: Pattern,
    heads: tuple[int, ...] | None = None,
) -> tuple[Tensor, Tensor]:
    """As `attention_forward`, with a `mask` of `[batch, 1, 1, length]`. `heads` numbers these heads among all."""
    blocks, outputs = _Blocks(q, k, v, mask, scale, pattern), attending.outputs_for(q, v)
    out, lse = (blocks.q.new_zeros(*blocks.q.shape[:2], width) for width in (v.shape[3], 1))
    for rows, _, scores, _, _, values in blocks.pieces(causal, heads) if len(out) else ():
        part, part_lse = attending.averaged(scores, values, 0)
        out.index_copy_(*_as_blocks(part, rows)), lse.index_copy_(*_as_blocks(part_lse[..., None], rows))
    return outputs[0].copy_(blocks.whole(out, q)), outputs[1].copy_(blocks.whole(lse, outputs[1])[..., 0])


@kernel("flash", _backward_example, _takes)
def sparse_attention_backward(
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
    pattern: Pattern,
    heads: tuple[int, ...] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`."""
    blocks = _Blocks(q, k, v, mask, scale, pattern)
    grad, terms = blocks.listed(grad), blocks.listed(attending.row_terms(grad, out, lse, None))
    dq, dk, dv = map(torch.zeros_like, (blocks.q, blocks.k, blocks.v))
    for rows, columns, scores, *qkv in blocks.pieces(causal, heads) if len(dq) else ():
        parts = attending.pulled_back(scores, _gathered(grad, rows), _gathered(terms, rows), *qkv)
        dq.index_copy_(*_as_blocks(parts[0], rows))
        dk.index_add_(*_as_blocks(parts[1], columns)), dv.index_add_(*_as_blocks(parts[2], columns))
    return blocks.whole(dq.mul_(scale), q), blocks.whole(dk, k), blocks.whole(dv, v)


def prepared(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, causal: bool, scale: Any, mask: Any) -> tuple[Any, ...]:
    """`sparse_attention`'s arguments, checked, as the positional ones of `sparse_attention_forward`."""
    q, k, v = attending.checked("sparse_attention()", q, k, v)
    if not isinstance(pattern, Pattern) or type(pattern) is Pattern:
        raise ValueError(f"sparse_attention(): expected a pattern, such as patterns.BigBird(), not {pattern!r}.")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"sparse_attention(): q and k must have one length, not {q.shape[2]} and {k.shape[2]}.")
    if mask is not None and (mask.shape != (len(q), q.shape[2]) or mask.device != q.device):
        raise ValueError(
            f"sparse_attention(): the mask must be [batch, length], here {[len(q), q.shape[2]]} on {q.device}, and "
            f"zero at padding. It is {list(mask.shape)} on {mask.device}."
        )
    table(pattern, q.shape[2], bool(causal))  # a length that the pattern refuses fails here, and not in a kernel
    mask = None if mask is None else attending.as_bias(mask.bool(), q.dtype)[:, None, None]
    return q, k, v, mask, bool(causal), max(1, q.shape[3]) ** -0.5 if scale is None else float(scale)


def attend(forward: Callable[..., Any], backward: Callable[..., Any], pattern: Pattern, *args: Any) -> Tensor:
    """The output of a pair of functions like `sparse_attention_forward` and its backward, with autograd."""
    *tensors, causal, scale = args

    def definition(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
        seen = pattern.mask(q.shape[2], heads=q.shape[1], causal=causal, device=q.device)
        return attending.written_out(q, k, v, torch.where(seen, 0 if mask is None else mask, -math.inf), scale)

    return attending.Attention(
        lambda *tensors: forward(*tensors, causal, scale, pattern=pattern),
        lambda grad, _, *saved: backward(grad, *saved, causal, scale, pattern=pattern),
        definition,
    )(*tensors)[0]


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`attention(q, k, v, mask=pattern.mask(length, heads=heads, causal=causal))`, with no work on empty blocks.

    >>> from colofunc_kernels.patterns import SlidingWindow
    >>> q = k = torch.zeros(1, 1, 4, 8)
    >>> sparse_attention(q, k, torch.arange(4.0).view(1, 1, 4, 1), SlidingWindow(2), causal=True).flatten()
    tensor([0.0000, 0.5000, 1.5000, 2.5000])

    `mask: [batch, length]` is zero at padding, to which nothing attends.
    """
    args = prepared(q, k, v, pattern, causal, scale, mask)
    return attend(sparse_attention_forward, sparse_attention_backward, pattern, *args)
