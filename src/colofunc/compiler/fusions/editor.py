"""Replaces nodes of a partitioned graph, and keeps track of who reads what."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch

from colofunc.core.layout import Shape
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Value


class Editor:
    def __init__(self, graph: Graph, sizes: dict[str, int], device: torch.device) -> None:
        self.sizes, self.device, self._graph = sizes, device, graph
        self.readers: dict[Value, list[Node | None]] = defaultdict(list)  # None is the caller
        self._places: dict[Node, tuple[int, ...]] = {}  # (3, 0) is right after (3,)
        self.delayed: set[Node] = set()  # forward nodes that now run in the backward pass
        self._count = itertools.count()
        for value in graph.outputs:
            self.readers[value].append(None)
        for node in graph.nodes:
            self._add(node, ())

    def __contains__(self, node: Node) -> bool:
        return node in self._places

    def nodes(self) -> list[Node]:
        return sorted(self._places, key=self._places.__getitem__)

    def finish(self) -> Graph:
        return Graph(self._graph.inputs, self._graph.constants, self.nodes(), self._graph.outputs)

    def local(self, value: Value) -> Shape:
        """The shape of the largest piece, by which all ranks decide."""
        return value.layout.local_shape(value.shape, self.sizes, {})

    def least(self, value: Value) -> Shape:
        """The shape of the smallest piece."""
        return value.layout.local_shape(value.shape, self.sizes, {axis: size - 1 for axis, size in self.sizes.items()})

    def place(self, node: Node) -> tuple[int, ...]:
        return self._places[node]

    def casts_to(self, value: Value, dtype: torch.dtype | None) -> list[Node]:
        """The reshapes and the cast to that dtype which alone read the value in turn, if there is such a cast."""
        nodes: list[Node] = []
        while (node := self.only_reader(value)) and node.op in (ops.RESHAPE, ops.CAST):
            nodes.append(node)
            if node.op is ops.CAST:
                return nodes if node.outputs[0].dtype == dtype else []
            value = node.outputs[0]
        return []

    def only_reader(self, value: Value) -> Node | None:
        return self.readers[value][0] if len(self.readers[value]) == 1 else None

    def only_for(self, values: Iterable[Value], ends: Collection[Node]) -> bool:
        """Whether the values serve nothing but these nodes, which are about to go."""
        stack, seen = list(values), set(ends)
        last = max(self._places[node] for node in ends)
        while stack:
            for reader in self.readers[stack.pop()]:
                if reader is None or self._places[reader] > last:
                    return False
                if reader not in seen:
                    seen.add(reader)
                    stack += reader.outputs
        return True

    def downstream(self, *values: Value) -> list[Node]:
        found, stack = set[Node](), list(values)
        while stack:
            for reader in set(filter(None, self.readers[stack.pop()])) - found:
                found.add(reader)
                stack += reader.outputs
        return sorted(found, key=self._places.__getitem__)

    def fits(self, old: Collection[Node], inputs: Iterable[Value], going: Collection[Node]) -> bool:
        """Whether one node that reads `inputs` can stand before all that stays and reads the results of `old`."""
        readers = {reader for node in old for value in node.outputs for reader in self.readers[value] if reader}
        place = (*self._anchor(old, inputs), next(self._count))
        return all(self._places[reader] > place for reader in readers.difference(going))

    def insert(self, new: Sequence[Node]) -> None:
        anchor = self._anchor((), (value for node in new for value in node.inputs))
        for node in new:
            self._add(node, anchor)

    def replace(self, old: Collection[Node], new: Sequence[Node], delayed: Sequence[Node] = ()) -> None:
        """`new` makes the values that `old` made. `delayed` read them too early, and so join the backward pass."""
        anchor = self._anchor(old, (value for node in new for value in node.inputs))
        for node in new:
            self._add(node, anchor)
        for node in delayed:
            self._places[node] = max(self._places[node], (*anchor, next(self._count)))
            if node.origin.role == "forward":
                node.origin = dataclasses.replace(node.origin, role="backward")
                self.delayed.add(node)
        self._remove(list(old))

    def _anchor(self, old: Collection[Node], inputs: Iterable[Value]) -> tuple[int, ...]:
        sources = [self._places[x.node] for x in inputs if x.node and x.node in self._places]
        return max([min((self._places[node] for node in old), default=(-1,)), *sources])

    def _add(self, node: Node, after: tuple[int, ...]) -> None:
        self._places[node] = (*after, next(self._count))
        for value in node.inputs:
            self.readers[value].append(node)

    def _remove(self, stack: list[Node]) -> None:
        """With all that only these nodes needed."""
        while stack:
            if self._places.pop(node := stack.pop(), None):
                for value in node.inputs:
                    self.readers[value].remove(node)
                    if value.node and not any(self.readers[x] for x in value.node.outputs):
                        stack.append(value.node)


def same(first: Value, second: Value) -> bool:
    """Whether two values are one, or are made from one in the same way, as a backward pass repeats views."""
    a, b = first.node, second.node
    if first is second or a is None or b is None:
        return first is second
    alike = (first.shape, first.dtype, first.layout) == (second.shape, second.dtype, second.layout)
    simple = len(a.inputs) == len(b.inputs) == len(a.outputs) == 1 and a.args[0] is a.inputs[0]
    return (
        alike and simple and (a.op, a.args[1:], a.kwargs) == (b.op, b.args[1:], b.kwargs) and same(*a.inputs, *b.inputs)
    )


def one_stage(nodes: Iterable[Node]) -> bool:
    return len({node.stage for node in nodes} - {None}) <= 1
