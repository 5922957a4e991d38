"""The nodes through which a gradient's sum must stay pending, though it would be cheaper to reduce it before them."""

from collections.abc import Callable, Mapping

from colofunc.core.layout import Layout, Partial
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Value, name_of

_LINEAR = {"add", "sum", "clone", "cat", "colofunc::reshape", "colofunc::permute", "colofunc::total"}


def _leading_to(graph: Graph, is_end: Callable[[Node], bool], through: set[str]) -> set[Node]:
    found, wanted = set[Node](), set[Value]()
    for node in reversed(graph.nodes):
        if is_end(node) or (
            node.outputs[0] in wanted and node.origin.role == "backward" and name_of(node.op) in through
        ):
            found.add(node)
            wanted.update(node.inputs)
    return found


def until_widened(graph: Graph, batch: set[Value]) -> set[Node]:
    """A weight's gradient is summed in the weight's dtype, over ranks and microbatches. An activation's is not."""
    fed = graph.downstream(batch)
    casts = [node for node in graph.nodes if node.op is ops.CAST and node.origin.role == "forward"]
    of_activations = {(node.origin.step, node.outputs[0].shape) for node in casts if node.outputs[0] in fed}

    def widens(node: Node) -> bool:
        if node.op is not ops.CAST or node.origin.role != "backward":
            return False
        x, out = node.inputs[0], node.outputs[0]
        narrow = x.dtype.is_floating_point and x.dtype.itemsize < out.dtype.itemsize
        return narrow and (node.origin.step, x.shape) not in of_activations

    return _leading_to(graph, widens, _LINEAR)


def never_reduced(graph: Graph, fixed: Mapping[Value, Layout]) -> set[Node]:
    """An optimizer reads the terms of these gradients."""
    ends = {value for value, layout in fixed.items() if any(isinstance(p, Partial) for _, p in layout.items)}
    return _leading_to(
        graph, lambda node: node.outputs[0] in ends, _LINEAR | {"colofunc::cast", "colofunc::write_slice"}
    )


def linear_inputs(node: Node) -> list[tuple[int, ...]]:
    """For the ops among those nodes whose own rules would have the sum reduced first."""
    if node.op is ops.CAST:
        return [(0,)]
    return [(1,)] if node.op is ops.WRITE_SLICE and ops.is_zeros(node.inputs[0]) else []
