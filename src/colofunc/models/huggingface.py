"""Hugging Face's weights, in the shapes of our models. It reads the module that it is given, and imports none."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import Box, Factor
from colofunc.core.lazy import Lazy
from colofunc.models import gpt, llama

Params = dict[str, Any]

_REMEDY = "cf.from_module(model) runs any model as it is."


def from_huggingface(model: torch.nn.Module) -> tuple[Any, Params]:
    """A config and a copy of the weights, with which `gpt.apply` or `llama.apply` gives `model`'s logits.

    `model` is a `GPT2LMHeadModel`, a `LlamaForCausalLM` or a `MixtralForCausalLM`. A setting that would change the
    logits, and that our models lack, is an error.
    """
    config, params = _viewed(model)
    return config, tree.map_tensors(lambda x: x.detach().clone(memory_format=torch.contiguous_format), params)


def from_stored(model: torch.nn.Module, stored: Mapping[str, Lazy]) -> tuple[Any, Params]:
    """Likewise for a model on the meta device, whose weights are `stored` by name. They stay lazy."""
    config, views = _viewed(model)
    by_memory = {x.untyped_storage(): stored[name] for name, x in model.named_parameters()}
    return config, tree.map_tensors(lambda view: _lazy_view(by_memory[view.untyped_storage()], view), views)


def _lazy_view(stored: Lazy, view: Tensor) -> Lazy:
    """What `view` is of its parameter, of the stored weight. Reading a piece of it reads only that piece."""
    order = sorted(range(view.dim()), key=lambda dim: -view.stride()[dim])  # its dim for each of the stored ones
    corner = torch.unravel_index(torch.tensor(view.storage_offset()), stored.shape)
    parts = [
        Factor(whole // view.shape[dim], int(first) // view.shape[dim], 1)
        for dim, whole, first in zip(order, stored.shape, corner)
    ]
    source = functools.partial(_read_view, stored, order, parts)
    return Lazy(tuple(view.shape), stored.dtype, source, f"{stored.origin} {view.storage_offset()}")


def _read_view(stored: Lazy, order: list[int], parts: list[Factor], box: Box) -> Tensor:
    piece = stored.source(tuple((part, *box[dim]) if part.size > 1 else box[dim] for dim, part in zip(order, parts)))
    return piece.movedim(tuple(range(len(order))), tuple(order)).contiguous()


def _viewed(model: torch.nn.Module) -> tuple[Any, Params]:
    """Each leaf is a parameter of `model`, or a view: its transpose, or one of its equal parts."""
    convert = {"GPT2LMHeadModel": _gpt, "LlamaForCausalLM": _llama, "MixtralForCausalLM": _llama}
    if (name := type(model).__name__) not in convert:
        raise Error(f"from_huggingface(): expected one of {', '.join(convert)}, not a {name}. {_REMEDY}")
    if adapted := [path for path, part in model.named_modules() if hasattr(part, "base_layer")]:
        raise Error(f"from_huggingface(): these layers have adapters:{listing(adapted)}Merge them first. {_REMEDY}")
    return convert[name](model)


def _require(settings: dict[str, Any], **supported: tuple[Any, ...]) -> None:
    if odd := [f"{key}={settings[key]!r}" for key, ours in supported.items() if settings.get(key, ours[0]) not in ours]:
        raise Error(f"from_huggingface(): colofunc's model lacks these settings:{listing(odd)}{_REMEDY}")


def _own(module: Any) -> Params:
    return {name: x for name in ("weight", "bias") if (x := getattr(module, name, None)) is not None}


def _gpt(model: Any) -> tuple[gpt.Config, Params]:
    theirs, body = model.config, model.transformer
    head, table = model.lm_head.weight, body.wte.weight
    _require(
        theirs.to_dict() | {"tie_word_embeddings": head is table or (not head.is_meta and torch.equal(head, table))},
        activation_function=("gelu", "gelu_new", "gelu_pytorch_tanh"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        tie_word_embeddings=(True,),
    )

    def linears(module: Any, *names: str) -> Params:
        """A `Conv1D` holds the transposes of one or more linears, side by side."""
        parts = zip(names, module.weight.T.chunk(len(names)), module.bias.chunk(len(names)))
        return {name: {"weight": weight, "bias": bias} for name, weight, bias in parts}

    config = gpt.Config(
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
            "attention_norm": _own(block.ln_1),
            "attention": linears(block.attn.c_attn, "query", "key", "value") | linears(block.attn.c_proj, "out"),
            "mlp_norm": _own(block.ln_2),
            "mlp": linears(block.mlp.c_fc, "up") | linears(block.mlp.c_proj, "down"),
        }
        for block in body.h
    ]
    return config, {"embed": body.wte.weight, "positions": body.wpe.weight, "layers": layers, "norm": _own(body.ln_f)}


def _llama(model: Any) -> tuple[llama.Config, Params]:
    theirs, body, rope = model.config, model.model, model.config.rope_parameters
    _require(
        theirs.to_dict() | rope,
        hidden_act=("silu",),
        attention_bias=(False,),
        mlp_bias=(False,),
        sliding_window=(None,),
        rope_type=("default", "linear", "llama3"),
        partial_rotary_factor=(1.0, None),
    )
    experts = getattr(theirs, "num_local_experts", 0)
    if experts and theirs.num_experts_per_tok == 1:  # Mixtral scales a single weight to 1, and `nn.moe` does not
        raise Error(f"from_huggingface(): colofunc's model lacks Mixtral's num_experts_per_tok=1. {_REMEDY}")
    speeds = body.rotary_emb.inv_freq.tolist()
    stretch = tuple(rope["rope_theta"] ** (-pair / len(speeds)) / speed for pair, speed in enumerate(speeds))
    config = llama.Config(
        vocabulary=theirs.vocab_size,
        layers=theirs.num_hidden_layers,
        heads=theirs.num_attention_heads,
        kv_heads=theirs.num_key_value_heads,
        width=theirs.hidden_size,
        head_width=2 * len(speeds),
        hidden=theirs.intermediate_size,
        tied=model.lm_head.weight is body.embed_tokens.weight,
        eps=theirs.rms_norm_eps,
        rope_base=rope["rope_theta"],
        rope_stretch=None if rope["rope_type"] == "default" else stretch,
        **({"experts": experts, "top_k": theirs.num_experts_per_tok, "capacity_factor": None} if experts else {}),
    )

    def mlp(module: Any) -> Params:
        if not experts:
            return {name: _own(getattr(module, f"{name}_proj")) for name in ("gate", "up", "down")}
        gate, up = module.experts.gate_up_proj.chunk(2, 1)
        return {"router": _own(module.gate), "experts": {"gate": gate, "up": up, "down": module.experts.down_proj}}

    layers = [
        {
            "attention_norm": _own(block.input_layernorm),
            "attention": {
                name: _own(getattr(block.self_attn, f"{name[0]}_proj")) for name in ("query", "key", "value", "out")
            },
            "mlp_norm": _own(block.post_attention_layernorm),
            "mlp": mlp(block.mlp),
        }
        for block in body.layers
    ]
    head = {} if config.tied else {"head": model.lm_head.weight}
    return config, {"embed": body.embed_tokens.weight, **head, "layers": layers, "norm": _own(body.norm)}
