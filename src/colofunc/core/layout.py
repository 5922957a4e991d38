"""Layouts: how a value with a global shape lies on the axes of a mesh.

On each axis a value is replicated (the axis is absent), `Split`, `Partial`, `Owned` or `Varying`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
Sizes = Mapping[str, int]
At = Mapping[str, int]  # a rank's index on each axis

_UNEVEN = 1.03  # the most that a rank's share may exceed the mean for an earlier, more contiguous dim to be chosen


class Split(NamedTuple):
    """One factor of a dim is divided among the ranks: seen as `[outer, size, inner]`, the dim is cut along `size`.

    An even split always has `size` equal to the axis's, so that equal layouts compare equal. An uneven one cuts
    the share that the axes `within` leave of the same factor.
    """

    dim: int
    size: int
    inner: int
    within: tuple[str, ...] = ()

    def outside(self, other: "Split") -> bool:
        return self.inner % (other.size * other.inner) == 0

    def __str__(self) -> str:
        return f"split(dim {self.dim}: {self.size}x{self.inner})"


@dataclass(frozen=True)
class Partial:
    """The value is the pending sum (or maximum, or minimum) of what `ranks` hold. None means all of them."""

    op: str = "sum"
    ranks: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"partial({self.op}{'' if self.ranks is None else f' on {list(self.ranks)}'})"


@dataclass(frozen=True)
class Owned:
    """Only these indices of the axis hold the value."""

    ranks: tuple[int, ...]

    def __str__(self) -> str:
        return f"owned{list(self.ranks)}"


@dataclass(frozen=True)
class Varying:
    """Each index of the axis holds a value of its own, which is no part of a larger one."""

    def __str__(self) -> str:
        return "varying"


Placement = Split | Partial | Owned | Varying | None


def owned(ranks: Iterable[int], size: int) -> Owned | None:
    """Held by these indices of an axis. What all of them hold is replicated."""
    found = tuple(sorted(set(ranks)))
    return None if len(found) == size else Owned(found)


def holders(placement: Placement, size: int) -> tuple[int, ...]:
    """The indices of an axis that hold anything."""
    return getattr(placement, "ranks", None) or tuple(range(size))


def share(length: int, parts: int, index: int) -> tuple[int, int]:
    """The start and length of one of `parts` near-equal runs, the longer ones first."""
    base, extra = divmod(length, parts)
    return index * base + min(index, extra), base + (index < extra)


class Cut(NamedTuple):
    """A tensor seen as `[before, sum(lengths), after]`, of which each rank of a group has one run of the middle."""

    before: int
    lengths: tuple[int, ...]
    after: int

    def pieces(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        if self.before == 1:
            return tensor.reshape(-1).split_with_sizes([length * self.after for length in self.lengths])
        return tensor.reshape(self.before, sum(self.lengths), self.after).split_with_sizes(self.lengths, 1)


class Factor(NamedTuple):
    """A dim is a row-major product of factors. Of this one's `size` indices, a piece has `length` from `start` on."""

    size: int
    start: int
    length: int


Box = tuple[tuple[Factor, ...], ...]  # a piece, as the factors of each dim


def shape_of(box: Box) -> Shape:
    return tuple(math.prod(factor.length for factor in factors) for factors in box)


