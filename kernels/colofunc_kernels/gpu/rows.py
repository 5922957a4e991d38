"""How the row kernels cut a matrix into tiles, and read them.

In a kernel, `rows` is `[ROWS, 1]` and int64, so that every offset made from it is too. `columns` is `[1, BLOCK]`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """As a matrix with any stride between rows, and none within them. It copies only if it must."""
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def with_stride(x: Tensor | None) -> tuple[Any, int]:
    """The two arguments by which a kernel reads a matrix, which may be absent."""
    return (None, 0) if x is None else (x := as_rows(x), x.stride(0))


def dense(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()


def by_head(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Broadcast to those leading dims, of which it then has three. It copies only if there were more."""
    x = x.expand(*leading, x.shape[-1])
    return x.flatten(0, -4) if x.dim() >= 4 else x[(None,) * (4 - x.dim())]


def tiling(width: int, most: int) -> dict[str, int]:
    """A tile has up to `most` columns, and rows enough to keep four warps busy."""
    block = min(triton.next_power_of_2(width), most)
    return {"ROWS": max(1, 2048 // block), "BLOCK": block, "num_warps": max(4, block // 512)}


def grid(count: int, width: int, tile: dict[str, int]) -> tuple[int]:
    """A program for each tile. Only a grid's first dim may be long."""
    return (triton.cdiv(count, tile["ROWS"]) * triton.cdiv(width, tile["BLOCK"]),)


def lanes(x: Tensor, tile: dict[str, int]) -> int:
    """How many programs share the rows of a block of columns, where each keeps its own sum of them."""
    units = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1 if x.is_cpu else 132
    programs = units * max(1, 32 // tile["num_warps"])
    return min(triton.cdiv(len(x), tile["ROWS"]), triton.cdiv(programs, triton.cdiv(x.shape[1], tile["BLOCK"])))


@triton.jit
def rows_from(first, ROWS: tl.constexpr):
    return first + tl.arange(0, ROWS)[:, None].to(tl.int64)


@triton.jit
def own_rows(ROWS: tl.constexpr):
    return rows_from(tl.program_id(0).to(tl.int64) * ROWS, ROWS)


@triton.jit
def own_tile(width, BLOCK: tl.constexpr):
    """The program's lane, which is its run of rows, and its columns."""
    blocks = tl.cdiv(width, BLOCK)
    lane, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return lane.to(tl.int64), block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def head_offsets(rows, heads, length, stride0, stride1, stride2):
    """Where the rows of a tensor from `by_head` start."""
    return rows // length // heads * stride0 + rows // length % heads * stride1 + rows % length * stride2


@triton.jit
def load(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def row_sums(x):
    return tl.sum(x, 1)[:, None]


@triton.jit
def merged(top, total, x):
    """A running maximum, and the sum of `exp(x - maximum)`, after one more tile. Rows may be all -inf."""
    new = tl.maximum(top, tl.max(x, 1)[:, None])
    shift = tl.where(new == float("-inf"), 0.0, new)
    return new, total * tl.exp(top - shift) + row_sums(tl.exp(x - shift))
