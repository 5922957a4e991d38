"""Orders the update leaf by leaf, whatever order the optimizer's `tree_map`s and the outputs have.

All that a leaf's update makes on the way is then freed before the next leaf's begins.
"""

from collections import defaultdict

from colofunc.graph.ir import Graph, Node, Value
from colofunc.partition.route import move_of


class Leafwise:
    """Values belong to one leaf if the update joins them by anything but a scalar."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Value, Value] = {}
        members: dict[Node, Value] = {}
        for node in graph.nodes:
            if node.origin.role == "update" and (tensors := [x for x in (*node.inputs, *node.outputs) if x.shape]):
                members[node] = tensors[0]
                for other in tensors[1:]:
                    self._parents[self._leaf(other)] = self._leaf(tensors[0])

        readers: dict[Value, set[Value]] = defaultdict(set)
        turns: dict[Value, list[Value]] = defaultdict(list, {self._leaf(value): [] for value in graph.outputs})
        for node, member in members.items():
            for scalar in (x for x in node.inputs if not x.shape):
                readers[_unmoved(scalar)].add(self._leaf(member))
            # A summary, such as a norm, must read the old weights before they are overwritten.
            turns[self._leaf(member)] += [x for x in node.outputs if not x.shape]
        for value in graph.outputs:
            turns[self._leaf(value)].append(value)

        shared = [x for x, leaves in readers.items() if len(leaves) > 1 and x.node and x.node.origin.role == "update"]
        # Scalars that several leaves need, as whether to skip the step. No leaf should start, only to wait for one.
        self.awaited = {value.node for value in shared}
        self.order = [*shared, *(value for values in turns.values() for value in values)]

    def _leaf(self, value: Value) -> Value:
        while (parent := self._parents.get(value, value)) is not value:
            self._parents[value] = self._parents.get(parent, parent)
            value = parent
        return value


def _unmoved(value: Value) -> Value:
    return _unmoved(value.node.inputs[0]) if value.node and move_of(value.node) == "keep" else value
