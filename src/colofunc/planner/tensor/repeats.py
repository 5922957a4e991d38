"""Sorts a function's leaves and values into kinds, so that a layer that repeats is solved once."""

import math
import re
from collections import Counter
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


def pattern_of(path: str, indices: list[re.Match[str]]) -> str:
    """The path with `*` for each of these numbers."""
    for index in reversed(indices):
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
    with the ops since then.
    """

    def __init__(self, traced: Traced) -> None:
        graph = traced.graph
        self.traced = traced
        self.fed = graph.downstream(argument.used for argument in traced.arguments if argument.position != 0)
        self.trained = graph.downstream(argument.used for argument in traced.arguments if argument.gradient)
        read = [x for node in graph.nodes if node.origin.role == "forward" and flops(node) for x in node.inputs]
        self.before_matmuls = {value for node in graph.pruned(read).nodes for value in node.outputs}
        # Before the first `constrain`, a layer's input may lie otherwise than in all the later ones.
        self._constrained = graph.downstream(node.outputs[0] for node in graph.nodes if node.op is ops.CONSTRAIN)
        self.readers = Counter(value for node in graph.nodes for value in node.inputs)
        self.readers.update(graph.outputs)

        first = {value: index for index, node in reversed([*enumerate(graph.nodes)]) for value in node.inputs}
        params = [argument for argument in traced.arguments if argument.position == 0]
        self.leaves = sorted(params, key=lambda leaf: first.get(leaf.used, math.inf))  # as the function meets them
        self._names: dict[Hashable, int] = {}
        self.kinds: dict[Value, int] = {
            leaf.used: self._kind((role, leaf.used.shape, leaf.used.dtype, not leaf.gradient))
            for leaf, role in zip(self.leaves, _roles(self.leaves))
        }
        self.layered = {leaf.used for leaf in self.leaves if indices_in(leaf.path)}  # and the weights made from them

        self.sites: dict[Node, Site] = {}
        self._sites: dict[Hashable, Site] = {}
        self._made: dict[Value, int] = {}
        for node in graph.nodes:
            if node.origin.role == "forward" and any(value in self.kinds for value in node.inputs):
                self._visit(node)

    @property
    def distinct(self) -> list[Site]:
        return list(self._sites.values())

    def is_weight(self, value: Value) -> bool:
        return value in self.kinds and value not in self.fed

    def _kind(self, name: Hashable) -> int:
        return self._names.setdefault(name, len(self._names))

    def _visit(self, node: Node) -> None:
        rule = rule_for(node)
        form = (
            node.op,
            node.args[1] if node.op is ops.CONSTRAIN else node.outputs[0] in self._constrained,
            rule and repr((rule.inputs, rule.outputs, rule.periods, rule.linear, rule.given)),
            *((x.shape, x.dtype, x in self.fed, x in self.trained, self.readers[x] > 1) for x in node.inputs),
            *((x.shape, x.dtype, x in self.before_matmuls) for x in node.outputs),
        )
        kinds = tuple(self.kinds.get(value) for value in node.inputs)
        weights = tuple(self.kinds[value] for value in node.inputs if self.is_weight(value))
        latest = max((x for x in node.inputs if x in self.kinds), key=lambda x: self._made.get(x, -1))
        made = self._kind((form, weights or self.kinds[latest]))
        site = self.sites[node] = self._sites.setdefault((made, kinds), Site(node, node, rule, form))
        site.last, site.count = node, site.count + 1
        for index, value in enumerate(node.outputs):
            self.kinds[value], self._made[value] = self._kind((made, index)), len(self.sites)
        if node.outputs[0] not in self.fed and not self.layered.isdisjoint(node.inputs):
            self.layered.update(node.outputs)


def _roles(leaves: list[Argument]) -> list[str]:
    """Each path without its layers' numbers. An entry of a list is no layer if it has one matrix: it may be q, or o."""
    matrices = Counter(x.path[: index.end()] for x in leaves if len(x.used.shape) > 1 for index in indices_in(x.path))
    return [pattern_of(x.path, [i for i in indices_in(x.path) if matrices[x.path[: i.end()]] > 1]) for x in leaves]
