"""Llama: RMS norms, rotary positions, grouped queries and SwiGLU. With experts, it is Mixtral.

>>> import torch
>>> config = Config(vocabulary=50, layers=2, heads=4, kv_heads=2, width=16, hidden=32, experts=4)
>>> apply(init(config), torch.zeros(3, 5, dtype=torch.int64), config).shape
torch.Size([3, 5, 50])
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from colofunc import nn
from colofunc.core.spec import P
from colofunc.nn.self_attention import Attend
from colofunc.transforms.remat import remat

__all__ = ["Config", "apply", "init", "layouts", "loss"]

Params = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are Llama 2 7B's."""

    vocabulary: int = 32000
    layers: int = 32
    heads: int = 32
    kv_heads: int | None = None  # as many as heads unless given
    width: int = 4096
    head_width: int | None = None  # width / heads unless given
    hidden: int = 11008  # of the MLP, or of each expert
    tied: bool = False  # whether the head is the embedding
    eps: float = 1e-5
    rope_base: float = 10000.0
    rope_stretch: tuple[float, ...] | None = None
    remat: bool = False  # whether the backward pass computes each block again

    # With experts, each MLP is an `nn.moe` whose groups are the rows of the batch.
    experts: int = 0
    top_k: int = 2
    capacity_factor: float | None = 1.25
    balance_weight: float = 1e-2
    z_weight: float = 1e-3
    expert_axis: str | None = None
    batch_axes: tuple[str, ...] = ()


def init(config: Config) -> Params:
    """Normal weights of deviation 0.02. Those that write to the residual stream shrink with the depth."""
    width, out_std = config.width, 0.02 / (2 * config.layers) ** 0.5

    def layer() -> Params:
        return {
            "attention_norm": nn.init_norm(width),
            "attention": nn.init_attention(
                width, config.heads, kv_heads=config.kv_heads, head_width=config.head_width, out_std=out_std
            ),
            "mlp_norm": nn.init_norm(width),
            "mlp": nn.init_moe(width, config.hidden, config.experts, gated=True, out_std=out_std)
            if config.experts
            else nn.init_mlp(width, config.hidden, gated=True, out_std=out_std),
        }

    tables = {name: nn.normal(config.vocabulary, width) for name in (("embed",) if config.tied else ("embed", "head"))}
    return {**tables, "layers": [layer() for _ in range(config.layers)], "norm": nn.init_norm(width)}


# `apply` is `embed`, a `block` for each layer, and `head`. `cf.inference` runs these one by one, with its own `attend`.


def embed(params: Params, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, params["embed"])


def block(layer: Params, x: Tensor, config: Config, attend: Attend | None = None) -> tuple[Tensor, Tensor | float]:
    """The new residual stream, and the router's weighted losses. An `attend` knows the positions, and turns by them."""
    rotate = None if attend else functools.partial(nn.rope, base=config.rope_base, stretch=config.rope_stretch)
    y = nn.rms_norm(layer["attention_norm"], x, eps=config.eps)
    x = x + nn.attention(layer["attention"], y, heads=config.heads, causal=True, rotate=rotate, attend=attend)
    y = nn.rms_norm(layer["mlp_norm"], x, eps=config.eps)
    if not config.experts:
        return x + nn.mlp(layer["mlp"], y, activation=F.silu), 0.0
    y, routing = nn.moe(
        layer["mlp"],
        y,
        top_k=config.top_k,
        capacity_factor=config.capacity_factor,
        activation=F.silu,
        expert_axis=config.expert_axis,
        batch_axes=config.batch_axes,
    )
    return x + y, config.balance_weight * routing["balance_loss"] + config.z_weight * routing["z_loss"]


def head(params: Params, x: Tensor, config: Config) -> Tensor:
    return F.linear(nn.rms_norm(params["norm"], x, eps=config.eps), params["embed" if config.tied else "head"])


def _forward(params: Params, tokens: Tensor, config: Config) -> tuple[Tensor, Tensor | float]:
    x, penalties = embed(params, tokens), []
    for layer in params["layers"]:
        x, penalty = (remat(block) if config.remat else block)(layer, x, config)
        penalties.append(penalty)
    return head(params, x, config), sum(penalties) / len(penalties)


def apply(params: Params, tokens: Tensor, config: Config) -> Tensor:
    """The logits `[batch, length, vocabulary]` of the token after each of `tokens: [batch, length]`."""
    return _forward(params, tokens, config)[0]


def loss(params: Params, batch: dict[str, Tensor], config: Config, *, training: bool = True) -> Tensor:
    """The mean cross-entropy of `batch["targets"]`, each the token after its place in `batch["tokens"]`, or -100.

    In training, the routers' weighted losses are added, as a mean over the layers.
    """
    logits, penalty = _forward(params, batch["tokens"], config)
    entropy = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
    return entropy + penalty if training and config.experts else entropy


def layouts(config: Config, axis: str | None = "tp") -> dict[str, P]:
    """Heads, hidden units and the vocabulary are split over `axis`, and experts over the config's `expert_axis`."""
    specs = {"embed": P(axis)} if config.tied else {"embed": P(axis), "head": P(axis)}
    specs |= {f"*/{name}/weight": P(axis) for name in ("query", "key", "value")} | {"*/out/weight": P(None, axis)}
    if not config.experts:
        return specs | {"*/gate/weight": P(axis), "*/up/weight": P(axis), "*/down/weight": P(None, axis)}
    return specs | {"*/experts/down": P(config.expert_axis, None, axis), "*/experts/*": P(config.expert_axis, axis)}
