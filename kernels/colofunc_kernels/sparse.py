"""Block-sparse attention. Its torch form gathers the blocks that are seen, so it too skips the others."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels import attending, buckets
from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import wide, wide_dtype
from colofunc_kernels.patterns import Fixed, Pattern, table


class _Blocks:
    """One call's tensors as flat lists of blocks, which can be gathered in any order.

    A piece's work evicts Python from the CPU's cache, so whatever can be done for all pieces at once is done so.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, pattern: Pattern, heads: Any) -> None:
        (batch, count, self._length, width), self._block = q.shape, pattern.block
        self._count, self.pieces = -(-self._length // self._block), list[buckets.Piece]()
        if batch * count * self._length:
            sizes = buckets.Sizes(batch, self._length, count // k.shape[1], width + v.shape[3])
            plan = buckets.pieces if type(q) is Tensor else buckets.pieces.__wrapped__  # not to keep a trace's tensors
            self.pieces = plan(pattern, causal, heads or tuple(range(count)), sizes, q.device)
        self.rows = torch.cat([q.new_empty(0, dtype=torch.int64), *(piece.rows for piece in self.pieces)])

    def listed(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, extra)) if (extra := -self._length % self._block) else x
        return wide(x).contiguous().unflatten(2, (self._count, self._block)).flatten(0, 2)

    def zeros(self, like: Tensor) -> Tensor:
        shape = like.shape[0] * like.shape[1] * self._count, self._block, like.shape[3]
        return like.new_zeros(shape, dtype=wide_dtype(like))

    def whole(self, x: Tensor, like: Tensor) -> Tensor:
        return x.unflatten(0, (*like.shape[:2], self._count)).flatten(2, 3)[:, :, : self._length].to(like.dtype)

    def by_queries(self, x: Tensor) -> list[Tensor]:
        """For each piece, `[problems, 1, queries, width]`."""
        parts = self.listed(x).index_select(0, self.rows).split([len(piece.rows) for piece in self.pieces])
        return [own.view(piece.problems, 1, piece.queries, x.shape[3]) for own, piece in zip(parts, self.pieces)]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """What `by_queries` gives, as the blocks of `rows`."""
        return torch.cat([x.flatten(0, 2) for x in parts]).unflatten(0, (len(self.rows), self._block))

    def by_keys(self, x: Tensor) -> Iterator[Tensor]:
        """For each piece, `[problems, 1, keys, width]`. All reuse one buffer: new pages cost more than gathering."""
        x = self.listed(x)
        room = x.new_empty(max(len(piece.columns) for piece in self.pieces), *x.shape[1:])
        parts = [room[: len(piece.columns)] for piece in self.pieces]
        shaped = [own.view(piece.problems, 1, piece.keys, x.shape[2]) for own, piece in zip(parts, self.pieces)]
        for piece, own, found in zip(self.pieces, parts, shaped):
            torch.index_select(x, 0, piece.columns, out=own)
            yield found

    def biases(self, mask: Tensor | None, k: Tensor) -> Iterator[Tensor | None]:
        """For each piece, what to add to its scores."""
        paddings: Iterable[Tensor | None] = itertools.repeat(None)
        if mask is not None:
            paddings = (x.mT for x in self.by_keys(wide(mask).clamp(min=buckets.HIDDEN).mT.expand(*k.shape[:3], 1)))
        for piece, padding in zip(self.pieces, paddings):
            if (last := piece.bias) is None:
                yield padding
                continue
            count = 1 if padding is None and len(last) == 1 else piece.problems
            bias = k.new_zeros(count, 1, piece.queries, piece.keys, dtype=wide_dtype(k))
            bias.view(-1, len(last), piece.queries, piece.keys)[..., -last.shape[2] :] = last
            yield bias if padding is None else bias.add_(padding)


def _add(blocks: Tensor, index: Tensor, x: Tensor) -> Tensor:
    """`index_add_`, in a form that a CPU runs on all its cores."""
    x = x.reshape(len(index), *blocks.shape[1:])
    return blocks.scatter_add_(0, index.view(-1, 1, 1).expand_as(x), x)


def _merge(out: Tensor, lse: Tensor, rows: Tensor, parts: Tensor, own: Tensor) -> None:
    """Fills the zeros `out` and `lse` from results over disjoint keys, of which a row may have any number."""
    own = own.masked_fill(own < buckets.HIDDEN / 2, -math.inf)
    lse.scatter_reduce_(0, rows.view(-1, 1, 1).expand_as(own), own, "amax", include_self=False)
    weights = own.sub_(lse.nan_to_num_(math.nan, math.inf, 0)[rows]).exp_()
    total = _add(torch.zeros_like(lse), rows, weights)
    total += total == 0
    _add(out, rows, parts.mul_(weights.div_(total[rows])))
    lse += total.log_()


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
    blocks, outputs = _Blocks(q, k, v, causal, pattern, heads), attending.outputs_for(q, v)
    out, lse = blocks.zeros(outputs[0]), blocks.zeros(outputs[1][..., None])
    if blocks.pieces:
        operands = zip(blocks.by_queries(q), blocks.by_keys(k), blocks.by_keys(v), blocks.biases(mask, k))
        parts, own = zip(*(attending.solved(*each, scale) for each in operands))
        _merge(out, lse, blocks.rows, blocks.joined(parts), blocks.joined(own)[..., None])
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
    blocks, parts = _Blocks(q, k, v, causal, pattern, heads), []
    dq, dk, dv = map(blocks.zeros, (q, k, v))
    if blocks.pieces:
        by_queries = map(blocks.by_queries, (grad, out, attending.row_terms(grad, out, lse, None), wide(q) * scale))
        for piece, *each in zip(blocks.pieces, *by_queries, *map(blocks.by_keys, (k, v)), blocks.biases(mask, k)):
            found = attending.solved_back(*each)
            parts.append(found[0])
            _add(dk, piece.columns, found[1]), _add(dv, piece.columns, found[2])
        _add(dq, blocks.rows, blocks.joined(parts)).mul_(scale)
    return blocks.whole(dq, q), blocks.whole(dk, k), blocks.whole(dv, v)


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
