"""Orders the update leaf by leaf, whatever order the optimizer's `tree_map`s and the outputs have.

All that a leaf's update makes on the way is then freed before the next leaf's begins.
"""

from collections import defaultdict

from colofunc.core.classes import Classes
from colofunc.graph.ir import Graph, Node, Value
from colofunc.partition.route import move_of


class Leafwise:
    """Values belong to one leaf if the update joins them by anything but a scalar."""

    def __init__(self, graph: Graph) -> None:
        leaves = Classes[Value]()
        members: dict[Node, Value] = {}
        for node in graph.nodes:
            if node.origin.role == "update" and (tensors := [x for x in (*node.inputs, *node.outputs) if x.shape]):
                members[node] = tensors[0]
                leaves.join(tensors if node.outputs[0].shape else tensors[:1])

        readers: dict[Value, set[Value]] = defaultdict(set)
        turns: dict[Value, list[Value]] = defaultdict(list, {leaves.leader(value): [] for value in graph.outputs})
        for node, member in members.items():
            for scalar in (x for x in node.inputs if not x.shape):
                readers[_unmoved(scalar)].add(leaves.leader(member))
            # A summary, such as a norm, must read the old weights before they are overwritten.
            turns[leaves.leader(member)] += [x for x in node.outputs if not x.shape]
        for value in graph.outputs:
            turns[leaves.leader(value)].append(value)

        shared = [x for x, users in readers.items() if len(users) > 1 and x.node and x.node.origin.role == "update"]
        # Scalars that several leaves need, as whether to skip the step. No leaf should start, only to wait for one.
        self.awaited = {value.node for value in shared}
        self.order = [*shared, *(value for values in turns.values() for value in values)]


def _unmoved(value: Value) -> Value:
    return _unmoved(value.node.inputs[0]) if value.node and move_of(value.node) == "keep" else value
