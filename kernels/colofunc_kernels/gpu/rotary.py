import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import by_head, grid, head_offsets, load, own_tile, rows_from, tiling
from colofunc_kernels.launching import launch


@triton.jit
def _rope(
    X, x0, x1, x2, Cos, cos0, cos1, cos2, Sin, sin0, sin1, sin2, Out, out0, out1, out2, count, heads, length, half,
    SECOND: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`SECOND` is where the tables' entries for the second half start."""
    lane, columns = own_tile(half, BLOCK)
    rows = rows_from(lane * ROWS, ROWS)
    inside = (rows < count) & (columns < half)
    X += head_offsets(rows, heads, length, x0, x1, x2) + columns
    Cos += head_offsets(rows, heads, length, cos0, cos1, cos2) + columns
    Sin += head_offsets(rows, heads, length, sin0, sin1, sin2) + columns
    Out += head_offsets(rows, heads, length, out0, out1, out2) + columns
    first, second = load(X, inside), load(X + half, inside)
    of_first, of_second = load(Sin + SECOND, inside), -load(Sin, inside)
    if BACKWARD:
        of_first, of_second = of_second, of_first
    turned = first * load(Cos, inside) + second * of_second, second * load(Cos + SECOND, inside) + first * of_first
    tl.store(Out, turned[0], inside)
    tl.store(Out + half, turned[1], inside)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """The result keeps the order of the input's dims in memory, so that heads can be joined again with no copy."""
    half, count = x.shape[-1] // 2, x.shape[:-1].numel()
    tensors = [by_head(each if each.stride(-1) == 1 else each.contiguous(), x.shape[:-1]) for each in (x, cos, sin)]
    out, tile = torch.empty_like(tensors[0]), tiling(half, 1024)
    if out.stride(-1) != 1:  # a broadcast input leaves the order open
        out = out.new_empty(out.shape)
    args = [arg for each in (*tensors, out) for arg in (each, *each.stride()[:3])]
    options = {"SECOND": cos.shape[-1] - half, "BACKWARD": backward, **tile, "num_warps": 8}
    launch(_rope, grid(count, half, tile), *args, count, *out.shape[1:3], half, **options)
    return out if x.dim() == 4 else out.view(x.shape).detach()  # autograd lets no one write to a function's view


def rope_forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _turned(x, cos, sin, False)


def rope_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _turned(grad, cos, sin, True)
