"""`P`, the user's way to write a layout, and its translation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from colofunc.core import tree
from colofunc.core.errors import Error, describe, listing
from colofunc.core.layout import REPLICATED, Layout, Shape, Sizes
from colofunc.core.mesh import check_axis


@dataclass(frozen=True, init=False, repr=False)
class P:
    """For each dim of a tensor, the mesh axes that split it: None, a name, or a tuple of names, outermost first.

    >>> P(None, "tp")  # columns split over tp
    P(None, 'tp')

    Missing trailing dims are None.
    """

    _dims: tuple[tuple[str, ...], ...]

    def __init__(self, *axes: str | tuple[str, ...] | None) -> None:
        dims = tuple(() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in axes)
        names = [name for entry in dims for name in entry]
        if not all(isinstance(name, str) for name in names):
            raise Error(f"P{axes}: each entry must be None, an axis name or a tuple of axis names.")
        if len(set(names)) < len(names):
            raise Error(f"P{axes} names an axis twice. An axis can split only one dim.")
        object.__setattr__(self, "_dims", dims)

    def __repr__(self) -> str:
        return f"P({', '.join(repr(entry if len(entry) > 1 else (*entry, None)[0]) for entry in self._dims)})"


Specs = P | Mapping[str, P] | Callable[[str, Any], P | None]
Axes = dict[str, int]  # the dim that each axis splits, outer axes first


def axes_of(spec: P) -> Axes:
    return {axis: dim for dim, entry in enumerate(spec._dims) for axis in entry}


def layout_of(axes: Axes, shape: Shape, sizes: Sizes) -> Layout:
    layout = REPLICATED
    for axis, dim in axes.items():
        if axis in sizes:
            layout = layout.divided(shape, dim, axis, sizes)
    return layout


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
    return [axes_of(spec) for spec in chosen]
