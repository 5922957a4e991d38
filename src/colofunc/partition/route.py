"""The way from one layout to another, in steps that each change one axis or reduce several."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from colofunc.core.errors import Error
from colofunc.core.layout import Layout, Owned, Partial, Sizes, Split, Varying, holders, owned
from colofunc.graph import ops
from colofunc.graph.ir import Node, Primitive

Move = Literal[
    "slice",  # replicated -> split: keep a piece
    "keep",  # held by some -> held by fewer
    "spread",  # -> a pending sum, with zeros from the ranks that add nothing
    "accumulate",  # a pending sum over microbatches -> its total
    "concatenate",  # split over microbatches -> whole
    "send",  # held by some -> held by others
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "permute",  # the same pieces, on other ranks
]
LOCAL = ("slice", "keep", "spread", "accumulate", "concatenate")

RESHARD = Primitive("reshard", ops.identity)  # (x, move, axes): x in the layout of the result


@dataclass(frozen=True)
class Space:
    """The axes that layouts name: the mesh's, and those of microbatches. None has size 1."""

    axes: tuple[tuple[str, int], ...]
    time: tuple[str, ...] = ()
    scattered_early: frozenset[str] = frozenset()  # axes that reduce each microbatch's sum, before it is accumulated

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)


class Step(NamedTuple):
    move: Move
    axes: tuple[str, ...]
    layout: Layout  # after it


_TRADES = ("permute", "all_to_all", "all_gather")


@functools.lru_cache(maxsize=1 << 16)
def route(source: Layout, target: Layout, space: Space) -> tuple[Step, ...]:
    """Shrinks the value first, then reduces and sends it. Among the ways to trade splits, takes the cheapest."""
    if source == target:
        return ()
    if not (steps := _steps(source, target, space)):
        raise Error(ops.UNSUMMED.format(axis=next(axis for axis in source if source[axis] == Varying())))
    first = min(_urgency(step, space) for step in steps)
    routes = [(step, *route(step.layout, target, space)) for step in steps if _urgency(step, space) == first]
    return min(routes, key=lambda steps: _share_moved(source, steps, space))


def _urgency(step: Step, space: Space) -> int:
    early = step.move == "reduce_scatter" and step.axes[0] in space.scattered_early
    order = ("keep", "slice", "early", "accumulate", "reduce_scatter", "all_reduce", "send", "trade", "concatenate")
    return (*order, "spread").index("early" if early else "trade" if step.move in _TRADES else step.move)


def _share_moved(layout: Layout, steps: tuple[Step, ...], space: Space) -> float:
    """The share of the whole value that a rank receives on the way."""
    total = 0.0
    for move, axes, after in steps:
        held = max(1 / math.prod(space.sizes[axis] for axis in end.splits()) for end in (layout, after))
        others = 1 - 1 / math.prod(space.sizes[axis] for axis in axes)
        total += 0 if move in LOCAL else held * {"all_reduce": 2 * others, "send": 1, "permute": 1}.get(move, others)
        layout = after
    return total


def traffic(source: Layout, target: Layout, space: Space) -> float:
    return _share_moved(source, route(source, target, space), space)


def renaming(source: Layout, target: Layout, sizes: Sizes) -> dict[str, str]:
    """A permutation of axes of equal size that turns one layout into the other; empty if there is none."""
    changed = [axis for axis in sizes if source[axis] != target[axis]]
    nested = any(split.within for layout in (source, target) for split in layout.splits().values())
    if nested or not all(isinstance(layout[axis], Split | None) for layout in (source, target) for axis in changed):
        return {}
    names: dict[str, str] = {}
    for old in changed:
        fits = (new for new in changed if (target[new], sizes[new]) == (source[old], sizes[old]))
        if (new := next((new for new in fits if new not in names.values()), None)) is None:
            return {}
        names[old] = new
    return names


def _steps(now: Layout, target: Layout, space: Space) -> list[Step]:
    """Every step that brings `now` nearer to `target`."""
    steps, reduced = [], []

    def add(move: Move, axis: str, layout: Layout) -> None:
        steps.append(Step(move, (axis,), layout))

    for axis, size in space.axes:
        have, want = now[axis], target[axis]
        # A split is in the way, even if it is right, while the one that it is nested in must change.
        nested_wrong = isinstance(have, Split) and any(now[outer] != target[outer] for outer in have.within)
        if have == want and not nested_wrong:
            continue
        fits = isinstance(want, Split) and now.set(axis, None).admits(want)
        fits = fits and isinstance(want, Split) and all(now[outer] == target[outer] for outer in want.within)
        if isinstance(have, Split):
            if any(axis in split.within for split in now.splits().values()):
                continue
            if axis in space.time:
                add("concatenate", axis, now.set(axis, None))
            elif (
                fits and isinstance(want, Split) and (have.dim != want.dim or have.outside(want) or want.outside(have))
            ):
                add("all_to_all", axis, now.set(axis, want))
            else:
                add("all_gather", axis, now.set(axis, None))
        elif isinstance(want, Partial) and getattr(have, "op", want.op) == want.op:
            add("spread", axis, now.set(axis, want))
        elif isinstance(have, Partial):
            if axis in space.time:
                add("accumulate", axis, now.set(axis, None))
            elif fits and have.ranks is None:
                add("reduce_scatter", axis, now.set(axis, want))
            else:
                reduced.append((axis, have))
        elif isinstance(want, Owned) and set(want.ranks) <= set(holders(have, size)):
            add("keep", axis, now.set(axis, want))
        elif isinstance(have, Owned):
            add("send", axis, now.set(axis, want if isinstance(want, Owned) else None))
        elif fits:
            add("slice", axis, now.set(axis, want))

    if (names := renaming(now, target, space.sizes)) and names.keys().isdisjoint(space.time):
        steps.insert(0, Step("permute", tuple(names), target))  # first among equals: it needs no larger buffer
    if reduced := [(axis, have) for axis, have in reduced if have.op == reduced[0][1].op]:
        for axis, have in reduced:
            now = now.set(axis, owned(holders(have, space.sizes[axis]), space.sizes[axis]))
        steps.append(Step("all_reduce", tuple(axis for axis, _ in reduced), now))
    return steps


def move_of(node: Node) -> Move | None:
    return node.args[1] if node.op is RESHARD else None
