"""A linear layer and its cross-entropy, a chunk of rows at a time, so that the logits are never all held.

The matmuls are torch's. The plain functions take `x: [rows, width]`, `weight: [classes, width]` and a bias of one
dtype, and follow the conventions of `losses`. `wanted` says which of the three get a gradient. Those of the weight and
the bias are summed, and returned, in float32 at least.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels import losses
from colofunc_kernels.choice import is_plain
from colofunc_kernels.common import check_floats, check_shapes, describe, differentiable, needs_grad, wide_dtype
from colofunc_kernels.losses import cross_entropy_backward, cross_entropy_forward

Wanted = tuple[bool, bool, bool]
Join = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

_TILE = 128  # chunks are multiples of the matmuls' tiles


def chunk_rows(rows: int, classes: int, device: torch.device) -> int:
    """Each chunk passes over the weight's gradient, so a GPU, which does more arithmetic a byte, takes longer ones."""
    most = (1 << 25 if device.type == "cpu" else 1 << 28) // max(1, classes)
    return _TILE * max(1, min(most, rows // 4) // _TILE)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, chunk: int | None) -> Iterator[tuple[slice, Tensor]]:
    """Every chunk is written to one buffer, whose rows are aligned whatever the number of classes."""
    classes, chunk = len(weight), chunk or chunk_rows(len(x), len(weight), x.device)
    buffer = x.new_empty(min(chunk, len(x)), classes + -classes % 16)
    for first in range(0, len(x), chunk):
        rows = slice(first, first + chunk)
        out = buffer[: len(x[rows]), :classes]
        yield (
            rows,
            torch.mm(x[rows], weight.T, out=out) if bias is None else torch.addmm(bias, x[rows], weight.T, out=out),
        )


def _gradients(
    grads: Iterator[tuple[slice, Tensor]], x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Wanted
) -> tuple[Any, Any, Any]:
    """From the gradient of each chunk of logits. The weight's has the weight's strides, which may be a transpose's."""
    of_x = x.new_empty(x.shape) if wanted[0] else None
    of_weight = torch.zeros_like(weight, dtype=wide_dtype(x)) if wanted[1] else None
    of_bias = torch.zeros_like(bias, dtype=wide_dtype(x)) if wanted[2] and bias is not None else None
    for rows, grad in grads:
        if of_x is not None:
            torch.mm(grad, weight, out=of_x[rows])
        if of_weight is not None and of_weight.dtype == x.dtype:
            of_weight.addmm_(grad.T, x[rows])
        elif of_weight is not None:
            of_weight += torch.mm(grad.T, x[rows], out=torch.empty_like(weight))
        if of_bias is not None:
            of_bias += grad.sum(0, dtype=of_bias.dtype)
    return of_x, of_weight, of_bias


def linear_cross_entropy_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int = -100,
    start: int | None = None,
    *,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy_forward` of the logits: `(lse, picked)`."""
    lse, picked = (x.new_empty(len(x), dtype=wide_dtype(x)) for _ in range(2))
    for rows, logits in _logits(x, weight, bias, chunk):
        lse[rows], picked[rows] = cross_entropy_forward(logits, targets[rows], ignore_index, start)
    return lse, picked


def linear_cross_entropy_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    lse: Tensor,
    ignore_index: int = -100,
    start: int | None = None,
    *,
    wanted: Wanted = (True, True, True),
    chunk: int | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients, from that of each row's loss. It makes the logits again. On a slice, that of `x` is one term."""
    grads = (
        (
            rows,
            cross_entropy_backward(grad[rows], logits, targets[rows], lse[rows], ignore_index, start, overwrite=True),
        )
        for rows, logits in _logits(x, weight, bias, chunk)
    )
    return _gradients(grads, x, weight, bias, wanted)


def linear_cross_entropy_both(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int = -100,
    start: int | None = None,
    *,
    wanted: Wanted = (True, True, True),
    chunk: int | None = None,
    join: Join | None = None,
) -> tuple[Tensor, Any, Any, Any]:
    """Each row's loss and then the gradients, in one pass with no extra matmul, where `grad` is known beforehand.

    On a slice, `join(targets, lse, picked)` gives a chunk's pair for the whole vocabulary. Slices need one `chunk`.
    """
    found = x.new_empty(len(x), dtype=wide_dtype(x))

    def grads() -> Iterator[tuple[slice, Tensor]]:
        for rows, logits in _logits(x, weight, bias, chunk):
            pair = cross_entropy_forward(logits, own := targets[rows], ignore_index, start)
            lse, picked = join(own, *pair) if join else pair
            found[rows] = losses.row_losses(lse, picked, own, ignore_index)
            yield rows, cross_entropy_backward(grad[rows], logits, own, lse, ignore_index, start, overwrite=True)

    return found, *_gradients(grads(), x, weight, bias, wanted)


def _total(inputs: list[Any], targets: Tensor, ignore_index: int, start: Any, group: Any, **options: Any) -> Tensor:
    """The sum of the losses. Its gradient is one number, so the forward can make all gradients but for that factor."""
    dtype = inputs[0].dtype

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ones = x.new_ones(len(x), dtype=wide_dtype(x))
        join = functools.partial(losses.joined, group, start, len(weight))
        each, *grads = linear_cross_entropy_both(
            ones, x, weight, bias, targets, ignore_index, start, join=join, **options
        )
        return each.sum(), grads

    def backward(factor: Tensor, *grads: Tensor | None) -> Any:
        # With no target that counts, a mean's factor is infinite and the gradients are 0.
        factor = factor.where((targets != ignore_index).any(), 0).reshape(1)  # 0-d, it would be cast to a narrow dtype
        scaled = [x if x is None else torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype)) for x in grads]
        return _summed(group, *scaled)

    return differentiable(forward, backward, *inputs)


def _each(inputs: list[Any], targets: Tensor, ignore_index: int, start: Any, group: Any, **options: Any) -> Tensor:
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        pair = linear_cross_entropy_forward(x, weight, bias, targets, ignore_index, start, chunk=options["chunk"])
        lse, picked = losses.joined(group, start, len(weight), targets, *pair)
        return losses.row_losses(lse, picked, targets, ignore_index), (x, weight, bias, targets, lse)

    def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, lse: Tensor) -> Any:
        grads = linear_cross_entropy_backward(grad, x, weight, bias, targets, lse, ignore_index, start, **options)
        return _summed(group, *grads)

    return differentiable(forward, backward, *inputs)


def _summed(group: Any, of_x: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
    if group is not None and of_x is not None:
        dist.all_reduce(of_x, group=group)
    return of_x, *others


def _checked(x: Tensor, weight: Tensor, bias: Tensor | None, chunk: int | None) -> list[Any]:
    """The layer's inputs, cast as autocast would."""
    check_floats("linear_cross_entropy", "x", x)
    check_floats("linear_cross_entropy", "weight", weight, 2)
    check_shapes("linear_cross_entropy", (len(weight), x.shape[-1]), weight=weight)
    check_shapes("linear_cross_entropy", (len(weight),), bias=bias)
    if chunk is not None and (not isinstance(chunk, int) or chunk < 1):
        raise ValueError(f"linear_cross_entropy(): chunk must be a positive number of rows, or None, not {chunk!r}.")
    inputs = [x, weight, bias]
    if not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return [each if each is None else each.to(torch.get_autocast_dtype(x.device.type)) for each in inputs]
    if any(each is not None and each.dtype != x.dtype for each in inputs):
        found = ", ".join(describe(each) for each in inputs)
        raise ValueError(f"linear_cross_entropy(): x, weight and bias must have one dtype, but they are {found}.")
    return inputs


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    start: int | None = None,
    group: Any = None,
    chunk: int | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), targets, ...)`, holding the logits of only `chunk` rows at a time.

    >>> linear_cross_entropy(torch.ones(3, 5), torch.ones(2, 5), torch.tensor([0, 1, -100]))
    tensor(0.6931)

    A mean or a sum costs no more matmuls than the plain form; `reduction="none"` makes the logits twice. With `start`
    and `group`, `weight` and `bias` are this rank's slice of the classes, and `x` is the same on all ranks.
    """
    if torch.compiler.is_compiling():  # it would get the plain form, and hold all the logits
        options = {"ignore_index": ignore_index, "reduction": reduction, "start": start, "group": group, "chunk": chunk}
        return torch.compiler.disable(linear_cross_entropy)(x, weight, targets, bias=bias, **options)
    x, weight, bias = _checked(x, weight, bias, chunk)
    shape = (*x.shape[:-1], len(weight))
    losses.check_options("linear_cross_entropy", targets, shape, reduction, start, group)
    if group is None:
        if not all(is_plain(each) for each in (x, weight, bias, targets) if each is not None):
            return losses.unfused(F.linear(x, weight, bias), targets, ignore_index, reduction)
        losses.check_targets("linear_cross_entropy", targets, len(weight), ignore_index)
    elif chunk is None:  # the ranks' slices may differ in size, and their chunks must not
        chunk = chunk_rows(targets.numel(), 1 << 16, x.device)
    inputs = [x.reshape(targets.numel(), x.shape[-1]), weight, bias]
    args = inputs, targets.reshape(-1), ignore_index, start, group
    wanted = tuple(map(needs_grad, inputs))
    if reduction == "none" or not any(wanted):
        return losses.reduced(_each(*args, wanted=wanted, chunk=chunk), targets, ignore_index, reduction)
    return losses.reduced(_total(*args, wanted=wanted, chunk=chunk), targets, ignore_index, reduction)
