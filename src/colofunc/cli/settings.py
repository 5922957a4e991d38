"""The trainer's settings. Each field is a flag, a key of the TOML file and a line of `--help`."""

# ruff: noqa: RUF009  (`_one` gives a field)

import math
from dataclasses import dataclass, field
from typing import Any

from colofunc.data.text import DOCUMENTS

# What a run that is started again does with a setting.
FIXED = "fixed"  # it is part of the run's meaning: remembered, and refused if it differs
KEPT = "kept"  # remembered unless it is given
FREE = "free"  # it says how the run is carried out, this time

OUR_MODELS = ("gpt", "llama", "bert")
_ABOVE_ZERO, _BELOW_ONE = math.nextafter(0, 1), math.nextafter(1, 0)


def _one(default: Any, again: str, value: str | tuple[Any, ...], help: str, *limits: float) -> Any:
    """`value` is its name in the help, or its choices. `limits` are the least and the most that a number may be."""
    about = {"again": again, "value": value, "help": help, "limits": limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=about)
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for a default that depends on other settings, or for a feature that is off."""

    out: str | None = _one(None, FREE, "DIR", "the run's folder, from which it also resumes (default: a new runs/N)")
    steps: int = _one(2000, KEPT, "N", "updates to make", 1)
    seed: int = _one(0, FIXED, "N", "of weights, batches, dropout and the sample", 0, 2**63 - 1)
    save_every: int = _one(500, KEPT, "N", "steps between checkpoints; 0 saves only at the end", 0)
    keep: int = _one(3, KEPT, "N", "checkpoints to keep; 0 keeps all", 0)
    eval_every: int = _one(500, KEPT, "N", "steps between validations; 0 validates only at the end", 0)
    eval_rows: int = _one(2048, KEPT, "N", "the most rows that a validation reads, spread evenly", 1)
    time_limit: str | None = _one(None, FREE, "TIME", "save and stop after this long: 600, 90m, 4h or 3:55:00")
    sample: int | None = _one(None, FREE, "N", "characters to print at the end (default: 300, below 1e9 params)", 0)
    debug_nans: bool = _one(False, FREE, "", "stop at the first NaN, and name the op and the line that made it")

    data: list[str] = _one([], KEPT, "FILE", "text, JSON Lines or prepared prefixes (default: Python's help topics)")
    weights: list[float] = _one([], FIXED, "W", "blend the data, with a weight for each", _ABOVE_ZERO)
    val_data: list[str] = _one([], KEPT, "FILE", "validate on these, and hold nothing out")
    held_out: float | None = _one(None, FIXED, "SHARE", "of the data, from its end (default: 0.1)", 0, _BELOW_ONE)
    tokenizer: str | None = _one(None, FIXED, "NAME", "as in `data prepare` (default: the model's, or characters)")
    documents: str | None = _one(None, KEPT, DOCUMENTS, "as in `data prepare`")
    key: str = _one("text", KEPT, "KEY", "of the text in JSON Lines")
    encoding: str = _one("utf-8", KEPT, "NAME", "of files with no byte-order mark")
    batch: int = _one(12, FIXED, "N", "rows in a step, of all ranks together", 1)
    length: int = _one(64, FIXED, "N", "tokens in a row", 1)
    stride: int | None = _one(None, FIXED, "N", "tokens between rows (default: the length, or 1 if data repeats)", 1)
    ramp_up: int = _one(0, FIXED, "N", "steps over which the batch grows to its size, by quarters", 0)

    model: str = _one("gpt", FIXED, "NAME", "gpt, llama, bert, or a Hugging Face name or folder")
    layers: int | None = _one(None, FIXED, "N", "of our models (default: 4)", 1)
    heads: int | None = _one(None, FIXED, "N", "of our models (default: 4)", 1)
    width: int | None = _one(None, FIXED, "N", "of our models (default: 128)", 1)
    dropout: float | None = _one(None, FIXED, "RATE", "(default: 0, or Hugging Face's rates)", 0, _BELOW_ONE)
    model_config: dict[str, Any] = _one({}, FIXED, "KEY=VALUE", "any other field of the model's config")

    optimizer: str = _one("adamw", FIXED, ("adamw", "adam", "sgd", "lamb", "lars", "muon", "onebit-adam"), "")
    lr: float | None = _one(None, FIXED, "RATE", "at its peak (default: 1e-3, or 5e-5 for Hugging Face's models)", 0)
    min_lr: float | None = _one(None, FIXED, "RATE", "at the end (default: a tenth of the peak)", 0)
    lr_schedule: str = _one("cosine", FIXED, ("cosine", "linear", "constant", "inverse-sqrt", "wsd"), "after warm-up")
    warmup: int | None = _one(None, FIXED, "N", "steps (default: 100, or a tenth of the run if that is less)", 0)
    decay_steps: int | None = _one(None, FIXED, "N", "the step at which the rate is least (default: --steps)", 1)
    beta1: float = _one(0.9, FIXED, "B", "the decay of the momentum", 0, _BELOW_ONE)
    beta2: float = _one(0.99, FIXED, "B", "the decay of Adam's second moment", 0, _BELOW_ONE)
    weight_decay: float = _one(0.1, FIXED, "RATE", "on matrices", 0)
    clip: float = _one(1.0, FIXED, "NORM", "of the gradient; 0 is none", 0)
    onebit_after: int | None = _one(None, FIXED, "N", "steps of AdamW before 1-bit Adam (default: a fifth)", 1)

    mesh: str = _one(
        "dp=-1", FREE, "pp=2,dp=2,tp=2", "ranks on dp, tp, pp, cp and ep; -1 takes those left of torchrun's"
    )
    zero: int | None = _one(None, FREE, (0, 1, 2, 3), "ZeRO's stage over dp (default: 1)")
    zero_keep: str = _one("action", FREE, ("action", "step"), "how long whole weights and gradients live")
    offload: str | None = _one(None, FREE, ("cpu", "disk"), "where weights and moments are kept")
    offload_budget: str | None = _one(None, FREE, "BYTES", "of the device, such as 20GiB: what fits stays there")
    offload_folder: str | None = _one(None, FREE, "DIR", "for what goes to disk")
    accumulate: int = _one(1, FREE, "N", "passes in which a batch is run", 1)
    microbatches: int | None = _one(None, FREE, "N", "in the pipeline (default: 3)", 1)
    schedule: str = _one("1f1b", FREE, "NAME", "of the pipeline: gpipe, interleaved, zb-h1, zb-v, search and others")
    chunks: int | None = _one(None, FREE, "N", "stages on each rank, for the schedules that leave it open", 1)
    attention: str = _one("ring", FREE, ("ring", "ulysses"), "over cp")
    remat: str | None = _one(None, FREE, ("everything", "keep_matmuls", "attention"), "what is computed again")
    remat_budget: str | None = _one(None, FREE, "BYTES", "of activations on a rank, in place of --remat")
    remat_offload: str | None = _one(None, FREE, ("cpu", "disk"), "where activations are kept")
    precision: str = _one("fp32", FIXED, ("fp32", "bf16", "fp16", "fp8"), "of matmuls")
    loss_scale: float | None = _one(None, FIXED, "SCALE", "a constant one (default: dynamic in fp16)", _ABOVE_ZERO)
    freeze: list[str] = _one([], FIXED, "GLOB", "params that are not trained")
    unfreeze: list[str] = _one([], FIXED, "GLOB", "params that are trained all the same; alone, the only ones")
    compress: str | None = _one(None, FIXED, ("bf16", "fp16", "fp8"), "the dtype of what is sent over dp")
    compress_only: str | None = _one(None, FIXED, ("gradients", "weights"), "and the rest as it is")
    compress_embeddings: bool = _one(False, FREE, "", "send only the rows of a table's gradient that a batch touched")


GROUPS = {"out": "the run", "data": "data", "model": "model", "optimizer": "optimizer", "mesh": "transforms"}
