"""Cross-entropy, on whole rows or on each rank's slice of the classes."""

import torch

from colofunc.graph import ops
from colofunc.graph.ir import Node, Op, Value
from colofunc.partition.route import RESHARD

aten = torch.ops.aten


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
