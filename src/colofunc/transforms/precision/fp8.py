"""Linear layers in fp8.

Each row of the left operand and each column of the right one has its own scale. No scale so spans samples, and the
numbers do not depend on the mesh or on the microbatches. A weight's gradient is a sum over samples, which such
scales cannot be taken out of, so it stays in bfloat16.
"""

from typing import Any

import torch
from colofunc_kernels.quantize import fp8_forward

from colofunc.core import compat
from colofunc.graph import scaled, trace

Tensor = torch.Tensor

FORWARD, BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2

# `(x, dim, dtype)`: `x` scaled to fill the format along `dim`, and the factor that undoes the scale. It is traced in
# its torch form, which the partitioner can split, and the compiler puts the kernel back.
quantized = fp8_forward.torch


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        (a, rows), (b, columns) = quantized(left, 1, dtype), quantized(right, 0, FORWARD)
        if compat.vmap_levels(left) or compat.vmap_levels(right):
            return scaled.emulated(a, b, rows, columns)
        if tracer := trace.active():
            return tracer.apply(scaled.SCALED_MM, a, b, rows, columns, out=left.new_empty(len(a), b.shape[1]))
        return scaled.SCALED_MM.kernel(a, b, rows, columns)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (left, right), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Product.apply(grad, right.T, BACKWARD) if wanted[0] else None,
            left.T @ grad if wanted[1] else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        left, right = ctx.saved_tensors
        return tangents[0] @ right + left @ tangents[1]


def layer(name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an op that multiplies rows by one matrix. None for any other."""
    if name == "linear":
        named = dict(zip(("input", "weight", "bias"), args)) | kwargs
        x, matrix, bias = named["input"], named["weight"].t(), named.get("bias")
    elif name in ("matmul", "__matmul__", "linalg_matmul", "mm") and not kwargs and len(args) == 2:
        x, matrix, bias = *args, None
    elif name == "addmm" and not kwargs and len(args) == 3:
        bias, x, matrix = args
    else:
        return None
    if matrix.dim() != 2 or x.shape[-1:] != matrix.shape[:1] or not x.numel() or x.dtype != torch.bfloat16:
        return None
    # A `shard_map` around this must see one op take both, to sum the matrix's gradient over its ranks.
    operands = torch.atleast_2d(x.reshape(-1, len(matrix)), matrix)
    product = _Product.apply(*operands, FORWARD).view(*x.shape[:-1], matrix.shape[1])
    return product if bias is None else product + bias
