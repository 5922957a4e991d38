"""Cross-entropy on a rank's rows and classes. The library's kernels run their torch forms where Triton cannot.

`table` has this rank's column for each class and -1 for the others, or is None if it holds them all.
"""

from typing import Any

import torch
from colofunc_kernels import losses

from colofunc.graph import ops

Tensor = torch.Tensor
_IGNORED = -2


def columns(targets: Tensor, ignore: int, table: Tensor | None, classes: int) -> Tensor:
    """Each row's column among this rank's logits. It is negative if the row has none here."""
    ignored = targets == ignore
    targets = targets.masked_fill(ignored, 0).long()
    message = f"cross_entropy(): a target is out of bounds for {classes} classes"
    torch.ops.aten._assert_async.msg(((targets >= 0) & (targets < classes)).all(), message)
    return (targets if table is None else ops.take(table, 0, targets)).masked_fill_(ignored, _IGNORED)


def statistics(logits: Tensor, columns: Tensor) -> Any:
    """Each row's log-sum-exp over these classes, and its target's logit."""
    return losses.cross_entropy_forward(logits.reshape(len(columns), logits.shape[-1]), columns, _IGNORED, 0)


def row_losses(lse: Tensor, picked: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """A row's loss is on the rank that holds its target."""
    return (lse - picked).masked_fill_(columns < 0, 0).to(dtype)


def gradient(logits: Tensor, grad: Tensor, lse: Tensor, columns: Tensor, overwrite: bool = False) -> Tensor:
    rows = logits.reshape(len(columns), logits.shape[-1])
    return losses.cross_entropy_backward(grad, rows, columns, lse, _IGNORED, 0, overwrite=overwrite).view(logits.shape)


def overwrite_with_gradient(*args: Any) -> Tensor:
    return gradient(*args, overwrite=True)  # type: ignore[misc]
