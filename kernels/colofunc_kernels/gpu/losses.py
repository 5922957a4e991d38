import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import as_rows, grid, load, merged, own_rows, own_tile, rows_from, tiling, with_stride
from colofunc_kernels.launching import launch

_BLOCK = 4096


@triton.jit(do_not_specialize=["ignored", "start"])
def _cross_entropy(
    Logits, stride, Targets, Lse, Picked, count, width, ignored, start,
    WHOLE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = own_rows(ROWS)
    live = rows < count
    Logits += rows * stride
    top, total = tl.full((ROWS, 1), float("-inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        x = load(Logits + columns, live & (columns < width))
        top, total = merged(top, total, tl.where(columns < width, x, float("-inf")))
    tl.store(Lse + rows, top + tl.log(total), live)

    targets = tl.load(Targets + rows, live, 0).to(tl.int64)
    counted, here = targets != ignored, (targets >= start) & (targets - start < width)
    picked = load(Logits + (targets - start), live & counted & here)
    if WHOLE:
        picked = tl.where(counted & ~here, float("nan"), picked)
    tl.store(Picked + rows, picked, live)


@triton.jit(do_not_specialize=["ignored", "start"])
def _cross_entropy_gradient(
    Grad, grad_stride, Logits, stride, Targets, Lse, Out, out_stride, count, width, ignored, start,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, columns = own_tile(width, BLOCK)
    rows = rows_from(lane * ROWS, ROWS)
    live = rows < count
    targets = tl.load(Targets + rows, live, 0).to(tl.int64)
    inside, counted = live & (columns < width), targets != ignored
    shares = tl.exp(load(Logits + rows * stride + columns, inside & counted) - load(Lse + rows, live))
    found = tl.where(columns == targets - start, shares - 1, shares) * load(Grad + rows * grad_stride, live)
    tl.store(Out + rows * out_stride + columns, tl.where(counted, found, 0.0), inside)


def cross_entropy_forward(
    logits: Tensor, targets: Tensor, ignore_index: int = -100, start: int | None = None
) -> tuple[Tensor, Tensor]:
    lse, picked = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    tile = tiling(logits.shape[1], _BLOCK)
    args = *with_stride(logits), targets.contiguous(), lse, picked, *logits.shape, ignore_index, start or 0
    launch(_cross_entropy, (triton.cdiv(len(logits), tile["ROWS"]),), *args, WHOLE=start is None, **tile)
    return lse, picked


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
    logits, tile = as_rows(logits), tiling(logits.shape[1], _BLOCK // 2)
    out = logits if overwrite else logits.new_empty(logits.shape)
    args = grad, grad.stride(0), *with_stride(logits), targets.contiguous(), lse.contiguous(), out, out.stride(0)
    count, width = out.shape
    launch(_cross_entropy_gradient, grid(count, width, tile), *args, count, width, ignore_index, start or 0, **tile)
    return out
