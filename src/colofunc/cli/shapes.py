"""The models that `colofunc plan` knows: their losses and the shapes of their params, with no weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import colofunc as cf
from colofunc.cli import pretrained
from colofunc.cli.options import suggestion
from colofunc.models import gpt, llama

_MOST_LAYERS = 512
_LONGEST = 8192  # of the rows that a model gets by default


def _llama(vocabulary: int, layers: int, heads: int, kv_heads: int, hidden: int) -> llama.Config:
    return llama.Config(
        vocabulary=vocabulary, layers=layers, heads=heads, kv_heads=kv_heads, width=128 * heads, hidden=hidden
    )


# Each with the length of its training.
PRESETS: dict[str, tuple[Any, int]] = {
    "gpt2": (gpt.Config(), 1024),
    "gpt2-medium": (gpt.Config(layers=24, heads=16, width=1024), 1024),
    "gpt2-large": (gpt.Config(layers=36, heads=20, width=1280), 1024),
    "gpt2-xl": (gpt.Config(layers=48, heads=25, width=1600), 1024),
    "gpt3-175b": (gpt.Config(layers=96, heads=96, width=12288, length=2048), 2048),
    "llama2-7b": (_llama(32000, 32, 32, 32, 11008), 4096),
    "llama2-13b": (_llama(32000, 40, 40, 40, 13824), 4096),
    "llama2-70b": (_llama(32000, 80, 64, 8, 28672), 4096),
    "llama3-8b": (_llama(128256, 32, 32, 8, 14336), 8192),
    "llama3-70b": (_llama(128256, 80, 64, 8, 28672), 8192),
    "llama3-405b": (_llama(128256, 126, 128, 8, 53248), 8192),
}


class Shapes(NamedTuple):
    params: Any
    loss: Callable[..., torch.Tensor]  # of (params, batch), where the batch has "tokens" and "targets"
    length: int


def shapes_of(name: str, length: int | None) -> Shapes:
    if name.lower() not in PRESETS:
        return _hugging_face(name, length)
    config, usual = PRESETS[name.lower()]
    module: Any = gpt if isinstance(config, gpt.Config) else llama
    _check_length(name, length or usual, getattr(config, "length", 0))
    with torch.device("meta"):
        return Shapes(module.init(config), functools.partial(module.loss, config=config), length or usual)


def _check_length(name: str, length: int, longest: int) -> None:
    if length > longest > 0:
        raise cf.Error(f"--length {length} is more than the {longest} positions of {name}.")


def _hugging_face(name: str, length: int | None) -> Shapes:
    remedy = f"{suggestion(name, PRESETS)}Give {', '.join(PRESETS)}, or a Hugging Face name, config or folder."
    made, kind, _ = pretrained.classes_of(pretrained.load_config(name, remedy) | {"dtype": "float32"})
    text = made.get_text_config()
    if not 0 < (layers := getattr(text, "num_hidden_layers", 1)) <= _MOST_LAYERS:
        raise cf.Error(f"--model: a model has 1 to {_MOST_LAYERS} layers, but {name} has {layers}.")
    longest = pretrained.longest_row(made, 0)
    _check_length(name, length := length or (min(longest, _LONGEST) if longest > 0 else 2048), longest)
    try:
        with torch.device("meta"):
            params, apply = cf.from_module(kind(made), training=True)
    except Exception as error:
        raise cf.Error(f"--model: transformers cannot build {name}: {' '.join(str(error).split())}") from error

    def loss(params: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = apply(params, input_ids=batch["tokens"]).logits
        return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())

    return Shapes(params, loss, length)
