"""BERT: post-norm blocks that see both ways, and a head for masked tokens that is tied to the embedding.

>>> config = Config(vocabulary=50, length=16, layers=2, heads=2, width=8)
>>> params, tokens = init(config), torch.zeros(3, 5, dtype=torch.int64)
>>> encode(params, tokens, config).shape, apply(params, tokens, config).shape
(torch.Size([3, 5, 8]), torch.Size([3, 5, 50]))
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc import nn
from colofunc.core.errors import Error
from colofunc.core.spec import P
from colofunc.transforms.remat import remat

__all__ = ["Config", "apply", "encode", "init", "layouts", "loss"]

Params = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are BERT base's, but for dropout."""

    vocabulary: int = 30522
    length: int = 512
    segments: int = 2
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int | None = None  # of the MLP; 4 * width unless given
    eps: float = 1e-12
    dropout: float = 0.0
    remat: bool = False  # whether the backward pass computes each block again


def init(config: Config) -> Params:
    """Normal weights of deviation 0.02, and zero biases."""
    width = config.width
    return {
        "embed": nn.normal(config.vocabulary, width),
        "positions": nn.normal(config.length, width),
        "segments": nn.normal(config.segments, width),
        "embed_norm": nn.init_norm(width, bias=True),
        "layers": [
            {
                "attention": nn.init_attention(width, config.heads, bias=True),
                "attention_norm": nn.init_norm(width, bias=True),
                "mlp": nn.init_mlp(width, config.hidden or 4 * width, bias=True),
                "mlp_norm": nn.init_norm(width, bias=True),
            }
            for _ in range(config.layers)
        ],
        "head": {
            "dense": nn.init_linear(width, width, bias=True),
            "norm": nn.init_norm(width, bias=True),
            "bias": torch.zeros(config.vocabulary),
        },
    }


def _block(layer: Params, x: Tensor, mask: Tensor | None, config: Config, rate: float) -> Tensor:
    y = nn.attention(layer["attention"], x, heads=config.heads, mask=mask, dropout=rate)
    x = nn.layer_norm(layer["attention_norm"], x + F.dropout(y, rate), eps=config.eps)
    return nn.layer_norm(layer["mlp_norm"], x + F.dropout(nn.mlp(layer["mlp"], x), rate), eps=config.eps)


def encode(
    params: Params,
    tokens: Tensor,
    config: Config,
    *,
    mask: Tensor | None = None,
    segments: Tensor | None = None,
    training: bool = False,
) -> Tensor:
    """The features `[batch, length, width]` of `tokens`. `mask` is zero at padding, and `segments` 0 unless given."""
    if tokens.shape[-1] > config.length:
        raise Error(f"bert: {tokens.shape[-1]} tokens a row are more than the config's length, {config.length}.")
    rate, block = config.dropout if training else 0.0, remat(_block) if config.remat else _block
    x = F.embedding(tokens, params["embed"]) + params["positions"][: tokens.shape[-1]]
    x = x + (params["segments"][0] if segments is None else F.embedding(segments, params["segments"]))
    x = F.dropout(nn.layer_norm(params["embed_norm"], x, eps=config.eps), rate)
    for layer in params["layers"]:
        x = block(layer, x, mask, config, rate)
    return x


def apply(
    params: Params,
    tokens: Tensor,
    config: Config,
    *,
    mask: Tensor | None = None,
    segments: Tensor | None = None,
    training: bool = False,
) -> Tensor:
    """The logits `[batch, length, vocabulary]` of the token that belongs at each place."""
    x, head = encode(params, tokens, config, mask=mask, segments=segments, training=training), params["head"]
    x = nn.layer_norm(head["norm"], F.gelu(nn.linear(head["dense"], x)), eps=config.eps)
    return F.linear(x, params["embed"], head["bias"])


def loss(params: Params, batch: dict[str, Tensor], config: Config, *, training: bool = True) -> Tensor:
    """The mean cross-entropy of `"targets"` other than -100, from `"tokens"` and any `"mask"` and `"segments"`."""
    mask, segments = batch.get("mask"), batch.get("segments")
    logits = apply(params, batch["tokens"], config, mask=mask, segments=segments, training=training)
    return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())


def layouts(config: Config, axis: str = "tp") -> dict[str, P]:
    """Megatron's tensor parallelism: heads, hidden units and the vocabulary are split over `axis`."""
    return {
        "embed": P(axis),
        "head/bias": P(axis),
        **{f"*/{name}/*": P(axis) for name in ("query", "key", "value", "up")},
        **{f"*/{name}/weight": P(None, axis) for name in ("out", "down")},
    }
