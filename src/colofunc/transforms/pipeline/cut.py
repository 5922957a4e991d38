"""Cuts the forward pass, in the order that it was traced, into stages of like cost that few bytes cross."""

import bisect
import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy

from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import Owned
from colofunc.graph import microbatch, ops
from colofunc.graph.cost import PER_BYTE_SENT, cost, flops
from colofunc.graph.ir import Node, Value
from colofunc.graph.transform import Leaf, Plan
from colofunc.schedules import Costs

_MOST_PLACES = 2048  # that are weighed against each other; the search is quadratic in them
_STACKED = 0.25  # the share of the params that may be in stacked leaves, which all their stages then hold
_MISPLACED = 1e6  # the price of reading a weight that is already on another rank, against 1 for the whole function


def cut(plan: Plan, axis: str, ranks: Sequence[int], globs: Sequence[str] | None = None) -> dict[Node, int]:
    """The stage of each node of `plan.work()`. `ranks` has the rank of each stage, and `globs` the user's cuts."""
    nodes = plan.work()
    tree.first_matches("pipeline()", globs or (), [leaf.path for leaf in plan.params])
    if len(set(ranks)) == 1:
        return dict.fromkeys(nodes, 0)
    refuse_stacked_layers(plan)
    weights, crossing = weights_read(plan, nodes), bytes_crossing(nodes)
    if globs is not None:
        given = _given(globs, _first_reads(nodes, weights, crossing), len(ranks))
        return {node: bisect.bisect_right(given, index) for index, node in enumerate(nodes)}
    places = [0, *_places(nodes, weights, crossing, len(ranks)), len(nodes)]

    totals = numpy.cumsum([0.0, *map(cost, nodes)])[places]
    links = PER_BYTE_SENT * crossing[places]
    # spans[i, j] is the price of a stage from place i to place j. Squares make the sum least when stages are alike.
    spans = ((totals[None] - totals[:, None] + links[None] + links[:, None]) / max(totals[-1], 1)) ** 2
    spans[numpy.tril_indices(len(places))] = numpy.inf

    best, choices = numpy.where(numpy.arange(len(places)) == 0, 0, numpy.inf), []
    for rank in ranks:
        strangers = numpy.cumsum([0, *(sum(_elsewhere(leaf, axis, rank) for leaf in read) for read in weights)])[places]
        prices = best[:, None] + spans + _MISPLACED * (strangers[None] - strangers[:, None])
        best = prices.min(0)
        choices.append(prices.argmin(0))
    ends = [len(places) - 1]
    for choice in reversed(choices):
        ends.append(choice[ends[-1]])
    bounds = itertools.pairwise(places[end] for end in reversed(ends))
    return {node: stage for stage, (start, stop) in enumerate(bounds) for node in nodes[start:stop]}


def costs_of(plan: Plan, stages: dict[Node, int], count: int) -> Costs:
    """An op's backward pass repeats its work once for its activations, and a matmul once more for its weights."""
    nodes = list(stages)
    forward, input_grad, weight_grad, link = ([0.0] * count for _ in range(4))
    for node, weights, crossing in zip(nodes, weights_read(plan, nodes), bytes_crossing(nodes)[1:]):
        stage = stages[node]
        forward[stage] += cost(node)
        input_grad[stage] += cost(node) * (2 if flops(node) and not weights else 1)
        weight_grad[stage] += flops(node) if weights else 0
        link[stage] = PER_BYTE_SENT * float(crossing)
    return Costs(forward, input_grad, weight_grad, link)


def named_places(nodes: list[Node], weights: list[set[Leaf]], crossing: numpy.ndarray) -> dict[int, str]:
    """The places that `cuts=` can name, in order, each with the shortest glob that does."""
    first, found, earliest = _first_reads(nodes, weights, crossing), dict[int, str](), dict[str, int]()
    for path, place in first.items():
        prefixes = [path[: separator.end()] for separator in re.finditer("[/.]", path)]
        fresh = [prefix for prefix in prefixes if earliest.setdefault(prefix.replace(".", "/"), place) == place]
        found.setdefault(place, glob.escape(fresh[0]) + "*" if fresh else glob.escape(path))
    return {place: name for place, name in found.items() if place}


def _first_reads(nodes: list[Node], weights: list[set[Leaf]], crossing: numpy.ndarray) -> dict[str, int]:
    """For each param's path, in the order of use, the last place before it is first read."""
    places, found = [0, *(_marks(nodes) or _narrowest(nodes, weights, crossing))], dict[str, int]()
    for index, read in enumerate(weights):
        for path in sorted(leaf.path for leaf in read):
            found.setdefault(path, places[bisect.bisect_right(places, index) - 1])
    return found


