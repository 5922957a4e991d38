"""`export`: params as a folder that Hugging Face's `from_pretrained` opens, written one tensor at a time."""

import contextlib
import json
import os
import secrets
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from colofunc.api.placed import Placed
from colofunc.api.placement import unshard
from colofunc.checkpoint import architecture, files, folders, huggingface
from colofunc.checkpoint.huggingface import CONFIG, INDEX, SINGLE
from colofunc.checkpoint.saving import StrPath, check_tensors, join_job
from colofunc.core.errors import Error
from colofunc.core.lazy import loaded
from colofunc.core.mesh import rank
from colofunc.runtime.agreement import together

Tensor = torch.Tensor

SHARD_BYTES = 5 * 10**9
_COMPANIONS = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
]


def export(
    path: StrPath,
    params: Mapping[str, Tensor],
    config: Any,
    *,
    tokenizer: StrPath | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Writes a folder that `from_pretrained` opens. Every rank calls it, and rank 0 writes a tensor at a time.

    `params` is `from_module`'s flat dict, and may be placed or lazy. `config` is the model's config, as an object or a
    dict, or the folder or hub name that has it. The tokenizer's files are copied from there, or from `tokenizer`.
    `dtype` casts the floating-point weights. A folder that has a model is refused.
    """
    join_job()
    with together():
        folder = folders.absolute("export()", path)
        if not isinstance(params, Mapping) or not all(
            isinstance(name, str) and isinstance(x, Tensor) for name, x in params.items()
        ):
            raise Error("export(): params must be a flat dict of tensors by name, as cf.from_module gives.")
        if dtype is not None and not (dtype in files.CODES and dtype.is_floating_point):
            raise Error(f"export(): dtype must be a floating-point one, such as torch.bfloat16, not {dtype!r}.")
        check_tensors("export()", dict(params))
        entries = {
            name: files.Entry(dtype if dtype and x.is_floating_point() else x.dtype, tuple(x.shape))
            for name, x in params.items()
        }
        entries = dict(sorted(entries.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))
        texts = _texts(folder, params, entries, config, tokenizer) if rank() == 0 else {}

    tensors = (unshard(x) if isinstance(x := params[name], Placed) else x for name in entries)
    with together():
        try:
            if rank() == 0:
                _write(folder, entries, tensors, texts)
        except OSError as error:
            raise Error(f"export(): cannot write {folder}: {error.strerror}.") from error
        finally:
            for _ in tensors:  # the other ranks gather every tensor, whatever has become of this one's files
                pass


def _file_of(source: StrPath, name: str) -> Path | None:
    """`source` is a name on the hub, a folder, or that file itself."""
    if huggingface.is_hub_name(source):
        return huggingface.download(str(source), name)
    path = folders.absolute("export()", source)
    path = path if Path(source).name == name else path / name
    return path if path.is_file() else None


def _settings(config: Any) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        if (path := _file_of(config, CONFIG)) is None:
            raise Error(f"export(): there is no {CONFIG} in {config}.")
        return huggingface.read_json(path)
    settings = json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else config
    if not isinstance(settings, Mapping) or "model_type" not in settings:
        raise Error(
            f"export(): config must be a Hugging Face config with a model_type, or a folder or name that has one, not "
            f"{config!r:.80}. cf.models.to_huggingface converts colofunc's own models."
        )
    return dict(settings)


def _texts(
    folder: Path, params: Mapping[str, Tensor], entries: dict[str, files.Entry], config: Any, tokenizer: StrPath | None
) -> dict[str, bytes]:
    """The files beside the weights."""
    if taken := [name for name in (SINGLE, INDEX, "pytorch_model.bin") if (folder / name).exists()]:
        raise Error(f"export(): {folder} already has a model. Name another folder, or delete its {taken[0]}.")
    settings, sizes, texts = architecture.fitting(_settings(config), params), Counter[torch.dtype](), {}
    for entry in entries.values():
        sizes[entry.dtype] += entry.bytes * entry.dtype.is_floating_point
    for dtype, _ in sizes.most_common(1):  # from_pretrained casts to the config's
        settings = {key: value for key, value in settings.items() if key != "torch_dtype"}
        settings["dtype"] = str(dtype).removeprefix("torch.")
    if source := tokenizer or (config if isinstance(config, str | os.PathLike) else None):
        with contextlib.suppress(Error):
            for name in _COMPANIONS:
                if not (folder / name).exists() and (path := _file_of(source, name)):
                    with files.opened(path, huggingface.root_of(path.parent)) as file:
                        texts[name] = file.read()
        if tokenizer and not texts:
            warnings.warn(f"export() found no tokenizer to copy in {tokenizer}.", stacklevel=3)
    return texts | {CONFIG: json.dumps(settings, indent=2).encode()}


def _write(folder: Path, entries: dict[str, files.Entry], tensors: Iterator[Tensor], texts: dict[str, bytes]) -> None:
    shards, size = [dict[str, files.Entry]()], 0
    for name, entry in entries.items():
        if shards[-1] and size + entry.bytes > SHARD_BYTES:
            shards, size = [*shards, {}], 0
        shards[-1][name], size = entry, size + entry.bytes
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    if len(shards) == 1:
        names = [SINGLE]
    else:
        weights = {key: name for name, shard in zip(names, shards) for key in shard}
        index = {"metadata": {"total_size": sum(entry.bytes for entry in entries.values())}, "weight_map": weights}
        texts = texts | {INDEX: json.dumps(index, indent=2).encode()}

    draft = folder / f".export-{secrets.token_hex(8)}"
    draft.mkdir(parents=True)
    try:
        for name, shard in zip(names, shards):
            wholes = (loaded(next(tensors)).to(entry.dtype) for entry in shard.values())
            files.write(draft / name, shard, wholes, {"format": "pt"}, checked=False)
        for name, text in texts.items():
            files.write_text(draft / name, text)
        # The file by which a folder is known for a model arrives last.
        for name in sorted([*names, *texts], key=lambda name: name in (SINGLE, INDEX)):
            os.replace(draft / name, folder / name)
        folders.sync(folder)
    finally:
        shutil.rmtree(draft)
