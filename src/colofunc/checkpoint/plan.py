"""Who writes what. Every rank works out the same answer from the layouts alone."""

import functools
import math
from collections import defaultdict

from colofunc.api.placed import Form
from colofunc.checkpoint.manifest import Cuts, Stored
from colofunc.core.layout import REPLICATED, Box, shape_of
from colofunc.core.mesh import coordinates


@functools.lru_cache(maxsize=1024)
def _grid(form: Form, ranks: int) -> tuple[Cuts, list[tuple[int, list[int]]]]:
    """A tensor's cuts, and for each of its pieces in row-major order the bytes and the ranks that hold it."""
    layout, sizes = form.layout or REPLICATED, form.mesh.shape if form.mesh else {}
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank in range(ranks):
        if layout.holds(at := coordinates(sizes, rank)):
            holders[layout.box(form.shape, sizes, at)].append(rank)
    boxes = sorted(box for box in holders if 0 not in shape_of(box))
    if not boxes:
        return tuple(((length,) if length else (),) for length in form.shape), []
    cuts = tuple(
        tuple(tuple(factor.length for factor in sorted(set(runs))) for runs in zip(*dim)) for dim in zip(*boxes)
    )
    return cuts, [(math.prod(shape_of(box)) * form.dtype.itemsize, holders[box]) for box in boxes]


@functools.lru_cache(maxsize=4)
def plan(forms: tuple[Form, ...], ranks: int) -> list[Stored]:
    """A piece that several ranks hold goes to the one with the least to write so far."""
    loads, found = [0] * ranks, dict[int, Stored]()
    grids = [_grid(form, ranks) for form in forms]
    # Tensors that leave no choice go first, and then the largest.
    order = [max(((len(holders) > 1, -size) for size, holders in pieces), default=(False, 0)) for _, pieces in grids]
    for index in sorted(range(len(forms)), key=order.__getitem__):
        (cuts, pieces), writers = grids[index], []
        for size, holders in pieces:
            writers.append(min(holders, key=loads.__getitem__))
            loads[writers[-1]] += size
        found[index] = Stored(forms[index].dtype, forms[index].shape, cuts, tuple(writers))
    return [found[index] for index in range(len(forms))]
