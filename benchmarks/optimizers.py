"""What an update costs beside torch's, and what `compress` saves: `python -m benchmarks.optimizers`."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import optree
import torch

import colofunc as cf
from benchmarks import meters
from colofunc import optim
from colofunc.models import llama
from colofunc.runtime.world import from_all

RATE = 1e-3


def own_adamw() -> optim.GradientTransformation:
    """As a user would write it."""

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        count = state[0] + 1
        mu = optree.tree_map(lambda m, g: 0.9 * m + 0.1 * g, state[1], grads)
        nu = optree.tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, state[2], grads)
        first, second = 1 - 0.9**count, 1 - 0.999**count
        step = optree.tree_map(lambda m, v, w: m / first / ((v / second).sqrt() + 1e-8) + 0.01 * w, mu, nu, params)
        return optree.tree_map(lambda x: -RATE * x, step), (count, mu, nu)

    return optim.GradientTransformation(optim.adamw(RATE).init, update)


FUSED = partial(torch.optim.AdamW, lr=RATE, fused=True)
UPDATES: dict[str, tuple[optim.GradientTransformation, Callable[..., torch.optim.Optimizer]]] = {
    "adamw / fused AdamW": (optim.adamw(RATE), FUSED),
    "adamw, decay on a schedule / fused AdamW": (optim.adamw(RATE, weight_decay=optim.constant_schedule(0.01)), FUSED),
    "apply_if_finite(adamw) / fused AdamW": (optim.apply_if_finite(optim.adamw(RATE)), FUSED),
    "AdamW by tree_map / AdamW": (own_adamw(), partial(torch.optim.AdamW, lr=RATE)),
    "lamb / AdamW": (optim.lamb(RATE, weight_decay=0.01), partial(torch.optim.AdamW, lr=RATE)),
    "sgd with momentum / SGD": (optim.sgd(RATE, 0.9), partial(torch.optim.SGD, lr=RATE, momentum=0.9)),
    "muon / Muon": (optim.muon(RATE), partial(torch.optim.Muon, lr=RATE)),
}
COMPRESSIONS: dict[str, dict[str, Any]] = {
    "embeddings=True": {"embeddings": True},
    "bfloat16": {"dtype": torch.bfloat16},
    "float8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "float8_e5m2": {"dtype": torch.float8_e5m2},
}


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def update_ratio(name: str, width: int, rounds: int) -> float:
    """The median time of an update of 24 square matrices, over that of torch's in the same round."""
    (ours, make), (params, grads) = UPDATES[name], (list(torch.randn(24, width, width)) for _ in range(2))
    step = cf.train_step(lambda params, batch: sum(x.sum() for x in params), ours)
    state, theirs = step.init(params, ()), make(params)
    for param, grad in zip(params, grads):
        param.grad = grad

    def advance() -> None:
        nonlocal state
        state = step.apply_gradients(state, grads)

    return statistics.median([_seconds(advance) / _seconds(theirs.step) for _ in range(rounds + 2)][2:])


def traffic(width: int, rounds: int) -> dict[str, tuple[float, float, float]]:
    """For each compression of a Llama: its bytes and time over the plain ones, and its gradient's error."""
    config = llama.Config(vocabulary=32 * width, layers=4, heads=4, kv_heads=4, width=width, hidden=3 * width)
    torch.manual_seed(0)
    params, tokens, mesh = llama.init(config), torch.randint(config.vocabulary, (8, 65)), cf.Mesh("cpu", dp=2)
    args = cf.place(params, cf.P(), mesh=mesh), {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}, config
    plain = cf.shard(llama.loss, batch=cf.P("dp"))
    losses = [plain, *(cf.compress(plain, **options) for options in COMPRESSIONS.values())]
    runs = [partial(cf.grad(loss, mesh=mesh), *args) for loss in losses]
    grads = [torch.cat([x.flatten() for x in optree.tree_leaves(cf.local(run()))]).double() for run in runs]
    sent = [sum(from_all(meters.bytes_sent(run, mesh.device) or torch.nan)) for run in runs]
    times = [[max(from_all(meters.timed(run, mesh.device)[0])) for run in runs] for _ in range(rounds)]
    return {
        name: (
            sent[index] / sent[0],
            statistics.median(each[index] / each[0] for each in times),
            float((grads[index] - grads[0]).norm() / grads[0].norm()),
        )
        for index, name in enumerate(COMPRESSIONS, 1)
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--width", type=int, default=256, help="of the Llama, a multiple of 8; the matrices have twice that"
    )
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(arguments)
    for name in UPDATES:
        print(f"{name}: {update_ratio(name, 2 * options.width, options.rounds):.2f} of the time")
    for name, (sent, seconds, error) in cf.launch(traffic, 2, options.width, options.rounds)[0].items():
        print(f"compress, {name}: {sent:.3f} of the bytes, {seconds:.2f} of the time, gradient off by {error:.1e}")


if __name__ == "__main__":
    main()
