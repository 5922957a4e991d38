"""`--model`, for the commands that generate: a run's checkpoint or Hugging Face's, with the weights still on disk."""

import argparse
import dataclasses
import functools
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import colofunc as cf
from colofunc.checkpoint import architecture, huggingface, manifest
from colofunc.cli import folder, options, pretrained, ranks
from colofunc.core import tree
from colofunc.inference import Engine, Settings
from colofunc.models.huggingface import from_stored

_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mixtral": "MixtralForCausalLM"}
_DTYPES = ("float32", "bfloat16", "float16")
_LEAST_LENGTH = 2048  # of our llama, whose positions go on past the rows that it learned from
_LONGEST_TOKEN = 128  # characters. Text with more for each place is refused before it is tokenized, which is slow.


@dataclass(frozen=True)
class Source:
    config: Any
    params: Any  # lazy
    tokenizer: cf.data.Tokenizer
    max_length: int
    dtype: str = "float32"
    marked: bool = False  # whether the model learned on texts that begin with the tokenizer's `start`
    ends: tuple[int, ...] = ()  # tokens that end a text, besides the tokenizer's

    @functools.cached_property
    def start(self) -> tuple[int, ...]:
        return self.tokenizer.start if self.marked else ()

    def engine(self, mesh: cf.Mesh, **sizes: Any) -> Engine:
        """Each rank reads its slices."""
        params = tree.map_tensors(lambda x: x.to(getattr(torch, self.dtype)), self.params)
        return Engine(self.config, params, tokenizer=self.tokenizer, mesh=mesh, max_length=self.max_length, **sizes)

    def checked(
        self, engine: Engine, prompt: Any, usual: int, start: Sequence[int] | None = None, **asked: Any
    ) -> tuple[list[int], Settings]:
        """`engine.check` with the model's own marks. With no `max_tokens` it makes `usual`, or as many as fit."""
        if isinstance(prompt, str) and len(prompt) > _LONGEST_TOKEN * engine.max_length:
            raise cf.Error(f"prompt has {len(prompt)} characters, too many for {engine.max_length} tokens.")
        if isinstance(prompt, str):
            start = self.start if start is None else start
            prompt = [*start, *(engine.check(prompt, max_tokens=0)[0] if prompt or not start else ())]
        defaults: dict[str, Any] = {"max_tokens": None, "stop_tokens": self.ends or None}
        tokens, settings = engine.check(prompt, **defaults | asked)
        if asked.get("max_tokens") is None:
            settings = dataclasses.replace(settings, max_tokens=min(usual, settings.max_tokens or 0))
        return tokens, settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, length = parser.add_argument, options.number(int, 2, 2**24)
    add("--model", metavar="NAME", required=True, help="a run's folder or checkpoint; a Hugging Face name or folder")
    add("--mesh", metavar="pp=2,tp=2", default="tp=-1", help="ranks on tp, pp, ep and dp (default: torchrun's, as tp)")
    add("--tokenizer", metavar="NAME", help="as in `data prepare` (default: the model's)")
    add("--dtype", choices=_DTYPES, help="of weights and cache (default: float32, or on a GPU the config's)")
    add("--max-length", metavar="N", type=length, help="tokens of a prompt and its completion (default: the model's)")


def from_flags(arguments: argparse.Namespace) -> tuple[Source, cf.Mesh]:
    mesh, name = ranks.mesh_of(arguments.mesh), os.path.expanduser(arguments.model)
    given = arguments.tokenizer and cf.data.Tokenizer(os.path.expanduser(arguments.tokenizer))
    checkpoint = _checkpoint_in(Path(name))
    found = _of_run(checkpoint, given) if checkpoint else _of_huggingface(name, given or cf.data.Tokenizer(name))
    try:
        ends = sorted(x for x in {*found.ends, *_tokens(found.tokenizer.end)} if 0 <= x < found.config.vocabulary)
    except cf.Error as error:
        raise cf.Error(f"--tokenizer: {error}") from error
    if (most := getattr(found.config, "length", None)) and (arguments.max_length or 0) > most:
        raise cf.Error(f"--max-length {arguments.max_length} is more than the model's {most} positions.")
    dtype = arguments.dtype or (found.dtype if mesh.device.type == "cuda" and found.dtype in _DTYPES else "float32")
    length = arguments.max_length or found.max_length
    return dataclasses.replace(found, dtype=dtype, ends=tuple(ends), max_length=length), mesh


