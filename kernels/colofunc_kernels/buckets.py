"""Cuts a block-sparse pattern into small dense problems, and batches those of one shape for torch to solve.

In a problem, some blocks of queries meet some blocks of keys, which are gathered for them. Tall problems gather less
and multiply faster, but also compute blocks that only some of their rows see. So the keys that neighbours share may get
tall problems of their own, and the rest short ones. Costs are counted in scores, and were measured on a CPU.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from colofunc_kernels.patterns import Grid, Pattern, table

# Added to a score, twice at most. It is finite so that the log-sum-exp tells which queries of a problem see no key.
HIDDEN = -(2.0**126)

_ELEMENTS = {True: 1 << 21, False: 1 << 26}  # of scores and gathered keys in a piece: on a CPU, and elsewhere
_HEIGHTS = 64, 512  # queries, among which shared keys are sought. No problem is taller than the last.
_KEY_COST, _QUERY_COST, _SHAPE_COST = 16, 48, 25_000  # of each in a problem, and of each shape's calls
_MOST_WORK = 1.25  # as a multiple of the work on the blocks that are seen


class Sizes(NamedTuple):
    batch: int
    length: int
    group: int  # heads of queries for each of keys
    widths: int  # of a key and a value together


class Piece(NamedTuple):
    """Problems of one shape. Their blocks are places in a flat list, by entry of the batch, head and position."""

    problems: int
    queries: int  # of each
    keys: int
    rows: Tensor  # the blocks of queries, problem after problem
    columns: Tensor  # the same for keys. Those of a problem that are not seen whole are its last.
    bias: Tensor | None  # 0 or HIDDEN for these last keys: [n, queries, keys], repeated for every n problems


class _Problem(NamedTuple):
    rows: list[int]
    columns: numpy.ndarray
    seen: Grid  # [rows, columns]: the blocks that it answers for

    @staticmethod
    def of(grid: Grid, rows: list[int]) -> "_Problem":
        columns = numpy.flatnonzero(grid[rows].any(0))
        return _Problem(rows, columns, grid[rows][:, columns])


def _runs(grid: Grid, block: int) -> Iterator[list[int]]:
    """Of rows that see nearly the same keys."""
    rows, union, useful = list[int](), numpy.zeros(len(grid), bool), 0
    for row in numpy.flatnonzero(grid.any(1)).tolist():
        own, before, after = (int(numpy.count_nonzero(x)) for x in (grid[row], union, union | grid[row]))
        apart = before * (len(rows) * block + _KEY_COST) + own * (block + _KEY_COST)
        height = (len(rows) + 1) * block
        worth = after * (height + _KEY_COST) < 0.9 * apart and after * (len(rows) + 1) <= _MOST_WORK * (useful + own)
        if rows and not (worth and height <= _HEIGHTS[-1]):
            yield rows
            rows, union, useful = [], numpy.zeros_like(union), 0
        rows, union, useful = [*rows, row], union | grid[row], useful + own
    yield from [rows] if rows else []


def _cut(grid: Grid, block: int, height: int) -> list[_Problem]:
    """Every `height` rows, if that is several, get a problem for the keys that most of them see. Runs take the rest."""
    shared, problems = numpy.zeros_like(grid), []
    for first in range(0, len(grid), height) if height > 1 else ():
        rows = [*range(first, min(first + height, len(grid)))]
        shared[rows] = grid[rows] & (grid[rows].mean(0) >= 0.5)
        problems += [_Problem.of(shared, rows)] if shared[rows].any() else []
    rest = grid & ~shared
    return problems + [_Problem.of(rest, rows) for rows in _runs(rest, block)]


def _cost(problems: list[_Problem], block: int) -> int:
    shapes = [(len(x.rows) * block, len(x.columns) * block) for x in problems]
    return sum(q * k + q * _QUERY_COST + k * _KEY_COST for q, k in shapes) + len({*shapes}) * _SHAPE_COST


def _ragged_last(problem: _Problem, block: int, length: int, reach: tuple[int, int]) -> tuple[_Problem, int]:
    """With the columns that are not seen whole at its end, and how many they are."""
    (rows, columns, seen), (before, after) = problem, reach
    ragged = ~seen.all(0) | (columns * block < (rows[-1] + 1) * block - 1 - before)
    ragged |= (columns + 1) * block > min(length, rows[0] * block + after + 1)
    order = ragged.argsort(kind="stable")
    return _Problem(rows, columns[order], seen[:, order]), int(ragged.sum())


def _hidden(rows: Any, columns: Any, seen: Any, block: int, length: int, reach: tuple[int, int]) -> numpy.ndarray:
    """`[problems, queries, keys]`, or only the first if all are alike."""
    own, others = ((x[:, :, None] * block + numpy.arange(block)).reshape(len(x), -1) for x in (rows, columns))
    own, others, unseen = own[:, :, None], others[:, None], ~seen.repeat(block, 1).repeat(block, 2)
    hidden = unseen | (others < own - reach[0]) | (others > own + reach[1]) | (others >= length)
    return hidden[:1].copy() if (hidden == hidden[0]).all() else hidden


@functools.lru_cache(64)
def _buckets(pattern: Pattern, length: int, causal: bool, layout: int) -> list[Any]:
    """For each shape, of one head's problems: their rows, their columns, and what is hidden of their last keys."""
    grid, bounds = table(pattern, length, causal)[layout], (pattern.block, length, pattern.reach(length, causal))
    cuts = (_cut(grid, pattern.block, height) for height in sorted({1, *(x // pattern.block or 1 for x in _HEIGHTS)}))
    shapes, found = defaultdict(list), []
    for problem in min(cuts, key=lambda problems: _cost(problems, pattern.block)):
        problem, ragged = _ragged_last(problem, *bounds)
        shapes[problem.seen.shape].append((*problem, ragged))
    for problems in shapes.values():
        rows, columns, seen, counts = map(numpy.array, zip(*problems))
        whole = columns.shape[1] - counts.max()
        found.append((rows, columns, _hidden(rows, columns[:, whole:], seen[:, :, whole:], *bounds)))
    return found


def slices(count: int, most: int) -> list[slice]:
    """Of nearly equal lengths, from 1 to `most`."""
    parts = -(-count // max(1, most))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@functools.lru_cache(16)
def pieces(pattern: Pattern, causal: bool, heads: tuple[int, ...], sizes: Sizes, device: Any) -> list[Piece]:
    """All the work on some heads, for each of which `heads` has its layout."""
    count, block, found = -(-sizes.length // pattern.block), pattern.block, []
    for layout in sorted({*heads}):
        own = numpy.flatnonzero(numpy.array(heads * sizes.batch) == layout)[:, None, None]
        for rows, columns, hidden in _buckets(pattern, sizes.length, causal, layout):
            bias = torch.tensor(hidden, device=device).to(torch.bfloat16) * HIDDEN if hidden.size else None
            queries, keys = rows.shape[1] * block, columns.shape[1] * block
            most = _ELEMENTS[device.type == "cpu"] // (keys * (queries + sizes.widths))
            for some, part in itertools.product(slices(len(own), most // len(rows)), slices(len(rows), most)):
                places = own[some] * count + rows[part], own[some] // sizes.group * count + columns[part]
                tops, lefts = (torch.tensor(x.ravel(), device=device) for x in places)
                last = bias if bias is None or len(bias) == 1 else bias[part]
                found.append(Piece(places[0][..., 0].size, queries, keys, tops, lefts, last))
    return found
