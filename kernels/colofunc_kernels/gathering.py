"""The torch form of block-sparse attention: it gathers the blocks of each dense problem, and merges the results."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels import attending, buckets
from colofunc_kernels.common import wide, wide_dtype
from colofunc_kernels.patterns import Pattern, table

Index = tuple[slice, slice]  # of the batch and the heads

_QUERIES = {True: 1 << 20, False: 1 << 26}  # elements of `q` in a portion, on a CPU and elsewhere


def portions(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, pattern: Pattern, heads: Sequence[int] | None
) -> Iterator[tuple[Index, Index, "Portion"]]:
    """Some heads at a time, which bounds the memory. Each portion comes after its places in `q` and in `k`."""
    (batch, count, length, width), key_heads = q.shape, k.shape[1]
    if not batch * count * length:
        return
    group, layouts = count // key_heads, len(table(pattern, length, causal))
    most, own = _QUERIES[q.is_cpu] // max(1, group * length * width), [x % layouts for x in heads or range(count)]
    for entries, keys in itertools.product(buckets.slices(batch, most // key_heads), buckets.slices(key_heads, most)):
        queries, padding = slice(keys.start * group, keys.stop * group), None
        if mask is not None:
            padding = mask.expand(batch, 1, 1, length)[entries]
        tensors = q[entries, queries], k[entries, keys], v[entries, keys]
        yield (entries, queries), (entries, keys), Portion(*tensors, padding, causal, pattern, tuple(own[queries]))


class Portion:
    """Attention over flat lists of blocks, which can be gathered in any order. `layouts` has each head's.

    A piece's work evicts Python from the CPU's cache, so whatever can be done for all pieces at once is done so.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        pattern: Pattern,
        layouts: tuple[int, ...],
    ) -> None:
        self._q, self._k, self._v, self._mask, self._block = q, k, v, mask, pattern.block
        (batch, heads, self._length, width), self._count = q.shape, -(-q.shape[2] // pattern.block)
        sizes = buckets.Sizes(batch, self._length, heads // k.shape[1], width + v.shape[3])
        plan = buckets.pieces if type(q) is Tensor else buckets.pieces.__wrapped__  # not to keep a trace's tensors
        self._pieces = plan(pattern, causal, layouts, sizes, q.device)
        self._rows = torch.cat([q.new_empty(0, dtype=torch.int64), *(piece.rows for piece in self._pieces)])

    def forward(self, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, in float32 at least."""
        out, lse = (self._zeros(self._q, width) for width in (self._v.shape[3], 1))
        if self._pieces:
            known = zip(self._by_queries(self._q), self._by_keys(self._k), self._by_keys(self._v), self._biases())
            parts, own = zip(*(attending.solved(*operands, scale) for operands in known))
            _merge(out, lse, self._rows, self._joined(parts), self._joined(own)[..., None])
        return self._whole(out), self._whole(lse)[..., 0]

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor, scale: float) -> Iterable[Tensor]:
        """The gradients of `q`, `k` and `v`, likewise."""
        (dq, dk, dv), parts = (self._zeros(x, x.shape[3]) for x in (self._q, self._k, self._v)), []
        if self._pieces:
            terms = attending.row_terms(grad, out, lse, None)
            own = map(self._by_queries, (grad, out, terms, wide(self._q) * scale))
            known = zip(*own, self._by_keys(self._k), self._by_keys(self._v), self._biases())
            for piece, operands in zip(self._pieces, known):
                found = attending.solved_back(*operands)
                parts.append(found[0])
                _add(dk, piece.columns, found[1]), _add(dv, piece.columns, found[2])
            _add(dq, self._rows, self._joined(parts)).mul_(scale)
        return map(self._whole, (dq, dk, dv))

    def _listed(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, extra)) if (extra := -self._length % self._block) else x
        return wide(x.detach()).contiguous().unflatten(2, (self._count, self._block)).flatten(0, 2)

    def _zeros(self, like: Tensor, width: int) -> Tensor:
        return like.new_zeros(like.shape[0] * like.shape[1] * self._count, self._block, width, dtype=wide_dtype(like))

    def _whole(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (len(self._q), -1, self._count)).flatten(2, 3)[:, :, : self._length]

    def _by_queries(self, x: Tensor) -> list[Tensor]:
        """For each piece, `[problems, 1, queries, width]`."""
        parts = self._listed(x).index_select(0, self._rows).split([len(piece.rows) for piece in self._pieces])
        return [own.view(piece.problems, 1, piece.queries, x.shape[3]) for own, piece in zip(parts, self._pieces)]

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """What `_by_queries` gives, as the blocks of `_rows`."""
        return torch.cat([x.flatten(0, 2) for x in parts]).unflatten(0, (len(self._rows), self._block))

    def _by_keys(self, x: Tensor) -> Iterator[Tensor]:
        """For each piece, `[problems, 1, keys, width]`. All reuse one buffer: new pages cost more than gathering."""
        x = self._listed(x)
        room = x.new_empty(max(len(piece.columns) for piece in self._pieces), *x.shape[1:])
        parts = [room[: len(piece.columns)] for piece in self._pieces]
        shaped = [own.view(piece.problems, 1, piece.keys, x.shape[2]) for own, piece in zip(parts, self._pieces)]
        for piece, own, found in zip(self._pieces, parts, shaped):
            torch.index_select(x, 0, piece.columns, out=own)
            yield found

    def _biases(self) -> Iterator[Tensor | None]:
        """For each piece, what to add to its scores."""
        paddings: Iterable[Tensor | None] = itertools.repeat(None)
        k = self._k
        if (mask := self._mask) is not None:
            paddings = (x.mT for x in self._by_keys(wide(mask).clamp(min=buckets.HIDDEN).mT.expand(*k.shape[:3], 1)))
        for piece, padding in zip(self._pieces, paddings):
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
