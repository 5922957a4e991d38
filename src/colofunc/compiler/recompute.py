"""Makes the backward pass of each scope read copies of the scope's forward nodes.

The copies belong to no stage, so they run when the backward pass first needs them, and the originals' values can be
freed as soon as the forward pass has moved on. Inner scopes go first: to the scope around them, their copies are part
of the backward pass.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping

from colofunc.compiler.budget import spans_of
from colofunc.compiler.chain import Sizes
from colofunc.compiler.planning import Planned
from colofunc.compiler.saved import keep_small
from colofunc.graph import microbatch, ops
from colofunc.graph.ir import Graph, Node, Scope, Value, viewed
from colofunc.partition.route import move_of


def recompute(graph: Graph, planned: Planned) -> Graph:
    depths = range(max((len(node.origin.scopes) for node in graph.nodes), default=0))
    for depth in reversed(depths):
        members: dict[Scope, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if len(node.origin.scopes) > depth:
                members[node.origin.scopes[depth]].append(node)
        spans = {node: scope for scope, nodes in members.items() if scope.budget is None for node in nodes}
        levels: list[dict[Node, object]] = [{**spans}]
        budgeted = [scope for scope in members if scope.budget is not None]
        for scope, sizes in zip(budgeted, [Sizes(graph, planned)] * len(budgeted) if budgeted else ()):
            for number, level in enumerate(spans_of(graph, scope, sizes, planned)):
                levels += [{} for _ in range(number + 1 - len(levels))]
                levels[number].update((node, span[0]) for span in level for node in span)
        kept = {node for scope, nodes in members.items() for node in _kept(scope, nodes)}
        kept |= _lasting(graph, planned)
        sources: dict[Node, Node] = {}
        for spans_here in reversed(levels):
            graph = _recomputed(graph, spans_here, kept, sources)
    return keep_small(graph, planned) if depths else graph


def _kept(scope: Scope, nodes: list[Node]) -> Iterable[Node]:
    """What the scope's policy keeps. A pending sum is kept after its reduction, which then need not be repeated."""
    forward = [node for node in nodes if node.origin.role == "forward"]
    computing = [node for node in forward if not move_of(node) and viewed(node.outputs[0]) is node.outputs[0]]
    kept = set(scope.keeps(computing)) if scope.keeps else set()
    for node in forward if kept else ():
        if move_of(node) in ("all_reduce", "reduce_scatter") and viewed(node.inputs[0]).node in kept:
            kept.add(node)
    return kept


def _lasting(graph: Graph, planned: Planned) -> set[Node]:
    """Casts of weights, which serve every microbatch. One that was made again would be a second copy all the while."""
    if not planned.problem.space.time:
        return set()
    inputs = dict(zip(planned.problem.graph.inputs, graph.inputs))
    params = {inputs[value] for value in planned.params}
    return {node for node in graph.nodes if node.op is ops.CAST and viewed(node.inputs[0]) in params}


def _repeatable(node: Node) -> bool:
    """What came from another stage or from other microbatches is kept, and so is a scalar, which costs nothing."""
    waits = move_of(node) in ("send", "accumulate", "concatenate") or node.op in (microbatch.VARY, microbatch.CARRY)
    return node.origin.role == "forward" and not waits and any(value.shape for value in node.outputs)


def _recomputed(graph: Graph, spans: Mapping[Node, object], kept: set[Node], sources: dict[Node, Node]) -> Graph:
    """`sources` has, for each node that an earlier pass made, the one by which `spans` knows it."""
    nodes: list[Node] = []
    order = {node: index for index, node in enumerate(graph.nodes)}
    copies: dict[Value, Value] = {}
    renamed: dict[Value, Value] = {}

    def span_of(node: Node) -> object:
        return spans.get(sources.get(node, node))

    def add(node: Node, span: object) -> Node:
        inputs = [
            copies[x] if x in copies and x.node and span_of(x.node) == span else renamed.get(x, x) for x in node.inputs
        ]
        nodes.append(new := node if inputs == node.inputs and node.origin.role != "forward" else node.rewired(inputs))
        sources[new] = sources.get(node, node)
        return new

    def copy_sources(reader: Node, span: object) -> None:
        missing, stack = set(), list(reader.inputs)
        while stack:
            source = (value := stack.pop()).node
            known = value in copies or source in missing or source in kept
            if source and not known and span_of(source) == span and _repeatable(source):
                missing.add(source)
                stack.extend(source.inputs)
        for source in sorted(missing, key=order.__getitem__):
            copy = add(source, span)
            copy.stage, copy.origin = None, dataclasses.replace(source.origin, role="backward", again=True)
            copies.update(zip(source.outputs, copy.outputs))

    for node in graph.nodes:
        if node.origin.role == "forward" and renamed.keys().isdisjoint(node.inputs):
            nodes.append(node)
            continue
        span = span_of(node) if node.origin.role == "backward" and move_of(node) != "send" else None
        if span is not None:
            copy_sources(node, span)
        if (new := add(node, span)) is not node:
            renamed.update(zip(node.outputs, new.outputs))
    return Graph(graph.inputs, graph.constants, nodes).pruned([renamed.get(value, value) for value in graph.outputs])
