"""What only `transformers` knows of a model: its names in memory, its tied weights, and the tensors that it ignores.

It builds the model on the meta device. Only the library's own classes are used, never code from the model's folder.
"""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from colofunc.core.errors import Error, describe, listing
from colofunc.core.lazy import deferred

Tensor = torch.Tensor

_OLD_BUFFERS = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$"]


def _config(settings: dict[str, Any] | None) -> Any:
    """None if transformers is not installed, or does not know the model."""
    if not settings or not isinstance(kind := settings.get("model_type"), str):
        return None
    try:
        from transformers import CONFIG_MAPPING
    except ImportError:
        return None
    # These name kernels, which transformers may fetch from the hub and import. No weight's name depends on them.
    kept = _without(settings, re.compile("attn_implementation|experts_implementation|auto_map"))
    try:
        return CONFIG_MAPPING[kind].from_dict(kept) if kind in CONFIG_MAPPING else None
    except Exception as error:
        raise Error(f"transformers cannot use this {kind} config: {error}") from error


def _without(settings: dict[str, Any], keys: re.Pattern[str]) -> dict[str, Any]:
    return {
        key: _without(value, keys) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in settings.items()
        if not keys.search(str(key))
    }


def _models(config: Any, names: list[str]) -> Iterator[Any]:
    import transformers

    for name in names:
        try:
            kind = getattr(transformers, name)
            if issubclass(kind, transformers.PreTrainedModel) and kind.config_class is type(config):
                with torch.device("meta"), torch.random.fork_rng(devices=[]):
                    model = kind(copy.deepcopy(config))
            else:
                continue
        except Exception:  # not a model, or a head that this config does not allow
            continue
        yield model


def declared(settings: dict[str, Any] | None) -> Any:
    """The model that a config names, or None."""
    config = _config(settings)
    return None if config is None else next(_models(config, config.architectures or []), None)


def ties(model: Any) -> list[list[str]]:
    return [group for group in _groups(model) if len(group) > 1]


def _groups(model: Any) -> list[list[str]]:
    found: dict[int, list[str]] = {}
    for name, x in model.state_dict(keep_vars=True).items():
        found.setdefault(id(x), []).append(name)
    return list(found.values())


def renamed(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file's tensors as `from_pretrained` would name them. Those that it fuses or splits are then read whole."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state, rules, prefix = model.state_dict(), get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    ignored = re.compile("|".join([*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]))
    found, converted = {}, dict[str, list[tuple[str, str]]]()
    for old in sorted(tensors, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(old, renamings, converters, prefix, state)
        if new not in state and old in state:
            new, pattern = old, None
        if pattern is not None and new in state:
            converted.setdefault(new, []).append((pattern, old))
        elif new in state or not ignored.search(new):
            found[old if new in found or pattern is not None else new] = tensors[old]
    for first, sources in converted.items():
        rule = next(rule for rule in converters if sources[0][0] in rule.source_patterns)
        inputs = [tensors[old] for _, old in sources]
        for name in (first.replace(rule.target_patterns[0], target) for target in rule.target_patterns):
            found[name] = deferred(functools.partial(_convert, model, rule, sources, first, name), *inputs)
    return found


def _convert(model: Any, rule: Any, sources: list[tuple[str, str]], first: str, name: str, *inputs: Tensor) -> Tensor:
    rule = copy.deepcopy(rule)
    for (pattern, old), x in zip(sources, inputs):
        rule.add_tensor(first, old, pattern, x)
    result = rule.convert(first, model=model, config=model.config)[name]
    return result[0] if isinstance(result, list) else result


def fitting(settings: dict[str, Any], params: Mapping[str, Tensor]) -> dict[str, Any]:
    """The config, naming the head that the params are of. If none fits, `from_pretrained` would draw random weights."""
    if (config := _config(settings)) is None:
        return settings
    import transformers

    stem, faults = type(config).__name__.removesuffix("Config"), []
    heads = [name for name in dir(transformers) if re.fullmatch(rf"{stem}(Model|For\w+|\w*Heads?Model)", name)]
    for model in _models(config, [*(config.architectures or []), *heads]):
        state = model.state_dict()
        odd = [f"{group[0]}  is missing" for group in _groups(model) if params.keys().isdisjoint(group)]
        for name, x in params.items():
            if name not in state or state[name].shape != x.shape:
                other = f"should be {list(state[name].shape)}" if name in state else "is not in the model"
                odd.append(f"{name}  {describe(x.dtype, x.shape)} {other}")
        if not odd:
            return settings | {"architectures": [type(model).__name__]}
        faults.append((len(odd), type(model).__name__, odd))
    if not faults:
        return settings
    _, name, odd = min(faults, key=lambda fault: fault[0])
    raise Error(
        f"export(): the params do not fit this config's {name}:{listing(odd)}"
        "Give the config of the model that cf.from_module was given, with any adapters merged."
    )
