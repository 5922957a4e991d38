"""Linears, norms and MLPs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc.nn.initializers import normal

Params = dict[str, Any]


def init_linear(inputs: int, outputs: int, *, bias: bool = False, std: float = 0.02) -> Params:
    """A normal `weight` of shape `[outputs, inputs]`, and with `bias` a zero one."""
    return {"weight": normal(outputs, inputs, std=std), **({"bias": torch.zeros(outputs)} if bias else {})}


def linear(params: Params, x: Tensor) -> Tensor:
    """`x @ weight.T + bias`.

    >>> linear(init_linear(2, 3), torch.ones(5, 2)).shape
    torch.Size([5, 3])
    """
    return F.linear(x, params["weight"], params.get("bias"))


def init_norm(width: int, *, bias: bool = False) -> Params:
    """A `weight` of ones, and with `bias` a zero one."""
    return {"weight": torch.ones(width), **({"bias": torch.zeros(width)} if bias else {})}


def layer_norm(params: Params, x: Tensor, *, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dim.

    >>> layer_norm(init_norm(2), torch.tensor([1.0, 5.0]), eps=0.0)
    tensor([-1.,  1.])
    """
    return F.layer_norm(x, x.shape[-1:], params["weight"], params.get("bias"), eps)


def rms_norm(params: Params, x: Tensor, *, eps: float = 1e-5) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight + bias`, over the last dim.

    >>> rms_norm(init_norm(2), torch.tensor([-4.0, 4.0]), eps=0.0)
    tensor([-1.,  1.])
    """
    y = F.rms_norm(x, x.shape[-1:], params["weight"], eps)
    return y + params["bias"] if "bias" in params else y


def init_mlp(
    width: int, hidden: int, *, gated: bool = False, bias: bool = False, std: float = 0.02, out_std: float | None = None
) -> Params:
    """The linears `up`, `down` and, if `gated`, `gate`. `out_std` is the deviation of `down`, by default `std`."""
    params = {name: init_linear(width, hidden, bias=bias, std=std) for name in (("gate", "up") if gated else ("up",))}
    return params | {"down": init_linear(hidden, width, bias=bias, std=std if out_std is None else out_std)}


def mlp(params: Params, x: Tensor, *, activation: Callable[[Tensor], Tensor] = F.gelu) -> Tensor:
    """`down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`.

    >>> swiglu = init_mlp(4, 16, gated=True)
    >>> mlp(swiglu, torch.ones(5, 4), activation=F.silu).shape
    torch.Size([5, 4])
    """
    hidden = linear(params["up"], x)
    hidden = activation(linear(params["gate"], x)) * hidden if "gate" in params else activation(hidden)
    return linear(params["down"], hidden)
