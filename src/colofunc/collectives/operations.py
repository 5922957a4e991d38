"""The collectives, each defined in plain torch on the stack of all ranks' values.

`x` may be any tree. `axis_name` is one axis, or a tuple of them with the first outermost.
"""

import math
from collections.abc import Sequence

import torch

from colofunc.collectives.region import current
from colofunc.core import tree
from colofunc.core.errors import Error, describe, user_line
from colofunc.core.tree import Tree
from colofunc.graph.microbatch import TOTAL

Tensor = torch.Tensor
Names = str | Sequence[str]


def axis_size(axis_name: Names) -> int:
    """The number of ranks along the axis."""
    region = current("axis_size()")
    return math.prod(region.sizes[axis] for axis in region.axes("axis_size()", axis_name))


def axis_index(axis_name: Names) -> Tensor:
    """This rank's index along the axis, as a 0-d tensor."""
    region = current("axis_index()")
    axes = region.axes("axis_index()", axis_name)
    return region.unstack(torch.arange(axis_size(axes), device=region.device), axes)


def pvary(x: Tree, axis_name: Names) -> Tree:
    """`x`, counted as varying over the axis, so that its gradient is summed over it.

    torch's own ops do this where it is needed. An `autograd.Function` that mixes it with varying tensors does not.
    The result is a copy, which each rank may write to.
    """
    region = current("pvary()")
    return tree.map_tensors(lambda leaf: region.vary(leaf, region.axes("pvary()", axis_name)).clone(), x)


def psum(x: Tree, axis_name: Names) -> Tree:
    """The sum of `x` over the ranks of the axis, on each of them."""
    region = current("psum()")
    axes = region.axes("psum()", axis_name)

    def total(leaf: Tensor) -> Tensor:
        leaf = leaf.long() if isinstance(leaf, Tensor) and leaf.dtype == torch.bool else leaf
        for axis in axes:
            varies = isinstance(leaf, Tensor) and axis in region.varying(leaf)
            leaf = region.cross(TOTAL, leaf, axis) if varies else leaf * region.sizes[axis]
        return leaf

    return tree.tree_map(total, x)


def pmean(x: Tree, axis_name: Names) -> Tree:
    """The mean of `x` over the ranks of the axis, on each of them."""
    current("pmean()")
    return tree.tree_map(lambda leaf: leaf / axis_size(axis_name), psum(x, axis_name))


def pmax(x: Tree, axis_name: Names) -> Tree:
    """The elementwise maximum of `x` over the ranks of the axis, on each of them."""
    region = current("pmax()")
    return tree.map_tensors(lambda leaf: region.stack(leaf, region.axes("pmax()", axis_name)).amax(0), x)


def _joined(stacked: Tensor, dim: int, tiled: bool) -> Tensor:
    dim = range(stacked.dim() - tiled)[dim]
    return stacked.movedim(0, dim).flatten(dim, dim + tiled)


def _dealt(caller: str, x: Tensor, dim: int, count: int, tiled: bool, lead: int = 0) -> Tensor:
    """With the `count` pieces of `dim` along a new first dim. `dim` is counted after `lead` others."""
    dim = range(lead, x.dim())[dim]
    if x.shape[dim] % count if tiled else x.shape[dim] != count:
        raise Error(
            f"{caller} at {user_line()}: dim {dim - lead} of {describe(x.dtype, x.shape[lead:])} must be "
            f"{'a multiple of ' if tiled else ''}{count}, the size of the axis."
        )
    return (x.unflatten(dim, (count, x.shape[dim] // count)) if tiled else x).movedim(dim, 0)


def all_gather(x: Tree, axis_name: Names, *, axis: int = 0, tiled: bool = False) -> Tree:
    """Every rank's `x`, stacked along a new dim `axis`, or concatenated along it if `tiled`."""
    region = current("all_gather()")
    axes = region.axes("all_gather()", axis_name)
    return tree.map_tensors(lambda leaf: _joined(region.stack(leaf, axes), axis, tiled), x)


def psum_scatter(x: Tree, axis_name: Names, *, scatter_dimension: int = 0, tiled: bool = False) -> Tree:
    """This rank's entry of `psum(x)` along `scatter_dimension`, or its equal run of entries if `tiled`."""
    region = current("psum_scatter()")
    axes = region.axes("psum_scatter()", axis_name)

    def scatter(leaf: Tensor) -> Tensor:
        return region.unstack(
            psum(_dealt("psum_scatter()", leaf, scatter_dimension, axis_size(axes), tiled), axes), axes
        )

    return tree.map_tensors(scatter, x)


def all_to_all(x: Tree, axis_name: Names, split_axis: int, concat_axis: int, *, tiled: bool = False) -> Tree:
    """Sends piece i of `split_axis` to rank i, and joins what arrives along `concat_axis`.

    Over a tuple of axes, such as `("host", "gpu")`, it is hierarchical: one exchange within each axis.
    """
    region = current("all_to_all()")
    axes = region.axes("all_to_all()", axis_name)

    def exchange(leaf: Tensor) -> Tensor:
        by_target = _dealt("all_to_all()", region.stack(leaf, axes), split_axis, axis_size(axes), tiled, lead=1)
        return _joined(region.unstack(by_target, axes), concat_axis, tiled)

    return tree.map_tensors(exchange, x)


def ppermute(x: Tree, axis_name: Names, perm: Sequence[tuple[int, int]]) -> Tree:
    """Sends `x` along each `(source, target)` pair of `perm`. A rank that is no pair's target gets zeros."""
    region = current("ppermute()")
    axes, pairs = region.axes("ppermute()", axis_name), tuple((source, target) for source, target in perm)
    for ends in zip(*pairs):
        if len(set(ends)) < len(ends) or not set(ends) <= set(range(axis_size(axes))):
            raise Error(
                f"ppermute() at {user_line()}: the sources of {list(pairs)} must be distinct indices below "
                f"{axis_size(axes)}, and so must the targets."
            )
    return tree.map_tensors(lambda leaf: region.permute(leaf, axes, pairs), x)
