"""Which samples make up each batch. All of it is arithmetic on the seed and the position, with no table to keep."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from colofunc.core.errors import Error, check_count

Array = numpy.ndarray

POOL = 32  # batches whose samples are sorted by length together
_ROUNDS = 8


def _mixed(x: Array) -> Array:
    """SplitMix64's hash."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def shuffled(draws: Any, size: int, *keys: int) -> Array:
    """The sample at each draw from an endless stream, in which every run of `size` is a new permutation.

    A Feistel network permutes a square that covers `size`. What lands outside goes through again.
    """
    epochs, found = numpy.divmod(numpy.array(draws, "u8", ndmin=1), numpy.uint64(size))
    key, side, todo = _mixed(epochs), math.isqrt(size - 1) + 1, numpy.arange(len(found))
    for each in keys:
        key = _mixed(key ^ numpy.uint64(each % 2**64))
    while len(todo):
        (left, right), own = numpy.divmod(found[todo], numpy.uint64(side)), key[todo]
        for turn in range(_ROUNDS):
            left, right = right, (left + _mixed(own + right * _ROUNDS + turn) % side) % side
        found[todo] = left * side + right
        todo = todo[found[todo] >= size]
    return found.astype("i8")


def ramp_up(start: int, end: int, *, steps: int, increment: int | None = None) -> Callable[[int], int]:
    """A batch size for `Loader` that rises in equal stages from `start`, and is `end` from step `steps` on.

    >>> list(map(ramp_up(2, 8, steps=6), range(8)))
    [2, 2, 4, 4, 6, 6, 8, 8]

    Each size is traced once, so keep the stages few. `increment` is `start` unless given.
    """
    increment = start if increment is None else increment
    for name, count in {"start": start, "end": end, "steps": steps, "increment": increment}.items():
        check_count("ramp_up()", name, count)
    if start > end:
        raise Error(f"ramp_up(): start ({start}) must not exceed end ({end}).")
    sizes = [*range(start, end, increment), end]
    return lambda step: sizes[min(step, steps) * (len(sizes) - 1) // steps]


class Draw(NamedTuple):
    """One global batch."""

    samples: Array  # indices into the dataset
    epochs: Array  # of each sample
    rows: int  # more than the samples, in a padded batch
    length: int | None  # its bucket


@dataclass(frozen=True)
class Order:
    size: int
    batch_size: Callable[[int], int]
    seed: int
    shuffle: bool
    epochs: int | None
    last: str
    buckets: Sequence[int]
    lengths: Any

    def draws(self, step: int, drawn: int) -> Iterator[Draw]:
        """The batches after the first `step`, which took `drawn` samples."""
        if self.epochs and drawn >= self.epochs * self.size:
            return
        pool = POOL if self.buckets else 1
        done = step % pool
        step, drawn = step - done, drawn - sum(map(self._rows, range(step - done, step)))
        while batches := self._pool(step, drawn, pool):
            yield from batches[done:]
            if len(batches) < pool:
                return
            step, drawn, done = step + pool, drawn + sum(len(batch.samples) for batch in batches), 0

    def signature(self, step: int) -> int:
        """Of the settings that must stay for the draws from `step` on to be the rest of those before it."""
        begun = range(step - step % POOL, step - step % POOL + POOL) if self.buckets and step % POOL else ()
        return zlib.crc32(bytes([bool(self.shuffle)]) + numpy.array([*map(self._rows, begun)], "<i8").tobytes())

    def _rows(self, step: int) -> int:
        check_count("Loader()", f"the batch size at step {step}", rows := self.batch_size(step))
        return rows

    def _pool(self, step: int, drawn: int, pool: int) -> list[Draw]:
        """Some batches in a row. With buckets they trade samples, so that each has a run of the sorted lengths."""
        rows, counts, left = [], [], math.inf if self.epochs is None else self.epochs * self.size - drawn
        for wanted in map(self._rows, range(step, step + pool)):
            if left >= (wanted if self.last == "drop" else 1):
                counts.append(int(min(wanted, left)))
                rows.append(wanted if self.last == "pad" else counts[-1])
            left -= wanted
        draws = numpy.arange(drawn, drawn + sum(counts))
        samples = shuffled(draws, self.size, self.seed) if self.shuffle else draws % self.size
        if not self.buckets or not rows:
            return [Draw(samples, draws // self.size, each, None) for each in rows]

        lengths = numpy.array([int(self.lengths[sample]) for sample in samples.tolist()])
        if lengths.max() > self.buckets[-1]:
            raise Error(
                f"Loader(): sample {samples[lengths.argmax()]} has length {lengths.max()}, and the largest bucket is "
                f"{self.buckets[-1]}. Add a larger bucket, or cut the samples."
            )
        turns = shuffled(range(len(rows)), len(rows), self.seed, step) if self.shuffle else numpy.arange(len(rows))
        ranked = numpy.lexsort((lengths, draws // self.size))  # by epoch first, or a sample would meet its own repeats
        runs = dict(zip(turns, numpy.split(ranked, numpy.cumsum(numpy.array(counts)[turns]))))
        return [
            Draw(samples[run], draws[run] // self.size, each, min(b for b in self.buckets if b >= lengths[run].max()))
            for each, run in zip(rows, map(runs.__getitem__, range(len(rows))))
        ]
