"""Measures the activation memory that ring attention and 1F1B save, on 4 real ranks: `python -m benchmarks.memory`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import colofunc as cf
from benchmarks import gpt, meters
from benchmarks.workload import Loss

RANKS = 4
LONG = gpt.Config(layers=4, width=128, heads=4, length=4096, vocabulary=256, batch=1)
WIDE = gpt.Config(layers=8, width=128, heads=4, length=128, vocabulary=256, batch=64)


def _peak(config: gpt.Config, transform: Callable[[Loss], Any], mesh: cf.Mesh) -> int:
    """The most that a gradient needs on this rank, beyond the weights and the batch. Gradients are counted in it."""
    torch.manual_seed(0)
    workload = gpt.workload(config)
    loss, batch = transform(workload.loss), workload.batches[0]
    params = cf.train_step(loss, cf.optim.sgd(0.0), mesh=mesh).init(workload.params, batch).params
    run = partial(cf.value_and_grad(loss), params, batch)
    run()
    return meters.peak_bytes(lambda: run, mesh.device)


def _report(title: str, name: str, found: int, other: str, whole: int) -> None:
    print(f"{title}: {name} {found / 1e6:.1f} MB, {other} {whole / 1e6:.1f} MB, ratio {found / whole:.3f}", flush=True)


def main() -> None:
    ring = cf.shard(batch=cf.P(None, "cp"), attention="ring")
    split = max(cf.launch(_peak, RANKS, LONG, ring, cf.Mesh(cp=RANKS)))
    _report(f"Length {LONG.length}, fullest rank", "ring", split, "one process", _peak(LONG, ring, cf.Mesh(cp=1)))
    early, late = (
        cf.launch(_peak, RANKS, WIDE, cf.pipeline(microbatches=16, schedule=name), cf.Mesh(pp=RANKS))[0]
        for name in ("1f1b", "gpipe")
    )
    _report("16 microbatches, rank 0", "1F1B", early, "GPipe", late)


if __name__ == "__main__":
    main()
