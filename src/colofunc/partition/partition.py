"""Rebuilds a graph with a layout on every value, and every movement as a node."""

from dataclasses import dataclass

from colofunc.core.layout import REPLICATED, Layout, Owned, Partial, Split, holders, owned
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Origin, Value
from colofunc.partition.narrow import narrow_gathers
from colofunc.partition.propagate import Problem, Propagation
from colofunc.partition.route import RESHARD, Space, route, traffic


@dataclass
class Partitioned:
    graph: Graph
    space: Space
    fallbacks: list[Node]  # ops without a rule, whose split inputs were gathered


def partition(problem: Problem) -> Partitioned:
    found, source, space = Propagation(problem), problem.graph, problem.space
    new = {
        value: Value(value.shape, value.dtype, found.layouts[value]) for value in (*source.inputs, *source.constants)
    }
    graph = Graph([new[value] for value in source.inputs], {new[value]: x for value, x in source.constants.items()})
    copies = _Copies(graph, space)
    for choice in found.choices:
        node, count = choice.node, len(choice.node.inputs)
        inputs = [copies.laid(new[x], layout, node.origin) for x, layout in zip(found.inputs(node), choice.layouts)]
        if node.op in (ops.PLACE, ops.CONSTRAIN, ops.DEAL):
            new[node.outputs[0]] = inputs[0]
            continue
        rewired = node.rewired(inputs, choice.layouts[count:])
        rewired.stage, rewired.local = choice.stage, choice.rule.local if choice.rule else None
        graph.nodes.append(rewired)
        new.update(zip(node.outputs, rewired.outputs))
    outputs = [new[found.final(value)] for value in source.outputs]
    outputs = [copies.laid(value, _settled(value, space), Origin("update")) for value in outputs]
    return Partitioned(narrow_gathers(graph.pruned(outputs)), space, found.fallbacks)


def _settled(value: Value, space: Space) -> Layout:
    """A layout to hand out: no sum pending, the microbatches joined, and a scalar on every rank."""
    layout = value.layout if value.shape else REPLICATED
    for axis, placement in layout.items:
        if axis in space.time:
            layout = layout.without(axis)
        elif isinstance(placement, Partial):
            layout = layout.set(axis, owned(holders(placement, space.sizes[axis]), space.sizes[axis]))
    return layout


class _Copies:
    """The layouts in which each value already exists, so that nothing is moved or reduced twice."""

    def __init__(self, graph: Graph, space: Space) -> None:
        self._graph, self._space = graph, space
        self._copies: dict[Value, dict[Layout, Value]] = {}

    def laid(self, value: Value, target: Layout, reader: Origin) -> Value:
        if value.layout == target:
            return value
        copies = self._copies.setdefault(value, {value.layout: value})
        # A copy on another stage or from after the last microbatch would be ready too late.
        strict = [axis for axis, p in value.layout.items if isinstance(p, Owned)] + list(self._space.time)
        usable = [
            layout
            for layout in copies
            if all(layout[axis] in (value.layout[axis], target[axis]) for axis in strict)
            and all(p in (value.layout[axis], target[axis]) for axis, p in layout.items if not isinstance(p, Split))
        ]
        value = copies[min(usable, key=lambda layout: (layout != target, traffic(layout, target, self._space)))]
        for move, axes, layout in route(value.layout, target, self._space):
            if layout not in copies:
                reduces = move in ("accumulate", "concatenate", "reduce_scatter", "all_reduce")
                origin = value.node.origin if reduces and value.node else reader
                copies[layout] = result = Value(value.shape, value.dtype, layout)
                self._copies[result] = copies
                self._graph.nodes.append(Node(RESHARD, (value, move, axes), {}, result, origin))
            value = copies[layout]
        return value
