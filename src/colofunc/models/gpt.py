"""GPT-2: pre-norm blocks, learned positions, and a head tied to the embedding.

>>> config = Config(vocabulary=50, length=16, layers=2, heads=2, width=8)
>>> apply(init(config), torch.zeros(3, 5, dtype=torch.int64), config).shape
torch.Size([3, 5, 50])
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc import nn
from colofunc.core.errors import Error, listing
from colofunc.core.spec import P

__all__ = ["Config", "apply", "from_huggingface", "init", "layouts", "loss"]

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


def apply(params: Params, tokens: Tensor, config: Config, *, training: bool = False) -> Tensor:
    """The logits `[batch, length, vocabulary]` of the token after each of `tokens: [batch, length]`."""
    if tokens.shape[-1] > config.length:
        raise Error(f"gpt.apply(): {tokens.shape[-1]} tokens a row are more than the config's length, {config.length}.")
    rate = config.dropout if training else 0.0
    norm = functools.partial(nn.layer_norm, eps=config.eps)
    gelu = functools.partial(F.gelu, approximate="tanh" if config.tanh_gelu else "none")

    x = F.dropout(F.embedding(tokens, params["embed"]) + params["positions"][: tokens.shape[-1]], rate)
    for layer in params["layers"]:
        y = norm(layer["attention_norm"], x)
        x = x + F.dropout(nn.attention(layer["attention"], y, heads=config.heads, causal=True, dropout=rate), rate)
        x = x + F.dropout(nn.mlp(layer["mlp"], norm(layer["mlp_norm"], x), activation=gelu), rate)
    return F.linear(norm(params["norm"], x), params["embed"])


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


def from_huggingface(model: Any) -> tuple[Config, Params]:
    """The config and a copy of the weights of a `transformers.GPT2LMHeadModel`, for the same logits."""
    if getattr(getattr(model, "config", None), "model_type", None) != "gpt2" or not hasattr(model, "lm_head"):
        raise Error(f"gpt.from_huggingface(): expected a GPT2LMHeadModel, not a {type(model).__name__}.")
    theirs, body = model.config, model.transformer
    supported = {
        "activation_function": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "tie_word_embeddings": (True,),
    }
    if odd := [
        f"{key}={getattr(theirs, key)!r}" for key, ours in supported.items() if getattr(theirs, key) not in ours
    ]:
        raise Error(f"gpt.from_huggingface(): this GPT has no{listing(odd)}Use cf.from_module(model), which runs any.")

    def own(x: Tensor) -> Tensor:
        return x.detach().clone(memory_format=torch.contiguous_format)

    def norm(module: Any) -> Params:
        return {"weight": own(module.weight), "bias": own(module.bias)}

    def linears(module: Any, *names: str) -> Params:
        """A `Conv1D` holds the transposes of one or more linears, side by side."""
        parts = zip(names, module.weight.T.chunk(len(names)), module.bias.chunk(len(names)))
        return {name: {"weight": own(weight), "bias": own(bias)} for name, weight, bias in parts}

    config = Config(
        vocabulary=theirs.vocab_size,
        length=theirs.n_positions,
        layers=theirs.n_layer,
        heads=theirs.n_head,
        width=theirs.n_embd,
        hidden=theirs.n_inner,
        tanh_gelu=theirs.activation_function != "gelu",
        eps=theirs.layer_norm_epsilon,
        dropout=theirs.resid_pdrop,
    )
    layers = [
        {
            "attention_norm": norm(block.ln_1),
            "attention": linears(block.attn.c_attn, "query", "key", "value") | linears(block.attn.c_proj, "out"),
            "mlp_norm": norm(block.ln_2),
            "mlp": linears(block.mlp.c_fc, "up") | linears(block.mlp.c_proj, "down"),
        }
        for block in body.h
    ]
    embed, positions = own(body.wte.weight), own(body.wpe.weight)
    return config, {"embed": embed, "positions": positions, "layers": layers, "norm": norm(body.ln_f)}
