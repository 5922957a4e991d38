"""Our models' weights, in the names and shapes of Hugging Face's. It imports none of their code."""

import warnings
from typing import Any

import torch

from colofunc.core.errors import Error
from colofunc.core.lazy import deferred
from colofunc.models import gpt, llama

Params = dict[str, Any]
Tensor = torch.Tensor

_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}  # the defaults belong to their own tokenizers


def to_huggingface(config: gpt.Config | llama.Config, params: Params) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The reverse of `from_huggingface`: a config and a flat dict of weights, as `cf.checkpoint.export` takes them.

    >>> config = gpt.Config(vocabulary=50, length=16, layers=1, heads=2, width=8)
    >>> theirs, weights = to_huggingface(config, gpt.init(config))
    >>> theirs["architectures"], weights["transformer.h.0.attn.c_attn.weight"].shape
    (['GPT2LMHeadModel'], torch.Size([8, 24]))

    Lazy leaves stay lazy, and weights that need no change are not copied.
    """
    if not isinstance(config, gpt.Config | llama.Config):
        raise Error(f"to_huggingface(): only gpt and llama convert, not a {type(config).__module__}.Config.")
    try:
        return _gpt(config, params) if isinstance(config, gpt.Config) else _llama(config, params)
    except KeyError as error:
        raise Error(f"to_huggingface(): the params lack {error}, so they are not those of this config.") from None


def _side_by_side(*weights: Tensor) -> Tensor:
    return torch.cat(weights).t()


def _gpt(config: gpt.Config, params: Params) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights = {"wte.weight": params["embed"], "wpe.weight": params["positions"]}

    def add(name: str, *parts: Params) -> None:
        """A `Conv1D` holds the transposes of one or more linears, and GPT-2 always has biases."""
        weights[f"{name}.weight"] = weight = deferred(_side_by_side, *(part["weight"] for part in parts))
        zeros = torch.zeros(weight.shape[-1], dtype=weight.dtype, device=weight.device)
        weights[f"{name}.bias"] = deferred(_side_by_side, *(part["bias"] for part in parts)) if config.bias else zeros

    add("ln_f", params["norm"])
    for number, layer in enumerate(params["layers"]):
        add(f"h.{number}.ln_1", layer["attention_norm"])
        add(f"h.{number}.attn.c_attn", *(layer["attention"][name] for name in ("query", "key", "value")))
        add(f"h.{number}.attn.c_proj", layer["attention"]["out"])
        add(f"h.{number}.ln_2", layer["mlp_norm"])
        add(f"h.{number}.mlp.c_fc", layer["mlp"]["up"])
        add(f"h.{number}.mlp.c_proj", layer["mlp"]["down"])
    theirs = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocabulary,
        "n_positions": config.length,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_embd": config.width,
        "n_inner": config.hidden,
        "activation_function": "gelu_new" if config.tanh_gelu else "gelu",
        "layer_norm_epsilon": config.eps,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), float(config.dropout)),
    }
    return theirs | _NO_SPECIAL_TOKENS, {f"transformer.{name}": x for name, x in weights.items()}


def _fused(gate: Tensor, up: Tensor) -> Tensor:
    return torch.cat([gate, up], 1)


def _rope(config: llama.Config) -> dict[str, Any]:
    if config.rope_stretch is None:
        return {"rope_type": "default", "rope_theta": config.rope_base}
    # LongRoPE is the one kind that takes a factor for each pair. With equal lists it does nothing else.
    factors = {key: list(map(float, config.rope_stretch)) for key in ("short_factor", "long_factor")}
    neutral = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": 2048}
    return {"rope_type": "longrope", "rope_theta": config.rope_base, **factors, **neutral}


def _llama(config: llama.Config, params: Params) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if config.experts and config.top_k == 1:
        raise Error("to_huggingface(): with top_k=1 Mixtral scales an expert's weight to 1, and this model does not.")
    if config.experts and config.capacity_factor is not None:
        warnings.warn("Mixtral drops no tokens: its logits are those of capacity_factor=None.", stacklevel=3)
    weights = {"model.embed_tokens.weight": params["embed"], "model.norm.weight": params["norm"]["weight"]}
    weights |= {} if config.tied else {"lm_head.weight": params["head"]}
    for number, layer in enumerate(params["layers"]):
        mlp = layer["mlp"]
        linears = {f"self_attn.{name[0]}_proj": own for name, own in layer["attention"].items()}
        linears |= {"input_layernorm": layer["attention_norm"], "post_attention_layernorm": layer["mlp_norm"]}
        linears |= {"mlp.gate": mlp["router"]} if config.experts else {f"mlp.{name}_proj": mlp[name] for name in mlp}
        found = {f"{name}.{key}": x for name, own in linears.items() for key, x in own.items()}
        if config.experts:
            found["mlp.experts.gate_up_proj"] = deferred(_fused, mlp["experts"]["gate"], mlp["experts"]["up"])
            found["mlp.experts.down_proj"] = mlp["experts"]["down"]
        weights |= {f"model.layers.{number}.{name}": x for name, x in found.items()}
    theirs = {
        "model_type": "mixtral" if config.experts else "llama",
        "architectures": ["MixtralForCausalLM" if config.experts else "LlamaForCausalLM"],
        "vocab_size": config.vocabulary,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads or config.heads,
        "hidden_size": config.width,
        "head_dim": config.head_width or config.width // config.heads,
        "intermediate_size": config.hidden,
        "tie_word_embeddings": config.tied,
        "rms_norm_eps": config.eps,
        "rope_parameters": _rope(config),
        **({"num_local_experts": config.experts, "num_experts_per_tok": config.top_k} if config.experts else {}),
    }
    return theirs | _NO_SPECIAL_TOKENS, weights
