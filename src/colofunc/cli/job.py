"""Settles and checks a run before its ranks start: what is remembered, what is derived, and what may not change."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import colofunc as cf
from colofunc.cli import corpus, folder, model, pretrained, recipe
from colofunc.cli.options import FIELDS, flag
from colofunc.cli.settings import FIXED, FREE, OUR_MODELS, Settings
from colofunc.core.errors import listing


@dataclass(frozen=True)
class Job:
    settings: Settings  # with the defaults filled in
    mesh: cf.Mesh
    corpus: corpus.Corpus
    model: model.Description
    out: Path
    checkpoint: Path | None  # to resume from
    start: int  # its step
    run: dict[str, Any]  # what each checkpoint says of the run


def plan(given: dict[str, Any], mesh: cf.Mesh, out: Path, checkpoint: Path | None) -> Job:
    if given.get("held_out") and given.get("val_data"):
        raise cf.Error("--val-data takes the place of --held-out. Give one of them.")
    earlier, start = folder.earlier_run(out, checkpoint)
    settings = Settings(**_remembered(given, earlier, out) | given)
    ours = settings.model in OUR_MODELS
    config = None if ours else earlier["config"] if checkpoint else pretrained.config_of(settings)
    data = corpus.load(settings, out / folder.TOKENS)
    settings = _with_defaults(settings, data)
    digest = data.digest()
    if earlier and earlier["digest"] != digest:
        source = " ".join(earlier["data"]) or "the default text"
        raise cf.Error(
            f"--data: {out} has a run on other tokens, which came from {source}. "
            "Give the same data, read in the same way and with the same alphabet, or name another --out."
        )
    has_mask = bool(data.tokenizer and data.tokenizer.mask is not None)
    described = (
        pretrained.describe(settings, config) if config else model.describe(settings, data.vocabulary(), has_mask)
    )
    if described.masked and not (ours or has_mask):
        raise cf.Error(f"--tokenizer: {settings.model} fills in masks, and this tokenizer has no mask token.")
    data.check(described.vocabulary)
    _check(settings, mesh, described)
    data.rows(settings, described.vocabulary)

    remembered = {name: value for name, value in vars(settings).items() if FIELDS[name].metadata["again"] != FREE}
    run = remembered | {"config": described.config, "digest": digest}
    run["tokenizer"] = data.tokenizer and data.tokenizer.to_dict()
    if start < settings.steps:
        folder.note_run(out, run)
    return Job(settings, mesh, data, described, out, checkpoint, start, run)


def _remembered(given: dict[str, Any], earlier: dict[str, Any], out: Path) -> dict[str, Any]:
    kept = {name: value for name, value in earlier.items() if name in FIELDS}
    if kept:
        kept["tokenizer"] = kept["tokenizer"] and kept["tokenizer"]["name"]
    fixed = [name for name in kept if name in given and FIELDS[name].metadata["again"] == FIXED]
    if changed := [name for name in fixed if given[name] != kept[name]]:
        lines = [
            f"{flag(name)}  was {json.dumps(kept[name])}, and is now {json.dumps(given[name])}" for name in changed
        ]
        raise cf.Error(f"{out} has a run with other settings:{listing(lines)}Leave these out, or name another --out.")
    return kept


def _with_defaults(settings: Settings, data: corpus.Corpus) -> Settings:
    """They are then remembered as they are, so more `--steps` lengthen a run and do not bend its schedule."""

    def filled(**defaults: Any) -> Settings:
        return dataclasses.replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})

    ours, onebit = settings.model in OUR_MODELS, settings.optimizer == "onebit-adam"
    lr = (1e-3 if ours else 5e-5) if settings.lr is None else settings.lr
    steps = settings.decay_steps or settings.steps
    settings = filled(lr=lr, min_lr=lr / 10, decay_steps=steps, warmup=min(100, steps // 10))
    settings = filled(zero=0, onebit_after=max(steps // 5, 1)) if onebit else filled(zero=1)
    settings = filled(held_out=0.0 if settings.val_data else 0.1, **model.sizes_of(settings) if ours else {})
    repeats = data.size(settings) < settings.steps * settings.batch * settings.length
    return filled(stride=1 if repeats else settings.length)


def _check(settings: Settings, mesh: cf.Mesh, described: model.Description) -> None:
    most = described.most_ranks | {
        "dp": (settings.batch, "rows in a batch"),
        "cp": (settings.length, "tokens in a row"),
    }
    for axis, ranks in mesh.shape.items():
        if ranks > max(most[axis][0], 1):
            raise cf.Error(f"--mesh: {axis}={ranks} is more ranks than the {most[axis][0]} {most[axis][1]} to share.")
    if (settings.warmup or 0) >= (settings.decay_steps or 0):
        raise cf.Error(f"--warmup {settings.warmup} must be less than --decay-steps, which is {settings.decay_steps}.")
    if (settings.min_lr or 0) > (settings.lr or 0):
        raise cf.Error(f"--min-lr {settings.min_lr} must not exceed --lr {settings.lr}.")
    if settings.remat and settings.remat_budget:
        raise cf.Error("--remat-budget chooses what is computed again, and so does --remat. Give one of them.")
    if not settings.zero and settings.offload:
        raise cf.Error("--offload needs --zero 1, 2 or 3.")
    if settings.offload_budget and not settings.offload:
        raise cf.Error("--offload-budget needs --offload, a place for what does not fit.")
    if settings.compress_only and not settings.compress:
        raise cf.Error("--compress-only needs --compress.")
    if settings.onebit_after and settings.optimizer != "onebit-adam":
        raise cf.Error("--onebit-after needs --optimizer onebit-adam.")
    if settings.offload_folder and "disk" not in (settings.offload, settings.remat_offload):
        raise cf.Error("--offload-folder needs --offload disk or --remat-offload disk.")
    recipe.optimizer(settings)
    recipe.transformed(lambda params, batch: None, {}, settings, mesh)
    if stages := mesh.shape.get("pp"):
        cf.schedules.build(
            settings.schedule, ranks=stages, microbatches=settings.microbatches or 3, chunks=settings.chunks
        )
