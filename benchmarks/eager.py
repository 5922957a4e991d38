"""Memory and time of `remat` outside a runner, beside `torch.utils.checkpoint`: `python -m benchmarks.eager`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import colofunc as cf
from benchmarks import meters

LAYERS, ROWS, WIDTH, ROUNDS = 24, 2048, 128, 5
WRAPPERS: dict[str, Callable[..., Any]] = {
    "nothing": lambda fn: fn,
    "cf.remat": cf.remat,
    "checkpoint": lambda fn: partial(checkpoint, fn, use_reentrant=False),
}


def _block(layer: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return x + F.dropout(F.gelu(F.layer_norm(x, (WIDTH,)) @ layer[0]) @ layer[1], 0.1)


def _loss(block: Callable[..., Any], layers: list[list[torch.Tensor]], x: torch.Tensor) -> torch.Tensor:
    for layer in layers:
        x = block(layer, x)
    return x.square().mean()


def _by_autograd(loss: Callable[..., Any], layers: list[list[torch.Tensor]], x: torch.Tensor) -> Any:
    layers = [[weight.detach().requires_grad_() for weight in layer] for layer in layers]
    return torch.autograd.grad(loss(layers, x), [weight for layer in layers for weight in layer])


def main() -> None:
    layers = [[torch.randn(WIDTH, 4 * WIDTH) / 20, torch.randn(4 * WIDTH, WIDTH) / 20] for _ in range(LAYERS)]
    x, runs = torch.randn(ROWS, WIDTH), dict[str, Callable[[], Any]]()
    for name, wrapper in WRAPPERS.items():
        loss = partial(_loss, wrapper(_block))
        runs[f"autograd, {name}"] = partial(_by_autograd, loss, layers, x)
        if name != "checkpoint":  # which fails there
            runs[f"torch.func.grad, {name}"] = partial(torch.func.grad(loss), layers, x)
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    for name in sorted(runs):
        ratio = statistics.median(own / plain for own, plain in zip(seconds[name], seconds["autograd, nothing"]))
        peak = meters.peak_bytes(partial(runs.__getitem__, name), x.device)
        print(f"{name}: {peak / 1e6:.0f} MB, {ratio:.2f} times the time of plain autograd", flush=True)


if __name__ == "__main__":
    main()
