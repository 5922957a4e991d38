"""Trains a small GPT on text in each precision, and with 1-bit Adam, on 2 ranks: `python -m benchmarks.numerics`.

All runs share their weights and batches. It fails unless each ends within 3% of fp32's held-out loss, and 1-bit Adam's
compressed steps send 20 times fewer bytes.
"""

import argparse
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

import colofunc as cf
from benchmarks import meters
from colofunc.data.text import read_text
from colofunc.models import gpt

RANKS, ROWS, LENGTH = 2, 16, 64
TOLERANCE, SAVING = 0.03, 20
PRECISIONS: dict[str, dict[str, Any]] = {
    "bf16": {"compute": torch.bfloat16},
    "fp16": {"compute": torch.float16, "loss_scale": "dynamic"},
    "fp8": {"compute": torch.float8_e4m3fn},
}
RUNS = ("fp32", *PRECISIONS, "1-bit Adam")


class Result(NamedTuple):
    train: float  # the mean loss of the last tenth of the steps
    held_out: float  # in fp32
    skipped: int
    sent: int | None  # bytes, by this rank in the last step


def _batch(tokens: torch.Tensor, starts: torch.Tensor) -> dict[str, torch.Tensor]:
    rows = tokens[starts[:, None] + torch.arange(LENGTH + 1)]
    return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}


def _train(run: str, tokens: torch.Tensor, steps: int) -> Result:
    mesh, cut = cf.Mesh(dp=RANKS), len(tokens) * 9 // 10
    config = gpt.Config(vocabulary=int(tokens.max()) + 1, length=LENGTH, layers=2, heads=4, width=128, bias=False)
    plain = cf.shard(functools.partial(gpt.loss, config=config), batch=cf.P("dp"))
    rate = cf.optim.warmup_cosine_decay_schedule(0.0, 3e-3, steps // 10, steps, 3e-4)
    adam = functools.partial(cf.optim.onebit_adam, warmup_steps=steps // 5) if run == RUNS[-1] else cf.optim.adamw
    optimizer = cf.optim.chain(cf.optim.clip_by_global_norm(1.0), adam(rate, 0.9, 0.99, weight_decay=0.01))
    step = cf.train_step(cf.precision(plain, **PRECISIONS[run]) if run in PRECISIONS else plain, optimizer, mesh=mesh)

    starts = torch.randint(cut - LENGTH, (steps, ROWS), generator=torch.Generator().manual_seed(0))
    state = step.init(functools.partial(gpt.init, config), _batch(tokens, starts[0]))
    history: list[dict[str, torch.Tensor]] = []

    def advance() -> None:
        nonlocal state
        state, metrics = step(state, _batch(tokens, starts[len(history)]))
        history.append(metrics)

    for _ in range(steps - 1):
        advance()
    sent = meters.bytes_sent(advance, state.step.device)
    if len(history) < steps:  # this device's traffic cannot be counted
        advance()
    held_out = _batch(tokens, torch.linspace(cut, len(tokens) - LENGTH - 1, 256, dtype=torch.float64).long())
    return Result(
        statistics.fmean(float(metrics["loss"]) for metrics in history[-steps // 10 :]),
        float(cf.jit(plain)(state.params, held_out)),
        sum(int(metrics.get("skipped", 0)) for metrics in history),
        sent,
    )


def _tokens(data: Path | None) -> torch.Tensor:
    content = read_text(data) if data else "".join(topics.values())
    if len(content) < 20 * LENGTH:
        raise cf.Error(f"--data: {data} has {len(content)} characters, and a run needs {20 * LENGTH}.")
    return torch.tensor(list(map(ord, content))).unique(return_inverse=True)[1]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.numerics", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="plain text (default: Python's own help topics)")
    parser.add_argument("--steps", type=int, default=300, help="of each run (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.steps < 10:
        parser.error("--steps must be 10 at least")
    try:
        tokens = _tokens(options.data)
    except cf.Error as error:
        parser.error(str(error))

    print("| Run | Training loss | Held-out loss | Against fp32 | Steps skipped | Bytes sent in the last step |")
    print("|---|---|---|---|---|---|", flush=True)
    results, met = dict[str, Result](), True
    for run in RUNS:
        found = results[run] = cf.launch(_train, RANKS, run, tokens, options.steps)[0]
        gap, sent = found.held_out / results["fp32"].held_out - 1, f"{found.sent:,}" if found.sent else "unknown"
        met &= abs(gap) <= TOLERANCE
        print(
            f"| {run} | {found.train:.4f} | {found.held_out:.4f} | {gap:+.2%} | {found.skipped} | {sent} |", flush=True
        )
    if (whole := results["fp32"].sent) and (signs := results[RUNS[-1]].sent):
        print(f"\n1-bit Adam's compressed steps send {whole / signs:.1f} times fewer bytes.")
        met &= whole >= SAVING * signs
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
