"""One rank's part of a batch: which rows it reads, and how they become its pieces."""

import functools
import hashlib
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import get_worker_info

from colofunc.core import tree
from colofunc.core.errors import Error, describe
from colofunc.core.layout import Layout, Shape
from colofunc.core.spec import Axes, layout_of
from colofunc.core.tree import Tree
from colofunc.data.order import Draw

Sample = tuple[list[Tensor], tree.Structure]


@dataclass(frozen=True)
class Reader:
    """`reader[draw]` is this rank's rows of a batch, whole. It may run in a thread or in a worker process."""

    dataset: Any
    transform: Callable[[Any, torch.Generator], Any] | None
    lengths: Any
    padding: Mapping[str, float]
    seed: int
    axes: Axes
    sizes: dict[str, int]
    at: dict[str, int]
    _firsts: dict[int | None, tuple[int, Sample]] = field(default_factory=dict)  # of each bucket, with its number

    def layout(self, shape: Shape, dims: range) -> Layout:
        return layout_of({axis: dim for axis, dim in self.axes.items() if dim in dims}, shape, self.sizes)

    def __getitem__(self, draw: Draw) -> tuple[Draw, Tree | Error]:
        try:
            return draw, self._rows(draw)
        except Error as error:  # a worker would bury the message in its traceback
            return draw, error

    def _rows(self, draw: Draw) -> Tree:
        own = self.layout((draw.rows,), range(1)).piece(torch.arange(draw.rows, device="cpu"), self.sizes, self.at)
        real = [row for row in own.tolist() if row < len(draw.samples)]
        read = [self._row(draw, row) for row in real]
        # Ranks do not talk, so each measures its rows against one sample that all of them have read.
        known = self._firsts.get(draw.length) or (read[0] if 0 in real else self._row(draw, 0))
        if math.prod(self.sizes.values()) > 1:  # alone, a rank may have other shapes in each batch
            self._firsts[draw.length] = known
        first, (model, structure) = known
        for number, (leaves, its) in read:
            if its != structure or any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in zip(leaves, model)):
                raise Error(
                    f"Loader(): sample {first} is {_shown(model, structure)}, but sample {number} is "
                    f"{_shown(leaves, its)}. Pack the samples, or pass buckets= to pad them."
                )
        columns = [torch.stack(column)[: len(real)] for column in zip(*(leaves for _, (leaves, _) in read or [known]))]
        return structure.unflatten(self._padded(path, x, len(own)) for path, x in zip(tree.paths(structure), columns))

    def _row(self, draw: Draw, row: int) -> tuple[int, Sample]:
        number = int(draw.samples[row])
        return number, self._sample(number, int(draw.epochs[row]), draw.length)

    def _sample(self, number: int, epoch: int, length: int | None) -> Sample:
        key = int.from_bytes(hashlib.sha256(f"{self.seed} {epoch} {number}".encode()).digest()[:8], "little")
        sequences = () if length is None else self._sequences  # reads samples, so it goes before the seeding
        if get_worker_info():  # a process of its own, so its global generators are ours to set
            random.seed(key)
            numpy.random.seed(key % 2**32)
            torch.default_generator.manual_seed(key >> 1)
        sample = self.dataset[number]
        if self.transform:
            sample = self.transform(sample, torch.Generator().manual_seed(key))
        leaves, structure = tree.flatten(_with_tensors(sample, number))
        named = zip(tree.paths(structure), leaves)
        return [self._padded(path, x, length) if length and path in sequences else x for path, x in named], structure

    @functools.cached_property
    def _sequences(self) -> set[str]:
        """The leaves that have the sample's length. Two samples tell them from those that have it by chance."""
        other = next((number for number, length in enumerate(self.lengths) if length != self.lengths[0]), 0)
        found = []
        for number in (0, other):
            leaves, structure = self._sample(number, 0, None)
            own = (int(self.lengths[number]),)
            found.append({path for path, x in zip(tree.paths(structure), leaves) if x.shape[:1] == own})
        return found[0] & found[1]

    def _padded(self, path: str, x: Tensor, size: int) -> Tensor:
        fill = next((value for glob, value in self.padding.items() if tree.matches(glob, path)), 0)
        if len(x) > size:
            raise Error(f"Loader(): a sample's {path or 'row'} has length {len(x)}, more than lengths= says of it.")
        if len(x) < size and fill < 0 and not x.dtype.is_signed:
            raise Error(f"Loader(): {path} is {describe(x.dtype, x.shape)}, and cannot be padded with {fill}. Cast it.")
        return x if len(x) == size else F.pad(x, (0, 0) * (x.dim() - 1) + (0, size - len(x)), value=fill)


def _with_tensors(sample: Any, number: int) -> Tree:
    """A list of numbers is one tensor, as a tokenizer means it, and not a tree of them."""
    if isinstance(sample, Tensor) or sample is None:
        return sample
    if isinstance(sample, Mapping):
        return {key: _with_tensors(item, number) for key, item in sample.items()}
    if isinstance(sample, list) and all(isinstance(item, int | float) for item in sample):
        return torch.tensor(sample, dtype=None if sample else torch.int64)
    if isinstance(sample, list | tuple):
        return getattr(sample, "_make", type(sample))(_with_tensors(item, number) for item in sample)
    if isinstance(sample, int | float):
        return torch.tensor(sample)
    if isinstance(sample, numpy.ndarray | numpy.generic) and sample.dtype.kind in "biufc":
        return torch.from_numpy(numpy.array(sample))
    raise Error(
        f"Loader(): sample {number} holds a {type(sample).__name__}, and a batch holds only tensors. "
        "Convert it or drop it in transform=."
    )


def _shown(leaves: list[Tensor], structure: tree.Structure) -> str:
    return ", ".join(f"{path} {describe(x.dtype, x.shape)}".strip() for path, x in zip(tree.paths(structure), leaves))
