"""The negative log-likelihood, a row at a time."""

from typing import Any

import torch
from colofunc_kernels.common import wide_dtype

from colofunc.graph import ops, trace
from colofunc.graph.decompose.registry import defines

Tensor = torch.Tensor

_NONE, _MEAN = 0, 1  # reductions of a loss


def _rows(log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> tuple[Tensor, Tensor, Any, Any]:
    """The inputs of a likelihood loss as rows, which of the rows count, and their weights."""
    rows, target = log_probs.movedim(min(1, log_probs.dim() - 1), -1), target.reshape(-1)
    counted = target != ignore
    weights = None if weight is None else weight[target * counted] * counted
    return rows.reshape(-1, rows.shape[-1]), target, counted, weights


@defines("nll_loss_forward nll_loss2d_forward")
def _nll(out: Any, self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    """The count comes from the targets alone, so it is known before any microbatch runs."""
    rows, target, counted, weights = _rows(self, target, weight, ignore_index)
    losses = trace.current().apply(ops.PICK, rows, target, ignore_index, out=rows.new_empty(len(rows)))
    losses = losses if weights is None else losses * weights
    if reduction == _NONE:
        return losses.reshape(out[0].shape), None
    dtype = wide_dtype(self)
    total, count = losses.sum(dtype=dtype), (counted if weights is None else weights).sum(dtype=dtype)
    return total / count if reduction == _MEAN else total, count


@defines("nll_loss_backward nll_loss2d_backward")
def _nll_backward(
    out: Tensor, grad_output: Tensor, self: Tensor, target: Tensor, weight: Any, reduction: int, **named: Any
) -> Tensor:
    ignore = named["ignore_index"]
    rows, target, counted, weights = _rows(self, target, weight, ignore)
    grad = grad_output / named["total_weight"] if reduction == _MEAN else grad_output.reshape(-1)
    grad = torch.where(counted, grad if weights is None else grad * weights, 0)
    grad = trace.current().apply(ops.PICK_BACKWARD, grad, rows, target, ignore, out=rows.new_empty(rows.shape))
    classes = min(1, self.dim() - 1)
    return grad.reshape(self.movedim(classes, -1).shape).movedim(-1, classes)


@defines("_log_softmax_backward_data")
def _log_softmax_backward(out: Tensor, grad_output: Tensor, output: Tensor, dim: int, **_: Any) -> Any:
    """Straight after a likelihood loss it is softmax minus one-hot: no dense one-hot, and no sum over classes."""
    tracer = trace.current()
    picked = tracer.value(grad_output).made_by(ops.PICK_BACKWARD)
    if picked is None or dim % 2 != 1 or picked.args[1] is not tracer.value(output):
        return NotImplemented
    grad, log_probs, target, ignore = picked.args
    return tracer.apply(ops.LOGIT_GRADIENT, log_probs, grad, target, ignore, out=torch.empty_like(output))
