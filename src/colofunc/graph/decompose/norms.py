"""Batch norm."""

import math
from collections.abc import Callable
from typing import Any

import torch
from colofunc_kernels.common import wide

from colofunc.graph.decompose.registry import defines, either

Tensor = torch.Tensor


def _channels(x: Tensor) -> tuple[Tensor, list[int], Callable[[Tensor], Tensor]]:
    return wide(x), [0, *range(2, x.dim())], lambda stat: stat.reshape(-1, *[1] * (x.dim() - 2))


@defines("native_batch_norm _native_batch_norm_legit cudnn_batch_norm")
def _batch_norm(out: Any, input: Tensor, weight: Any, bias: Any, training: bool, **named: Any) -> Any:
    """In plain sums its statistics are global on any layout, and its hidden writes to the buffers are seen."""
    x, dims, spread = _channels(input)
    mean, variance = running = named.get("running_mean"), named.get("running_var")
    momentum, eps = either(named, "momentum", "exponential_average_factor"), either(named, "eps", "epsilon")
    if training:
        mean, count = x.mean(dims), math.prod(x.shape[dim] for dim in dims)
        variance = (x - spread(mean)).square().mean(dims)
        for buffer, found in zip(running, (mean, variance * (count / max(count - 1, 1)))):
            if buffer is not None:
                buffer.copy_((1 - momentum) * buffer + momentum * found)
    assert mean is not None and variance is not None
    inverse = torch.rsqrt(variance + eps)
    y = (x - spread(mean)) * spread(inverse if weight is None else inverse * weight)
    return y if bias is None else y + spread(bias), *((mean, inverse) if training else (None, None)), None


@defines("native_batch_norm_backward cudnn_batch_norm_backward")
def _batch_norm_backward(out: Any, input: Tensor, weight: Any, train: bool = True, **named: Any) -> Any:
    x, dims, spread = _channels(input)
    grad = either(named, "grad_out", "grad_output").to(x.dtype)
    mean, inverse = named["save_mean"], either(named, "save_invstd", "save_var")
    if not train:
        mean, inverse = named["running_mean"], torch.rsqrt(named["running_var"] + named["eps"])
    normal = (x - spread(mean)) * spread(inverse)
    grad_weight, grad_bias = (grad * normal).sum(dims), grad.sum(dims)
    if train:
        count = math.prod(x.shape[dim] for dim in dims)
        grad = grad - spread(grad_bias / count) - normal * spread(grad_weight / count)
    return grad * spread(inverse if weight is None else inverse * weight), grad_weight, grad_bias
