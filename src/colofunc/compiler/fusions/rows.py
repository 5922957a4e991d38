"""Follows the dim of the classes through ops that only select and rearrange rows of logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from colofunc.core import compat
from colofunc.core.layout import Layout, Placement
from colofunc.graph import ops
from colofunc.graph.evaluate import interpret
from colofunc.graph.ir import Graph, Node, Value

_COPIES = (ops.CAST, ops.DENSE, torch.ops.aten.clone.default)


class Step(NamedTuple):
    node: Node
    dim: int  # of the classes, in its result


def source_of(node: Node) -> Value:
    return node.inputs[node.op is ops.WRITE_SLICE]


def carried(node: Node, dim: int, *, back: bool) -> int | None:
    """Where the node puts that dim of its source or, going `back`, takes it from. None if it does anything else."""
    if node.op in _COPIES:
        return dim if node.inputs[0].dtype.is_floating_point and node.outputs[0].dtype.is_floating_point else None
    if node.op is ops.PERMUTE:
        return node.args[1][dim] if back else node.args[1].index(dim)
    if node.op is ops.RESHAPE:
        have, want = (x.shape for x in (node.inputs[0], node.outputs[0])[:: -1 if back else 1])
        stride = math.prod(have[dim + 1 :])
        return next(
            (at for at in range(len(want)) if (want[at], math.prod(want[at + 1 :])) == (have[dim], stride)), None
        )
    zeros = node.op is ops.WRITE_SLICE and (base := node.args[0].made_by(ops.FULL)) and base.args[1] == 0
    return dim if (node.op is ops.SLICE or zeros) and node.args[-4] != dim else None


def above(value: Value, dim: int) -> tuple[Value, int, list[Step]]:
    """The value whose rows this one has, the dim of its classes, and the steps from there to here."""
    steps: list[Step] = []
    while value.node and (before := carried(value.node, dim, back=True)) is not None:
        steps.insert(0, Step(value.node, dim))
        value, dim = source_of(value.node), before
    return value, dim, steps


def repeated(steps: Sequence[Step], x: Value, width: int, placement: Placement = None) -> tuple[Value, list[Node]]:
    """The steps applied to rows of another width, which are whole. `placement` is for the axes that split classes."""
    nodes: list[Node] = []
    for node, dim in steps:
        if node.op in _COPIES:
            continue
        old = node.outputs[0]
        shape = (*old.shape[:dim], width, *old.shape[dim + 1 :])
        layout = Layout.of({**dict(old.layout.items), **dict.fromkeys(old.layout.splits(dim), placement)})
        args = (x, shape) if node.op is ops.RESHAPE else (x, *node.args[1:])
        if node.op is ops.WRITE_SLICE:
            base, zeros = node.args[0].node, Value(shape, x.dtype, layout)
            nodes.append(
                Node(ops.FULL, (shape, 0), base.kwargs | {"dtype": x.dtype}, zeros, base.origin, None, base.local)
            )
            args = (zeros, x, *node.args[2:])
        nodes.append(Node(node.op, args, {}, x := Value(shape, x.dtype, layout), node.origin, node.stage, node.local))
    return x, nodes


def numbers(steps: Sequence[Step], count: int) -> torch.Tensor:
    """For each row after the steps, which of `count` rows it was at first, counted from 1. A row of zeros has 0."""
    end, nodes = repeated(steps, start := Value((count, 1), torch.int64), 1)
    with compat.outside_trace():
        cpu = torch.device("cpu")
        return interpret(Graph([start], {}, nodes, [end]), [torch.arange(1, count + 1, device=cpu)[:, None]], cpu)[0]
