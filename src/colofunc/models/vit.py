"""The vision transformer: pre-norm blocks over an image's patches, and a class read from one more token.

>>> config = Config(size=8, patch=4, classes=10, layers=2, heads=2, width=8)
>>> apply(init(config), torch.zeros(5, 3, 8, 8), config).shape
torch.Size([5, 10])
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from colofunc import nn
from colofunc.core.errors import Error
from colofunc.core.spec import P
from colofunc.transforms.remat import remat

__all__ = ["Config", "apply", "init", "layouts", "loss"]

Params = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are ViT-B/16's."""

    size: int = 224  # pixels along each side of an image
    patch: int = 16
    channels: int = 3
    classes: int = 1000
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int | None = None  # of the MLP; 4 * width unless given
    eps: float = 1e-6
    dropout: float = 0.0
    remat: bool = False  # whether the backward pass computes each block again

    def __post_init__(self) -> None:
        if self.patch < 1 or self.size % self.patch:
            raise Error(f"vit.Config(): patch ({self.patch}) must divide size ({self.size}).")


def init(config: Config) -> Params:
    """Normal weights of deviation 0.02, and zero biases."""
    width = config.width
    return {
        "embed": nn.init_linear(config.channels * config.patch**2, width, bias=True),
        "class_token": nn.truncated_normal(width),
        "positions": nn.truncated_normal(1 + (config.size // config.patch) ** 2, width),
        "layers": [
            {
                "attention_norm": nn.init_norm(width, bias=True),
                "attention": nn.init_attention(width, config.heads, bias=True),
                "mlp_norm": nn.init_norm(width, bias=True),
                "mlp": nn.init_mlp(width, config.hidden or 4 * width, bias=True),
            }
            for _ in range(config.layers)
        ],
        "norm": nn.init_norm(width, bias=True),
        "head": nn.init_linear(width, config.classes, bias=True),
    }


def _block(layer: Params, x: Tensor, config: Config, rate: float) -> Tensor:
    y = nn.layer_norm(layer["attention_norm"], x, eps=config.eps)
    x = x + F.dropout(nn.attention(layer["attention"], y, heads=config.heads), rate)
    y = nn.layer_norm(layer["mlp_norm"], x, eps=config.eps)
    return x + F.dropout(nn.mlp(layer["mlp"], y), rate)


def apply(params: Params, images: Tensor, config: Config, *, training: bool = False) -> Tensor:
    """The logits `[batch, classes]` of `images: [batch, channels, size, size]`."""
    if (found := list(images.shape[1:])) != (wanted := [config.channels, config.size, config.size]):
        raise Error(f"vit.apply(): each image is {found}, but the config's channels and size make it {wanted}.")
    rate, block = config.dropout if training else 0.0, remat(_block) if config.remat else _block
    patches = rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=config.patch, q=config.patch)
    x = torch.cat([params["class_token"].expand(len(images), 1, -1), nn.linear(params["embed"], patches)], 1)
    x = F.dropout(x + params["positions"], rate)
    for layer in params["layers"]:
        x = block(layer, x, config, rate)
    return nn.linear(params["head"], nn.layer_norm(params["norm"], x[:, 0], eps=config.eps))


def loss(params: Params, batch: dict[str, Tensor], config: Config, *, training: bool = True) -> Tensor:
    """The mean cross-entropy of `batch["targets"]`, the classes of `batch["images"]`."""
    return F.cross_entropy(apply(params, batch["images"], config, training=training), batch["targets"])


def layouts(config: Config, axis: str = "tp") -> dict[str, P]:
    """Megatron's tensor parallelism: heads and hidden units are split over `axis`."""
    return {
        **{f"*/{name}/*": P(axis) for name in ("query", "key", "value", "up")},
        **{f"*/{name}/weight": P(None, axis) for name in ("out", "down")},
    }
