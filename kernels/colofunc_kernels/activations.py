"""GELU with the bias before it, and SwiGLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc_kernels.choice import kernel
from colofunc_kernels.common import check_floats, check_shapes, column_sums, differentiable, filled, wide


@kernel("activations", lambda run, make: run(make(5, 130), make(130)), filled)
def bias_gelu_forward(x: Tensor, bias: Tensor | None, approximate: str = "none") -> Tensor:
    """In the dtype of `x`."""
    return F.gelu(x if bias is None else wide(x) + bias, approximate=approximate).to(x.dtype)


@kernel("activations", lambda run, make: run(make(5, 130), make(5, 130), make(130)), filled)
def bias_gelu_backward(grad: Tensor, x: Tensor, bias: Tensor | None, approximate: str = "none") -> tuple[Tensor, Any]:
    """The gradients of `x` and, in float32 at least, of the bias if there is one."""
    total = wide(x) if bias is None else wide(x) + bias
    found = torch.ops.aten.gelu_backward(grad.to(total.dtype), total, approximate=approximate)
    return found.to(x.dtype), None if bias is None else column_sums(found)


@kernel("activations", lambda run, make: run(make(5, 130), make(5, 130)), filled)
def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(wide(gate)) * up).to(torch.promote_types(gate.dtype, up.dtype))


@kernel("activations", lambda run, make: run(make(5, 130), make(5, 130), make(5, 130)), filled)
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`."""
    share = wide(gate).sigmoid()
    grad = grad * share
    return (grad * up * (1 + gate * (1 - share))).to(gate.dtype), (grad * gate).to(up.dtype)


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`F.gelu(x + bias, approximate=approximate)`, in the dtype of `x`.

    >>> bias_gelu(torch.tensor([-1.0, 9.0]), torch.ones(2))
    tensor([ 0., 10.])
    """
    check_floats("bias_gelu", "x", x)
    check_shapes("bias_gelu", x.shape[-1:], bias=bias)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"bias_gelu(): approximate must be 'none' or 'tanh', not {approximate!r}.")
    if not bias_gelu_forward.chosen(x, bias):
        return bias_gelu_forward.torch(x, bias, approximate)
    return differentiable(
        lambda *inputs: (bias_gelu_forward.triton(*inputs, approximate), inputs),
        lambda *saved: bias_gelu_backward(*saved, approximate),
        x,
        bias,
    )


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`F.silu(gate) * up`. The two may be the halves of one tensor.

    >>> swiglu(torch.tensor([0.0, 20.0]), torch.tensor([3.0, 3.0]))
    tensor([ 0., 60.])
    """
    check_floats("swiglu", "gate", gate)
    check_floats("swiglu", "up", up)
    check_shapes("swiglu", gate.shape, up=up)
    if not swiglu_forward.chosen(gate, up):
        return swiglu_forward.torch(gate, up)
    return differentiable(lambda *inputs: (swiglu_forward.triton(*inputs), inputs), swiglu_backward, gate, up)
