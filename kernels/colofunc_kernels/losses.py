"""Cross-entropy, on a whole vocabulary or on a slice of one.

In the plain functions `logits` is `[rows, classes]`, and what has one entry a row is float32 at least. `start` is the
slice's first class, or None for a whole vocabulary. Slices combine as `lse = logsumexp(their lse)` and
`picked = sum(their picked)`; `row_losses` then gives the loss.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels.choice import Maker, is_plain, kernel
from colofunc_kernels.common import check_floats, check_indices, check_shapes, differentiable, filled, wide, wide_dtype

_CPU_BLOCK = 1 << 19  # logits worked on at once, so that the passes over them stay in cache


def _runs(logits: Tensor, *others: Tensor) -> Any:
    height = max(1, _CPU_BLOCK // max(1, logits.shape[1]) if logits.is_cpu else len(logits))
    return zip(*(x.split(height) for x in (logits, *others)))


def _columns(logits: Tensor, targets: Tensor, ignore_index: int, start: int | None) -> tuple[Tensor, Tensor]:
    """Each row's target in the slice, or 0, and whether it is there."""
    columns = targets.long() - (start or 0)
    inside = (targets != ignore_index) & (columns >= 0) & (columns < logits.shape[1])
    return (columns * inside)[:, None], inside


def _targets(make: Maker) -> Tensor:
    return make.integers(200, 9).clamp(min=40)


@kernel("losses", lambda run, make: run(make(9, 130), _targets(make), 40, 20), filled)
def cross_entropy_forward(
    logits: Tensor, targets: Tensor, ignore_index: int = -100, start: int | None = None
) -> tuple[Tensor, Tensor]:
    """`(lse, picked)`: each row's log-sum-exp, and its target's logit, or 0 if that is ignored or in another slice.

    A target outside a whole vocabulary picks NaN: to raise an error, the host would have to wait for the device.
    """
    lse = torch.cat([wide(run).logsumexp(1) for (run,) in _runs(logits)])
    columns, inside = _columns(logits, targets, ignore_index, start)
    picked = wide(logits.gather(1, columns)[:, 0]).where(inside, 0) if logits.shape[1] else torch.zeros_like(lse)
    return lse, picked.where(inside | (targets == ignore_index), torch.nan) if start is None else picked


def _backward_example(run: Any, make: Maker) -> Tensor:
    return run(make(9, dtype=torch.float32), make(9, 130), _targets(make), make(9, dtype=torch.float32) + 4, 40, 20)


@kernel("losses", _backward_example, lambda grad, logits, *_, **__: filled(logits))
def cross_entropy_backward(
    grad: Tensor,
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    ignore_index: int = -100,
    start: int | None = None,
    *,
    overwrite: bool = False,
) -> Tensor:
    """The gradient of the logits, from that of each row's loss and the whole vocabulary's `lse`.

    With `overwrite` the result may take the memory of `logits`.
    """
    out = logits if overwrite else logits.new_empty(logits.shape)
    columns, inside = _columns(logits, targets, ignore_index, start)
    grad, skipped = grad.to(wide_dtype(logits))[:, None], (targets == ignore_index)[:, None]
    runs = _runs(logits, out, lse[:, None], grad, skipped, columns, -grad.where(inside[:, None], 0))
    for run, part, shift, factor, ignored, column, at_target in runs if logits.numel() else ():
        found = torch.sub(run, shift, out=part) if part.dtype == shift.dtype else run - shift
        found.exp_().mul_(factor).scatter_add_(1, column, at_target)
        if not found.is_cpu or ignored.any():  # an ignored row may hold NaNs, so a factor of 0 would not do
            found.masked_fill_(ignored, 0)
        part.copy_(found)
    return out


def row_losses(lse: Tensor, picked: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    return (lse - picked).masked_fill(targets == ignore_index, 0)


def joined(group: Any, start: Any, classes: int, targets: Tensor, lse: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    """The whole vocabulary's `(lse, picked)`, from those of the slices on the ranks of a process group, if any.

    A target that no slice holds, or that several do, picks NaN.
    """
    if group is None:
        return lse, picked
    own = torch.stack([lse, picked, ((targets >= start) & (targets < start + classes)).to(lse.dtype)])
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(dist.get_world_size(group))], own, group)
    lse, picked, held = torch.stack(parts, 1)
    return lse.logsumexp(0), picked.sum(0).where(held.sum(0) == 1, torch.nan)


def reduced(losses: Tensor, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.view(targets.shape)
    return losses.sum() / (targets != ignore_index).sum() if reduction == "mean" else losses.sum()


def check_options(caller: str, targets: Tensor, shape: tuple[int, ...], reduction: str, start: Any, group: Any) -> None:
    """`shape` is that of the logits."""
    check_indices(caller, "targets", targets)
    check_shapes(caller, shape[:-1], targets=targets)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{caller}(): reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if (start is None) != (group is None) or not (start is None or (isinstance(start, int) and start >= 0)):
        raise ValueError(
            f"{caller}(): a slice of the vocabulary needs both start, its first class, and group, the process group "
            f"that holds all the slices. Got start={start!r} and group={group!r}."
        )


def check_targets(caller: str, targets: Tensor, classes: int, ignore_index: int) -> None:
    """Only on a CPU, where looking costs no wait."""
    if targets.is_cpu and len(wrong := targets[(targets != ignore_index) & ((targets < 0) | (targets >= classes))]):
        raise ValueError(
            f"{caller}(): the target {int(wrong[0])} is not one of the {classes} classes, nor ignore_index "
            f"({ignore_index})."
        )


def unfused(logits: Tensor, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
    rows = wide(logits).reshape(targets.numel(), logits.shape[-1])
    found = F.cross_entropy(rows, targets.reshape(-1).long(), ignore_index=ignore_index, reduction=reduction)
    return found.view(targets.shape) if reduction == "none" else found


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    start: int | None = None,
    group: Any = None,
) -> Tensor:
    """`F.cross_entropy` of `logits: [..., classes]` and `targets: [...]`, in float32 at least.

    >>> cross_entropy(torch.zeros(3, 2), torch.tensor([0, 1, -100]))
    tensor(0.6931)

    If the ranks of the process group `group` each hold a slice of the classes, `start` is this rank's first class.
    They all get the whole vocabulary's loss.
    """
    check_floats("cross_entropy", "logits", logits)
    check_options("cross_entropy", targets, logits.shape, reduction, start, group)
    if group is None and is_plain(targets):
        check_targets("cross_entropy", targets, logits.shape[-1], ignore_index)
    if group is None and not cross_entropy_forward.chosen(logits, targets):
        return unfused(logits, targets, ignore_index, reduction)
    flat = targets.reshape(-1)

    def forward(rows: Tensor) -> Any:
        pair = cross_entropy_forward(rows, flat, ignore_index, start)
        lse, picked = joined(group, start, rows.shape[1], flat, *pair)
        return row_losses(lse, picked, flat, ignore_index), (rows, flat, lse)

    def backward(*saved: Tensor) -> Any:
        return [cross_entropy_backward(*saved, ignore_index, start)]

    losses = differentiable(forward, backward, logits.reshape(len(flat), logits.shape[-1]))
    return reduced(losses, targets, ignore_index, reduction)
