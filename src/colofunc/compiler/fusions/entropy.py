"""Cross-entropy, on whole rows or on each rank's slice of the classes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from colofunc.compiler import entropy
from colofunc.compiler.fusions import rows
from colofunc.compiler.fusions.editor import Editor, one_stage, same
from colofunc.core.layout import Layout, Partial, Placement, Varying
from colofunc.graph import ops, table
from colofunc.graph.ir import Node, Op, Primitive, Value
from colofunc.partition.route import RESHARD
from colofunc.partition.rule import Call, Piece, with_args

aten = torch.ops.aten

_COLUMNS = Primitive("columns", entropy.columns)
_STATISTICS = Primitive("cross_entropy", entropy.statistics)
_LOSSES = Primitive("row_losses", entropy.row_losses)
_GRADIENT = Primitive("cross_entropy_backward", entropy.gradient, in_place=entropy.overwrite_with_gradient)


def _through(value: Value, *path: Op) -> Node | None:
    """The last of these ops, if each makes the first argument of the one before. Casts and reductions are skipped."""
    node = None
    for op in path:
        while value.node and (
            value.node.op is ops.CAST or (value.node.op is RESHARD and value.node.args[1] == "all_reduce")
        ):
            value = value.node.args[0]
        if (node := value.made_by(op)) is None or not isinstance(value := node.args[0], Value):
            return None
    return node


def normalized(log_probs: Value, dim: int) -> Value | None:
    """The logits, if this is their log-softmax along `dim`: as one op, or in the sums that a split dim needs."""
    rank = len(log_probs.shape)
    if node := log_probs.made_by(aten._log_softmax.default):
        return node.args[0] if node.args[1] % rank == dim else None
    node = log_probs.node
    if node is None or not log_probs.layout.splits(dim):
        return None
    inner = _through(log_probs, aten.sub.Tensor)
    if inner is None or inner.kwargs or len(inner.inputs) != 2:
        return None
    logits, add = inner.args[0], inner.args[1].made_by(aten.add.Tensor)
    if add is None or add.kwargs or len(add.inputs) != 2:
        return None
    total = _through(add.args[0], aten.log.default, aten.sum.dim_IntList)
    shifted = total and _through(total.args[0], aten.exp.default, aten.sub.Tensor)
    if total is None or shifted is None or shifted.kwargs or total.args[1:] != ((dim,), True):
        return None
    return logits if shifted.args == (logits, add.args[1]) else None


def implied_pick(node: Node) -> Node:
    """The losses that a node differentiates, for a graph that gives only gradients. They are not added to it."""
    log_probs, (targets, ignore) = node.args[node.op is ops.PICK_BACKWARD], node.args[2:]
    losses = Value(targets.shape, log_probs.dtype, targets.layout)
    origin = dataclasses.replace(node.origin, role="forward")
    return Node(ops.PICK, (log_probs, targets, ignore), {}, losses, origin, node.stage)


def fuse_entropy(editor: Editor, pick: Node) -> None:
    """Keeps the logits in their own dtype and one number a row, in the place of the log-probabilities."""
    log_probs, targets, ignore = pick.args
    if not table.ours("cross_entropy", editor.device, log_probs.dtype, editor.local(log_probs)):
        return
    others = [node for node in editor.readers[log_probs] if node is not pick]
    if (logits := normalized(log_probs, 1)) is None or len(others) > 1 or None in others:
        return
    back = others[0] if others else None
    if back and not (back.op is ops.LOGIT_GRADIENT and same(back.args[2], targets) and back.args[3] == ignore):
        return
    if not one_stage(filter(None, [pick, back, log_probs.node])) or (back and back.origin.role != "backward"):
        return

    narrow, dim, steps = rows.above(logits, 1)
    after = editor.casts_to(back.outputs[0], narrow.dtype) if back else []
    plain = all(
        step.node.op in (ops.RESHAPE, ops.CAST) and step.node.outputs[0].bytes >= narrow.bytes for step in steps
    )
    if plain and dim == len(narrow.shape) - 1 and (after or not back):
        logits = narrow
    else:
        after = []

    nodes, columns, lse, picked = _statistics(pick, logits, log_probs)
    if pick in editor:
        losses = pick.outputs[0]
        nodes.append(Node(_LOSSES, (lse, picked, columns, losses.dtype), {}, losses, pick.origin, pick.stage))
        editor.replace([pick], nodes)
    else:
        editor.insert(nodes)
    if back:
        old, own = [back, *after], dataclasses.replace(logits)
        wanted = old[-1].outputs[0]
        gradient = Node(_GRADIENT, (logits, back.args[1], lse, columns), {}, own, back.origin, back.stage)
        shaped = _local(1, lambda piece: piece.shape(wanted))
        editor.replace(
            old, [gradient, Node(ops.RESHAPE, (own, wanted.shape), {}, wanted, back.origin, back.stage, shaped)]
        )


def _local(position: int, argument: Callable[[Piece], Any]) -> Callable[[Node, Piece], Call]:
    return lambda node, piece: with_args(node, {position: argument(piece)})


def _statistics(pick: Node, logits: Value, log_probs: Value) -> tuple[list[Node], Value, Value, Value]:
    """The nodes that give each row's column, the log-sum-exp over all ranks' classes, and its target's logit."""
    (_, targets, ignore), axes, nodes = pick.args, tuple(log_probs.layout.splits(1)), list[Node]()
    wide = torch.promote_types(logits.dtype, torch.float32)

    def value(placement: Placement = None, dtype: torch.dtype = wide) -> Value:
        return Value(targets.shape, dtype, Layout.of(dict(targets.layout.items) | dict.fromkeys(axes, placement)))

    def add(op: Op, args: tuple[Any, ...], result: Any, local: Any = None) -> Any:
        nodes.append(Node(op, args, {}, result, pick.origin, None if op is RESHARD else pick.stage, local))
        return result

    held = _local(2, lambda piece: piece.table(log_probs, 1))
    columns = add(_COLUMNS, (targets, ignore, None, log_probs.shape[1]), value(Varying(), torch.int64), held)
    lse, picked = add(_STATISTICS, (logits, columns), (value(Partial("max")), value(Partial())))
    if axes:
        peak = add(RESHARD, (lse, "all_reduce", axes), value())
        share = add(aten.exp.default, (add(aten.sub.Tensor, (lse, peak), value(Partial())),), value(Partial()))
        total = add(RESHARD, (share, "all_reduce", axes), value())
        lse = add(aten.add.Tensor, (add(aten.log.default, (total,), value()), peak), value())
    return nodes, columns, lse, picked
