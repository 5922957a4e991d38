"""Which blocks of keys each block of queries sees, in block-sparse attention. A pattern is a frozen value.

>>> print(Longformer(block=2).blocks(10)[0].int())
tensor([[1, 1, 1, 1, 1],
        [1, 1, 1, 0, 0],
        [1, 1, 1, 1, 0],
        [1, 0, 1, 1, 1],
        [1, 0, 0, 1, 1]], dtype=torch.int32)

`Fixed`, `Variable`, `BigBird` and `Longformer` have the meanings and defaults of DeepSpeed's layouts. A pattern with
several `layouts` gives head `h` the layout `h % layouts`.
"""

import functools
import hashlib
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy
import torch

__all__ = ["BigBird", "Custom", "Fixed", "Longformer", "Pattern", "SlidingWindow", "Variable"]

Grid = numpy.ndarray  # bool [blocks of queries, blocks of keys]

MOST_BLOCKS = 1 << 30  # in all the layouts of a pattern: 32768 blocks a side, for one layout


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """What all patterns share. `block` is the side of a block, in tokens; the last of a sequence may be short."""

    block: int = 16

    error: ClassVar[type[Exception]] = ValueError
    is_band: ClassVar[bool] = False  # whether `reach` says all

    def blocks(self, length: int, *, causal: bool = False) -> torch.Tensor:
        """The blocks that are computed, as bool `[layouts, blocks of queries, blocks of keys]`."""
        return torch.tensor(table(self, length, causal))

    def mask(self, length: int, *, heads: int = 1, causal: bool = False, device: Any = None) -> torch.Tensor:
        """The same as a bool mask for dense attention: `[heads, length, length]`, or `[1, ...]` for one layout."""
        found, at = torch.tensor(table(self, length, causal), device=device), torch.arange(length, device=device)
        found = found[torch.arange(heads, device=device) % len(found)] if len(found) > 1 else found
        before, after = self.reach(length, causal)
        return found[:, at // self.block][:, :, at // self.block].triu(-before).tril(after)

    def density(self, length: int, *, causal: bool = False) -> float:
        """The share of all blocks that is computed."""
        return float(table(self, length, causal).mean()) if length else 0.0

    def reach(self, length: int, causal: bool) -> tuple[int, int]:
        """How many tokens before and after its own a query can see at most, whatever the blocks say."""
        return length, 0 if causal else length

    def _layouts(self) -> int:
        return getattr(self, "layouts", 1)

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        raise NotImplementedError

    def _refuse(self, problem: str) -> None:
        raise self.error(f"{type(self).__name__}(): {problem}.")

    def _check(self, name: str, value: Any, least: int) -> None:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            self._refuse(f"{name} must be an integer of at least {least}, not {value!r}")

    def _check_counts(self, **leasts: int) -> None:
        for name, least in {"block": 1, **leasts}.items():
            self._check(name, getattr(self, name), least)

    def _check_list(self, name: str, least: int) -> None:
        """Also makes it a tuple, so that the pattern can be hashed."""
        if not isinstance(values := getattr(self, name), list | tuple | range):
            self._refuse(f"{name} must be a list of integers, such as [{least}], not {values!r}")
        for value in values:
            self._check(f"each of {name}", value, least)
        object.__setattr__(self, name, tuple(values))


@functools.lru_cache(64)
def table(pattern: Pattern, length: int, causal: bool) -> numpy.ndarray:
    """`pattern.blocks`, as an array that must not be written. Unlike a tensor, it is the same inside a trace."""
    pattern._check("the length", length, 0)
    count, layouts = -(-length // pattern.block), pattern._layouts()
    if layouts * count**2 > MOST_BLOCKS:
        pattern._refuse(f"{layouts} layouts of {count}x{count} blocks pass the limit of 2**30. Use larger blocks")
    found = numpy.stack([pattern._grid(count, layout, causal) for layout in range(layouts)])
    return numpy.tril(found) if causal else found


def _band(count: int, reach: int) -> Grid:
    within = numpy.tri(count, k=min(reach, count), dtype=bool)
    return within & within.T


def _windows(count: int, sizes: Sequence[int]) -> Grid:
    """Squares down the diagonal. The last size repeats."""
    starts = itertools.accumulate(itertools.chain(sizes, itertools.repeat(sizes[-1])))
    window = numpy.searchsorted([*itertools.takewhile(count.__gt__, starts)], numpy.arange(count), side="right")
    return window[:, None] == window


def _with_globals(grid: Grid, chosen: Sequence[int], rows: bool) -> Grid:
    chosen = [index for index in chosen if 0 <= index < len(grid)]
    grid[:, chosen] = True
    grid[chosen] |= rows
    return grid


def _with_random(grid: Grid, wanted: int, seed: int, layout: int, causal: bool) -> Grid:
    # Of Python's draws, only random() promises the same values in every version, as a checkpoint needs.
    draw = random.Random(f"{seed}/{layout}").random
    for row in range(len(grid)):
        choices, chosen = row + 1 if causal else len(grid), set[int]()
        while len(chosen) < min(wanted, choices):
            chosen.add(int(draw() * choices))
        grid[row, list(chosen)] = True
    return grid


@dataclass(frozen=True, kw_only=True)
class Fixed(Pattern):
    """The Sparse Transformer's: a block sees its own window, and the last `global_blocks` blocks of every window.

    Each further layout takes the run of blocks before that of the last. With `global_rows`, they also see everything.
    """

    window_blocks: int = 4
    global_blocks: int = 1
    global_rows: bool = False
    layouts: int = 1

    def __post_init__(self) -> None:
        self._check_counts(window_blocks=1, global_blocks=1, layouts=1)
        if self.layouts * self.global_blocks > self.window_blocks:
            self._refuse(
                f"{self.layouts} layouts of {self.global_blocks} global blocks do not fit a window of "
                f"{self.window_blocks}. Raise window_blocks"
            )

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        offset = self.window_blocks - (layout + 1) * self.global_blocks
        firsts = [min(start + offset, count - self.global_blocks) for start in range(0, count, self.window_blocks)]
        chosen = [first + step for first in firsts for step in range(min(self.global_blocks, count - first))]
        return _with_globals(_windows(count, [self.window_blocks]), chosen, self.global_rows)


@dataclass(frozen=True, kw_only=True)
class Variable(Pattern):
    """A block sees its own window, the blocks listed in `global_blocks`, and `random_blocks` drawn by `seed`.

    `window_blocks` lists the windows' sizes, and the last repeats. With `global_rows`, global blocks see everything.
    """

    window_blocks: Sequence[int] = (4,)
    global_blocks: Sequence[int] = (0,)
    random_blocks: int = 0
    global_rows: bool = False
    layouts: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_counts(random_blocks=0, layouts=1, seed=0)
        self._check_list("window_blocks", 1)
        self._check_list("global_blocks", 0)
        if not self.window_blocks:
            self._refuse("window_blocks must list at least one size")

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        grid = _with_globals(_windows(count, self.window_blocks), self.global_blocks, self.global_rows)
        return _with_random(grid, self.random_blocks, self.seed, layout, causal)


@dataclass(frozen=True, kw_only=True)
class BigBird(Pattern):
    """A block sees `window_blocks // 2` blocks to each side, and `random_blocks` drawn by `seed`.

    The first `global_blocks` blocks see everything, and everything sees them.
    """

    window_blocks: int = 3
    global_blocks: int = 1
    random_blocks: int = 1
    layouts: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_counts(window_blocks=1, global_blocks=0, random_blocks=0, layouts=1, seed=0)

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        grid = _with_globals(_band(count, self.window_blocks // 2), range(min(self.global_blocks, count)), True)
        return _with_random(grid, self.random_blocks, self.seed, layout, causal)


@dataclass(frozen=True, kw_only=True)
class Longformer(Pattern):
    """A block sees `window_blocks // 2` blocks to each side. Those in `global_blocks` see all, and all see them."""

    window_blocks: int = 3
    global_blocks: Sequence[int] = (0,)

    def __post_init__(self) -> None:
        self._check_counts(window_blocks=1)
        self._check_list("global_blocks", 0)

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        return _with_globals(_band(count, self.window_blocks // 2), self.global_blocks, True)


@dataclass(frozen=True)
class SlidingWindow(Pattern):
    """A query sees the keys less than `size` **tokens** away: if causal, its own and `size - 1` more, as in Mistral.

    `block` changes only the speed.
    """

    size: int
    block: int = field(default=64, kw_only=True)

    is_band = True

    def __post_init__(self) -> None:
        self._check_counts(size=1)

    def reach(self, length: int, causal: bool) -> tuple[int, int]:
        return min(self.size - 1, length), 0 if causal else min(self.size - 1, length)

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        return _band(count, -(-(self.size - 1) // self.block))


@dataclass(frozen=True, init=False, repr=False)
class Custom(Pattern):
    """Any blocks: `[n, n]` or `[layouts, n, n]`, nonzero where they are seen. A shorter sequence takes a corner."""

    _shape: tuple[int, ...]
    _bits: bytes

    def __init__(self, blocks: Any, *, block: int = 16) -> None:
        object.__setattr__(self, "block", block)
        self._check_counts()
        found = numpy.asarray(blocks.detach().bool().cpu() if isinstance(blocks, torch.Tensor) else blocks) != 0
        if found.ndim not in (2, 3) or found.shape[-1] != found.shape[-2] or not found.size:
            self._refuse(f"blocks must be [n, n] or [layouts, n, n], not {list(found.shape)}")
        object.__setattr__(self, "_shape", (1, *found.shape)[-3:])
        object.__setattr__(self, "_bits", found.tobytes())

    def __repr__(self) -> str:
        return f"Custom(<{list(self._shape)} {hashlib.sha256(self._bits).hexdigest()[:16]}>, block={self.block})"

    def _layouts(self) -> int:
        return self._shape[0]

    def _grid(self, count: int, layout: int, causal: bool) -> Grid:
        if count > self._shape[1]:
            self._refuse(f"it has {self._shape[1]} blocks of {self.block} a side, and this sequence needs {count}")
        return numpy.frombuffer(self._bits, bool).reshape(self._shape)[layout, :count, :count]
