"""Shrinks what scopes keep from their forward pass: it is split where ranks hold it alike, or leaves the device."""

import dataclasses
from collections import defaultdict
from typing import Any

import torch

from colofunc.compiler.planning import Planned
from colofunc.core.layout import Layout
from colofunc.graph import ops, random
from colofunc.graph.ir import Graph, Node, Origin, Value, viewed
from colofunc.partition.route import RESHARD


def activations(graph: Graph, planned: Planned) -> set[Value]:
    """What is computed from the batch, or drawn at random, or made from no weight at all, as an attention mask is."""
    batch = {new for new, old in zip(graph.inputs, planned.problem.graph.inputs) if old in planned.batch}
    fed = graph.downstream([*batch, *(node.outputs[0] for node in graph.nodes if node.op is random.DRAW)])
    weighted = graph.downstream(value for value in (*graph.inputs, *graph.constants) if value.shape)
    forward = {value for node in graph.nodes if node.origin.role == "forward" for value in node.outputs}
    return (fed | (forward - weighted)) - batch


def keep_small(graph: Graph, planned: Planned) -> Graph:
    return _Keeping(graph, planned).graph


class _Keeping:
    def __init__(self, graph: Graph, planned: Planned) -> None:
        self._planned, self._nodes = planned, list[Node]()
        self._readers: dict[Value, list[Node]] = defaultdict(list)  # of each saved value, in the backward pass
        self._renamed: dict[Value, Value] = {}
        self._kept: dict[Value, Value] = {}  # what is kept in a value's place,
        self._restored: dict[Value, Value] = {}  # and what the backward pass reads
        stages = {value: node.stage for node in graph.nodes for value in node.outputs}
        made = {x for x in activations(graph, planned) if x.shape and x.node and x.node.origin.role == "forward"}
        for node in graph.nodes:
            for value in made.intersection(map(viewed, node.inputs)):
                if node.origin.role != "forward":
                    self._readers[value].append(node)
                elif stages[value] is None:
                    stages[value] = node.stage

        for node in graph.nodes:
            inputs = [self._read(value, node.origin) for value in node.inputs]
            self._nodes.append(new := node if inputs == node.inputs else node.rewired(inputs))
            self._renamed.update(zip(node.outputs, new.outputs))
            for value in node.outputs:
                if value in self._readers:
                    self._keep(value, node.origin, stages[value])
        self.graph = Graph(graph.inputs, graph.constants, self._nodes).pruned(
            [self._renamed.get(value, value) for value in graph.outputs]
        )

    def _add(self, op: Any, args: tuple[Any, ...], layout: Layout, origin: Origin, stage: int | None = None) -> Value:
        self._nodes.append(Node(op, args, {}, result := Value(args[0].shape, args[0].dtype, layout), origin, stage))
        return result

    def _keep(self, value: Value, origin: Origin, stage: int | None) -> None:
        x, readers = self._renamed[value], self._readers[value]
        # Only where it feeds recomputation, beside which a gather costs little.
        if stage is not None and all(x.origin.scopes for x in readers) and any(x.stage is None for x in readers):
            for axis, layout in _splits(value, self._planned):
                x = self._add(RESHARD, (x, "slice", (axis,)), layout, origin)
            if x is not self._renamed[value]:  # a slice alone would keep the whole value's memory
                x = self._add(torch.ops.aten.clone.default, (x,), x.layout, origin, stage)
        if stores := [scope.store for node in readers for scope in reversed(node.origin.scopes) if scope.store]:
            x = self._add(ops.STOW, (x, stores[0]), x.layout, dataclasses.replace(origin, role="backward"))
        if x is not self._renamed[value]:
            self._kept[value] = x

    def _read(self, value: Value, reader: Origin) -> Value:
        if reader.role != "backward" or viewed(value) not in self._kept:
            return self._renamed.get(value, value)
        if value in self._kept and value not in self._restored:
            x = self._kept[value]
            for axis in reversed([axis for axis in x.layout.splits() if not value.layout[axis]]):
                x = self._add(RESHARD, (x, "all_gather", (axis,)), x.layout.set(axis, None), reader)
                self._nodes[-1].kwargs = {"exact": True}  # or recomputation would start from other numbers
            self._restored[value] = x
        elif value not in self._restored and (view := value.node):
            if view.origin.role != "forward":
                return self._renamed[value]
            self._nodes.append(copy := view.rewired([self._read(x, reader) for x in view.inputs]))
            copy.stage, copy.origin = None, reader
            self._restored.update(zip(view.outputs, copy.outputs))
        return self._restored[value]


def _splits(value: Value, planned: Planned) -> list[tuple[str, Layout]]:
    """An even split for each of the mesh's axes on which the value is replicated, with the layout after it."""
    space, layout, found = planned.problem.space, value.layout, []
    for axis, size in space.axes:
        if layout[axis] or axis in (*space.time, planned.axis) or not value.dtype.is_floating_point:
            continue
        for dim in range(len(value.shape)):
            split = layout.divided(value.shape, dim, axis, space.sizes).splits().get(axis)
            if split and split.size == size and not split.within and layout.admits(split):
                found.append((axis, layout := layout.set(axis, split)))
                break
    return found
