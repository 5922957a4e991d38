"""Lists what one rank computes, microbatch by microbatch, in an order that all ranks' lists are projections of."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from colofunc.compiler.leafwise import Leafwise
from colofunc.compiler.lower import Lowering
from colofunc.compiler.planning import Planned
from colofunc.compiler.task import Pace
from colofunc.compiler.timing import Timing, joined_axis
from colofunc.core.errors import Error
from colofunc.core.program import Register
from colofunc.graph import microbatch
from colofunc.graph.ir import Graph, Node, Value
from colofunc.partition.route import move_of
from colofunc.schedules import Action
from colofunc.schedules.timeline import timeline

Indices = dict[str, int]  # on microbatch axes


class Run(NamedTuple):
    """One execution of a node."""

    node: Node
    indices: tuple[int, ...]  # on the axes where it repeats
    action: Action | None  # if its results last only for that action


def unroll(graph: Graph, planned: Planned, lowering: Lowering) -> list[Register | None]:
    """Feeds `lowering` in order, and gives the registers of the graph's outputs."""
    return _Unrolling(graph, planned, lowering).outputs


class _Unrolling:
    def __init__(self, graph: Graph, planned: Planned, lowering: Lowering) -> None:
        self._timing, self._update, self._lowering = Timing(graph, planned), Leafwise(graph), lowering
        self._counts = {axis: planned.problem.space.sizes[axis] for axis in planned.problem.space.time}
        self._carried = {node.inputs[1].node: node.inputs[0] for node in graph.nodes if node.op is microbatch.CARRY}
        self._done: dict[Run, list[Register | None]] = {}
        self._action: Action | None = None

        self._run_all(self._timing.before)
        for self._action, sending in _events(planned):
            here = planned.schedule.placement[self._action.stage] == lowering.at.get(planned.axis or "", 0)
            if sending or here:
                lowering.action = self._action
                self._step(self._action, sending, here)
        self._action = lowering.action = None
        self._run_all(self._timing.after)
        for value in self._update.order:
            if value.node and not self._timing.repeats[value.node]:
                self._need(self._source(value, {}))
        self.outputs = [self._register(value, self._need(self._source(value, {}))) for value in graph.outputs]

    def _step(self, action: Action, sending: bool, here: bool) -> None:
        indices, left = {}, action.microbatch
        for axis, count in reversed(self._counts.items()):
            left, indices[axis] = divmod(left, count)
        slot = self._timing.slot(action)
        sent = [self._run(node, indices) for node in self._timing.sent[slot] if self._due(node, indices)]
        if sending:
            for run in sent:
                self._need(run, ordered=True)
            return
        for node in self._timing.during[slot]:
            if self._due(node, indices):
                self._need(self._run(node, indices), ordered=node in self._timing.ordered)
        for run in sent:  # made now, so that the messages themselves stand side by side
            for _, source in self._sources(run):
                self._need(source)

    def _due(self, node: Node, indices: Indices) -> bool:
        """A node that does not repeat runs with the first microbatch, or with the last if it waits for all."""
        repeats, last = self._timing.repeats[node], self._timing.last[node]
        return all(
            axis in repeats or index == (self._counts[axis] - 1) * (axis in last) for axis, index in indices.items()
        )

    def _run_all(self, nodes: list[Node]) -> None:
        for node in nodes:
            for indices in itertools.product(*(range(self._counts[axis]) for axis in self._timing.repeats[node])):
                self._need(Run(node, indices, None), ordered=True)

    def _run(self, node: Node, indices: Indices) -> Run:
        action = self._action if node in self._timing.transient else None
        return Run(node, tuple([indices[axis] for axis in self._timing.repeats[node]]), action)

    def _source(self, value: Value, indices: Indices) -> Run | None:
        """The run that makes a value, unless it is an input or this rank holds none of it."""
        if value.node is None or not value.layout.holds(self._lowering.at):
            return None
        if move_of(value.node) == "accumulate" and (axis := joined_axis(value.node)):
            indices = {**indices, axis: self._counts[axis] - 1}
        return self._run(value.node, indices)

    def _sources(self, run: Run) -> list[tuple[Value, Run | None]]:
        node, indices = run.node, dict(zip(self._timing.repeats[run.node], run.indices))
        reads = [(value, indices) for value in node.inputs]
        if axis := joined_axis(node):
            every = [(node.inputs[0], {**indices, axis: index}) for index in range(self._counts[axis])]
            if move_of(node) != "accumulate":
                reads = every[-1:] if node.op is microbatch.CARRY else every
            elif indices[axis]:
                earlier = self._run(node, {**indices, axis: indices[axis] - 1})
                return [(node.outputs[0], earlier), (node.inputs[0], self._source(node.inputs[0], indices))]
        elif node in self._carried and indices[axis := node.args[-1]]:
            reads = [(self._carried[node], {**indices, axis: indices[axis] - 1})]
        return [(value, self._source(value, at)) for value, at in reads]

    def _register(self, value: Value, run: Run | None) -> Register | None:
        return self._lowering.given(value) if run is None else self._done[run][run.node.outputs.index(value)]

    def _need(self, wanted: Run | None, ordered: bool = False) -> Run | None:
        """Lowers a run, after whatever it needs that has not run yet."""
        if wanted is None or not any(
            v.layout.holds(self._lowering.at) for v in (*wanted.node.outputs, *wanted.node.inputs[:ordered])
        ):
            return None
        stack = [wanted]
        while stack:
            run = stack[-1]
            if run in self._done:
                stack.pop()
                continue
            if run.node in self._timing.ordered and not (ordered and run is wanted):
                raise Error(
                    f"{run.node.origin.source} needs a value from another stage before the schedule has sent it. "
                    "Read and write each changing leaf within one stage."
                )
            sources = self._sources(run)
            if missing := [source for _, source in sources if source and source not in self._done]:
                stack.extend(reversed(missing))
                continue
            inputs = [self._register(value, source) for value, source in sources]
            indices = dict(zip(self._timing.repeats[run.node], run.indices))
            self._done[run] = self._lowering.lower(run.node, inputs, indices, self._pace(run.node))
        return wanted

    def _pace(self, node: Node) -> Pace:
        if node in self._timing.ordered:
            return "in order"
        if node in self._timing.gathered_leaves and node in self._timing.critical:
            return "ahead"
        if node in self._timing.spare:
            return "spare"
        return "now" if node in self._timing.critical or node in self._update.awaited else "later"


def _events(planned: Planned) -> Iterator[tuple[Action, bool]]:
    """The start of each action and the sending of its results, in the one order that all ranks share."""
    times = timeline(planned.schedule, planned.costs)
    events = [(start, 1, action) for action, (start, _) in times.items()]
    events += [(end, 0, action) for action, (_, end) in times.items()]
    return ((action, not starts) for _, starts, action in sorted(events))
