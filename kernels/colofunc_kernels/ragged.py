"""Attention of single queries to a paged cache on a CPU, for many sequences at once and with no copy of the cache.

An embedding bag is a weighted sum of scattered rows, as attention's output is of values. The gradient of its weights is
a dot product with each of those rows, as the scores are with keys.
"""

import functools
import itertools

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

Blocks = tuple[tuple[int, ...], ...]  # of each sequence

_SUM = 0  # the mode of a bag
_FEWEST = 4  # sequences that are worth the indices


def pays(sequences: int, q: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Grouped heads would each read their keys again, and a bag of 16-bit floats would round the scores."""
    if sequences < _FEWEST or not q.is_cpu or q.shape[1] != keys.shape[2] or not q.numel():
        return False
    wide = q.dtype in (torch.float32, torch.float64) and q.dtype == keys.dtype == values.dtype
    return wide and keys.is_contiguous() and values.is_contiguous()


@functools.lru_cache(1)  # all the layers of a step ask for the same
def _indices(blocks: Blocks, lengths: tuple[int, ...], size: int, heads: int) -> tuple[Tensor, ...]:
    """The cache's rows by token, as they lie, and the query of each; then by head, as bags need them, and the bags."""
    owners, each = numpy.arange(len(lengths)).repeat(lengths), numpy.arange(heads)
    firsts, pages = (numpy.cumsum([0, *counts[:-1]]) for counts in (lengths, [*map(len, blocks)]))
    page, offset = divmod(numpy.arange(len(owners)) - firsts[owners], size)
    slots = numpy.array([*itertools.chain(*blocks)])[pages[owners] + page] * size + offset
    rows = slots[:, None] * heads + each
    found = rows, owners[:, None] * heads + each, rows.T, each[:, None] * len(owners) + firsts
    return tuple(torch.from_numpy(x.ravel()) for x in found)


def attend(q: Tensor, keys: Tensor, values: Tensor, blocks: Blocks, lengths: tuple[int, ...]) -> Tensor:
    """Of one scaled query for each sequence. Nothing here checks that the blocks are in the cache."""
    (count, heads, width), dots = q.shape, torch.ops.aten._embedding_bag_per_sample_weights_backward.default
    by_token, queries, by_head, bags = _indices(blocks, lengths, keys.shape[1], heads)
    q, keys, values = (x.detach().reshape(-1, width) for x in (q, keys, values))
    scores, firsts = dots(q, keys, by_token, bags, queries, _SUM).view(-1, heads).numpy().T.copy(), bags.numpy()[:count]
    with numpy.errstate(invalid="ignore"):  # infinite scores give NaN, as in torch
        scores -= numpy.maximum.reduceat(scores, firsts, 1).repeat(lengths, 1)
    found = F.embedding_bag(
        by_head, values, bags, mode="sum", per_sample_weights=torch.from_numpy(scores).exp_().view(-1)
    )
    totals = torch.from_numpy(numpy.add.reduceat(scores, firsts, 1)[..., None])
    return found.view(heads, count, width).div_(totals).transpose(0, 1)