def _given(globs: Sequence[str], first: dict[str, int], stages: int) -> list[int]:
    if len(globs) != stages - 1:
        raise Error(
            f"pipeline(): {stages} stages need {stages - 1} cuts, but cuts= has {len(globs)}. Name the params that "
            "start each stage after the first, or leave cuts= out."
        )
    places = [next((place for path, place in first.items() if tree.matches(each, path)), 0) for each in globs]
    if odd := [each for each, before, place in zip(globs, [0, *places], places) if place <= before]:
        raise Error(
            f"pipeline(): these cuts would leave the stage before them empty:{listing(map(repr, odd))}A stage starts "
            "where the function first reads a param that its pattern matches, or at the stage_boundary before that. "
            "List the cuts in the order of use."
        )
    return places


def refuse_stacked_layers(plan: Plan) -> None:
    """Every stage would hold, and reduce, the whole of a leaf from which each takes its own layers."""
    layers: dict[Value, set[int]] = defaultdict(set)
    leaves = {leaf.value: leaf for leaf in plan.params}
    sources = {value: value for value in leaves}
    for node in plan.graph.nodes:
        if node.inputs and node.inputs[0] in sources and node.op in (ops.SLICE, ops.CAST, microbatch.VARY):
            source = sources[node.outputs[0]] = sources[node.inputs[0]]
            if node.op is ops.SLICE and node.args[1] == 0 and node.outputs[0].shape[0] == 1:
                layers[source].add(node.args[2])
    stacked = [value for value, taken in layers.items() if len(taken) > 1 and len(value.shape) > 2]
    if sum(value.bytes for value in stacked) > _STACKED * sum(value.bytes for value in leaves):
        raise Error(
            f"pipeline(): these leaves stack several layers, but a stage owns whole leaves:"
            f"{listing(f'{leaves[value].path}  {value}' for value in stacked)}"
            "Give each layer leaves of its own, as list(leaf.unbind()) does."
        )


def _elsewhere(leaf: Leaf, axis: str, rank: int) -> bool:
    owner = leaf.given[axis] if leaf.given else None
    return isinstance(owner, Owned) and rank not in owner.ranks


def weights_read(plan: Plan, nodes: list[Node]) -> list[set[Leaf]]:
    """For each node, the params that it reads, directly or through tensors made from params alone."""
    sources, scheduled = {leaf.value: {leaf} for leaf in plan.params if leaf.value.shape}, set(nodes)
    for node in plan.graph.nodes:
        if node not in scheduled and (found := {leaf for value in node.inputs for leaf in sources.get(value, ())}):
            sources.update({value: found for value in node.outputs if value.shape and value not in sources})
    return [{leaf for value in node.inputs for leaf in sources.get(value, ())} for node in nodes]


def bytes_crossing(nodes: list[Node]) -> numpy.ndarray:
    """For each place before a node, the bytes made before it and read from it on."""
    made = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    last: dict[Value, int] = {
        value: index for index, node in enumerate(nodes) for value in node.inputs if value in made
    }
    changes = numpy.zeros(len(nodes) + 1)
    for value, index in last.items():
        changes[made[value] + 1] += value.bytes
        changes[index + 1] -= value.bytes
    return changes.cumsum()


def _marks(nodes: list[Node]) -> list[int]:
    return [at for at in range(1, len(nodes)) if nodes[at].origin.boundaries != nodes[at - 1].origin.boundaries]


def _narrowest(nodes: list[Node], weights: list[set[Leaf]], crossing: numpy.ndarray) -> list[int]:
    heavy = [index for index, node in enumerate(nodes) if flops(node) or weights[index]]
    return [min(range(stop, start, -1), key=crossing.__getitem__) for start, stop in itertools.pairwise(heavy)]


def _places(nodes: list[Node], weights: list[set[Leaf]], crossing: numpy.ndarray, stages: int) -> list[int]:
    """Where a cut may fall: at the marks, or else at the narrowest place between each two heavy nodes."""
    if any(node.origin.boundaries for node in nodes):
        if len(places := _marks(nodes)) < stages - 1:
            raise Error(
                f"pipeline(): {stages} stages need {stages - 1} stage_boundary marks with work between them, but the "
                f"function has {len(places)}. Add marks, or remove all of them to cut by cost."
            )
        return places
    if len(places := _narrowest(nodes, weights, crossing)) < stages - 1:
        places = list(range(1, len(nodes)))
    if len(places) < stages - 1:
        raise Error(
            f"pipeline(): only {len(nodes)} ops combine the params with the batch, too few for {stages} stages. "
            "Use a shorter pipeline axis."
        )
    width = -(-len(places) // _MOST_PLACES)
    return [min(places[start : start + width], key=crossing.__getitem__) for start in range(0, len(places), width)]
