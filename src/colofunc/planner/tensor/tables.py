"""What the partitioner does with a node, for each way in which its inputs may arrive.

It is asked, on a graph of that one node. So the program weighs only plans that a `shard` can bring about.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Partial, Placement, Split
from colofunc.graph import ops
from colofunc.graph.cost import flops
from colofunc.graph.ir import Graph, Node, Value
from colofunc.partition.propagate import Problem, Propagation
from colofunc.planner.tensor.line import Line, Transfer
from colofunc.planner.tensor.repeats import Repeats, Site

_MOST_ROWS = 512  # of a table. A node with more, such as a long concatenation, is offered only inputs that agree.
_MOST_STRAYS = 16


@dataclass(frozen=True)
class Outcome:
    outputs: tuple[Placement, ...]
    share: float  # of the node's work, on the busiest rank
    ways: int  # the ranks that have a part of it
    forward: frozenset[tuple[int, Transfer]]  # for an input, the collective that brings it to where it is read
    backward: frozenset[tuple[int, Transfer]]  # and the one that brings its gradient back
    inner: tuple[Transfer, ...]  # within an op that is written out in sums
    sliced: tuple[tuple[int, Split], ...]  # trained inputs that arrive whole, of which a rank reads a piece


Row = tuple[dict[int, Placement], Outcome]  # with the placement of each kind among the inputs


def tables(repeats: Repeats, line: Line, offered: dict[int, list[Placement]]) -> dict[Site, list[Row]]:
    """Adds to `offered` the placements that each kind of value can have."""
    known: dict[Hashable, Outcome | None] = {}
    found: dict[Site, list[Row]] = {}
    for site in repeats.distinct:
        kinds, rows = [repeats.kinds.get(value) for value in site.node.inputs], []
        for given in _arrivals({kind: offered[kind] for kind in kinds if kind is not None}):
            have = tuple(None if kind is None else given[kind] for kind in kinds)
            if (site.form, have) not in known:
                known[site.form, have] = _outcome(site.node, have, repeats, line)
            if outcome := known[site.form, have]:
                rows.append((given, outcome))
        for index, value in enumerate(site.node.outputs):
            offered.setdefault(repeats.kinds[value], list(dict.fromkeys(row.outputs[index] for _, row in rows)))
        found[site] = rows
    return found


def _arrivals(options: dict[int, list[Placement]]) -> Iterator[dict[int, Placement]]:
    if math.prod(map(len, options.values())) <= _MOST_ROWS:
        return (dict(zip(options, chosen)) for chosen in itertools.product(*options.values()))
    shared = dict.fromkeys(itertools.chain([None], *options.values()))
    return ({kind: wanted if wanted in own else own[0] for kind, own in options.items()} for wanted in shared)


def _alone(node: Node, have: tuple[Placement, ...], repeats: Repeats, line: Line) -> tuple[Node, Propagation]:
    """The partitioner also goes by whether an input comes from the batch, and whether it has other readers."""
    graph, rows = Graph(), Value((), node.outputs[0].dtype)
    fixed, inputs = {rows: REPLICATED}, []
    for value, placement in zip(node.inputs, have):
        inputs.append(copy := Value(value.shape, value.dtype) if value in repeats.kinds else value)
        fixed[copy] = line.layout(placement)
        if value in repeats.fed and copy is not value:
            graph.nodes.append(Node(ops.PLACE, (rows,), {}, copy, node.origin))
        if repeats.readers[value] > 1:
            graph.outputs.append(copy)
    graph.nodes.append(node := node.rewired(inputs))
    return node, Propagation(Problem(graph, line.space, fixed, {rows}))


def _outcome(source: Node, have: tuple[Placement, ...], repeats: Repeats, line: Line) -> Outcome | None:
    """None if that is no tensor parallelism: a matmul that is split, and reads its weight whole, splits the batch."""
    try:
        node, found = _alone(source, have, repeats, line)
    except Error:
        if any(have):
            return None
        raise
    slots = {value: slot for slot, value in enumerate(node.inputs)}
    trained = [x in repeats.trained and (x.dtype.is_floating_point or x.dtype.is_complex) for x in source.inputs]
    forward, backward, inner, sliced = set(), set(), {}, {}
    mirrored = any(trained) and source.outputs[0] in repeats.before_matmuls  # a norm's gradient has sums, a loss's none
    own = [choice for choice in found.choices if choice.node is node or choice.node.op is not ops.PLACE]
    for choice in own:
        split = line.ways(choice) > 1
        for value, layout in zip(found.inputs(choice.node), choice.layouts):
            slot, before, read = slots.get(value), found.layouts[value][line.axis], layout[line.axis]
            if slot is None:
                if kind := line.move(before, read):
                    inner[value, kind] = [Transfer(kind, value.bytes)] * (1 + mirrored)
                continue
            if split and not read and len(value.shape) > 1 and flops(source) and repeats.is_weight(source.inputs[slot]):
                return None
            if kind := line.move(before, read):
                forward.add((slot, Transfer(kind, value.bytes)))
            if trained[slot] and isinstance(read, Split) and not isinstance(before, Split):
                sliced[slot] = read
            # Ranks that each do a part of the work with the whole of a value each get a term of its gradient.
            gradient = read if isinstance(read, Split) else Partial() if split and not read else None
            if trained[slot] and (kind := line.move(gradient, before if isinstance(before, Split) else None)):
                backward.add((slot, Transfer(kind, value.bytes)))
    outputs = tuple(found.layouts[found.final(value)][line.axis] for value in node.outputs)
    within = tuple(itertools.chain(*inner.values()))
    share, ways = min(map(line.share, own), default=1), max(map(line.ways, own), default=1)
    return Outcome(outputs, share, ways, frozenset(forward), frozenset(backward), within, tuple(sliced.items()))


def further(site: Site, outcome: Outcome, repeats: Repeats) -> list[Transfer]:
    """What a row costs besides moving its inputs, as collectives."""
    found = list(outcome.inner)
    if found and site.node.outputs[0] in repeats.before_matmuls:
        # A norm in sums is many passes where there was one kernel, and none of that shows in its few bytes.
        found.append(Transfer("all_reduce", site.node.inputs[0].bytes))
    for slot, split in outcome.sliced:
        found += _strays(site.last.inputs[slot], split, repeats)
    return found


def _strays(start: Value, split: Split, repeats: Repeats) -> list[Transfer]:
    """The gradient of a slice is split, and stays so on its way back. Each norm and matmul that it meets then talks."""
    found: list[Transfer] = []
    stack, seen = [(start, split)], {start}
    while stack and len(found) < _MOST_STRAYS:
        value, split = stack.pop()
        site = repeats.sites.get(value.node) if value.node else None
        if not (value.node and site and site.rule):
            continue
        node, rule = value.node, site.rule
        factor = rule.factor(rule.operands(node)[len(node.inputs) + node.outputs.index(value)][1], split)
        placements: Sequence[Placement] | None = rule.placements(node, factor) if factor else None
        if placements is None and rule.expand and node.inputs[0].shape == value.shape:
            placements = [split]
            found.append(Transfer("all_reduce", value.bytes))
        elif placements and flops(node):
            found += [Transfer("all_gather", x.bytes) for x in node.inputs]
            continue
        for x, placement in zip(node.inputs, placements or ()):
            if isinstance(placement, Split) and x in repeats.trained and x not in seen:
                seen.add(x)
                stack.append((x, placement))
    return found
