"""Finds the tensor-parallel layout of any function, from its graph.

`repeats` sorts leaves and nodes into kinds, `candidates` lists the ways to split each kind of leaf, `tables` asks the
partitioner what it would make of them, and `program` picks the cheapest.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from colofunc.api.call import Call
from colofunc.api.function import Function, opened
from colofunc.api.jit import loss_of
from colofunc.compiler.tracing import Traced, trace, wrapped
from colofunc.core.errors import check_count
from colofunc.core.layout import REPLICATED, Layout
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P
from colofunc.graph.builder import Builder
from colofunc.graph.ir import Graph, Node, Origin, Value
from colofunc.partition.propagate import Problem, Propagation
from colofunc.planner.tensor.globs import as_globs, spec_of
from colofunc.planner.tensor.line import Line, Rates, Transfer
from colofunc.planner.tensor.program import solve
from colofunc.planner.tensor.repeats import Repeats

__all__ = ["Rates", "TensorLayout", "Transfer", "tensor_layout", "trace_loss"]


@dataclass(frozen=True)
class TensorLayout:
    """A layout of the params over one axis, and what the partitioner makes of it.

    `specs` is for `cf.shard(params=)`, and is empty if nothing can be split. `layouts` has every leaf, by path. The
    other attributes come from the partitioner itself, which runs on the whole graph when one is first read.
    """

    specs: dict[str, P]
    layouts: dict[str, Layout] = field(repr=False)
    _traced: Traced = field(repr=False)
    _line: Line = field(repr=False)

    @functools.cached_property
    def _propagation(self) -> Propagation:
        source = self._traced.graph
        graph, fixed = Graph(source.inputs, source.constants, list(source.nodes)), {}
        builder, placed = Builder(graph), {}
        builder.origin = Origin("update")
        for argument in self._traced.arguments:
            layout = self.layouts[argument.path] if argument.position == 0 else REPLICATED
            fixed[argument.stored] = fixed[argument.used] = layout
            if argument.gradient:
                placed[argument.gradient] = builder.place(argument.gradient)
                fixed[placed[argument.gradient]] = layout
        graph.outputs = [placed.get(value, value) for value in source.outputs]
        batch = {argument.used for argument in self._traced.arguments if argument.position == 1}
        return Propagation(Problem(graph, self._line.space, fixed, batch))

    @functools.cached_property
    def _written(self) -> dict[Node, Node]:
        """For each node that the partitioner ran, the traced one that it stands for."""
        found, written = self._propagation, {node: node for node in self._traced.graph.nodes}
        for node in self._traced.graph.nodes:
            stack = [found.final(value) for value in node.outputs if value in found.stand_ins]
            while stack:
                if (inner := stack.pop().node) and inner not in written:
                    written[inner] = node
                    stack += found.inputs(inner)
        return written

    @functools.cached_property
    def shares(self) -> dict[Node, float]:
        """For each node of the graph, the part of its work that the busiest rank does: 1 if it is not split."""
        shares = dict.fromkeys(self._traced.graph.nodes, 1.0)
        for choice in self._propagation.choices:
            if node := self._written.get(choice.node):
                shares[node] = min(shares[node], self._line.share(choice))
        return shares

    def share_held(self, value: Value) -> float:
        """The part of a value of the graph that the fullest rank holds."""
        found = self._propagation
        return self._line.held(self._made.get(found.final(value), found.layouts[value]))

    @functools.cached_property
    def _made(self) -> dict[Value, Layout]:
        choices = self._propagation.choices
        return {x: layout for c in choices for x, layout in zip(c.node.outputs, c.layouts[len(c.node.inputs) :])}

    @functools.cached_property
    def traffic(self) -> dict[Node, list[Transfer]]:
        """The collectives of one forward and backward pass, under the node whose result each one moves."""
        found, traffic = self._propagation, defaultdict(list)
        copies = {value: [layout[self._line.axis]] for value, layout in (found.problem.fixed | self._made).items()}
        reads = [
            (value, layout[self._line.axis], choice.node)
            for choice in found.choices
            for value, layout in zip(found.inputs(choice.node), choice.layouts)
        ]
        reads += [(x, None, x.node) for x in map(found.final, found.problem.graph.outputs) if x.node and not x.shape]
        for value, want, reader in reads:
            have = copies.setdefault(value, [None])
            if want not in have:
                kinds = [self._line.move(placement, want) for placement in have]
                if all(kinds):
                    node = self._written.get(value.node or reader) or self._written[reader]
                    traffic[node].append(Transfer(kinds[0] or "all_gather", value.bytes))
                have += [want, None] if kinds[0] in ("all_reduce", "all_gather") else [want]
        return dict(traffic)

    @property
    def fallbacks(self) -> list[Node]:
        """The ops without a rule whose inputs are gathered."""
        return self._propagation.fallbacks


def trace_loss(fn: Function, params: Any, batch: Any, *rest: Any, has_aux: bool = False) -> Traced:
    """The graph of `fn` and its gradient, under `fn`'s `precision` and `freeze`. Tensors may be on the meta device."""
    plain, transforms = opened("trace_loss()", fn)
    args, _ = Call((params, batch, *rest)).abstract()
    return trace(wrapped(plain, transforms), args, {}, Mesh("cpu"), seeded=True, objective=loss_of(has_aux))


def tensor_layout(traced: Traced, axis: str, size: int, rates: Rates | None = None) -> TensorLayout:
    """The fastest way to split the layers of a traced function over `size` ranks. It is the same in every process.

    >>> import torch
    >>> params = {"up": torch.empty(8, 32), "down": torch.empty(32, 8)}
    >>> traced = trace_loss(lambda p, x: ((x @ p["up"]).relu() @ p["down"]).sum(), params, torch.empty(4, 8))
    >>> tensor_layout(traced, "tp", 2).specs
    {'up': P(None, 'tp'), 'down': P('tp')}

    The layers are split even where one rank alone would be faster: whether the axis is worth having is for the caller
    to judge. Trace the rows that one rank of the other axes runs at once, a microbatch.
    """
    check_count("tensor_layout()", "size", size)
    line, repeats = Line.of(traced.graph, axis, size, rates or Rates()), Repeats(traced)
    chosen = solve(repeats, line) if size > 1 else {}
    splits = {leaf.path: chosen.get(repeats.kinds[leaf.used]) for leaf in repeats.leaves}
    specs = {leaf.path: spec_of(splits[leaf.path], leaf.used.shape, axis) for leaf in repeats.leaves}
    return TensorLayout(as_globs(specs), {path: line.layout(split) for path, split in splits.items()}, traced, line)
