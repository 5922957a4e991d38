"""What each rank of `colofunc train` runs: a loop over public calls. Copy it and edit it."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import optree
import torch
from torch import Tensor

import colofunc as cf
from colofunc.cli import model as ours
from colofunc.cli import pretrained, recipe
from colofunc.cli.job import Job
from colofunc.cli.report import Report
from colofunc.cli.settings import OUR_MODELS
from colofunc.cli.text import say


def run(job: Job, deadline: float | None) -> None:
    settings, mesh = job.settings, job.mesh
    with cf.stop_signal(seconds=deadline and max(deadline - time.time(), 0)) as should_stop:
        build = ours.build if settings.model in OUR_MODELS else pretrained.build
        model = build(settings, job.model.config, mesh, resumed=job.checkpoint is not None)
        loss = recipe.transformed(model.loss, model.layouts, settings, mesh)
        step = cf.train_step(loss, recipe.optimizer(settings), mesh=mesh, metrics=recipe.metrics(settings))
        evaluate, rate = cf.jit(loss, mesh=mesh), recipe.learning_rate(settings)

        rows, held_out = job.corpus.rows(settings, job.model.vocabulary)
        loader, sizes = recipe.loader(settings, job.model, job.corpus.tokenizer, mesh), recipe.batch_size(settings)
        state, position = step.init(model.params, next(loader(rows, sizes)), seed=settings.seed), None
        if job.checkpoint:  # lazily, so that the first state is gone before this one is read
            saved = cf.checkpoint.load(job.checkpoint, like={"state": state, "data": None, "run": None}, lazy=True)
            state, position = saved["state"], saved["data"]
        batches = loader(rows, sizes, position=position)
        size = sum(leaf.numel() for leaf in optree.tree_leaves(state.params))
        say(f"Training {size:,} parameters on {job.corpus.size(settings):,} tokens, on {mesh}.")

        with contextlib.closing(Report(job.out, job.start, settings.steps, mesh.device.type == "cpu")) as report:
            for number in range(job.start + 1, settings.steps + 1):
                state, metrics = step(state, batch := next(batches))
                tokens, finished = batches.position["samples"] * settings.length, number == settings.steps
                record = {"step": number, **metrics, "lr": rate(number - 1), "tokens": tokens}
                if held_out and (finished or due(number, settings.eval_every)):
                    validation = loader(held_out, settings.batch, shuffle=False, epochs=1, last="pad")
                    record["val_loss"] = validate(evaluate, state.params, validation)
                report.add(record, batch["tokens"].numel())

                last = should_stop() or finished
                if last or due(number, settings.save_every):
                    report.sync()
                    path = job.out / "checkpoints" / f"step-{number}"
                    tree = {"state": state, "data": batches.position, "run": job.run}
                    # A background save holds a copy of the state on the host, where offloading leaves no room.
                    cf.checkpoint.save(
                        path, tree, background=not (last or settings.offload), keep=settings.keep or None
                    )
                if last:
                    break

    if not finished:
        return say(f"Stopped at step {number}, and saved {path}. To go on, run it again with --out {job.out}.")
    result = f"Validation loss {record['val_loss']:.4f}. " if held_out else ""
    say(f"{result}Saved {path}. Metrics and the loss curve are in {job.out}.")
    characters = 300 * (size < 1e9) if settings.sample is None else settings.sample
    if characters and job.corpus.tokenizer and not job.model.masked:
        params, prompt = cf.unshard(state.params), (held_out or rows)[0]["tokens"]
        if cf.rank() == 0:
            say(f"A sample:\n\n{sample(model.logits, params, prompt, job.corpus.tokenizer, characters, settings.seed)}")


def due(number: int, every: int) -> bool:
    return every > 0 and number % every == 0


def validate(evaluate: Callable[..., Tensor], params: Any, batches: Iterable[dict[str, Tensor]]) -> float:
    """The mean loss of all the targets."""
    found = [(evaluate(params, batch, training=False), (batch["targets"] != -100).sum()) for batch in batches]
    losses, counts = (torch.stack(column).double() for column in zip(*found))
    return ((losses * counts)[counts > 0].sum() / counts.sum()).item()


def sample(logits: Any, params: Any, window: Tensor, tokenizer: cf.data.Tokenizer, characters: int, seed: int) -> str:
    """Text that follows the window, at temperature 0.8."""
    generator, tokens, known = torch.Generator().manual_seed(seed), list[int](), tokenizer.vocabulary
    predict = cf.jit(lambda params, window: (logits(params, window[None])[0, -1, :known] / 0.8).softmax(-1))
    while len(text := tokenizer.decode(tokens)) < characters and len(tokens) < 4 * characters:
        token = torch.multinomial(predict(params, window).cpu(), 1, generator=generator)
        window, tokens = torch.cat([window[1:], token]), [*tokens, int(token)]
    return text[:characters]
