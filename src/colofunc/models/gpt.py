"""GPT-2: pre-norm blocks, learned positions, and a head tied to the embedding.

>>> import torch
>>> config = Config(vocabulary=50, length=16, layers=2, heads=2, width=8)
>>> apply(init(config), torch.zeros(3, 5, dtype=torch.int64), config).shape
torch.Size([3, 5, 50])
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from colofunc import nn
from colofunc.core.errors import Error
from colofunc.core.spec import P
from colofunc.nn.self_attention import Attend
from colofunc.transforms.remat import remat

__all__ = ["Config", "apply", "init", "layouts", "loss"]

Params = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are GPT-2 small's, but for dropout."""

    vocabulary: int = 50257
    length: int = 1024
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int | None = None  # of the MLP; 4 * width unless given
    bias: bool = True
    tanh_gelu: bool = True  # GPT-2's approximation of GELU
    eps: float = 1e-5
    dropout: float = 0.0
    remat: bool = False  # whether the backward pass computes each block again


def init(config: Config) -> Params:
    """Normal weights of deviation 0.02. Those that write to the residual stream shrink with the depth."""
    width, bias, out_std = config.width, config.bias, 0.02 / (2 * config.layers) ** 0.5
    return {
        "embed": nn.normal(config.vocabulary, width),
        "positions": nn.normal(config.length, width),
        "layers": [
            {
                "attention_norm": nn.init_norm(width, bias=bias),
                "attention": nn.init_attention(width, config.heads, bias=bias, out_std=out_std),
                "mlp_norm": nn.init_norm(width, bias=bias),
                "mlp": nn.init_mlp(width, config.hidden or 4 * width, bias=bias, out_std=out_std),
            }
            for _ in range(config.layers)
        ],
        "norm": nn.init_norm(width, bias=bias),
    }


# `apply` is `embed`, a `block` for each layer, and `head`. `cf.inference` runs these one by one, with its own `attend`.


def embed(params: Params, tokens: Tensor, positions: Tensor | slice) -> Tensor:
    return F.embedding(tokens, params["embed"]) + params["positions"][positions]


def block(layer: Params, x: Tensor, config: Config, rate: float = 0.0, attend: Attend | None = None) -> Tensor:
    gelu = functools.partial(F.gelu, approximate="tanh" if config.tanh_gelu else "none")
    y = nn.layer_norm(layer["attention_norm"], x, eps=config.eps)
    y = nn.attention(layer["attention"], y, heads=config.heads, causal=True, dropout=rate, attend=attend)
    x = x + F.dropout(y, rate)
    y = nn.layer_norm(layer["mlp_norm"], x, eps=config.eps)
    return x + F.dropout(nn.mlp(layer["mlp"], y, activation=gelu), rate)


def head(params: Params, x: Tensor, config: Config) -> Tensor:
    return F.linear(nn.layer_norm(params["norm"], x, eps=config.eps), params["embed"])


def apply(params: Params, tokens: Tensor, config: Config, *, training: bool = False) -> Tensor:
    """The logits `[batch, length, vocabulary]` of the token after each of `tokens: [batch, length]`."""
    if tokens.shape[-1] > config.length:
        raise Error(f"gpt.apply(): {tokens.shape[-1]} tokens a row are more than the config's length, {config.length}.")
    rate, run = config.dropout if training else 0.0, remat(block) if config.remat else block
    x = F.dropout(embed(params, tokens, slice(tokens.shape[-1])), rate)
    for layer in params["layers"]:
        x = run(layer, x, config, rate)
    return head(params, x, config)


def loss(params: Params, batch: dict[str, Tensor], config: Config, *, training: bool = True) -> Tensor:
    """The mean cross-entropy of `batch["targets"]`, each the token after its place in `batch["tokens"]`, or -100."""
    logits = apply(params, batch["tokens"], config, training=training)
    return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())


def layouts(config: Config, axis: str = "tp") -> dict[str, P]:
    """Megatron's tensor parallelism: heads, hidden units and the vocabulary are split over `axis`."""
    return {
        "embed": P(axis),
        **{f"*/{name}/*": P(axis) for name in ("query", "key", "value", "up")},
        **{f"*/{name}/weight": P(None, axis) for name in ("out", "down")},
    }
