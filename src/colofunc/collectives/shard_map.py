"""`shard_map`: splits the arguments, runs a function on each rank's pieces, and joins the results."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from colofunc.api.function import Function, Transformed, opened
from colofunc.collectives.mixing import Mixing
from colofunc.collectives.region import Region
from colofunc.core import tree
from colofunc.core.errors import Error, describe, user_line
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P, assign
from colofunc.core.tree import Tree
from colofunc.graph import trace

Tensor = torch.Tensor


def shard_map(fn: Function | None = None, *, in_specs: Tree, out_specs: Tree, mesh: Mesh | None = None) -> Any:
    """Runs `fn` on each rank's pieces of its arguments, and joins the pieces that it returns.

    >>> from colofunc import psum
    >>> total = shard_map(lambda x: psum(x.sum(), "dp"), in_specs=P("dp"), out_specs=P(), mesh=Mesh(dp=2))
    >>> total(torch.arange(4))
    tensor(6)

    The specs are a P, or trees of them that are prefixes of the arguments and of the results. A result must be the
    same on all ranks of each axis that its P leaves out. In a runner the mesh is the runner's. On plain tensors it
    is `mesh`, all of whose ranks run in this process, through `vmap`.
    """
    if fn is None:
        return functools.partial(shard_map, in_specs=in_specs, out_specs=out_specs, mesh=mesh)
    opened("shard_map()", fn)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise Error(f"shard_map(): mesh= takes a Mesh, such as cf.Mesh(dp=2), not {mesh!r}.")
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @functools.wraps(fn, updated=())
    def mapped(*args: Any) -> Any:
        tracer, sizes = trace.active(), mesh.shape if mesh else {}
        if tracer and tracer.sizes and sizes and sizes != tracer.sizes:
            raise Error(f"shard_map() at {user_line()} has {mesh}, but runs on a mesh of {tracer.sizes}. Drop mesh=.")
        region = Region(tracer.sizes, tracer) if tracer and tracer.sizes else Region(sizes, None)
        region.device = next((x.device for x in tree.leaves(args) if isinstance(x, Tensor)), region.device)

        def run() -> Tree:
            pieces = _each("in_specs", in_specs, args, region, _split)
            with Mixing(region):
                results = fn(*pieces)
            return _each("out_specs", out_specs, results, region, _join)

        with region.entered():
            return run() if region.tracer else _on_every_rank(run, region, [a for a, n in sizes.items() if n > 1])

    return Transformed(mapped, ())


def _on_every_rank(run: Callable[[], Tree], region: Region, axes: list[str]) -> Tree:
    """The interpreter for one process: a `vmap` over the index on each axis. The results vary over none."""
    if not axes:
        return run()
    results: list[Tree] = []

    def rank(index: Tensor) -> list[Tensor]:
        region.indices[axes[0]] = index
        results.append(_on_every_rank(run, region, axes[1:]))
        return [index.new_zeros(()), *(leaf for leaf in tree.leaves(results[0]) if isinstance(leaf, Tensor))]

    indices = torch.arange(region.sizes[axes[0]], device=region.device)
    tensors = iter(torch.func.vmap(rank, randomness="different")(indices)[1:])
    return tree.map_tensors(lambda _: next(tensors)[0], results[0])


def _each(name: str, specs: Tree, items: Tree, region: Region, change: Callable[..., Tensor]) -> Tree:
    """`change(region, label, tensor, axes of each dim)` for each tensor, under the P that covers it."""
    given, structure = tree.flatten(specs, none_is_leaf=True)
    try:
        subtrees = structure.flatten_up_to(items)
    except ValueError as error:
        raise Error(
            f"shard_map() at {user_line()}: {name} is not a prefix of the tree that it describes. {error}"
        ) from None

    def convert(path: str, spec: P, x: Tensor) -> Tensor:
        label = f"shard_map() at {user_line()}, {name}{f' at {path}' if path else ''}"
        if not isinstance(spec, P):
            raise Error(f"{label}: expected a P, not {spec!r}.")
        (axes,) = assign(label, lambda *_: spec, [""], [x], region.sizes)
        if not all(isinstance(axis, str) for axis in axes):
            raise Error(f"{label}: cf.parts has no meaning here. Unflatten the dim, and split the inner part.")
        by_dim = {dim: region.axes(label, [axis for axis in axes if axes[axis] == dim]) for dim in axes.values()}
        return change(region, label, x, {dim: names for dim, names in by_dim.items() if names})

    return structure.unflatten(
        tree.map_tensors(functools.partial(convert, path, P() if spec is None else spec), subtree)
        for path, spec, subtree in zip(tree.paths(structure), given, subtrees)
    )


def _split(region: Region, label: str, x: Tensor, by_dim: dict[int, list[str]]) -> Tensor:
    for dim, axes in by_dim.items():
        count = math.prod(region.sizes[axis] for axis in axes)
        if x.shape[dim] % count:
            raise Error(
                f"{label}: dim {dim} of {describe(x.dtype, x.shape)} does not divide among {count} ranks. "
                "Per-rank code needs equal pieces, so pad it."
            )
        x = region.unstack(x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim, 0), axes)
    return x


def _join(region: Region, label: str, x: Tensor, by_dim: dict[int, list[str]]) -> Tensor:
    for dim, axes in by_dim.items():
        x = region.stack(x, axes).movedim(0, dim).flatten(dim, dim + 1)
    if left := sorted(region.varying(x)):
        raise Error(
            f"{label}: this result is declared the same on all ranks of {left}, but it varies over them. "
            "Reduce it with psum, pmean or all_gather, or name the axis in its P."
        )
    return x
