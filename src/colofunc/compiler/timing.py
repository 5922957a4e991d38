"""Decides when each node of a partitioned graph runs. The answer is the same on every rank.

A microbatch passes through the slots F0, F1, ..., B1, B0, and any W comes after its stage's B. Nodes with a stage run
in its slot, and what only follows them (a gradient's reduction) runs right after. Traffic between stages has a fixed
place: before the schedule, after a slot, or after the schedule. Every other node runs when its result is first needed.
"""

from collections import defaultdict

from colofunc.compiler.planning import Planned
from colofunc.core.errors import Error
from colofunc.graph import microbatch, ops
from colofunc.graph.cost import flops
from colofunc.graph.ir import Graph, Node, Primitive, Value
from colofunc.partition.route import LOCAL, move_of
from colofunc.schedules import Action

_AFTER = 1 << 30  # the slot of what must wait for the whole schedule


def joined_axis(node: Node) -> str | None:
    """The microbatch axis that a node ends, if it does."""
    if node.op is microbatch.CARRY:
        return node.args[-1]
    return node.args[2][0] if move_of(node) in ("accumulate", "concatenate") else None


def weight_gradients(graph: Graph) -> set[Node]:
    """The heavy backward nodes that no other heavy node, and no earlier stage, waits for."""
    found, needed = set(), set[Value]()
    for node in reversed(graph.nodes):
        heavy = node.stage is not None and node.origin.role == "backward" and (flops(node) or node.op is ops.ADD_AT)
        if not needed.isdisjoint(node.outputs) or heavy or move_of(node) == "send":
            if heavy and needed.isdisjoint(node.outputs):
                found.add(node)
            needed.update(node.inputs)
    return found


class Timing:
    def __init__(self, graph: Graph, planned: Planned) -> None:
        self._planned, self._stages = planned, len(planned.schedule.placement)
        self.before: list[Node] = []
        self.during: dict[int, list[Node]] = defaultdict(list)
        self.sent: dict[int, list[Node]] = defaultdict(list)
        self.after: list[Node] = []
        self.repeats: dict[Node, tuple[str, ...]] = {}  # the microbatch axes on which a node runs for each index
        self.last: dict[Node, dict[str, Node]] = {}  # those whose last index it waits for, with the join to blame
        self.critical: set[Node] = set()  # the scheduled nodes and all that they wait for
        self.transient: set[Node] = set()  # gathered weights and their views, which last for one action
        self.gathered_leaves: set[Node] = set()

        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        owning = {axis for value in values for axis, p in value.layout.items if getattr(p, "ranks", None)}
        self.ordered = {  # between ranks that run different programs, which must agree on the order
            node for node in graph.nodes if move_of(node) not in (None, *LOCAL) and not owning.isdisjoint(node.args[2])
        }
        for node in reversed(graph.nodes):
            if node.stage is not None or node in self.critical:
                self.critical.update([node, *(value.node for value in node.inputs if value.node)])
        self.spare = weight_gradients(graph)

        self._slots: dict[Node, int] = {}
        weights = set(graph.inputs[: len(planned.leaves)]) - {
            new for new, leaf in zip(graph.inputs, planned.leaves) if leaf.value in planned.problem.batch
        }
        for node in graph.nodes:
            self._place(node)
            self._count(node)
            self._mark_transient(node, weights)

        turns: dict[Node, int] = {}  # what follows a scheduled node runs right after it, however late it was asked for
        for index, node in enumerate(graph.nodes):
            sources = [turns[value.node] for value in node.inputs if value.node and value.node in turns]
            if node in self._slots:
                turns[node] = index if node.stage is not None else max(sources, default=index)
        for nodes in self.during.values():
            nodes.sort(key=turns.__getitem__)

    def slot(self, action: Action) -> int:
        kind, stage, _ = action
        return stage if kind == "F" else 2 * self._stages + (stage if kind == "W" else -1 - stage)

    def _stage(self, slot: int) -> int:
        return slot % self._stages if slot >= 2 * self._stages else min(slot, 2 * self._stages - 1 - slot)

    def _latest(self, slots: list[int]) -> int:
        """The slot that every schedule runs after all of these. Nothing orders a W with an earlier stage's B or W."""
        slot = max(slots)
        if 2 * self._stages <= slot < _AFTER:
            before = self.slot(Action("B", self._stage(slot), 0))
            return slot if all(other == slot or other <= before for other in slots) else _AFTER
        return slot

    def _place(self, node: Node) -> None:
        slots = [self._slots[value.node] for value in node.inputs if value.node in self._slots and value.node]
        if node.stage is not None:
            delayed = "W" in self._planned.schedule.kinds and (
                node in self.spare or any(slot >= 2 * self._stages for slot in slots)
            )
            slots = [
                self.slot(Action("F" if node.origin.role == "forward" else "W" if delayed else "B", node.stage, 0))
            ]
        elif node.origin.role == "update" and not joined_axis(node) and not self._reduces(node):
            slots = [_AFTER]
        if not slots:
            counts = self._reduces(node) and node in self.critical and not node.outputs[0].shape
            if node in self.ordered or counts:  # a count of tokens then arrives long before it is needed
                self.before.append(node)
            return

        slot = self._latest(slots)
        if node.stage is None and node not in self.critical and (node in self.ordered or not self._at_home(node, slot)):
            slot = _AFTER
        self._slots[node] = slot
        if node in self.ordered and node in self.critical and self._planned.axis is None:
            self.during[slot].append(node)  # the arguments came from a pipeline, but here all ranks run every action
        elif node in self.ordered:
            (self.after if slot == _AFTER else self.sent[slot]).append(node)
        elif slot != _AFTER and (node.stage is not None or node not in self.critical or joined_axis(node)):
            self.during[slot].append(node)

    def _reduces(self, node: Node) -> bool:
        return move_of(node) in ("reduce_scatter", "all_reduce")

    def _at_home(self, node: Node, slot: int) -> bool:
        """Whether the rank that runs the slot is the one that holds the node's results."""
        if slot == _AFTER or self._planned.axis is None:
            return slot != _AFTER
        owner = self._planned.problem.owners[self._stage(slot)]
        return node.outputs[0].layout[self._planned.axis] == owner[self._planned.axis]

    def _count(self, node: Node) -> None:
        joined = joined_axis(node)
        ends = node.inputs if move_of(node) == "accumulate" else node.outputs
        self.repeats[node] = repeats = tuple(axis for axis in self._planned.problem.space.time if ends[0].layout[axis])
        waits = {axis: join for value in node.inputs if value.node for axis, join in self.last[value.node].items()}
        if early := [axis for axis in repeats if axis in waits]:
            raise Error(
                f"{early[0]}: {waits[early[0]].origin.source} combines samples from the whole batch, and what is "
                "computed for each sample then depends on it (as in batch norm, a contrastive loss, or a function of "
                "a mean). Microbatches would change the result. Pass per_microbatch=True to train on the mean of "
                "the microbatches' own losses."
            )
        self.last[node] = {joined: node, **waits} if joined and node in self._slots else waits

    def _mark_transient(self, node: Node, weights: set[Value]) -> None:
        if node in self._slots or node in self.ordered or joined_axis(node):
            return
        if move_of(node) == "all_gather" and node.inputs[0] in weights:
            self.gathered_leaves.add(node)
            if not self._planned.gathered_once.issuperset(node.args[2]):
                self.transient.add(node)
        view = isinstance(node.op, Primitive) and node.op.view
        if any(
            value.node in self.transient and (view or value.numel <= node.outputs[0].numel) for value in node.inputs
        ):
            self.transient.add(node)
