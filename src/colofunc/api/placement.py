"""`place`, `unshard` and `local`: into a layout and out of one."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from colofunc.api.call import Call
from colofunc.api.job import Job
from colofunc.api.placed import Cell, Placed, form_of, place_on
from colofunc.api.runner import Runner
from colofunc.compiler.planning import unscheduled
from colofunc.compiler.tracing import add_input
from colofunc.core import tree as trees
from colofunc.core.errors import Error, describe, listing
from colofunc.core.layout import REPLICATED, Layout, Shape
from colofunc.core.lazy import Lazy, loaded
from colofunc.core.mesh import Mesh, coordinates
from colofunc.core.spec import Axes, Specs, assign, layout_of
from colofunc.core.tree import Tree
from colofunc.graph.ir import Graph
from colofunc.runtime import world
from colofunc.runtime.agreement import agree, together

Tensor = torch.Tensor

_mover = Runner("place() or unshard()", None, casual=True)
_compared: dict[Hashable, bool] = {}


def moved(tensors: Sequence[Tensor], layouts: Sequence[Layout], plain: bool) -> list[Tensor]:
    """Copies of placed tensors in other layouts, made by one program for each mesh."""

    def make(call: Call, targets: Sequence[Layout], mesh: Mesh) -> Job:
        graph = Graph()
        fixed = {add_input(graph, form): form.layout or REPLICATED for form in call.forms}
        job = Job(unscheduled(graph, mesh.shape, fixed), plain=plain)
        job.result = [job.lay(value, layout) for value, layout in zip(list(graph.inputs), targets)]
        return job

    results, meshes = list(tensors), [x.form.mesh if isinstance(x, Placed) else None for x in tensors]
    for mesh in filter(None, dict.fromkeys(meshes)):
        chosen = [index for index, own in enumerate(meshes) if own == mesh]
        call, targets = Call(tuple(tensors[index] for index in chosen)), tuple(layouts[index] for index in chosen)
        compiled = _mover.compiled(call, functools.partial(make, call, targets), (targets, plain))
        for index, result in zip(chosen, compiled(call.tensors)):
            results[index] = result
    return results


def _with_tensors(tree: Tree, change: Any) -> Tree:
    """The tree with its tensors replaced by `change(paths, tensors)`."""
    leaves, structure = trees.flatten(tree)
    named = [(path, leaf) for path, leaf in zip(trees.paths(structure), leaves) if isinstance(leaf, Tensor)]
    changed = iter(change([path for path, _ in named], [leaf for _, leaf in named]))
    return structure.unflatten(next(changed) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def unshard(tree: Tree) -> Tree:
    """The tree with each placed or lazy tensor as a whole, plain copy. Every rank must call it, and gets all."""
    return _with_tensors(tree, lambda _, xs: map(loaded, moved(xs, [REPLICATED] * len(xs), plain=True)))


def local(tree: Tree) -> Tree:
    """The tree with this rank's piece of each placed tensor, empty where it holds none. These are not copies."""

    def piece(x: Tensor) -> Tensor:
        held = x.cell.get() if isinstance(x, Placed) else x
        return torch.empty((0,) * x.dim(), dtype=x.dtype, device=x.device) if held is None else held

    return trees.map_tensors(piece, tree)


