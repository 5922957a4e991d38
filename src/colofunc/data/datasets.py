"""Datasets made from others: parts, packed rows and blends. Each is a view, and reads nothing until it is indexed."""

import bisect
import itertools
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from colofunc.core.errors import Error, check_count
from colofunc.data.indexed import IndexedDataset, as_tensor, by_reference, check_tokens
from colofunc.data.order import shuffled

IGNORED = -100  # the target that `F.cross_entropy` passes over
_PERIOD = 1 << 16  # finer weights than this are rounded


def _shares(caller: str, weights: Sequence[float]) -> list[Fraction]:
    """As written, so that 0.1 is a tenth."""
    if not len(weights) or not all(isinstance(each, numbers.Real) and 0 < each < math.inf for each in weights):
        raise Error(f"{caller}: weights must be positive numbers, not {weights!r}.")
    exact = [Fraction(float(weight)).limit_denominator(10**9) or Fraction(float(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def split(dataset: Any, weights: Sequence[float]) -> list[Any]:
    """Consecutive parts of a dataset or an array, with sizes in proportion to `weights`.

    >>> split(torch.arange(10), (0.8, 0.2))
    [tensor([0, 1, 2, 3, 4, 5, 6, 7]), tensor([8, 9])]

    An `IndexedDataset` is cut between documents, so none is in two parts. To cut anywhere, split its `tokens`.
    """
    indexed = isinstance(dataset, IndexedDataset)
    bounds = dataset.documents if indexed else range(len(dataset) + 1)
    count = len(bounds) - 1
    shares = iter(_shares("split()", wanted := [weight for weight in weights if weight != 0]))
    cuts = [0, *(math.ceil(count * x) for x in itertools.accumulate(next(shares) if each else 0 for each in weights))]
    if len(set(cuts)) <= len(wanted):
        raise Error(
            f"split(): {count} {'documents' if indexed else 'samples'} are too few for the weights {weights}: a part "
            f"would be empty. Give it more weight{', or split dataset.tokens' if indexed else ''}."
        )
    parts = [range(bounds[start], bounds[stop]) for start, stop in itertools.pairwise(cuts)]
    if isinstance(dataset, IndexedDataset | numpy.ndarray | Tensor):
        return [dataset[part.start : part.stop] for part in parts]
    return [Subset(dataset, part) for part in parts]


def pack(
    dataset: Any, length: int, *, stride: int | None = None, vocabulary: int | None = None, positions: bool = False
) -> Dataset[dict[str, Tensor]]:
    """The sequences of `dataset`, end to end, cut into rows of `length` "tokens" and their "targets", one further on.

    >>> pack([[1, 2, 3], [4, 5, 6, 7]], 3)[1]
    {'tokens': tensor([4, 5, 6]), 'targets': tensor([5, 6, 7])}

    `dataset` may also be one array of tokens. A row starts every `stride` tokens, by default `length`, and a short
    tail is left out. A token outside `vocabulary` is an error. With `positions`, a row has "positions" that start
    again at each sequence, and no target is in another sequence than its token.
    """
    stride = length if stride is None else stride
    for name, count in {"length": length, "stride": stride, "vocabulary": vocabulary or 1}.items():
        check_count("pack()", name, count)
    return _Packed(dataset, length, stride, vocabulary, positions)


class _Packed(Dataset[dict[str, Tensor]]):
    def __init__(self, source: Any, length: int, stride: int, vocabulary: int | None, positions: bool) -> None:
        if isinstance(source, list | tuple) and source and isinstance(source[0], int):
            source = numpy.array(source)
        self.source: Any = [source] if isinstance(source, numpy.ndarray | Tensor) and source.ndim == 1 else source
        self.length, self.stride, self.vocabulary, self.positions = length, stride, vocabulary, positions
        self.starts = None
        if not isinstance(source, IndexedDataset):  # which has them on disk
            self.starts = numpy.cumsum([0, *(len(self.source[index]) for index in range(len(self.source)))])
        if (total := self._start_of(len(self.source))) <= length:
            raise Error(f"pack(): {total} tokens are too few for a row of {length} and its last target.")
        self.rows = range(0, total - length, stride)

    def __getstate__(self) -> dict[str, Any]:
        single = isinstance(self.source, list) and len(self.source) == 1
        return vars(self) | ({"source": [by_reference(self.source[0])]} if single else {})

    def _start_of(self, index: int) -> int:
        return self.source.start_of(index) if self.starts is None else int(self.starts[index])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = self.rows[index]
        parts = self._parts(start, start + self.length + 1)
        if any(part.ndim != 1 or part.dtype.kind not in "iu" for part in parts):
            raise Error(f"pack(): each sample must be a row of integers, not {parts[0].dtype}{list(parts[0].shape)}.")
        tokens = numpy.concatenate(parts)
        if self.vocabulary:
            where = f"{self.source.prefix}.bin" if self.starts is None else "The data"
            check_tokens(tokens, self.vocabulary, f"{where}, within {len(tokens)} of position {start},")
        row = {"tokens": as_tensor(tokens[:-1]), "targets": as_tensor(tokens[1:])}
        if self.positions:
            places = torch.cat([torch.arange(len(part)) for part in parts])
            row["positions"], row["targets"] = places[:-1], row["targets"].masked_fill(places[1:] == 0, IGNORED)
        return row

    def _parts(self, start: int, stop: int) -> list[numpy.ndarray]:
        """What each sequence has of that run of all the tokens."""
        if self.starts is None and not self.positions:
            return [self.source.tokens[start:stop]]
        parts, index = [], bisect.bisect_right(range(len(self.source)), start, key=self._start_of) - 1
        while start < stop:
            first, end = self._start_of(index), min(self._start_of(index + 1), stop)
            if end > start:
                whole = self.source.tokens[first:] if self.starts is None else self.source[index]
                parts.append(numpy.asarray(whole[start - first : end - first]))
            start, index = end, index + 1
        return parts


def blend(datasets: Sequence[Any], weights: Sequence[float], *, size: int | None = None, seed: int = 0) -> Dataset[Any]:
    """Samples from several datasets, in Megatron's order: each comes from the one that is furthest behind its weight.

    >>> "".join(blend(["a", "b", "c"], (0.5, 0.25, 0.25), size=8))
    'abcaabca'

    Each dataset is gone through in an order that `seed` gives, again and again. By default the blend is long enough
    to hold every sample of every dataset.
    """
    shares = _shares("blend()", weights)
    if len(datasets) != len(shares) or not all(map(len, datasets)):
        sizes = list(map(len, datasets))
        raise Error(f"blend(): give {len(shares)} datasets, one a weight and none empty. Their sizes are {sizes}.")
    check_count("blend()", "size", 1 if size is None else size)
    period = min(math.lcm(*(share.denominator for share in shares)), _PERIOD)
    return _Blend(datasets, numpy.array([max(round(share * period), 1) for share in shares]), size, seed)


class _Blend(Dataset[Any]):
    """With whole weights, all datasets are level again after each `sum(weights)` samples, and the pattern repeats.

    Only the first period differs, by its first pick, so a table of two serves a blend of any size.
    """

    def __init__(self, datasets: Sequence[Any], weights: numpy.ndarray, size: int | None, seed: int) -> None:
        self.datasets, self.weights, self.period, self.seed = list(datasets), weights, int(weights.sum()), seed
        counts, self.picks = numpy.zeros_like(weights), numpy.empty((2 * self.period, 2), "i4")
        for step in range(2 * self.period):
            chosen = (weights * max(step, 1) - counts * self.period).argmax()
            self.picks[step] = chosen, counts[chosen]
            counts[chosen] += 1
        self.size = size or max(self._place_of(which, len(each) - 1) for which, each in enumerate(datasets)) + 1

    def _place_of(self, which: int, draw: int) -> int:
        periods = max(draw // int(self.weights[which]) - 1, 0)
        matches = (self.picks == (which, draw - periods * self.weights[which])).all(1)
        return periods * self.period + int(matches.argmax())

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        index = range(self.size)[index]
        periods = max(index // self.period - 1, 0)
        which, draw = self.picks[index - periods * self.period].tolist()
        dataset, draw = self.datasets[which], draw + periods * int(self.weights[which])
        return dataset[shuffled(draw, len(dataset), self.seed, which).item()]
