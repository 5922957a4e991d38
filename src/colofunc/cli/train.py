"""What each rank of `colofunc train` runs: nanoGPT's CPU recipe, as a loop over public calls. Copy it and edit it."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import colofunc as cf
from colofunc.cli.text import Corpus, printable
from colofunc.models import gpt

MODEL = gpt.Config(length=64, layers=4, heads=4, width=128, bias=False, tanh_gelu=False)
BATCH = 12
MICROBATCHES = 3
VALIDATE_EVERY = 500  # steps
VALIDATION_WINDOWS = 2048  # at most, so that a large text does not take longer to validate than to train on
VALIDATION_BATCH = 48


def optimizer(steps: int) -> cf.optim.GradientTransformation:
    warmup = min(100, steps // 10)
    rate = cf.optim.warmup_cosine_decay_schedule(1e-3 / (warmup + 1), 1e-3, warmup, steps, end_value=1e-4)

    def matrices(params: Any) -> Any:
        return optree.tree_map(lambda leaf: leaf.dim() > 1, params)

    adamw = cf.optim.adamw(rate, 0.9, 0.99, weight_decay=0.1, mask=matrices)
    return cf.optim.chain(cf.optim.clip_by_global_norm(1.0), adamw)


def parallel(loss: Callable[..., Tensor], config: gpt.Config, mesh: cf.Mesh) -> Callable[..., Tensor]:
    """The same loss, with a transform for each axis of the mesh."""
    if mesh.shape.get("tp", 1) > 1:
        loss = cf.shard(loss, params=gpt.layouts(config))
    if mesh.shape.get("pp", 1) > 1:
        loss = cf.pipeline(loss, axis="pp", microbatches=MICROBATCHES)
    if mesh.shape.get("dp", 1) > 1:
        loss = cf.zero(loss, axis="dp", stage=1)
    return loss


def windows(tokens: Tensor, starts: Tensor) -> dict[str, Tensor]:
    rows = tokens[starts[:, None] + torch.arange(MODEL.length + 1)].long()
    return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}


def validate(evaluate: Callable[[dict[str, Tensor]], Tensor], tokens: Tensor) -> float:
    """The mean loss on the text cut into windows, or on an even spread of them if there are too many."""
    starts = torch.arange(0, len(tokens) - MODEL.length, MODEL.length)
    starts, total = starts[:: -(-len(starts) // VALIDATION_WINDOWS)], 0.0
    for chunk in starts.split(VALIDATION_BATCH):
        # The last batch is padded with rows that the loss ignores, so one program serves all of them.
        padding = (0, 0, 0, VALIDATION_BATCH - len(chunk))
        batch = windows(tokens, chunk)
        batch = {"tokens": F.pad(batch["tokens"], padding), "targets": F.pad(batch["targets"], padding, value=-100)}
        total += evaluate(batch).item() * len(chunk)
    return total / len(starts)


def sample(params: gpt.Params, config: gpt.Config, corpus: Corpus, generator: torch.Generator) -> str:
    """300 characters that continue the start of the held-out text."""
    tokens = corpus.held_out[: config.length].long()
    for _ in range(300):
        logits = gpt.apply(params, tokens[None, -config.length :].to(params["embed"].device), config)[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits.cpu() / 0.8).softmax(-1), 1, generator=generator)])
    return "".join(corpus.alphabet[token] for token in tokens[config.length :].tolist())


def run(corpus: Corpus, mesh: cf.Mesh, steps: int, seed: int, log: Path | None) -> None:
    """Trains on the mesh. Rank 0 alone appends to `log`, and prints."""
    config, leader = dataclasses.replace(MODEL, vocabulary=len(corpus.alphabet)), cf.rank() == 0
    generator = torch.Generator().manual_seed(seed)  # every rank draws the whole batch, and the step takes its rows

    def draw() -> dict[str, Tensor]:
        return windows(corpus.train, torch.randint(len(corpus.train) - config.length, (BATCH,), generator=generator))

    loss = parallel(gpt.loss, config, mesh)
    step, evaluate = cf.train_step(loss, optimizer(steps), mesh=mesh), cf.jit(loss, mesh=mesh)
    batch = draw()
    state = step.init(functools.partial(gpt.init, config), batch, config, seed=seed)
    if leader:
        size = sum(leaf.numel() for leaf in optree.tree_leaves(state.params))
        print(f"Training {size:,} parameters on {len(corpus.train):,} characters, on {mesh}.", flush=True)

    seconds, shown = 0.0, {}
    with tqdm(range(1, steps + 1), unit="step", mininterval=0.5, disable=not leader) as bar:
        for number in bar:
            started = time.perf_counter()
            state, metrics = step(state, batch, config)
            record, batch = {"step": number, "loss": metrics["loss"].item()}, draw()
            shown["loss"] = f"{record['loss']:.3f}"
            if number > 1:  # the first step compiles
                seconds += time.perf_counter() - started
                shown["tokens/s"] = f"{(number - 1) * BATCH * config.length / seconds:.0f}"
            if number % VALIDATE_EVERY == 0 or number == steps:
                held_out_loss = functools.partial(evaluate, state.params, config=config, training=False)
                record["val_loss"] = validate(held_out_loss, corpus.held_out)
                shown["val_loss"] = f"{record['val_loss']:.3f}"
            bar.set_postfix(shown, refresh=False)
            if leader and log:
                with log.open("a") as file:
                    print(json.dumps(record), file=file)

    params = cf.unshard(state.params)
    if leader:
        report = f"Validation loss {record['val_loss']:.4f}. Metrics are in {log}. A sample:\n\n"
        print(printable(report + sample(params, config, corpus, generator)))