def place(tree: Tree, specs: Specs, *, mesh: Mesh | None = None, local: bool = False) -> Tree:
    """A copy of the tree, laid out on the mesh.

    >>> from colofunc import P
    >>> unshard(place({"x": torch.arange(4)}, P("dp")))
    {'x': tensor([0, 1, 2, 3])}

    `specs` is one P for all leaves, a dict from globs to P, or a function `(path, leaf) -> P`. Every rank passes the
    same whole tensors, or with `local=True` its own piece of each.
    """
    call = Call((tree,))
    call.check("place()")
    bound = world.bind(mesh) if mesh is not None else Runner("place()", None).mesh_for(call)
    sizes, at = bound.shape, place_on(bound)

    def lay(paths: list[str], tensors: list[Tensor]) -> list[Tensor]:
        axes = assign("place()", specs, paths, tensors, sizes)
        shapes = _joined_shapes(paths, tensors, axes, bound) if local else [tuple(x.shape) for x in tensors]
        layouts = [layout_of(own, shape, sizes) for own, shape in zip(axes, shapes)]
        _compare_replicas(paths, tensors, shapes, layouts, bound, local)
        results = unshard([x if isinstance(x, Placed) and x.form.mesh != bound else None for x in tensors])
        results = moved([x if whole is None else whole for x, whole in zip(tensors, results)], layouts, plain=False)
        with together(bound.size > 1 and Lazy in map(type, results)):
            return [x if isinstance(x, Placed) else cut(x, *form) for x, *form in zip(results, shapes, layouts)]

    def cut(x: Tensor, shape: Any, layout: Any) -> Tensor:
        taken = REPLICATED if local else layout
        piece = x.piece(taken, sizes, at) if isinstance(x, Lazy) else taken.piece(x.detach(), sizes, at)
        piece = piece.to(bound.device, memory_format=torch.contiguous_format, copy=not isinstance(x, Lazy))
        return Placed(form_of(shape, x.dtype, layout, bound), Cell(piece), bound.device) if shape else piece

    return _with_tensors(tree, lay)


def _compare_replicas(
    paths: list[str], tensors: list[Tensor], shapes: list[Shape], layouts: list[Layout], mesh: Mesh, local: bool
) -> None:
    """Once for each kind of call, as a runner does: replicas that start apart would never be noticed."""
    plain = [item for item in zip(paths, tensors, shapes, layouts) if not isinstance(item[1], Placed)]
    forms = {path: form_of(shape, x.dtype, layout, mesh) for path, x, shape, layout in plain}
    if mesh.size > 1 and plain and (key := (local, *forms.items())) not in _compared:
        at, described = place_on(mesh), {path: repr(form) for path, form in forms.items()}
        wholes = {
            f"{path or '(the only leaf)'}{''.join(f', piece {at[axis]} of {axis}' for axis in layout if local)}": x
            for path, x, _, layout in plain
        }
        agree("place()", str(described), described, wholes)
        _compared[key] = True


def _joined_shapes(paths: list[str], pieces: list[Tensor], axes: list[Axes], mesh: Mesh) -> list[Shape]:
    """The global shapes that the ranks' pieces add up to."""
    if placed := [path for path, x in zip(paths, pieces) if isinstance(x, Placed)]:
        raise Error(f"place(): local=True takes plain pieces, but these are already placed:{listing(placed)}".rstrip())
    own = {path: (tuple(x.shape), x.dtype) for path, x in zip(paths, pieces)}
    reports = world.from_all(own) if mesh.size > 1 else [own]
    sizes, places = mesh.shape, [coordinates(mesh.shape, rank) for rank in range(mesh.size)]
    kinds = [{path: (len(shape), dtype) for path, (shape, dtype) in report.items()} for report in reports]
    if any(kind != kinds[0] for kind in kinds):
        raise Error(
            f"place(): with local=True all ranks pass trees of one structure and dtypes, but they have {reports}."
        )

    shapes, misfits = [], []
    for path, x, split in zip(paths, pieces, axes):
        found = [report[path][0] for report in reports]
        shape = tuple(
            sum(piece[dim] for piece, at in zip(found, places) if all(split.get(a) == dim or not at[a] for a in at))
            for dim in range(x.dim())
        )
        wanted = [layout_of(split, shape, sizes).local_shape(shape, sizes, at) for at in places]
        if wanted != found:
            misfits.append(f"{path}  {describe(x.dtype, shape)} needs pieces {wanted}, and has {found}")
        shapes.append(shape)
    if misfits:
        raise Error(
            f"place(): these pieces do not fit their layout:{listing(misfits)}Deal rows evenly, extra ones first."
        )
    return shapes
