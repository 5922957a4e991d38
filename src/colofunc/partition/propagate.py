"""Gives every node of a graph the layouts in which it runs.

One pass forward follows the layouts of the inputs. One pass backward then splits the replicated nodes whose
readers all want a piece, so that no rank makes a whole tensor only to slice it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from colofunc.core.arguments import listed
from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout, Split, Varying
from colofunc.core.spec import axes_of, layout_of
from colofunc.graph import decompose, ops
from colofunc.graph.ir import Graph, Node, Value, name_of, named_arguments, replace_values
from colofunc.graph.trace import Tracer
from colofunc.partition.choose import Chooser, fit
from colofunc.partition.pending import linear_inputs, never_reduced, until_widened
from colofunc.partition.route import Space
from colofunc.partition.rule import Rule, dims_of
from colofunc.partition.rules import attention, has_rule, rule_for


@dataclass
class Problem:
    graph: Graph
    space: Space
    fixed: dict[Value, Layout]  # of the graph's inputs, and of the results of PLACE nodes
    batch: set[Value] = field(default_factory=set)
    stages: dict[Node, int] = field(default_factory=dict)
    owners: Sequence[Layout] = ()  # of each stage
    attention: str | None = None


@dataclass
class Choice:
    """A node, with the layouts of its inputs and then of its outputs."""

    node: Node
    rule: Rule | None
    layouts: list[Layout]
    stage: int | None


class Propagation:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.space = problem, problem.space
        self.layouts = defaultdict(lambda: REPLICATED, problem.fixed)
        self.choices: list[Choice] = []
        self.fallbacks: list[Node] = []
        self.stand_ins: dict[Value, Value] = {}  # for the results of nodes that were expanded
        self._late: dict[Value, set[str]] = defaultdict(set)  # the microbatch axes whose last index it waits for
        graph, widening = problem.graph, until_widened(problem.graph, problem.batch)
        backward = [node for node in graph.nodes if node.origin.role == "backward"]
        self._trained = set(graph.pruned([x for node in backward for x in node.outputs]).nodes)  # what gradients need
        self._unreduced = widening | never_reduced(graph, problem.fixed)
        self._chooser = Chooser(
            self.space,
            problem.attention,
            readers=Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs]),
            fed=set(problem.batch),
            batch_axes={axis for value in problem.batch for axis in problem.fixed[value]},
            terms={value for node in backward if name_of(node.op) == "add" for value in node.inputs},
            widening=widening,
        )
        for node in graph.nodes:
            self._visit(node, problem.stages.get(node))
        self._sink_splits()

    def inputs(self, node: Node) -> list[Value]:
        return [self.final(value) for value in node.inputs]

    def final(self, value: Value) -> Value:
        while value in self.stand_ins:
            value = self.stand_ins[value]
        return value

    def _visit(self, node: Node, stage: int | None) -> None:
        rule, inputs = rule_for(node), self.inputs(node)
        have = [self.layouts[value] for value in inputs]
        if node.op is ops.CONSTRAIN:
            rule = self._constraint(node, have[0])
        elif rule and node in self._unreduced:
            rule = replace(rule, linear=rule.linear or linear_inputs(node))
        if fixed := node.op is ops.DEAL or (node.op is ops.PLACE and node.outputs[0] in self.problem.fixed):
            layouts = [self._dealt(node, have[0]) if node.op is ops.DEAL else self.problem.fixed[node.outputs[0]]] * 2
        else:
            owner = REPLICATED if stage is None else self.problem.owners[stage]
            layouts, gathered = self._chooser.choose(node, inputs, rule, have, owner)
            if node not in self._trained and any(x[axis] for axis in self._waits(inputs, layouts) for x in layouts):
                # It mixes rows with a statistic of them all. No gradient waits for it, so it can run once, at the end.
                layouts, gathered = self._chooser.choose(node, inputs, rule, [*map(self._joined, have)], owner)
            if gathered and rule and rule.expand:
                return self._expand(node, rule.expand, stage)
            if gathered and rule is None:
                self.fallbacks.append(node)
        self.choices.append(Choice(node, None if fixed else rule, layouts, stage))
        self._chooser.note(node, inputs, have, layouts, stage)
        self.layouts.update(zip(node.outputs, layouts[len(inputs) :]))
        self._late.update(dict.fromkeys(node.outputs, self._waits(inputs, layouts)))
        if self.problem.attention == "ulysses" or attention.has_no_ring(node):
            self._trade_back(have)

    def _waits(self, inputs: list[Value], layouts: list[Layout]) -> set[str]:
        """The microbatch axes whose last index a node must wait for, if it reads its inputs in these layouts."""
        staged = self._chooser.stages
        return {
            axis
            for axis in self.space.time
            for value, read in zip(inputs, layouts)
            if axis in self._late[value] or (value in staged and self.layouts[value][axis] and not read[axis])
        }

    def _joined(self, layout: Layout) -> Layout:
        for axis in self.space.time:
            layout = layout if layout[axis] == Varying() else layout.without(axis)
        return layout

    def _trade_back(self, have: list[Layout]) -> None:
        """If the last node was attention that traded positions for heads, its results return to positions."""
        choice = self.choices[-1]
        node, sizes = choice.node, self.space.sizes
        axes = [axis for axis in sizes if attention.splits_sequence(node, [layout[axis] for layout in have])]
        if not axes:
            return
        choice.node = inner = node.rewired(node.inputs)
        for value, made in zip(node.outputs, inner.outputs):
            layout = self.layouts[made] = self.layouts[value]
            for axis in axes:
                back, rest = attention.by_position(value, axis, sizes), layout.without(axis)
                layout = rest.set(axis, back) if isinstance(back, Split) and rest.admits(back) else layout
            self.stand_ins[value] = placed = Value(made.shape, made.dtype)
            placing = Node(ops.PLACE, (made,), {}, placed, node.origin)
            self.choices.append(Choice(placing, None, [layout] * 2, choice.stage))
            self.layouts[placed], self._chooser.readers[placed] = layout, self._chooser.readers[value]
            self._chooser.fed.add(placed)

    def _constraint(self, node: Node, have: Layout) -> Rule:
        """Fixes the mesh's axes, but for those of stages and of a `shard_map` that the value is in.

        Microbatches keep their rows. So does an axis of whose uneven shares they are cut.
        """
        time = {axis: split for axis, split in have.splits().items() if axis in self.space.time}
        kept = {outer: have[outer] for split in time.values() for outer in split.within} | time
        axes = {axis: dim for axis, dim in axes_of(node.args[1]).items() if axis not in kept}
        asked = layout_of(axes, node.outputs[0].shape, self.space.sizes, around=Layout.of(kept))
        free = {*self.space.time, *(axis for owner in self.problem.owners for axis in owner)}
        free.update(axis for axis in have if have[axis] == Varying())
        if taken := sorted(free.intersection(asked)):
            raise Error(
                f"constrain() at {node.origin.source}: {taken[0]!r} is taken by a pipeline or a shard_map here."
            )
        dims = dims_of(node.outputs[0])
        given = {axis: asked[axis] for axis in self.space.sizes if axis not in free} | kept
        return Rule([dims], [dims], given={axis: [placement] * 2 for axis, placement in given.items()})

    def _dealt(self, node: Node, have: Layout) -> Layout:
        (x, axis, dims), sizes = node.args, self.space.sizes
        rest = have.without(axis)
        options = [rest.divided(x.shape, dim, axis, sizes) for dim in dims if axis in sizes]
        return min(options, key=lambda option: math.prod(option.local_shape(x.shape, sizes, {})), default=rest)

    def _expand(self, node: Node, definition: Callable[..., Any], stage: int | None) -> None:
        tracer = Tracer(Graph(), torch.device("cpu"), decompose.rewriter(has_rule))
        readers, fed = self._chooser.readers, self._chooser.fed
        with tracer.tracing("forward"), torch.no_grad():
            named = named_arguments(node.op, node.args, node.kwargs)
            found = definition(**{name: replace_values(item, tracer.tensor) for name, item in named.items()})
            for value, tensor in zip(node.results, listed(found)):
                if value is not None:
                    self.stand_ins[value] = tracer.value(tensor.reshape(value.shape).to(value.dtype))
                    readers[self.stand_ins[value]] += readers[value]
        nodes = tracer.graph.pruned([self.stand_ins[value] for value in node.outputs]).nodes
        readers.update(value for inner in nodes for value in inner.inputs)
        if node in self._trained:
            self._trained.update(nodes)
        for inner in nodes:
            inner.origin = node.origin
            self._visit(inner, stage if not fed.isdisjoint(self.inputs(inner)) else None)

    def _sink_splits(self) -> None:
        wanted: dict[Value, list[Layout]] = defaultdict(list)
        for value in self.problem.graph.outputs:
            wanted[self.final(value)].append(REPLICATED)
        for choice in reversed(self.choices):
            node, rule = choice.node, choice.rule
            asked = [
                (index, layout) for index, out in enumerate(node.outputs, len(node.inputs)) for layout in wanted[out]
            ]
            if rule and rule.like is None and asked:
                for axis, split in asked[0][1].splits().items():
                    if axis in rule.given or any(layout[axis] for layout in choice.layouts):
                        continue
                    factor = rule.factor(rule.operands(node)[asked[0][0]][1], split)
                    option = factor and rule.placements(node, factor)
                    if option and fit(option, choice.layouts) and all(option[i] == want[axis] for i, want in asked):
                        choice.layouts = [layout.set(axis, p) for layout, p in zip(choice.layouts, option)]
            for value, layout in zip(self.inputs(node), choice.layouts):
                wanted[value].append(layout)


def describe_fallbacks(nodes: Sequence[Node]) -> list[str]:
    return sorted({f"{name_of(node.op)} at {node.origin.source}" for node in nodes})