@dataclass(frozen=True)
class Layout:
    """A placement for each axis on which a value is not replicated."""

    items: tuple[tuple[str, Split | Partial | Owned | Varying], ...] = ()
    _by_axis: dict[str, Placement] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_by_axis", dict(self.items))

    @staticmethod
    def of(placements: Mapping[str, Placement]) -> "Layout":
        return Layout(tuple((axis, found) for axis in sorted(placements) if (found := placements[axis]) is not None))

    def __getitem__(self, axis: str) -> Placement:
        return self._by_axis.get(axis)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_axis)

    def __bool__(self) -> bool:
        return bool(self.items)

    def __str__(self) -> str:
        return ", ".join(f"{axis}: {placement}" for axis, placement in self.items) or "replicated"

    def set(self, axis: str, placement: Placement) -> "Layout":
        return Layout.of({**self._by_axis, axis: placement})

    def without(self, axis: str) -> "Layout":
        """Replicated on `axis`, and on the axes whose splits are nested in its split."""
        nested = [other for other, split in self.splits().items() if axis in split.within]
        return Layout(tuple(item for item in self.items if item[0] != axis and item[0] not in nested))

    def splits(self, dim: int | None = None) -> dict[str, Split]:
        """The splits (of one dim), each after those that it is nested in."""
        found = [(axis, p) for axis, p in self.items if isinstance(p, Split) and dim in (None, p.dim)]
        return dict(sorted(found, key=lambda item: (-item[1].inner, len(item[1].within))))

    def admits(self, split: Split) -> bool:
        """Whether one more axis can take this split: its factor must overlap none but those it is nested in."""
        others = self.splits(split.dim)
        nest = tuple(axis for axis, other in others.items() if other[:3] == split[:3])
        return nest == split.within and all(
            axis in nest or split.outside(other) or other.outside(split) for axis, other in others.items()
        )

    def divided(self, shape: Shape, dim: int, axis: str, sizes: Sizes) -> "Layout":
        """With each rank's share of `dim` divided further, over `axis`. A single element stays replicated."""
        count, length, inner = sizes[axis], shape[dim], 1
        if count == 1 or 0 in shape:
            return self
        if others := self.splits(dim):
            last_axis, last = others.popitem()
            if last.within or last.size != sizes[last_axis]:
                return self.set(axis, last._replace(within=(*last.within, last_axis)))
            length = last.inner
        if length % count == 0:
            length, inner = count, length // count
        return self.set(axis, Split(dim, length, inner)) if length > 1 else self

    def shared_out(self, shape: Shape, axis: str, sizes: Sizes) -> "Layout":
        """Divided over `axis` on the first dim that gives about equal pieces, else on the one that comes closest."""
        options = [self.divided(shape, dim, axis, sizes) for dim in range(len(shape))]
        even = math.prod(self.local_shape(shape, sizes, {})) / sizes[axis] * _UNEVEN
        return min(options, key=lambda option: max(even, math.prod(option.local_shape(shape, sizes, {}))), default=self)

    def holds(self, at: At) -> bool:
        """Whether the rank holds anything of the value."""
        return all(at[axis] in ranks for axis, p in self.items if (ranks := getattr(p, "ranks", None)) and axis in at)

    def _runs(self, dim: int, sizes: Sizes, at: At) -> dict[tuple[int, int], tuple[int, int]]:
        """For each split factor (size, inner) of a dim, outermost first: the start and length of the rank's run."""
        runs: dict[tuple[int, int], tuple[int, int]] = {}
        for axis, split in self.splits(dim).items():
            start, length = runs.get((split.size, split.inner), (0, split.size))
            offset, length = share(length, sizes[axis], at.get(axis, 0))
            runs[split.size, split.inner] = start + offset, length
        return runs

    def local_shape(self, shape: Shape, sizes: Sizes, at: At) -> Shape:
        """The shape of a rank's piece. An axis missing from `at` counts as index 0, which has the largest."""
        local = list(shape)
        for dim in {placement.dim for _, placement in self.items if isinstance(placement, Split)}:
            for (size, _), (_, length) in self._runs(dim, sizes, at).items():
                local[dim] = local[dim] // size * length
        return tuple(local)

    def box(self, shape: Shape, sizes: Sizes, at: At) -> Box:
        """Where a rank's piece lies in the whole, with no mention of axes."""
        dims = []
        for dim, left in enumerate(shape):
            factors = []
            for (size, inner), run in self._runs(dim, sizes, at).items():
                if (outer := left // (size * inner)) != 1:
                    factors.append(Factor(outer, 0, outer))
                factors.append(Factor(size, *run))
                left = inner
            dims.append((*factors, Factor(left, 0, left)) if left != 1 or not factors else tuple(factors))
        return tuple(dims)

    def cut(self, axis: str, shape: Shape, sizes: Sizes, at: At) -> Cut:
        """How the pieces of the ranks along `axis` make up the piece that each would hold without that split."""
        split = self.splits()[axis]
        local = self.local_shape(shape, sizes, at)
        before = math.prod(local[: split.dim]) * shape[split.dim] // (split.size * split.inner)
        after, whole = split.inner * math.prod(local[split.dim + 1 :]), split.size
        for (size, inner), (_, length) in self.set(axis, None)._runs(split.dim, sizes, at).items():
            if inner > split.inner:
                before = before // size * length
            elif inner < split.inner:
                after = after // size * length
            else:
                whole = length
        return Cut(before, tuple(share(whole, sizes[axis], index)[1] for index in range(sizes[axis])), after)

    def _narrow(self, tensor: torch.Tensor, own_dim: int, dim: int, sizes: Sizes, at: At) -> torch.Tensor:
        outer = tensor.shape[own_dim]
        extent = 1
        for (size, inner), (start, length) in self._runs(dim, sizes, at).items():
            extent *= outer // (size * inner)
            tensor = tensor.unflatten(own_dim, (extent, size, inner)).narrow(own_dim + 1, start, length)
            tensor, extent, outer = tensor.flatten(own_dim, own_dim + 2), extent * length, inner
        return tensor

    def piece(self, whole: torch.Tensor, sizes: Sizes, at: At) -> torch.Tensor:
        """The rank's piece of a whole tensor."""
        for dim in {split.dim for split in self.splits().values()}:
            whole = self._narrow(whole, dim, dim, sizes, at)
        return whole

    def positions(self, shape: Shape, dim: int, sizes: Sizes, at: At) -> torch.Tensor:
        """The global index along `dim` of each local one."""
        return self._narrow(torch.arange(shape[dim], device="cpu"), 0, dim, sizes, at)


REPLICATED = Layout()
