"""Chooses how one node runs, an axis at a time, from the layouts that its inputs have."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout, Partial, Placement, Split, Varying, holders, owned
from colofunc.graph import ops
from colofunc.graph.ir import Node, Value
from colofunc.partition.route import Space
from colofunc.partition.rule import Rule
from colofunc.partition.rules import attention

_ANCHORED = 1000  # how much dearer it is to move the operand that the user laid out on an axis


@dataclass
class Chooser:
    """What a choice must know of the rest of the graph. `note` adds each node, once its layouts are settled."""

    space: Space
    attention: str | None
    readers: Counter[Value]
    fed: set[Value]  # computed from the batch
    batch_axes: set[str]
    terms: set[Value]  # of the sums in which autograd adds up a value's gradients
    widening: set[Node]  # that lead a weight's gradient to its cast
    stages: dict[Value, int] = field(default_factory=dict)  # in which each value is made
    _moved: dict[tuple[int, Value], set[str]] = field(default_factory=dict)  # the axes on which forward ops moved each

    def note(
        self, node: Node, inputs: list[Value], have: list[Layout], layouts: list[Layout], stage: int | None
    ) -> None:
        if node.origin.role == "forward" and len(inputs) > 1:
            for value, before, after in zip(inputs, have, layouts):
                moved = {axis for axis in before.splits() if before[axis] != after[axis]}
                self._moved[node.origin.step, _rearranged(value)] = moved
        earlier = [self.stages[value] for value in inputs if value in self.stages]
        if earlier or stage is not None:
            self.stages.update(dict.fromkeys(node.outputs, min(earlier) if stage is None else stage))
        if not self.fed.isdisjoint(inputs):
            self.fed.update(node.outputs)

    def choose(
        self, node: Node, inputs: list[Value], rule: Rule | None, have: list[Layout], owner: Layout
    ) -> tuple[list[Layout], bool]:
        """The layouts of the operands, and whether a split input had to be gathered.

        `inputs` stand for the node's own, and lie as `have` says. `owner` is the layout of its stage.
        """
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
                        self._pending(node, inputs, rule, axis, have)
                        or self._sequence(node, rule, axis, have, layouts)
                        or self._split(node, inputs, rule, axis, found, layouts)
                    )
                placements = placements or self._at_owners(node, axis, found)
                gathered |= placements is None and any(isinstance(p, Split) for p in found)
            if placements:
                layouts = [layout.set(axis, placement) for layout, placement in zip(layouts, placements)]
        return layouts, gathered

    def _pending(
        self, node: Node, inputs: list[Value], rule: Rule, axis: str, have: list[Layout]
    ) -> list[Placement] | None:
        """Leaves a sum pending through a linear op, or starts one where the terms have different owners."""
        found, size = [layout[axis] for layout in have], self.space.sizes[axis]
        if any(isinstance(p, Split) for p in found):
            return None
        for group in rule.linear:
            terms = [found[index] for index in group]
            pending = [index for index in group if isinstance(found[index], Partial) and found[index].op == "sum"]  # type: ignore[union-attr]
            if len(pending) < sum(isinstance(p, Partial) for p in terms):
                continue
            if any(self.readers[node.inputs[index]] > 1 for index in pending):
                continue  # reduced once for all its readers
            if len(group) < len(found) and any(getattr(p, "ranks", None) for p in found):
                continue
            if axis in self.space.time:
                # Accumulating at once is cheapest, unless a gradient must first reach its reduce-scatter, or its cast.
                stages = {self.stages.get(value) for value in inputs}
                wanted = self.space.scattered_early and node.origin.role == "backward" and len(stages) == 1
                possible = bool(wanted or (node in self.widening and len(stages) == 1)) and len(pending) == len(found)
            elif pending:
                possible = None not in terms or all(node.inputs[index].numel == 1 for index in group)
                # A whole gradient among pending ones must not make each be reduced.
                possible |= node.outputs[0] in self.terms and self.readers[node.outputs[0]] == 1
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
        if self.attention != "ulysses" and not attention.has_no_ring(node):
            ringed = any(layout.splits(2) for layout in layouts)
            return None if ringed else attention.as_ring(node, axis, self.space.sizes)
        if (placements := attention.by_heads(node, rule, axis, have, self.space.sizes)) is None:
            if self.attention != "ulysses":
                return None
            raise Error(
                f"shard(): the attention at {node.origin.source} has no heads left to split over {axis!r}. Use 'ring'."
            )
        return placements if fit(placements, layouts) else None

    def _split(
        self, node: Node, inputs: list[Value], rule: Rule, axis: str, found: list[Placement], layouts: list[Layout]
    ) -> list[Placement] | None:
        """Runs the op on a factor that some input has split: the one that moves the least."""
        factors = {rule.factor(dims, p): None for dims, p in zip(rule.inputs, found) if isinstance(p, Split)}
        options = [rule.placements(node, factor) for factor in factors if factor]
        options = [option for option in options if option and fit(option, layouts)]

        def moved(option: Any) -> float:
            total = sum(
                2.0 * value.bytes for value, p in zip(node.outputs, option[len(found) :]) if isinstance(p, Partial)
            )
            for value, have, want in zip(inputs, found, option):
                if have != want and isinstance(have, Split):
                    total += value.bytes * self._inertia(node, value, axis) / (self.space.sizes[axis] if want else 1)
            return total

        return min(options, key=moved) if len(options) > 1 else next(iter(options), None)

    def _inertia(self, node: Node, value: Value, axis: str) -> float:
        """How dear it is to move an operand. On a batch axis activations stay, and on any other the weights do.

        A backward node moves what its forward node moved, so that the two mirror each other.
        """
        if node.origin.role == "backward":
            moved = self._moved.get((node.origin.step, _rearranged(value)))
            return 1 if moved is None else 0 if axis in moved else _ANCHORED
        return _ANCHORED if (value in self.fed) == (axis in self.batch_axes) else 1

    def _at_owners(self, node: Node, axis: str, found: list[Placement]) -> list[Placement] | None:
        """Runs the op where all its inputs are, or else where the largest is."""
        size = self.space.sizes[axis]
        if not any(getattr(p, "ranks", None) for p in found):
            return None
        ranks = set.intersection(*(set(holders(p, size)) for p in found))
        held = [(value.bytes, holders(p, size)) for value, p in zip(node.inputs, found) if getattr(p, "ranks", None)]
        return [owned(ranks or max(held)[1], size)] * (len(found) + len(node.outputs))


def _rearranged(value: Value) -> Value:
    """The value of which this is a reshape or a transpose."""
    while value.node is not None and value.node.op in (ops.RESHAPE, ops.PERMUTE):
        value = value.node.inputs[0]
    return value


def fit(placements: Sequence[Placement], layouts: Sequence[Layout]) -> bool:
    """Whether each operand can take its placement beside those that other axes gave it."""
    return all(
        layout.admits(p)
        if isinstance(p, Split)
        else all(getattr(other, "op", p.op) == p.op for _, other in layout.items)
        for p, layout in zip(placements, layouts)
        if isinstance(p, Split | Partial)
    )
