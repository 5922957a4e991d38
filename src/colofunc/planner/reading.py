"""Reads a partitioned graph as a chain of layers, which start where `pipeline(cuts=)` can cut."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from colofunc.compiler.chain import Sizes
from colofunc.compiler.planning import Planned
from colofunc.compiler.timing import weight_gradients
from colofunc.compiler.tracing import Traced
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Value, viewed
from colofunc.graph.transform import Plan
from colofunc.partition.route import LOCAL, move_of
from colofunc.planner.hardware import Device
from colofunc.planner.layers import Layer, Layers
from colofunc.planner.work import work_of
from colofunc.transforms.pipeline.cut import bytes_crossing, named_places, weights_read

_MOST_LAYERS = 256
_NEIGHBOURS, _WIDER = 6, 1.25  # a place lies inside a layer if it is that much wider than one of these on each side


def layers_of(traced: Traced, planned: Planned, graph: Graph, rows: int, devices: Sequence[Device]) -> Layers:
    """A chain for each device. `graph` is partitioned over "tp", and over "dp" in two if it has several `rows`."""
    leaves = [[x for x, at in zip(planned.leaves, traced.arguments) if at.position == position] for position in (0, 1)]
    plan = Plan(traced.graph, {}, *leaves, [])  # type: ignore[call-arg, arg-type]
    nodes = plan.work()
    weights, crossing = weights_read(plan, nodes), bytes_crossing(nodes)
    names = {0: "the start", **_between_layers(named_places(nodes, weights, crossing), crossing)}
    places, steps = list(names), list(itertools.accumulate((node.origin.step for node in nodes), max))

    parts: list[list[Node]] = [[] for _ in places]
    starts, part = [steps[place] for place in places[1:]], 0
    for node in graph.nodes:
        part = part if node.origin.step < 0 else bisect.bisect_right(starts, node.origin.step)
        parts[part].append(node)

    reading = _Reading(traced, planned, graph, rows)
    read = [set().union(*weights[start:stop]) for start, stop in itertools.pairwise([*places, len(nodes)])]
    read[0] |= set(plan.params).difference(*read)
    readers = Counter(leaf for own in read for leaf in own)
    shared = [
        reading.params({leaf.path: readers[leaf] > 1 for leaf in own}) | reading.traffic(part) | memory
        for own, part, memory in zip(read, parts, reading.memory(parts))
    ]
    outputs = [float(crossing[place]) / rows for place in (*places[1:], len(nodes))]
    times = [reading.times(part, devices) for part in parts]
    return {
        device: [
            Layer(name, output=output, **options, **own[device])
            for name, output, options, own in zip(names.values(), outputs, shared, times)
        ]
        for device in devices
    }


def _between_layers(names: dict[int, str], crossing: Any) -> dict[int, str]:
    widths = [crossing[place] for place in names]

    def inside(index: int) -> bool:
        sides = widths[max(index - _NEIGHBOURS, 0) : index], widths[index + 1 : index + 1 + _NEIGHBOURS]
        return all(side and min(side) * _WIDER < widths[index] for side in sides)

    places = [place for index, place in enumerate(names) if not inside(index)]
    width = 1 + len(places) // _MOST_LAYERS
    chosen = (min(places[at : at + width], key=crossing.__getitem__) for at in range(0, len(places), width))
    return {place: names[place] for place in chosen}


class _Reading:
    """Each method gives some of a `Layer`'s options."""

    def __init__(self, traced: Traced, planned: Planned, graph: Graph, rows: int) -> None:
        self._graph, self._sizes, self._axes = graph, Sizes(graph, planned), planned.problem.space.sizes
        self._rows, self._own_rows = rows, -(-rows // 2)
        self._weight_gradients = weight_gradients(graph)
        inputs = dict(zip(planned.problem.graph.inputs, graph.inputs))
        self._fed = graph.downstream(inputs[value] for value in planned.batch)
        self._params = {x.path: (inputs[x.stored], bool(x.gradient)) for x in traced.arguments if x.position == 0}
        self._narrowed = {
            viewed(node.inputs[0]): self._sizes.local(node.outputs[0])
            for node in graph.nodes
            if node.op is ops.CAST and node.outputs[0].bytes < node.inputs[0].bytes
        }

    def params(self, tied: dict[str, bool]) -> dict[str, Any]:
        found: dict[str, Any] = {"params": 0, "frozen": 0, "narrowed": 0, "gathered": 0, "largest": 0, "tied": {}}
        for path in sorted(tied):
            value, trained = self._params[path]
            size, narrowed = self._sizes.local(value), self._narrowed.get(value, 0)
            if trained and tied[path]:
                found["tied"][path] = size
            else:
                found["params" if trained else "frozen"] += size
            found["largest"] = max(found["largest"], size * trained)
            found["narrowed"] += narrowed
            found["gathered"] += narrowed or size
        return found

    def traffic(self, part: list[Node]) -> dict[str, Any]:
        """Any other collective is half an all-reduce."""
        found: dict[str, list[float]] = {"all_reduces": [], "all_reduces_backward": []}
        for node in part:
            if move_of(node) not in (None, *LOCAL) and "tp" in node.args[2]:
                size = max(self._sizes.total(node.inputs), self._sizes.total(node.outputs)) / self._own_rows
                own = found["all_reduces" if node.origin.role == "forward" else "all_reduces_backward"]
                own += [size if move_of(node) == "all_reduce" else size / 2] if size else []
        return found

    def times(self, part: list[Node], devices: Sequence[Device]) -> dict[Device, dict[str, Any]]:
        """Work is a line in the rows, and is known at two points: half of them, and all."""
        sums: dict[Device, dict[str, float]] = {device: defaultdict(float) for device in devices}
        for node in part:
            if node.outputs[0] not in self._fed and not self._sizes(node.outputs[0]):
                continue  # made from the weights alone, once a step
            if not (half := work_of(node, self._axes)).ops:
                continue
            whole = work_of(node, self._axes | {"dp": 1}) if self._rows > 1 else None
            names = ("forward", "fixed") if node.origin.role == "forward" else ("backward", "fixed_backward")
            for device, own in sums.items():
                time = half.time(device)
                if whole:
                    each = (whole.time(device) - time) / (self._rows - self._own_rows)
                else:
                    each = time - half.ops * device.overhead
                own[names[0]] += max(each, 0)
                own[names[1]] += max(time - each * self._own_rows, 0)
                own["weight_grad"] += max(each, 0) * (node in self._weight_gradients)
        for own in sums.values():
            own["weight_grad"] = min(own["weight_grad"] / (own["backward"] or 1), 1)
        return {device: {"forward": 0.0, "fixed_backward": 0.0, **own} for device, own in sums.items()}

    def memory(self, parts: list[list[Node]]) -> list[dict[str, Any]]:
        sizes, nodes = self._sizes, self._graph.nodes
        last = {sizes.base(value): node for node in nodes for value in node.inputs}
        live, during = 0, dict[Node, int]()
        for node in nodes:
            dying: set[Value] = {value for value in map(sizes.base, node.inputs) if last[value] is node}
            reused = next((sizes(value) for value in dying if sizes(value) and sizes.overwrites(node, value)), 0)
            live += sum(map(sizes, node.outputs))
            during[node] = live - reused
            live -= sum(map(sizes, dying)) + sum(sizes(value) for value in node.outputs if value not in last)

        found, before = [], 0
        for part in parts:
            made = [value for node in part if node.origin.role == "forward" for value in node.outputs]
            before += (saved := sum(sizes(x) for x in made if x in last and last[x].origin.role == "backward"))
            late = sizes.total(value for node in part if node in self._weight_gradients for value in node.inputs)
            working = max([before, *(during[node] for node in part)]) - before
            own = {"saved": saved, "saved_for_weight_grad": late, "working": working}
            scratch = max(map(sizes.scratch, part), default=0)
            found.append({name: size / self._own_rows for name, size in own.items()} | {"scratch": scratch})
        return found
