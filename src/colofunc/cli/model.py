"""What the trainer needs of a model, for ours. `pretrained` has the same two functions for Hugging Face's."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import colofunc as cf
from colofunc.cli.options import flag, suggestion
from colofunc.cli.settings import Settings

_SMALL = {"layers": 4, "heads": 4, "width": 128}
_FROM_FLAGS = {"remat": "--remat", "expert_axis": "--mesh ep=N", "batch_axes": "--mesh"}


@dataclass(frozen=True)
class Description:
    """Plain values, which are settled before any rank starts."""

    config: dict[str, Any]
    vocabulary: int
    masked: bool  # whether it learns to fill in tokens, and not to predict the next
    most_ranks: dict[str, tuple[int, str]]  # for each axis, how many of what its ranks would share


@dataclass(frozen=True)
class Model:
    params: Any  # as `step.init` takes them
    loss: Callable[..., Tensor]  # of (params, batch, training=True)
    logits: Callable[[Any, Tensor], Tensor]
    layouts: dict[str, cf.P]


def sizes_of(settings: Settings) -> dict[str, Any]:
    """The sizes that have flags of their own, at their defaults unless they are given."""
    defaults = _SMALL | ({} if settings.model == "llama" else {"dropout": 0.0})
    return {name: getattr(settings, name) or settings.model_config.get(name, size) for name, size in defaults.items()}


def describe(settings: Settings, vocabulary: int | None, has_mask: bool) -> Description:
    name, extra = settings.model, settings.model_config
    kinds = typing.get_type_hints(getattr(cf.models, name).Config)
    _check_fields(settings, kinds)
    if vocabulary is None and "vocabulary" not in extra:
        raise cf.Error("The data does not say its vocabulary. Name its --tokenizer, or --model-config vocabulary=N.")
    values = sizes_of(settings) | {"vocabulary": (vocabulary or 0) + (name == "bert" and not has_mask)}
    values |= {"hidden": 8 * -(-values["width"] // 3)} if name == "llama" else {"length": settings.length}
    values |= {"bias": False, "tanh_gelu": False} if name == "gpt" else {}  # nanoGPT's recipe
    config = dataclasses.asdict(getattr(cf.models, name).Config(**values | extra))
    if config["width"] % config["heads"] and not config.get("head_width"):
        raise cf.Error(f"--heads {config['heads']} must divide --width {config['width']}.")
    if config.get("length", settings.length) < settings.length:
        raise cf.Error(f"--length {settings.length} is more than the model's length, {config['length']}.")
    most = {"tp": (config["heads"], "heads"), "pp": (config["layers"], "layers")}
    return Description(
        config, config["vocabulary"], name == "bert", most | {"ep": (config.get("experts", 0), "experts")}
    )


def _check_fields(settings: Settings, kinds: dict[str, Any]) -> None:
    if settings.dropout and "dropout" not in kinds:
        raise cf.Error(f"--dropout: {settings.model} has none.")
    for key, value in settings.model_config.items():
        if key not in kinds:
            known = [name for name in kinds if name not in _FROM_FLAGS]
            raise cf.Error(
                f"--model-config: {settings.model} has no {key!r}. {suggestion(key, known)}It has {', '.join(known)}."
            )
        if key in _FROM_FLAGS:
            raise cf.Error(f"--model-config: {key} follows from {_FROM_FLAGS[key]}. Use that.")
        if key in (*_SMALL, "dropout") and getattr(settings, key) not in (None, value):
            raise cf.Error(f"--model-config: {key} is also given as {flag(key)}. Keep one.")
        allowed = [typing.get_origin(each) or each for each in typing.get_args(kinds[key]) or [kinds[key]]]
        fits = {list: tuple, int: int if int in allowed else float}.get(type(value), type(value)) in allowed
        least = 1 if int in allowed and key != "experts" else 0
        if not fits or (type(value) in (int, float) and not value >= least) or (key == "dropout" and value >= 1):
            raise cf.Error(f"--model-config: {key} cannot be {value!r}. See {settings.model}.Config.")


def build(settings: Settings, config: dict[str, Any], mesh: cf.Mesh, resumed: bool) -> Model:
    module, sizes = getattr(cf.models, settings.model), mesh.shape
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in config.items()}
    values["remat"] = settings.remat == "everything"
    if "ep" in sizes and settings.model == "llama":
        values |= {"expert_axis": "ep", "batch_axes": ("dp", "ep")}
    own = module.Config(**values)
    return Model(
        functools.partial(module.init, own),
        functools.partial(module.loss, config=own),
        functools.partial(module.apply, config=own),
        module.layouts(own, "tp" if "tp" in sizes else None),
    )
