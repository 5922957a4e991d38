"""Attention, which has two more ways to run than its dims show: as a ring, and with its heads for its sequence."""

import functools
from collections.abc import Hashable, Sequence

from colofunc.core.layout import REPLICATED, Layout, Placement, Sizes, Split
from colofunc.graph.attention import ATTENTION, ATTENTION_BACKWARD
from colofunc.graph.ir import Node, Value
from colofunc.graph.sparse_attention import ANY_ATTENTION, SPARSE_ATTENTION, SPARSE_ATTENTION_BACKWARD
from colofunc.partition.rule import Call, Part, Piece, Rule, broadcast, rule_of


def heads(q: Value, k: Value) -> tuple[list[Hashable], list[Hashable]]:
    """The labels of queries and of keys, which may have one head for a group of query heads."""
    return ["b", "h", None, None], ["b", Part("h", q.shape[1] // k.shape[1]), None, None]


def has_no_ring(node: Node) -> bool:
    """A pattern speaks of whole sequences, so sparse attention trades a split sequence for heads."""
    return node.op is SPARSE_ATTENTION or node.op is SPARSE_ATTENTION_BACKWARD


def _numbered_heads(node: Node, piece: Piece) -> Call | None:
    """A head's layout follows from its number among all ranks' heads."""
    own = piece.positions(node.args[-6], 1)
    return None if own is None else (functools.partial(node.op.kernel, heads=tuple(own.tolist())), node.args)


@rule_of("colofunc::attention colofunc::attention_backward")
@rule_of("colofunc::sparse_attention colofunc::sparse_attention_backward")
def _attention(node: Node) -> Rule:
    q, k, _, mask, causal, _ = node.args[-6:]
    queries, keys = heads(q, k)
    queries[2] = None if causal or has_no_ring(node) else "t"
    local = _numbered_heads if has_no_ring(node) else None
    inputs = [queries, keys, keys, *([broadcast(mask, q.shape, queries)] if mask else [])]
    if "dropout" in node.kwargs:  # its key, and the index of each batch entry, head, query and key
        inputs += [[], *([label] for label in queries)]
    if node.op in ANY_ATTENTION:
        return Rule(inputs, [queries, queries[:3]], local=local)
    return Rule([queries, queries, queries[:3], *inputs], [queries, keys, keys], local=local)


def _first(node: Node) -> int:
    """The index of the queries among the inputs."""
    return 0 if node.op in ANY_ATTENTION else 3


def splits_sequence(node: Node, found: Sequence[Placement]) -> bool:
    """Whether these placements of the inputs on one axis leave a query without some of its keys."""
    if node.op is not ATTENTION and node.op is not ATTENTION_BACKWARD and not has_no_ring(node):
        return False
    q, k = (p.dim if isinstance(p, Split) else None for p in found[_first(node) :][:2])
    return {q, k} <= {2, None} and (k == 2 or (q == 2 and (node.args[-2] or has_no_ring(node))))


def by_position(value: Value, axis: str, sizes: Sizes) -> Placement:
    return REPLICATED.divided(value.shape, 2, axis, sizes)[axis] if len(value.shape) > 2 else None


def as_ring(node: Node, axis: str, sizes: Sizes) -> list[Placement] | None:
    """Everything stays split by position, but for the mask's columns. `compiler.ring` does the rest."""
    q, k, _, _, causal, _ = node.args[-6:]
    if min(q.shape[2], k.shape[2]) < 2 or (causal and q.shape[2] != k.shape[2]):
        return None
    return [by_position(value, axis, sizes) for value in (*node.inputs, *node.outputs)]


def by_heads(node: Node, rule: Rule, axis: str, have: Sequence[Layout], sizes: Sizes) -> list[Placement] | None:
    """Ulysses: each rank takes the whole sequence of some heads, which one all-to-all each way achieves."""
    for index in (_first(node), _first(node) + 1):  # the query heads if that keeps groups whole, else the key heads
        value = node.inputs[index]
        split = have[index].divided(value.shape, 1, axis, sizes)[axis]
        factor = rule.factor(rule.inputs[index], split) if isinstance(split, Split) else None
        if factor and (placements := rule.placements(node, factor)):
            return placements
    return None
