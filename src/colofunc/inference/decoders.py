"""What the engine needs to know of each model: its three parts, and the leaves that they read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from colofunc.core.errors import Error
from colofunc.core.spec import P
from colofunc.models import gpt, llama
from colofunc.nn.self_attention import Attend, rope_angles

Params = dict[str, Any]


@dataclass(frozen=True)
class Decoder:
    embed: Callable[[Params, Tensor, Tensor], Tensor]  # of tokens and their positions
    block: Callable[[Params, Tensor, Attend], Tensor]
    head: Callable[[Params, Tensor], Tensor]
    embed_reads: tuple[str, ...]
    head_reads: tuple[str, ...]
    init: Callable[[], Params]
    layouts: Callable[[dict[str, int]], dict[str, P]]  # for a mesh's axes
    vocabulary: int
    head_width: int
    length: int | None = None  # the most positions, if they are learned
    angles: Callable[[Tensor, torch.dtype], Tensor] | None = None  # of positions, if they are rotary


def decoder_of(config: Any) -> Decoder:
    if isinstance(config, gpt.Config):
        return _gpt(config)
    if isinstance(config, llama.Config):
        # With a capacity, a token could lose its expert to another request's. Here the weights say where experts lie.
        return _llama(replace(config, capacity_factor=None, expert_axis=None, batch_axes=()), config.expert_axis)
    raise Error(
        f"Engine(): config must be a cf.models.gpt.Config or llama.Config, not a {type(config).__name__}. "
        "cf.models.from_huggingface(model) gives one, and its params."
    )


def _gpt(config: gpt.Config) -> Decoder:
    return Decoder(
        embed=gpt.embed,
        block=lambda layer, x, attend: gpt.block(layer, x, config, attend=attend),
        head=functools.partial(gpt.head, config=config),
        embed_reads=("embed", "positions"),
        head_reads=("norm", "embed"),
        init=functools.partial(gpt.init, config),
        layouts=lambda sizes: gpt.layouts(config) if "tp" in sizes else {},
        vocabulary=config.vocabulary,
        head_width=config.width // config.heads,
        length=config.length,
    )


def _llama(config: llama.Config, expert_axis: str | None) -> Decoder:
    width, expert_axis = config.head_width or config.width // config.heads, expert_axis or "ep"
    return Decoder(
        embed=lambda params, tokens, _: llama.embed(params, tokens),
        block=lambda layer, x, attend: llama.block(layer, x, config, attend)[0],
        head=functools.partial(llama.head, config=config),
        embed_reads=("embed",),
        head_reads=("norm", "embed" if config.tied else "head"),
        init=functools.partial(llama.init, config),
        layouts=lambda sizes: llama.layouts(
            replace(config, expert_axis=expert_axis if expert_axis in sizes else None), "tp" if "tp" in sizes else None
        ),
        vocabulary=config.vocabulary,
        head_width=width,
        angles=lambda positions, dtype: rope_angles(
            positions, width // 2, dtype, config.rope_base, config.rope_stretch
        ),
    )
