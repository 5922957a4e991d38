"""Sends an embedding's gradient as the rows that the batch touched.

Each rank would add its tokens' rows into a table of zeros, and all would then sum their tables. Instead they gather
the rows with their indices, and each adds all of them into its own piece of the table.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from colofunc.core.layout import Layout, Partial, Placement, Split, Varying
from colofunc.graph import microbatch, ops
from colofunc.graph.ir import Graph, Node, Primitive, Value, name_of
from colofunc.partition.route import RESHARD, Space, move_of, route


def _listed(x: torch.Tensor, dims: int, length: int) -> torch.Tensor:
    """With its first dims as one, of the length that all ranks share. The padding adds zeros to row 0."""
    x = x.flatten(0, dims - 1)
    return x if len(x) == length else F.pad(x, (0, 0) * (x.dim() - 1) + (0, length - len(x)))


_LISTED = Primitive("listed", _listed, per_rank=True)


def send_rows(graph: Graph, sizes: dict[str, int], axes: Sequence[str]) -> Graph:
    for node in graph.nodes:
        if move_of(node) in ("all_reduce", "reduce_scatter") and not set(axes).isdisjoint(node.args[2]):
            lookups = _lookups(node.inputs[0], node.args[2])
            if lookups and (rewrite := _Rewrite(node, sizes)).saves(lookups):
                graph = rewrite.applied(graph)
    return graph


def _lookups(value: Value, axes: Sequence[str]) -> list[Node] | None:
    """The gradients of lookups that a pending sum consists of, if it has no other term (as a tied head's)."""
    if (node := value.node) is None or any(value.layout[axis] != Partial() for axis in axes):
        return None
    if node.op is ops.ADD_AT:
        return [node] if node.args[1] == 0 and _zeros(node.args[0]) else None
    adds = name_of(node.op) == "add" and [x.shape for x in node.inputs] == [value.shape] * 2
    if adds or move_of(node) == "accumulate" or node.op in (ops.CAST, microbatch.TOTAL):
        terms = [_lookups(term, axes) for term in node.inputs]
        return [lookup for term in terms for lookup in term or ()] if all(terms) else None
    return None


def _zeros(value: Value) -> Node | None:
    """The node that fills a value with zeros."""
    node = value.node
    if node and move_of(node):
        return _zeros(node.inputs[0])
    return node if node and node.op is ops.FULL and node.args[1] == 0 else None


class _Rewrite:
    """Of one reduction. The nodes that lead to it are made again, with their results as it would lay them out."""

    def __init__(self, reduction: Node, sizes: dict[str, int]) -> None:
        self._reduction, self._sizes, self._axes = reduction, sizes, reduction.args[2]
        self._ranks = math.prod(sizes[axis] for axis in self._axes)
        self._new: dict[Node, list[Node]] = {}

    def _piece(self, value: Value) -> tuple[int, ...]:
        return value.layout.local_shape(value.shape, self._sizes, {})

    def saves(self, lookups: list[Node]) -> bool:
        """Whether a rank then sends fewer bytes. A lookup repeats on each axis that its reduction no longer has."""
        table, wire = self._reduction.inputs[0], self._reduction.kwargs.get("wire")

        def size(value: Value) -> int:
            narrowed = wire if wire and value.dtype.is_floating_point else value.dtype
            return math.prod(self._piece(value)) * min(value.dtype.itemsize, narrowed.itemsize)

        rows = 0
        for lookup in lookups:
            repeats = math.prod(self._sizes[axis] for axis in lookup.outputs[0].layout if not table.layout[axis])
            rows += repeats * sum(map(size, lookup.args[2:]))
        return rows * self._ranks < size(table) * (2 if move_of(self._reduction) == "all_reduce" else 1)

    def applied(self, graph: Graph) -> Graph:
        total, result = self._remade(self._reduction.inputs[0]).node, self._reduction.outputs[0]
        assert total
        total.result = result  # so that the reduction's readers read it
        total.__post_init__()
        nodes = [new for node in graph.nodes if node is not self._reduction for new in (node, *self._new.get(node, ()))]
        return Graph(graph.inputs, graph.constants, nodes).pruned(graph.outputs)

    def _reduced(self, layout: Layout) -> Layout:
        return Layout.of(dict(layout.items) | {axis: self._reduction.outputs[0].layout[axis] for axis in self._axes})

    def _remade(self, value: Value) -> Value:
        node = value.node
        assert node
        if node not in self._new:
            nodes: list[Node] = []
            if node.op is ops.ADD_AT:
                zeros, _, index, rows = node.args
                filler = _zeros(zeros)
                assert filler
                nodes.append(filler.rewired([], [self._reduced(zeros.layout)]))
                inputs = [nodes[0].outputs[0], *(self._gathered(x, node, nodes) for x in (index, rows))]
            else:
                inputs = [self._remade(term) for term in node.inputs]
            self._new[node] = [*nodes, node.rewired(inputs, [self._reduced(value.layout)])]
        return self._new[node][-1].outputs[0]

    def _gathered(self, x: Value, lookup: Node, nodes: list[Node]) -> Value:
        """All ranks' indices or rows, as one list. Of a table whose columns are split, a rank gets only its own."""
        dims = len(lookup.args[2].shape)
        length = math.prod(self._piece(x)[:dims])
        shape = (self._ranks * length, *x.shape[dims:])

        def moved(placement: Placement) -> Placement:
            if not isinstance(placement, Split):
                return placement
            return placement._replace(dim=placement.dim - dims + 1) if placement.dim >= dims else Varying()

        layout = target = Layout.of({axis: moved(p) for axis, p in x.layout.items if axis not in self._axes})
        for axis in self._axes:
            layout, wanted = layout.divided(shape, 0, axis, self._sizes), self._reduction.outputs[0].layout[axis]
            if isinstance(wanted, Split) and 0 < wanted.dim < len(shape):
                target = target.set(axis, wanted)
        nodes.append(Node(_LISTED, (x, dims, length), {}, Value(shape, x.dtype, layout), lookup.origin, lookup.stage))
        for move, axes, after in route(layout, target, Space(tuple(self._sizes.items()))):
            options = self._reduction.kwargs if x.dtype.is_floating_point else {}
            args = (nodes[-1].outputs[0], move, axes)
            nodes.append(Node(RESHARD, args, dict(options), Value(shape, x.dtype, after), lookup.origin))
        return nodes[-1].outputs[0]
