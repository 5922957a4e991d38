"""`P`, the user's way to write a layout, and its translation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from colofunc.core import tree
from colofunc.core.errors import Error, check_count, describe, listing
from colofunc.core.layout import REPLICATED, Layout, Shape, Sizes
from colofunc.core.mesh import check_axis


@dataclass(frozen=True, repr=False)
class parts:
    """An entry of P for a fused weight: the dim is `count` equal parts side by side, and `axis` splits each of them.

    >>> P(None, parts(3, "tp"))  # q, k and v in one matrix
    P(None, parts(3, 'tp'))
    """

    count: int
    axis: str | tuple[str, ...]

    def __post_init__(self) -> None:
        check_count("parts()", "count", self.count)

    def __repr__(self) -> str:
        return f"parts({self.count}, {self.axis!r})"


Entry = str | tuple[str, ...] | parts | None


def _names(entry: Entry) -> tuple[str, ...]:
    entry = entry.axis if isinstance(entry, parts) else entry
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


@dataclass(frozen=True, init=False, repr=False)
class P:
    """For each dim of a tensor, the mesh axes that split it: None, a name, or a tuple of names, outermost first.

    >>> P(None, "tp")  # columns split over tp
    P(None, 'tp')

    Missing trailing dims are None.
    """

    _dims: tuple[Entry, ...]

    def __init__(self, *axes: Entry) -> None:
        names = [name for entry in axes for name in _names(entry)]
        if not all(isinstance(name, str) for name in names):
            raise Error(f"P{axes}: each entry must be None, an axis name, a tuple of axis names, or cf.parts.")
        if len(set(names)) < len(names):
            raise Error(f"P{axes} names an axis twice. An axis can split only one dim.")
        object.__setattr__(self, "_dims", axes)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._dims))})"


Specs = P | Mapping[str, P] | Callable[[str, Any], P | None]
# The dim that each axis splits, outer axes first. Parts count as an axis that is outside its own and moves nothing.
Axes = dict[Any, int]


def axes_of(spec: P) -> Axes:
    axes: Axes = {}
    for dim, entry in enumerate(spec._dims):
        axes |= dict.fromkeys([*([entry] if isinstance(entry, parts) else []), *_names(entry)], dim)
    return axes


def layout_of(axes: Axes, shape: Shape, sizes: Sizes, around: Layout = REPLICATED) -> Layout:
    """A split that would overlap one of `around` goes inside that one, which is not part of the result."""
    layout, sizes = REPLICATED, {**sizes, **{str(axis): axis.count for axis in axes if isinstance(axis, parts)}}
    for axis, dim in axes.items():
        if str(axis) in sizes:
            divided = layout.divided(shape, dim, str(axis), sizes)
            for other, split in around.splits(dim).items():
                if not layout[other] and layout.admits(split) and not divided.admits(split):
                    layout = layout.set(other, split)
                    divided = layout.divided(shape, dim, str(axis), sizes)
            layout = divided
    return Layout.of({axis: layout[axis] for axis in axes if isinstance(axis, str)})


def check_specs(caller: str, specs: Any) -> None:
    if isinstance(specs, Mapping):
        if odd := [f"{glob!r}: {spec!r}" for glob, spec in specs.items() if not isinstance(spec, P)]:
            raise Error(f"{caller}: these entries are not a P:{listing(odd)}Write them as P(None, 'tp').")
    elif not isinstance(specs, P) and not callable(specs):
        raise Error(f"{caller}: expected a P, a dict from globs to P, or a function (path, leaf) -> P, not {specs!r}.")


def assign(caller: str, specs: Specs, paths: Sequence[str], leaves: Sequence[Any], sizes: Sizes) -> list[Axes]:
    """The axes that `specs` gives each tensor leaf. One P for all leaves passes over the 0-d ones."""
    check_specs(caller, specs)
    globs: Sequence[str | None] = [None] * len(paths)
    if isinstance(specs, P):
        chosen = [specs if leaf.shape else P() for leaf in leaves]
    elif isinstance(specs, Mapping):
        globs = tree.first_matches(caller, specs, paths)
        chosen = [P() if glob is None else specs[glob] for glob in globs]
    else:
        chosen = [P() if (spec := specs(path, leaf)) is None else spec for path, leaf in zip(paths, leaves)]
        check_specs(caller, dict(zip(paths, chosen)))

    for spec in {*chosen, *(specs.values() if isinstance(specs, Mapping) else ())}:
        for axis in axes_of(spec):
            if isinstance(axis, str):
                check_axis(caller, sizes, axis)
    offenders = [
        f"{path or '(the only leaf)'}  {describe(leaf.dtype, leaf.shape)}  has {spec}"
        + (f", from the pattern {glob!r}" if glob else "")
        for path, leaf, spec, glob in zip(paths, leaves, chosen, globs)
        if len(spec._dims) > len(leaf.shape)
    ]
    if offenders:
        raise Error(
            f"{caller}: these leaves have fewer dims than their P has entries:{listing(offenders)}"
            "Narrow the pattern, or give them a shorter P in an earlier entry."
        )
    found = [axes_of(spec) for spec in chosen]
    if unequal := [
        f"{path}  {describe(leaf.dtype, leaf.shape)}  has {axis} on dim {dim}"
        for path, leaf, axes in zip(paths, leaves, found)
        for axis, dim in axes.items()
        if isinstance(axis, parts) and leaf.shape[dim] % axis.count
    ]:
        raise Error(
            f"{caller}: these dims are not that many equal parts:{listing(unequal)}Check the count and the dim."
        )
    return found
