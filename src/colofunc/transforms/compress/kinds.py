"""Tells what each movement of a partitioned graph carries."""

from collections.abc import Iterator

from colofunc.core.layout import holders
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Value
from colofunc.partition.route import move_of

KINDS = ("gradients", "weights", "activations")
_SUMS = ("reduce_scatter", "all_reduce")


def movements(graph: Graph, sizes: dict[str, int], params: set[Value]) -> Iterator[tuple[Node, str]]:
    """Each movement that may be rounded, with its kind. The update's are never among them: the state stays exact."""
    scheduled = [node for node in graph.nodes if node.stage is not None]
    awaited = set(graph.pruned([value for node in scheduled for value in node.outputs]).nodes)
    # A recomputed op has no stage, and must be rounded as its original is.
    ops_of_stages = {(node.origin.step, node.origin.source) for node in scheduled if node.origin.scopes}
    copies = [x for x in graph.nodes if not move_of(x) and (x.origin.step, x.origin.source) in ops_of_stages]
    computed = graph.downstream(value for node in (*scheduled, *copies) for value in node.outputs)
    # The update may cut its piece of a weight from a gather that the forward pass asked for.
    updated = {step for node in graph.nodes if node.origin.role == "update" for x in node.inputs for step in _way(x)}
    for node in graph.nodes:
        if node.kwargs.get("exact") or not _may_round(node, sizes):
            continue
        x = node.inputs[0]
        if node.origin.role == "backward" and node not in awaited:
            if move_of(node) in _SUMS:
                yield node, "gradients"
        elif x not in computed:
            asked = move_of(node) == "all_gather" and not node.origin.source  # by the plan, and by no op
            if asked and _way(x)[-1] in params and node.outputs[0] not in updated:
                yield node, "weights"
        elif len(x.shape) > 1 and x.shape[-1] > 1:  # and not a statistic of each row, as of a softmax or a norm
            yield node, "activations"


def _may_round(node: Node, sizes: dict[str, int]) -> bool:
    if move_of(node) not in (*_SUMS, "all_gather", "all_to_all", "send") or node.origin.role == "update":
        return False
    x, move, (axis, *_) = node.args
    if move == "send":  # a sender that keeps its copy would hold other bits than those who receive it
        before, after = (set(holders(value.layout[axis], sizes[axis])) for value in (x, node.outputs[0]))
        if before & after:
            return False
    return x.dtype.is_floating_point and x.numel > 1 and getattr(x.layout[axis], "op", "sum") == "sum"


def _way(value: Value) -> list[Value]:
    """A value, and each form that it had before a movement or a cast."""
    way = [value]
    while (node := way[-1].node) and (move_of(node) or node.op is ops.CAST):
        way.append(node.inputs[0])
    return way
