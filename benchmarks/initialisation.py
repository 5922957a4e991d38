"""Peak resident memory of `step.init` under ZeRO-3 on 4 ranks, on Linux: `python -m benchmarks.initialisation`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import colofunc as cf
from benchmarks.resident import resident
from colofunc.core import tree

RANKS = 4
LAYERS, WIDTH, VOCABULARY = 9, 1024, 8192


def _params() -> dict[str, torch.Tensor]:
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH) for _ in range(LAYERS)]
    return cf.from_module(torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, WIDTH, padding_idx=0), *layers))[0]


def _on_meta() -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        return _params()


def _seeded() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return _params()


def _filled(fill: Callable[..., Any], own: bool) -> Callable[[], Any]:
    shapes = [x.shape for x in _on_meta().values()]

    def build() -> list[torch.Tensor]:
        generator = torch.Generator() if own else None
        return [fill(torch.empty(shape), generator=generator) for shape in shapes]

    return build


SOURCES: dict[str, Callable[[], Any]] = {
    "a module on meta": _on_meta,
    "a builder of the module": lambda: _params,
    "trunc_normal_": lambda: _filled(torch.nn.init.trunc_normal_, own=False),
    "an own generator": lambda: _filled(torch.nn.init.normal_, own=True),
    "a real module": _seeded,
}


def _measure(name: str) -> tuple[int, int, int]:
    loss = cf.zero(lambda params, x: sum(leaf.sum() for leaf in tree.leaves(params)) * x.sum())
    step, batch = cf.train_step(loss, cf.optim.sgd(0.1), mesh=cf.Mesh("cpu", dp=RANKS)), torch.ones(RANKS)
    step.init(lambda: torch.randn(RANKS), batch)  # what a first trace imports is not counted
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    leaves = tree.leaves(step.init(SOURCES[name](), batch).params)
    return resident("VmHWM") - before, sum(cf.local(x).nbytes for x in leaves), max(x.nbytes for x in leaves)


def main() -> None:
    for name in SOURCES:
        peak, share, leaf = (size / 1e6 for size in max(cf.launch(_measure, RANKS, name)))
        print(f"{name}: {peak:.0f} MB, for a share of {share:.0f} MB and a largest leaf of {leaf:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
