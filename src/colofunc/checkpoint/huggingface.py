"""Hugging Face's folders of safetensors, as lazy leaves."""

import functools
import json
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from colofunc.checkpoint import architecture, encoding, memory, slices
from colofunc.checkpoint.files import MALFORMED, File, damaged, opened
from colofunc.core.errors import Error
from colofunc.core.layout import Box, Factor, shape_of
from colofunc.core.lazy import Lazy
from colofunc.core.tree import Tree

Tensor = torch.Tensor

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def is_hub_name(path: Any) -> bool:
    """`runs/last` is a mistyped folder, and not a name, where `runs` exists."""
    if not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path, re.ASCII):
        return False
    return not os.path.lexists(path.partition("/")[0])


def download(name: str, file: str, revision: str | None = None) -> Path | None:
    """A file of a model on the hub, through the hub's cache. None if the model has no such file."""
    try:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise Error(f"There is no folder {name}. For a model on the hub, install colofunc[huggingface].") from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and file != CONFIG:
            return None
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"There is no folder {name}, and the Hugging Face hub gave no such model: {cause}") from error


def root_of(folder: Path) -> Path:
    """How far the folder's links may lead. In the hub's cache, all files are links to its blobs."""
    in_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parents[2] if in_cache else folder


def read_json(path: Path) -> dict[str, Any]:
    with opened(path, root_of(path.parent)) as file:
        try:
            return {**json.loads(file.read())}
        except MALFORMED as error:
            raise damaged(path, f"it is not a JSON object ({error})") from None


def _shards(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) and "\0" not in name for name in names.values()):
        raise damaged(index, "it has no weight_map from tensors to files")
    if outside := [name for name in names.values() if Path(name).name != name]:
        raise Error(f"{index} names {outside[0]}, which is not in its folder.")
    return sorted(set(names.values()))


def find(path: Any, folder: Path) -> "Weights | None":
    """The weights in a folder, in one safetensors file, or under a name on the hub."""
    if os.fspath(path).endswith(".safetensors") and folder.is_file():
        return Weights(folder.parent, [folder.name], None)
    if is_hub_name(path) and (config := download(path, CONFIG)):
        folder = config.parent
        if not download(path, SINGLE, folder.name):
            if not (index := download(path, INDEX, folder.name)):
                raise Error(f"The hub gave no {SINGLE} for {path}: it is out of reach, or has only pickled weights.")
            for shard in _shards(index):
                download(path, shard, folder.name)
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        return None
    names = [SINGLE] if (folder / SINGLE).exists() else _shards(folder / INDEX)
    return Weights(folder, names, read_json(folder / CONFIG) if (folder / CONFIG).exists() else None)


def _read(file: File, name: str, box: Box) -> Tensor:
    dtype, shape = file.entries[name]
    target = memory.empty(shape_of(box), dtype)
    if target.numel():
        shared = [slices.overlaps((Factor(length, 0, length),), wanted) for length, wanted in zip(shape, box)]
        file.read(name, shape, shared, target)
    return target


class Weights:
    def __init__(self, folder: Path, names: list[str], config: dict[str, Any] | None) -> None:
        self.folder, self.config = folder, config
        self.files = [File(folder / name, root_of(folder)) for name in names]
        self.tensors: dict[str, Tensor] = {}
        for file in self.files:
            for name, (dtype, shape) in file.entries.items():
                if name in self.tensors:
                    raise damaged(file.path, f"{name} is also in another file")
                self.tensors[name] = Lazy(
                    shape, dtype, functools.partial(_read, file, name), f"{file.path.name} {name}"
                )

    def _named(self) -> tuple[dict[str, Tensor], list[list[str]]]:
        """By the names that the model has in memory, and the groups of those that are one tied weight."""
        if self.config and self.config.get("quantization_config"):
            raise Error(f"{self.folder} holds quantized weights. Load the model that they were made from.")
        if (model := architecture.declared(self.config)) is None:
            return dict(self.tensors), []
        return architecture.renamed(model, self.tensors), architecture.ties(model)

    def tree(self, read: Callable[[Tensor], Tensor] = lambda x: x) -> dict[str, Tensor]:
        """Named as `from_module` names the config's architecture."""
        tensors, ties = self._named()
        return {name: read(x) for name, x in _untied(tensors, ties, {group[0] for group in ties}).items()}

    def fitted(self, like: Tree) -> Tree:
        """Named as `like` is, which may be another head on the same body, or nested where the names have dots."""
        wanted = {".".join(map(str, keys)): keys for keys, leaf in encoding.walk(like) if encoding.has_data(leaf)}
        tensors, ties = (dict(self.tensors), []) if set(wanted) == set(self.tensors) else self._named()
        names = _with_prefix([*tensors, *(name for group in ties for name in group)], set(wanted))
        tensors = {names[name]: x for name, x in tensors.items()}
        found: dict[Any, Any] = {}
        for name, x in _untied(tensors, [[names[name] for name in group] for group in ties], set(wanted)).items():
            *outer, last = wanted.get(name) or (name,)
            functools.reduce(lambda node, key: node.setdefault(key, {}), outer, found)[last] = x
        return found


def _with_prefix(names: list[str], wanted: set[str]) -> dict[str, str]:
    """A body's names lack the `transformer.` or `model.` that they have under a head. Adds or drops it if that fits."""
    options = [{name: name for name in names}]
    for prefix in sorted({name.partition(".")[0] + "." for name in (*names, *wanted)}):
        for changed in (map(prefix.__add__, names), (name.removeprefix(prefix) for name in names)):
            options.append(
                {old: new if new in wanted and old not in wanted else old for old, new in zip(names, changed)}
            )
    distinct = [option for option in options if len(set(option.values())) == len(option)]
    return max(distinct, key=lambda option: len(wanted.intersection(option.values())))


def _untied(tensors: dict[str, Tensor], ties: list[list[str]], wanted: set[str]) -> dict[str, Tensor]:
    """Each tied weight under its wanted names alone. A copy that differs is no copy, and stays."""
    for group in ties:
        if (given := [name for name in group if name in tensors]) and (kept := [x for x in group if x in wanted]):
            first = tensors[next((name for name in kept if name in given), given[0])]
            for name in set(given) - wanted:
                if tensors[name] is first or torch.equal(_first_rows(tensors[name]), _first_rows(first)):
                    del tensors[name]
                else:
                    warnings.warn(
                        f"The config ties {name} to {kept[0]}, but the files hold two different weights. "
                        "from_pretrained unties them, and a model that is built from the config alone must too.",
                        stacklevel=1,
                    )
            tensors |= {name: first for name in kept if name not in given}
    return tensors


def _first_rows(x: Any) -> Tensor:
    box = tuple((Factor(length, 0, length if dim else min(length, 8)),) for dim, length in enumerate(x.shape))
    return x.source(box).double()
