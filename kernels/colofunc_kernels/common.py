"""What the public functions share: their autograd, and their checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def wide(x: Tensor) -> Tensor:
    """In float32 at least."""
    return x.to(wide_dtype(x))


def column_sums(x: Tensor) -> Tensor:
    """Over all dims but the last."""
    return x[None].sum(tuple(range(x.dim())), dtype=wide_dtype(x))


def filled(x: Tensor, *_: Any, **__: Any) -> bool:
    """Empty and 0-d tensors have no rows to launch a kernel on."""
    return x.dim() > 0 and x.numel() > 0


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Tensor | None) -> Any:
        results, saved = forward(*inputs)
        ctx.save_for_backward(*saved)
        ctx.gradients = backward
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        found = ctx.gradients(*grads, *ctx.saved_tensors)
        return None, None, *(grad if wanted else None for grad, wanted in zip(found, ctx.needs_input_grad[2:]))


def differentiable(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Tensor | None) -> Any:
    """`forward(*inputs)` gives results and tensors to save, and `backward(*grads, *saved)` their gradients."""
    return _Fused.apply(forward, backward, *inputs)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def describe(x: object) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" if isinstance(x, Tensor) else repr(x)


def check_floats(caller: str, name: str, x: Tensor, dims: int = 1) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() < dims:
        raise ValueError(f"{caller}(): {name} must be a tensor of floats with {dims} or more dims, not {describe(x)}.")


def check_indices(caller: str, name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{caller}(): {name} must be a tensor of int64 or int32, not {describe(x)}.")


def check_shapes(caller: str, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """A kernel would read past the end of a tensor that is too small."""
    for name, x in tensors.items():
        if x is not None and (not isinstance(x, Tensor) or x.shape != shape):
            raise ValueError(f"{caller}(): {name} must have the shape {list(shape)}, but it is {describe(x)}.")


def check_broadcasts(caller: str, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and (x.dim() > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))):
            raise ValueError(f"{caller}(): {name} must broadcast to {list(shape)}, but it is {describe(x)}.")
