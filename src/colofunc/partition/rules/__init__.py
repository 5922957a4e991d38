"""The rule of each op. One without a rule is gathered and run whole."""

import torch

from colofunc.graph.ir import Node, Op, Primitive, name_of
from colofunc.partition.rule import Rule, makers
from colofunc.partition.rules import attention, elementwise, indexing, layers, reductions, shapes

__all__ = ["attention", "elementwise", "has_rule", "indexing", "layers", "reductions", "rule_for", "shapes"]


def has_rule(op: Op) -> bool:
    return name_of(op) in makers or (not isinstance(op, Primitive) and torch.Tag.pointwise in op.tags)


def rule_for(node: Node) -> Rule | None:
    return makers.get(name_of(node.op), elementwise.elementwise)(node) if has_rule(node.op) else None