def new_seed(mesh: cf.Mesh) -> int:
    return ranks.on_rank_0(mesh, lambda: secrets.randbits(63))


def _checkpoint_in(path: Path) -> Path | None:
    """None if it is no run, no folder of checkpoints and no checkpoint."""
    if (path / manifest.NAME).exists():
        return path
    saves = path / folder.CHECKPOINTS if (path / folder.CHECKPOINTS).is_dir() else path
    if not (path / folder.RUN).exists() and not any(saves.glob(f"step-*/{manifest.NAME}")):
        return None
    if newest := cf.checkpoint.latest(saves):
        return newest
    raise cf.Error(f"--model: the run in {path} has no whole checkpoint yet.")


def _of_run(checkpoint: Path, given: cf.data.Tokenizer | None) -> Source:
    saved = cf.checkpoint.load(checkpoint, lazy=True)
    try:
        run, params = saved["run"], saved["state"].params
        if not (given or run["tokenizer"]):
            raise cf.Error(f"--model: the run of {checkpoint} had no tokenizer. Name its data's with --tokenizer.")
        tokenizer, model = given or cf.data.Tokenizer(**run["tokenizer"]), run["model"]
        values = {key: tuple(value) if isinstance(value, list) else value for key, value in run["config"].items()}
        if model in ("gpt", "llama"):
            length = run["config"].get("length") or max(run["length"], _LEAST_LENGTH)
            return Source(getattr(cf.models, model).Config(**values), params, tokenizer, length)
    except (LookupError, TypeError, AttributeError) as error:
        raise cf.Error(
            f"--model: {checkpoint} was not saved by `colofunc train`. Load it, and give it to cf.inference.Engine."
        ) from error
    module = _hollow(model, run["config"] | {"model_type": run["config"].get("model_type", model)})
    return _converted(module, params, tokenizer)


def _of_huggingface(name: str, tokenizer: cf.data.Tokenizer) -> Source:
    def read(file: str) -> dict[str, Any]:
        path = huggingface.download(name, file) if huggingface.is_hub_name(name) else Path(name, file)
        return huggingface.read_json(path) if path and path.is_file() else {}

    if not (settings := read(huggingface.CONFIG)):
        raise cf.Error(f"--model: {name} is not a folder with a run, a checkpoint or a {huggingface.CONFIG}.")
    module = _hollow(name, settings)
    found = _converted(module, pretrained.weights(name, dict(module.named_parameters())), tokenizer)
    ends = (*found.ends, *_tokens(read("generation_config.json").get("eos_token_id")))
    dtype = str(settings.get("dtype") or settings.get("torch_dtype"))
    return dataclasses.replace(found, dtype=dtype, marked=True, ends=ends)


def _tokens(given: Any) -> tuple[int, ...]:
    return tuple(token for token in (given if isinstance(given, list) else [given]) if type(token) is int)


def _hollow(name: str, settings: dict[str, Any]) -> Any:
    """The model on the meta device."""
    if (kind := str(settings.get("model_type"))) not in _CLASSES:
        raise cf.Error(f"--model: {name} is of the type {kind}. Those that can generate are {', '.join(_CLASSES)}.")
    if (module := architecture.declared(settings | {"architectures": [_CLASSES[kind]]})) is None:
        raise cf.Error(f"--model: {name} needs a sound config, and transformers: pip install 'colofunc[huggingface]'.")
    if rotary := getattr(module.base_model, "rotary_emb", None):  # its frequencies are in no file
        module.base_model.rotary_emb = type(rotary)(module.config)
    return module


def _converted(module: Any, stored: dict[str, Any], tokenizer: cf.data.Tokenizer) -> Source:
    config, params = from_stored(module, stored)
    length, ends = module.config.max_position_embeddings, _tokens(module.config.eos_token_id)
    return Source(config, params, tokenizer, length, ends=ends)
