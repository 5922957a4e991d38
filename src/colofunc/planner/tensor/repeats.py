"""Sorts a function's leaves and values into kinds, so that a layer that repeats is solved once."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from colofunc.compiler.tracing import Argument, Traced
from colofunc.graph import ops
from colofunc.graph.cost import flops
from colofunc.graph.ir import Node, Value
from colofunc.partition.rule import Rule
from colofunc.partition.rules import rule_for

_INDEX = re.compile(r"(?<![^./])\d+(?![^./])")  # a whole key
_DIGITS = re.compile(r"\d+")


def indices_in(path: str) -> list[re.Match[str]]:
    """The numbers that count layers: those of `h.3.fc1.weight` or `block3/fc1` are the 3s."""
    return list(_INDEX.finditer(path)) or list(_DIGITS.finditer(path))[:1]


def pattern_of(path: str) -> str:
    """The path with `*` for each of those numbers."""
    for index in reversed(indices_in(path)):
        path = f"{path[: index.start()]}*{path[index.end() :]}"
    return path


@dataclass(eq=False)
class Site:
    """Nodes that do the same to inputs of the same kinds."""

    node: Node  # the first of them
    last: Node
    rule: Rule | None
    form: Hashable  # all that the partitioner's choice depends on, but for the placements of the inputs
    count: int = 0


class Repeats:
    """The forward nodes that depend on the params. All values of one kind get the same placement.

    A leaf's kind is its shape and its path without the layer's number. A value's is that of the last weight on its way,
    with the ops since then. With `tied` off, only leaves are tied.
    """

    def __init__(self, traced: Traced, tied: bool = True) -> None:
        graph = traced.graph
        self.traced = traced
        self.fed = graph.downstream(argument.used for argument in traced.arguments if argument.position != 0)
        self.trained = graph.downstream(argument.used for argument in traced.arguments if argument.gradient)
        read = [x for node in graph.nodes if node.origin.role == "forward" and flops(node) for x in node.inputs]
        self.before_matmuls = {value for node in graph.pruned(read).nodes for value in node.outputs}
        self.readers = Counter(value for node in graph.nodes for value in node.inputs)
        self.readers.update(graph.outputs)

        first = {value: index for index, node in reversed([*enumerate(graph.nodes)]) for value in node.inputs}
        params = [argument for argument in traced.arguments if argument.position == 0]
        self.leaves = sorted(params, key=lambda leaf: first.get(leaf.used, math.inf))  # as the function meets them
        self._names: dict[Hashable, int] = {}
        turns = _turns(self.leaves)
        self.kinds: dict[Value, int] = {
            leaf.used: self._kind((pattern_of(leaf.path), turn, leaf.used.shape, leaf.used.dtype, not leaf.gradient))
            for leaf, turn in zip(self.leaves, turns)
        }
        self.layered = {leaf.used for leaf in self.leaves if indices_in(leaf.path)}  # and the weights made from them

        self.sites: dict[Node, Site] = {}
        self._sites: dict[Hashable, Site] = {}
        self._made: dict[Value, int] = {}
        for node in graph.nodes:
            if node.origin.role == "forward" and any(value in self.kinds for value in node.inputs):
                self._visit(node, tied)

    @property
    def distinct(self) -> list[Site]:
        return list(self._sites.values())

    def is_weight(self, value: Value) -> bool:
        return value in self.kinds and value not in self.fed

    def _kind(self, name: Hashable) -> int:
        return self._names.setdefault(name, len(self._names))

    def _visit(self, node: Node, tied: bool) -> None:
        rule = rule_for(node)
        form = (
            node.op,
            node.args[1] if node.op is ops.CONSTRAIN else None,
            rule and repr((rule.inputs, rule.outputs, rule.periods, rule.linear, rule.given)),
            *((x.shape, x.dtype, x in self.fed, x in self.trained, self.readers[x] > 1) for x in node.inputs),
            *((x.shape, x.dtype) for x in node.outputs),
        )
        kinds = tuple(self.kinds.get(value) for value in node.inputs)
        weights = tuple(self.kinds[value] for value in node.inputs if self.is_weight(value))
        latest = max((x for x in node.inputs if x in self.kinds), key=lambda x: self._made.get(x, -1))
        made = self._kind((form, weights or self.kinds[latest]) if tied else node)
        site = self.sites[node] = self._sites.setdefault((made, kinds), Site(node, node, rule, form))
        site.last, site.count = node, site.count + 1
        for index, value in enumerate(node.outputs):
            self.kinds[value], self._made[value] = self._kind((made, index)), len(self.sites)
        if node.outputs[0] not in self.fed and not self.layered.isdisjoint(node.inputs):
            self.layered.update(node.outputs)


def _turns(leaves: list[Argument]) -> list[int]:
    """Layers of one matrix each repeat in pairs, split by columns and then by rows. This is 1 for a pair's second."""
    places = [(x.path[: found[-1].start()], found[-1][0]) if (found := indices_in(x.path)) else None for x in leaves]
    matrices = Counter(place for place, leaf in zip(places, leaves) if place and len(leaf.used.shape) > 1)
    lists: dict[str, dict[str, int]] = defaultdict(dict)
    for (name, index), count in matrices.items():
        if count == 1:
            lists[name][index] = len(lists[name]) % 2
    return [lists[place[0]].get(place[1], 0) if place else 0 for place in places]
