"""The ways to split each kind of leaf that are worth a look."""

from collections import defaultdict
from collections.abc import Iterator

from colofunc.core.layout import REPLICATED, Placement, Split
from colofunc.graph.ir import Value
from colofunc.graph.sparse_attention import ANY_ATTENTION
from colofunc.planner.tensor.line import Line
from colofunc.planner.tensor.repeats import Repeats, Site


def candidates(repeats: Repeats, line: Line) -> dict[int, list[Placement]]:
    """Each dim of a matrix, and whatever goes with such a split elsewhere, by the rules of the ops between.

    So a bias is offered the split of its matrix, and a fused q, k and v the split in three parts that leads to the rows
    of the output's matrix. The first candidate is to leave the leaf whole.
    """
    leaves = {repeats.kinds[leaf.used]: leaf.used for leaf in repeats.leaves}
    uses: dict[int, list[tuple[Site, int]]] = defaultdict(list)
    for site in repeats.distinct:
        for slot, value in enumerate((*site.node.inputs, *site.node.outputs)):
            if site.rule and value in repeats.kinds:
                uses[repeats.kinds[value]].append((site, slot))

    stack = [(kind, split) for kind, value in leaves.items() if len(value.shape) > 1 for split in _plain(value, line)]
    stack += [(repeats.kinds[q], split) for q, split in _within_groups(repeats, line) if q in repeats.kinds]
    reached = set(stack)
    while stack:
        kind, split = stack.pop()
        for site, slot in uses[kind]:
            assert site.rule
            operands = site.rule.operands(site.node)
            factor = site.rule.factor(operands[slot][1], split)
            for (value, _), found in zip(operands, (factor and site.rule.placements(site.node, factor)) or ()):
                if isinstance(found, Split) and value in repeats.kinds and (repeats.kinds[value], found) not in reached:
                    stack.append((repeats.kinds[value], found))
                    reached.add(stack[-1])

    offered: dict[int, list[Placement]] = {kind: [None] for kind in leaves}
    for kind, split in sorted(reached, key=lambda item: (item[0], item[1].dim, -item[1].size * item[1].inner, item[1])):
        if kind in leaves and _can_be_written(split, line):
            offered[kind].append(split)
    return offered


def _plain(value: Value, line: Line) -> Iterator[Split]:
    for dim in range(len(value.shape)):
        if isinstance(split := REPLICATED.divided(value.shape, dim, line.axis, line.space.sizes)[line.axis], Split):
            yield split


def _within_groups(repeats: Repeats, line: Line) -> Iterator[tuple[Value, Split]]:
    """If the ranks do not divide the key heads, each can take some of the queries of every key head."""
    for site in repeats.distinct:
        if site.node.op in ANY_ATTENTION:
            q, k = site.node.inputs[:2]
            group = q.shape[1] // k.shape[1]
            if k.shape[1] % line.size and group % line.size == 0:
                yield q, Split(1, line.size, group // line.size)


def _can_be_written(split: Split, line: Line) -> bool:
    """A `P` splits a dim, or each of its equal parts, evenly or else element by element."""
    return split.size == line.size or (split.inner == 1 and split.size % line.size != 0)
