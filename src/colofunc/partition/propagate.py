"""Chooses, for each node and axis, the factor on which it runs split.

One pass forward follows the layouts of the inputs. One pass backward then splits the replicated nodes whose
readers all want a piece, so that no rank makes a whole tensor only to slice it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout, Partial, Placement, Split, Varying, holders, owned
from colofunc.core.spec import axes_of, layout_of
from colofunc.graph import decompose, ops
from colofunc.graph.ir import Graph, Node, Value, name_of, named_arguments, replace_values
from colofunc.graph.trace import Tracer
from colofunc.partition.pending import linear_inputs, never_reduced, until_widened
from colofunc.partition.route import Space
from colofunc.partition.rule import Rule, dims_of
from colofunc.partition.rules import attention, has_rule, rule_for

_ANCHORED = 1000  # how much dearer it is to move the operand that the user laid out on an axis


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
        self._readers = Counter(value for node in problem.graph.nodes for value in node.inputs)
        self._readers.update(problem.graph.outputs)
        self._moved: dict[tuple[int, Value], set[str]] = {}  # the axes on which each forward op moved an operand
        # Autograd adds a value's gradients one by one. A whole one among pending ones must not make each be reduced.
        sums = [node for node in problem.graph.nodes if node.origin.role == "backward" and name_of(node.op) == "add"]
        self._terms = {value for node in sums for value in node.inputs}
        self._stages: dict[Value, int] = {}  # in which each value is made
        self._late: dict[Value, set[str]] = defaultdict(set)  # the microbatch axes whose last index it waits for
        backward = [value for node in problem.graph.nodes if node.origin.role == "backward" for value in node.outputs]
        self._trained = set(problem.graph.pruned(backward).nodes)  # what gradients need
        self._fed = set(problem.batch)
        self._batch_axes = {axis for value in problem.batch for axis in problem.fixed[value]}
        self._widening = until_widened(problem.graph, problem.batch)
        self._unreduced = self._widening | never_reduced(problem.graph, problem.fixed)
        for node in problem.graph.nodes:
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
            layouts, gathered = self._choose(node, rule, have, owner)
            if node not in self._trained and any(x[axis] for axis in self._waits(inputs, layouts) for x in layouts):
                # It mixes rows with a statistic of them all. No gradient waits for it, so it can run once, at the end.
                layouts, gathered = self._choose(node, rule, [*map(self._joined, have)], owner)
            if gathered and rule and rule.expand:
                return self._expand(node, rule.expand, stage)
            if gathered and rule is None:
                self.fallbacks.append(node)
        self.choices.append(Choice(node, None if fixed else rule, layouts, stage))
        if node.origin.role == "forward" and len(inputs) > 1:
            for value, before, after in zip(inputs, have, layouts):
                self._moved[node.origin.step, _viewed(value)] = {a for a in before.splits() if before[a] != after[a]}
        earlier = [self._stages[value] for value in inputs if value in self._stages]
        if earlier or stage is not None:
            self._stages.update(dict.fromkeys(node.outputs, min(earlier) if stage is None else stage))
        self.layouts.update(zip(node.outputs, layouts[len(inputs) :]))
        self._late.update(dict.fromkeys(node.outputs, self._waits(inputs, layouts)))
        if not self._fed.isdisjoint(inputs):
            self._fed.update(node.outputs)
        if self.problem.attention == "ulysses" or attention.has_no_ring(node):
            self._trade_back(have)

    def _waits(self, inputs: list[Value], layouts: list[Layout]) -> set[str]:
        """The microbatch axes whose last index a node must wait for, if it reads its inputs in these layouts."""
        return {
            axis
            for axis in self.space.time
            for value, read in zip(inputs, layouts)
            if axis in self._late[value] or (value in self._stages and self.layouts[value][axis] and not read[axis])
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
            self.choices.append(
                Choice(
                    Node(ops.PLACE, (made,), {}, Value(made.shape, made.dtype), node.origin),
                    None,
                    [layout] * 2,
                    choice.stage,
                )
            )
            self.stand_ins[value] = placed = self.choices[-1].node.outputs[0]
            self.layouts[placed], self._readers[placed] = layout, self._readers[value]
            self._fed.add(placed)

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

    def _choose(self, node: Node, rule: Rule | None, have: list[Layout], owner: Layout) -> tuple[list[Layout], bool]:
        """The layouts of the operands, and whether a split input had to be gathered."""
        layouts, gathered = [REPLICATED] * (len(have) + len(node.outputs)), False
        given = rule.given if rule else {}
        if rule and rule.like is not None:
            layouts = [have[rule.like]] * len(layouts)

        def turn(axis: str) -> tuple[Any, ...]:
            """Axes with no choice go first, a nested split after the outer one, and microbatches before the mesh."""
            depth = max((len(getattr(layout[axis], "within", ())) for layout in have), default=0)
            return axis not in given, depth, axis not in self.space.time, axis

        for axis in sorted({*given, *owner, *(axis for layout in have for axis in layout)}, key=turn):
            found = [layout[axis] for layout in have]
            placements: Sequence[Placement] | None
            if axis in given:
                placements = given[axis]
            elif rule and rule.like is not None:
                continue
            elif owner[axis]:
                placements = [owner[axis]] * len(layouts)
            elif Varying() in found:
                placements = [p if p == Varying() else None for p in found] + [Varying()] * len(node.outputs)
            else:
                placements = None
                if rule:
                    placements = (
                        self._pending(node, rule, axis, have)
                        or self._sequence(node, rule, axis, have, layouts)
                        or self._split(node, rule, axis, found, layouts)
                    )
                placements = placements or self._at_owners(node, axis, found)
                gathered |= placements is None and any(isinstance(p, Split) for p in found)
            if placements:
                layouts = [layout.set(axis, placement) for layout, placement in zip(layouts, placements)]
        return layouts, gathered

    def _pending(self, node: Node, rule: Rule, axis: str, have: list[Layout]) -> list[Placement] | None:
        """Leaves a sum pending through a linear op, or starts one where the terms have different owners."""
        found, size = [layout[axis] for layout in have], self.space.sizes[axis]
        if any(isinstance(p, Split) for p in found):
            return None
        for group in rule.linear:
            terms = [found[index] for index in group]
            pending = [index for index in group if isinstance(found[index], Partial) and found[index].op == "sum"]  # type: ignore[union-attr]
            if len(pending) < sum(isinstance(p, Partial) for p in terms):
                continue
            if any(self._readers[node.inputs[index]] > 1 for index in pending):
                continue  # reduced once for all its readers
            if len(group) < len(found) and any(getattr(p, "ranks", None) for p in found):
                continue
            if axis in self.space.time:
                # Accumulating at once is cheapest, unless a gradient must first reach its reduce-scatter, or its cast.
                stages = {self._stages.get(value) for value in self.inputs(node)}
                wanted = self.space.scattered_early and node.origin.role == "backward" and len(stages) == 1
                possible = bool(wanted or (node in self._widening and len(stages) == 1)) and len(pending) == len(found)
            elif pending:
                possible = None not in terms or all(node.inputs[index].numel == 1 for index in group)
                possible |= node.outputs[0] in self._terms and self._readers[node.outputs[0]] == 1
            else:
                possible = not set.intersection(*(set(holders(p, size)) for p in terms))
            if possible:
                union = owned((rank for p in terms for rank in holders(p, size)), size)
                total = Partial("sum", union.ranks if union else None)
                return [*(total if index in group else None for index in range(len(found))), total]
        return None

    def _sequence(
        self, node: Node, rule: Rule, axis: str, have: list[Layout], layouts: list[Layout]
    ) -> list[Placement] | None:
        """Attention on a split sequence."""
        if axis in self.space.time or not attention.splits_sequence(node, [layout[axis] for layout in have]):
            return None
        if self.problem.attention != "ulysses" and not attention.has_no_ring(node):
            ringed = any(layout.splits(2) for layout in layouts)
            return None if ringed else attention.as_ring(node, axis, self.space.sizes)
        if (placements := attention.by_heads(node, rule, axis, have, self.space.sizes)) is None:
            if self.problem.attention != "ulysses":
                return None
            raise Error(
                f"shard(): the attention at {node.origin.source} has no heads left to split over {axis!r}. Use 'ring'."
            )
        return placements if _fit(placements, layouts) else None

    def _split(
        self, node: Node, rule: Rule, axis: str, found: list[Placement], layouts: list[Layout]
    ) -> list[Placement] | None:
        """Runs the op on a factor that some input has split: the one that moves the least."""
        factors = {rule.factor(dims, p): None for dims, p in zip(rule.inputs, found) if isinstance(p, Split)}
        options = [rule.placements(node, factor) for factor in factors if factor]
        options = [option for option in options if option and _fit(option, layouts)]

        def moved(option: Any) -> float:
            total = sum(
                2.0 * value.bytes for value, p in zip(node.outputs, option[len(found) :]) if isinstance(p, Partial)
            )
            for value, have, want in zip(self.inputs(node), found, option):
                if have != want and isinstance(have, Split):
                    total += value.bytes * self._inertia(node, value, axis) / (self.space.sizes[axis] if want else 1)
            return total

        return min(options, key=moved) if len(options) > 1 else next(iter(options), None)

    def _inertia(self, node: Node, value: Value, axis: str) -> float:
        """How dear it is to move an operand. On a batch axis activations stay, and on any other the weights do.

        A backward node moves what its forward node moved, so that the two mirror each other.
        """
        if node.origin.role == "backward":
            moved = self._moved.get((node.origin.step, _viewed(value)))
            return 1 if moved is None else 0 if axis in moved else _ANCHORED
        return _ANCHORED if (value in self._fed) == (axis in self._batch_axes) else 1

    def _at_owners(self, node: Node, axis: str, found: list[Placement]) -> list[Placement] | None:
        """Runs the op where all its inputs are, or else where the largest is."""
        size = self.space.sizes[axis]
        if not any(getattr(p, "ranks", None) for p in found):
            return None
        ranks = set.intersection(*(set(holders(p, size)) for p in found))
        held = [(value.bytes, holders(p, size)) for value, p in zip(node.inputs, found) if getattr(p, "ranks", None)]
        return [owned(ranks or max(held)[1], size)] * (len(found) + len(node.outputs))

    def _expand(self, node: Node, definition: Callable[..., Any], stage: int | None) -> None:
        tracer = Tracer(Graph(), torch.device("cpu"), decompose.rewriter(has_rule))
        with tracer.tracing("forward"), torch.no_grad():
            named = named_arguments(node.op, node.args, node.kwargs)
            found = definition(**{name: replace_values(item, tracer.tensor) for name, item in named.items()})
            results = node.result if isinstance(node.result, tuple) else (node.result,)
            for value, tensor in zip(results, found if isinstance(found, tuple) else (found,)):
                if value is not None:
                    self.stand_ins[value] = tracer.value(tensor.reshape(value.shape).to(value.dtype))
                    self._readers[self.stand_ins[value]] += self._readers[value]
        nodes = tracer.graph.pruned([self.stand_ins[value] for value in node.outputs]).nodes
        self._readers.update(value for inner in nodes for value in inner.inputs)
        if node in self._trained:
            self._trained.update(nodes)
        for inner in nodes:
            inner.origin = node.origin
            self._visit(inner, stage if not self._fed.isdisjoint(self.inputs(inner)) else None)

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
                    if option and _fit(option, choice.layouts) and all(option[i] == want[axis] for i, want in asked):
                        choice.layouts = [layout.set(axis, p) for layout, p in zip(choice.layouts, option)]
            for value, layout in zip(self.inputs(node), choice.layouts):
                wanted[value].append(layout)


def _viewed(value: Value) -> Value:
    while value.node is not None and value.node.op in (ops.RESHAPE, ops.PERMUTE):
        value = value.node.inputs[0]
    return value


def _fit(placements: Sequence[Placement], layouts: Sequence[Layout]) -> bool:
    """Whether each operand can take its placement beside those that other axes gave it."""
    return all(
        layout.admits(p)
        if isinstance(p, Split)
        else all(getattr(other, "op", p.op) == p.op for _, other in layout.items)
        for p, layout in zip(placements, layouts)
        if isinstance(p, Split | Partial)
    )


def describe_fallbacks(nodes: Sequence[Node]) -> list[str]:
    return sorted({f"{name_of(node.op)} at {node.origin.source}" for node in nodes})
