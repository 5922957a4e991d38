"""Memory and time of a linear layer with its cross-entropy, and their gradients: `python -m benchmarks.linear_loss`."""

import argparse
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import colofunc_kernels
import torch
import torch.nn.functional as F

import colofunc as cf
from benchmarks import meters
from colofunc.graph import table

Params = dict[str, torch.Tensor]


def _loss(params: Params, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(params["x"] @ params["head"].T, targets)


def _alone(params: Params, targets: torch.Tensor) -> torch.Tensor:
    return colofunc_kernels.linear_cross_entropy(params["x"], params["head"], targets)


def _eager(params: Params, targets: torch.Tensor, fn: Callable[..., torch.Tensor] = _loss) -> Any:
    leaves = {name: x.detach().requires_grad_() for name, x in params.items()}
    loss = fn(leaves, targets)
    return loss.detach(), dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()))))


def _peak(run: Callable[[], Any], results: list[Any], device: torch.device) -> int:
    return meters.peak_bytes(lambda: lambda: results.append(run()), device)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 4096, "vocabulary": 50257, "width": 768, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, device = parser.parse_args(argv), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    x, head = (torch.randn(rows, options.width, device=device) for rows in (options.tokens, options.vocabulary))
    args = {"x": x, "head": head * 0.02}, torch.randint(options.vocabulary, (options.tokens,), device=device)

    contenders: dict[str, Callable[[], Any]] = {"eager": partial(_eager, *args)}
    contenders |= {name: partial(cf.value_and_grad(_loss), *args) for name in ("apart", "fused")}
    contenders["library"] = partial(_eager, *args, _alone)
    peaks, results = {}, list[Any]()
    for name, run in contenders.items():
        with mock.patch.object(table, "loss_chunks", return_value=0) if name == "apart" else nullcontext():
            peaks[name] = x.nbytes + head.nbytes + _peak(run, results, device)
        torch.testing.assert_close(results[-1], results[0])
        del results[1:]
        print(f"{name}: {peaks[name] / 1e6:.0f} MB, {peaks[name] / peaks['eager']:.2f} of eager's", flush=True)
    rounds = [{name: meters.timed(run, device)[0] for name, run in contenders.items()} for _ in range(options.rounds)]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in contenders if rounds}
    for name, found in seconds.items():
        print(f"{name}: {found:.3f} s, {found / seconds['eager']:.2f} of eager's")


if __name__ == "__main__":
    main()
