"""The model as a list of parts: the embedding, each layer and the head. Each runs by `jit`, where its weights lie.

Layers that lie alike share their programs, so a new shape traces one layer however deep the model is.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from colofunc.api.function import apply
from colofunc.api.jit import pinned
from colofunc.api.marks import constrain
from colofunc.api.placed import Cell, Form, Placed, form_of, place_on
from colofunc.core import tree
from colofunc.core.layout import REPLICATED, Layout, holders, owned
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P
from colofunc.graph.ir import Node, Value
from colofunc.graph.transform import Plan, Stages, Transform
from colofunc.inference.attention import attend
from colofunc.inference.decoders import Decoder, Params
from colofunc.inference.weights import Axes
from colofunc.schedules import place


@dataclass(frozen=True)
class BesideWeights(Transform):
    """Every argument is used as it lies. On a pipeline's axis, the work follows the weights from `first` on."""

    axis: str | None
    first: int

    def cut(self, plan: Plan) -> None:
        for leaf in (*plan.batch, *plan.rest):
            leaf.used = leaf.stored = leaf.given or REPLICATED
        if self.axis is None:
            return
        size, work = plan.sizes[self.axis], set(plan.work())
        homes: dict[Value, tuple[int, ...]] = {
            leaf.value: holders((leaf.given or REPLICATED)[self.axis], size) for leaf in (*plan.params, *plan.rest)
        }
        # A schedule has a stage for every rank. These first ones stay empty.
        ranks, stages = [*range(size), self.first], dict[Node, int]()
        for node in plan.graph.nodes:
            home = min((homes[value] for value in node.inputs if value in homes), key=len, default=None)
            if node in work:
                ranks += home[:1] if home and ranks[-1] not in home else ()
                stages[node] = len(ranks) - 1
            elif home:
                homes.update(dict.fromkeys(node.outputs, home))
        plan.stages = Stages(self.axis, stages, place(ranks, 1), None)


@dataclass(eq=False)
class Part:
    weights: Params
    rank: int  # on the pipeline's axis: the one that has most of its weights,
    entry: int  # and the one on which it starts
    straddles: bool  # whether a pipeline was cut inside it
    idle: bool  # whether this process has no share in it
    compile: Callable[[tuple[Any, ...]], Callable[..., Placed]]
    programs: dict[tuple[Form, ...], tuple[Callable[..., Placed], Form]]  # by the inputs' forms, with the result's

    def __post_init__(self) -> None:
        self.hold(self.weights)

    def hold(self, weights: Params) -> None:
        self.weights, self._leaves = weights, tree.leaves(weights)

    def __call__(self, x: Placed, *rest: Placed) -> Placed:
        if (known := self.programs.get(forms := (x.form, *[each.form for each in rest]))) is None:
            found = (program := self.compile((self.weights, x, *rest)))(*self._leaves, x, *rest)
            self.programs[forms] = program, found.form
            return found
        return Placed(known[1], Cell(None), x.device) if self.idle else known[0](*self._leaves, x, *rest)


def weights_by_part(params: Params, decoder: Decoder, axes: Axes, mesh: Mesh) -> list[Params]:
    first, last = ({name: params[name] for name in names} for names in (decoder.embed_reads, decoder.head_reads))
    if "embed" in last:  # of a tied table's two owners, one looks tokens up and the other is the head
        table = params["embed"]
        for weights, rank in ((first, min(ranks_of(table, axes, mesh))), (last, max(ranks_of(table, axes, mesh)))):
            layout = on_rank(table.form.layout, rank, axes, mesh)
            weights["embed"] = Placed(form_of(table.form.shape, table.dtype, layout, mesh), table.cell, table.device)
    return [first, *params["layers"], last]


def parts_of(params: Params, decoder: Decoder, axes: Axes, mesh: Mesh) -> list[Part]:
    def embed(weights: Params, tokens: Tensor, positions: Tensor) -> Tensor:
        return constrain(decoder.embed(weights, tokens, positions), P(axes.data))

    def block(weights: Params, x: Tensor, cache: Tensor, *pages: Tensor) -> Tensor:
        return constrain(decoder.block(weights, x, functools.partial(attend, cache, pages)), P(axes.data))

    def head(weights: Params, x: Tensor) -> Tensor:
        """The ranks that split the vocabulary trade it for rows, and each then samples its own."""
        return constrain(decoder.head(weights, x), P(axes.lanes, tuple(axes.heads)))

    parts: list[Part] = []
    shared: dict[Hashable, Any] = {}
    here = place_on(mesh).get(axes.stages or "", 0)
    functions: list[Callable[..., Tensor]] = [embed, *[block] * len(params["layers"]), head]
    for fn, weights in zip(functions, weights_by_part(params, decoder, axes, mesh)):
        leaves, loads = tree.leaves(weights), Counter[int]()
        for x in leaves:
            loads.update(dict.fromkeys(ranks_of(x, axes, mesh), x.numel()))
        rank = entry = loads.most_common(1)[0][0]
        if straddles := loads[rank] < sum(x.numel() for x in leaves):
            read_first = weights.get("attention_norm") or weights.get("norm") or weights["embed"]
            entry = ranks_of(tree.leaves(read_first)[0], axes, mesh)[0]
        laid = apply("Engine()", BesideWeights(axes.stages, entry), fn)
        compile = functools.partial(pinned, laid, mesh=mesh, donated=(2,) if fn is block else ())
        programs = shared.setdefault((fn, *(x.form for x in leaves)), {})
        parts.append(Part(weights, rank, entry, straddles, not straddles and rank != here, compile, programs))
    return parts


def ranks_of(x: Placed, axes: Axes, mesh: Mesh) -> tuple[int, ...]:
    """That hold it, on the pipeline's axis."""
    return holders((x.form.layout or REPLICATED)[axes.stages], mesh.shape[axes.stages]) if axes.stages else (0,)


def on_rank(layout: Layout, rank: int, axes: Axes, mesh: Mesh) -> Layout:
    return layout.set(axes.stages, owned([rank], mesh.shape[axes.stages])) if axes.stages else layout


def cache_rank(layer: Part, axes: Axes, mesh: Mesh) -> int:
    """Attention runs where its values were made."""
    value = layer.weights["attention"]["value"]
    return ranks_of(value.get("bias", value["weight"]), axes, mesh)[0] if layer.straddles else layer.rank
