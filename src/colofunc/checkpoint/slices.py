"""Geometry: which bytes of a stored piece belong to a wanted one, whatever their layouts."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

from colofunc.core.layout import Factor, Shape

Array = numpy.ndarray
SLAB_BYTES = 1 << 20  # handled at once: small enough to stay in the cache between reading, checking and copying


class Overlap(NamedTuple):
    """A run of indices of one dim that two pieces share, and where it starts in each."""

    source: int
    target: int
    length: int


Overlaps = Sequence[Sequence[Overlap]]  # for each dim


def _runs(factors: Sequence[Factor]) -> list[tuple[int, int]]:
    """The start and stop of each run of a dim's indices that a piece has, in order."""
    runs = [(0, 1)]
    for size, start, length in factors:
        if length == size:
            runs = [(first * size, stop * size) for first, stop in runs]
        else:
            runs = [(at * size + start, at * size + start + length) for run in runs for at in range(*run)]
    return runs


@functools.lru_cache(maxsize=1 << 14)
def overlaps(source: tuple[Factor, ...], target: tuple[Factor, ...]) -> tuple[Overlap, ...]:
    found, sides = [], (_runs(source), _runs(target))
    index, passed = [0, 0], [0, 0]
    while index[0] < len(sides[0]) and index[1] < len(sides[1]):
        ours, theirs = runs = sides[0][index[0]], sides[1][index[1]]
        start, stop = max(ours[0], theirs[0]), min(ours[1], theirs[1])
        if start < stop:
            found.append(Overlap(passed[0] + start - ours[0], passed[1] + start - theirs[0], stop - start))
        side = int(theirs[1] < ours[1])
        passed[side] += runs[side][1] - runs[side][0]
        index[side] += 1
    return tuple(found)


def count(shared: Overlaps) -> int:
    return math.prod(sum(run.length for run in runs) for runs in shared)


def shares(shared: Overlaps, parts: int) -> list[Overlaps]:
    """Cut along the first dim into that many, or fewer if its runs are short.

    >>> shares([[Overlap(10, 0, 5)]], 2)
    [[[Overlap(source=10, target=0, length=2)]], [[Overlap(source=12, target=2, length=3)]]]
    """
    found: list[Overlaps] = []
    for part in range(parts):
        cuts = [(run, run.length * part // parts, run.length * (part + 1) // parts) for run in shared[0]]
        if runs := [Overlap(run.source + low, run.target + low, high - low) for run, low, high in cuts if low < high]:
            found.append([runs, *shared[1:]])
    return found


def _ranges(shape: Shape, shared: Overlaps) -> tuple[Array, Array]:
    """The starts and stops, in a flat source, of what is shared."""
    rows = numpy.zeros(1, numpy.int64)
    for length, runs in zip(shape[:-1], shared):
        indices = numpy.concatenate([numpy.arange(run.source, run.source + run.length) for run in runs])
        rows = (rows[:, None] * length + indices).ravel()
    starts = rows[:, None] * shape[-1] + [run.source for run in shared[-1]]
    return starts.ravel(), (starts + numpy.array([run.length for run in shared[-1]])).ravel()


def copy(fetch: Callable[..., Array], shape: Shape, shared: Overlaps, target: Array, base: int = 0) -> None:
    """Copies what is shared from a stored array of bytes into `target`, a slab at a time.

    `fetch(start, stop, wanted, into)` gives those bytes of the source. Only the ranges `wanted` need be right, or all
    of them if that is None. It may use `into` for the result.
    """
    while len(shape) > 1 and shared[-1][0].length == shape[-1] == target.shape[-1]:  # whole rows are one long run
        width = shape[-1]
        shared = [*shared[:-2], [Overlap(*(number * width for number in run)) for run in shared[-2]]]
        shape, target = (*shape[:-2], shape[-2] * width), target.reshape(*target.shape[:-2], -1)
    row = math.prod(shape[1:])
    step = max(SLAB_BYTES // row, 1)
    for run in shared[0]:
        for done in range(0, run.length, step):
            count, start = min(step, run.length - done), base + (run.source + done) * row
            rows = target[run.target + done :][:count]
            if len(shape) == 1:
                if (found := fetch(start, start + count, None, rows)) is not rows:
                    rows[:] = found
            elif row > SLAB_BYTES:
                copy(fetch, shape[1:], shared[1:], rows[0], start)
            else:
                starts, stops = _ranges((count, *shape[1:]), [[Overlap(0, 0, count)], *shared[1:]])
                slab = fetch(start, start + count * row, (starts + start, stops + start), None)
                for runs in itertools.product(*shared[1:]):
                    sources = (slice(each.source, each.source + each.length) for each in runs)
                    targets = (slice(each.target, each.target + each.length) for each in runs)
                    rows[:, *targets] = slab.reshape(count, *shape[1:])[:, *sources]
