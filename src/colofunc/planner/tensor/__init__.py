"""Finds the tensor-parallel layout of any function, from its graph.

`repeats` sorts leaves and nodes into kinds, `candidates` lists the ways to split each kind of leaf, `tables` asks the
partitioner what it would make of them, and `program` picks the cheapest.
"""

import os
from collections import Counter
from typing import Any, NamedTuple

import torch

from colofunc.api.function import Function, opened
from colofunc.api.jit import loss_of
from colofunc.compiler.tracing import Traced, trace, wrapped
from colofunc.core.errors import Error, check_count
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P
from colofunc.graph.cost import flops
from colofunc.planner.blueprint import META, abstracted
from colofunc.planner.hardware import Cluster
from colofunc.planner.presets import cluster_for
from colofunc.planner.tensor.globs import as_globs, spec_of
from colofunc.planner.tensor.line import Line, Rates, Transfer
from colofunc.planner.tensor.program import solve
from colofunc.planner.tensor.repeats import Repeats

__all__ = ["Rates", "layouts", "tensor_layout", "trace_loss"]

_MOST_RANKS = 1 << 16


class TensorLayout(NamedTuple):
    specs: dict[str, P]  # for `shard(params=)`; empty if nothing can be split
    traffic: Counter[Transfer]  # the collectives of a forward and backward pass that the choice counted on


def trace_loss(fn: Function, params: Any, batch: Any, *rest: Any, has_aux: bool = False) -> Traced:
    """The graph of `fn` and its gradient, under `fn`'s `precision` and `freeze`."""
    plain, transforms = opened("layouts()", fn)
    args = abstracted("layouts()", params, batch, *rest)
    return trace(wrapped(plain, transforms), args, {}, Mesh(META), seeded=True, objective=loss_of(has_aux))


def tensor_layout(traced: Traced, axis: str, size: int, rates: Rates) -> TensorLayout:
    """The fastest way to split the layers of a traced function over `size` ranks. It is the same in every process."""
    repeats = Repeats(traced)
    splits, traffic = solve(repeats, Line.of(traced.graph, axis, size, rates)) if size > 1 else ({}, Counter())
    specs = {leaf.path: spec_of(splits.get(repeats.kinds[leaf.used]), leaf.used.shape, axis) for leaf in repeats.leaves}
    return TensorLayout(as_globs(specs), traffic)


def layouts(
    fn: Function,
    params: Any,
    batch: Any,
    *rest: Any,
    size: int,
    axis: str = "tp",
    cluster: Cluster | str | os.PathLike[str] = "h100",
    has_aux: bool = False,
) -> dict[str, P]:
    """The `params=` for `shard` that split the layers of `fn(params, batch, *rest)` best over `size` ranks.

    >>> params = {"up": torch.empty(8, 32), "down": torch.empty(32, 8)}
    >>> layouts(lambda p, x: ((x @ p["up"]).relu() @ p["down"]).sum(), params, torch.empty(4, 8), size=2)
    {'up': P(None, 'tp'), 'down': P('tp')}

    Only shapes are read, so `params` may be on the meta device or a function that builds them. `batch` has the rows
    that run at once: a microbatch. The layers are split even where one rank alone would be faster. `auto` judges that.
    """
    check_count("layouts()", "size", size)
    if size > _MOST_RANKS or not isinstance(axis, str):
        raise Error(f"layouts(): axis is a name and size at most {_MOST_RANKS}, not {axis!r:.60} and {size}.")
    cluster, traced = cluster_for("layouts()", cluster, size), trace_loss(fn, params, batch, *rest, has_aux=has_aux)
    heaviest = max(traced.graph.nodes, key=flops, default=None)
    rates = Rates.of(cluster, size, heaviest.outputs[0].dtype if heaviest else torch.float32)
    return tensor_layout(traced, axis, size, rates).specs
