"""Makes the backward pass of each scope read copies of the scope's forward nodes.

The copies belong to no stage, so they run when the backward pass first needs them, and the originals' values can be
freed as soon as the forward pass has moved on.
"""

from colofunc.graph import microbatch
from colofunc.graph.ir import Graph, Node, Scope, Value
from colofunc.partition.route import move_of


def recompute(graph: Graph) -> Graph:
    for depth in range(max((len(node.origin.scopes) for node in graph.nodes), default=0)):
        graph = _recompute_at(graph, depth)
    return graph


def _repeatable(node: Node) -> bool:
    """What came from another stage or from other microbatches is kept, and so is a scalar, which costs nothing."""
    waits = move_of(node) in ("send", "accumulate", "concatenate") or node.op in (microbatch.VARY, microbatch.CARRY)
    return node.origin.role == "forward" and not waits and any(value.shape for value in node.outputs)


def _recompute_at(graph: Graph, depth: int) -> Graph:
    nodes: list[Node] = []
    order = {node: index for index, node in enumerate(graph.nodes)}
    copies: dict[Value, Value] = {}
    renamed: dict[Value, Value] = {}

    def scope_of(node: Node) -> Scope | None:
        return node.origin.scopes[depth] if len(node.origin.scopes) > depth else None

    def read(value: Value, scope: Scope | None) -> Value:
        inside = value in copies and value.node is not None and scope_of(value.node) is scope
        return copies[value] if inside else renamed.get(value, value)

    def copy_sources(reader: Node, scope: Scope) -> None:
        missing, stack = set(), list(reader.inputs)
        while stack:
            source = (value := stack.pop()).node
            if (
                source
                and value not in copies
                and source not in missing
                and scope_of(source) is scope
                and _repeatable(source)
            ):
                missing.add(source)
                stack.extend(source.inputs)
        for source in sorted(missing, key=order.__getitem__):
            nodes.append(copy := source.rewired(read(value, scope) for value in source.inputs))
            copy.stage = None
            copies.update(zip(source.outputs, copy.outputs))

    for node in graph.nodes:
        scope = scope_of(node) if node.origin.role == "backward" and move_of(node) != "send" else None
        if scope is not None:
            copy_sources(node, scope)
        inputs = [read(value, scope) for value in node.inputs]
        nodes.append(node if inputs == node.inputs else node.rewired(inputs))
        renamed.update(zip(node.outputs, nodes[-1].outputs))
    return Graph(graph.inputs, graph.constants, nodes).pruned([renamed.get(value, value) for value in graph.outputs])
