"""Placed tensors to torch's DTensors and back. Where the two cut a tensor alike, no byte leaves its rank."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from colofunc.api.placed import Placed
from colofunc.api.placement import local, place, unshard
from colofunc.core import tree as trees
from colofunc.core.errors import Error
from colofunc.core.layout import Shape, Split
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P, axes_of, layout_of
from colofunc.core.tree import Tree

Tensor = torch.Tensor


def _spec(dims: dict[str, int], rank: int) -> P:
    """DTensor nests the axes of one dim in the mesh's order."""
    return P(*(tuple(axis for axis in dims if dims[axis] == dim) for dim in range(rank)))


def _even(dims: dict[str, int], shape: Shape, sizes: dict[str, int]) -> bool:
    """Uneven pieces differ: DTensor leaves the whole shortfall to the last ranks."""
    counts = [torch.Size(sizes[axis] for axis in dims if dims[axis] == dim).numel() for dim in range(len(shape))]
    return all(length % count == 0 for length, count in zip(shape, counts))


@functools.cache
def _device_mesh(mesh: Mesh, job: Any) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    if job is None or not mesh.shape or mesh.size != dist.get_world_size():
        raise Error(f"to_dtensor(): {mesh} must cover the ranks of a running job, under cf.launch or torchrun.")
    return init_device_mesh(mesh.device.type, tuple(mesh.shape.values()), mesh_dim_names=tuple(mesh.shape))


def to_dtensor(tree: Tree) -> Tree:
    """The tree with a DTensor for each placed tensor: a copy, split on the same dims and replicated over stages."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    def convert(x: Tensor) -> Tensor:
        if not isinstance(x, Placed) or x.form.mesh is None or x.form.layout is None:
            return x
        sizes, layout = x.form.mesh.shape, x.form.layout
        dims = {axis: split.dim for axis in sizes if isinstance(split := layout[axis], Split)}
        mesh = _device_mesh(x.form.mesh, dist.group.WORLD)
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in sizes]
        if _even(dims, x.form.shape, sizes) and layout == layout_of(axes_of(_spec(dims, x.dim())), x.form.shape, sizes):
            return DTensor.from_local(local(x).clone(), mesh, placements)
        return distribute_tensor(unshard(x), mesh, placements, src_data_rank=None)

    return trees.map_tensors(convert, tree)


def from_dtensor(tree: Tree) -> Tree:
    """The tree with a placed copy of each DTensor, on the `Mesh` with its device mesh's names and sizes."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def convert(x: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return x
        names, ranks = x.device_mesh.mesh_dim_names, x.device_mesh.mesh
        if names is None or ranks.flatten().tolist() != list(range(dist.get_world_size())):
            raise Error(
                f"from_dtensor(): {x.device_mesh} must name its dims and have all the job's ranks, in order. "
                "Make it with init_device_mesh(..., mesh_dim_names=...)."
            )
        mesh = Mesh(x.device_mesh.device_type, **dict(zip(names, ranks.shape)))
        dims = {axis: p.dim for axis, p in zip(names, x.placements) if hasattr(p, "dim")}
        plain = all(type(p) in (Shard, Replicate) for p in x.placements) and _even(dims, tuple(x.shape), mesh.shape)
        return place(x.to_local() if plain else x.full_tensor(), _spec(dims, x.dim()), mesh=mesh, local=plain)

    return trees.map_tensors(convert, tree)
