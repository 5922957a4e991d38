"""Block-sparse attention beside dense masked attention on a CPU: `python -m benchmarks.sparse_attention`."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import meters
from colofunc import nn
from colofunc.nn import patterns

# Each has about a tenth of all blocks at a length of 4096. True: causal.
PATTERNS: dict[str, tuple[patterns.Pattern, bool]] = {
    "BigBird, blocks of 64": (patterns.BigBird(block=64, random_blocks=2), False),
    "BigBird, blocks of 16": (patterns.BigBird(window_blocks=11, global_blocks=2, random_blocks=11), False),
    "Fixed, blocks of 16": (patterns.Fixed(window_blocks=16), False),
    "Fixed, blocks of 16, causal": (patterns.Fixed(window_blocks=5), True),
    "Longformer, blocks of 32": (patterns.Longformer(block=32, window_blocks=11), False),
    "A window of 384, causal": (patterns.SlidingWindow(384), True),
}


def speedups(pattern: patterns.Pattern, causal: bool, shape: Sequence[int], rounds: int) -> list[float]:
    """Dense attention's time over ours: forward, and then forward and backward."""
    (q, k, v), grad = (torch.randn(shape, requires_grad=True) for _ in range(3)), torch.randn(shape)
    # Dense attention gets the mask ready to add, which is its faster form.
    bias = torch.where(pattern.mask(shape[2], heads=shape[1], causal=causal), 0.0, -torch.inf)[None]
    contenders: list[Callable[[], Any]] = [
        functools.partial(F.scaled_dot_product_attention, q, k, v, bias),
        functools.partial(nn.sparse_attention, q, k, v, pattern, causal=causal),
    ]

    def run(attend: Callable[[], Any]) -> tuple[Any, torch.Tensor]:
        forward, out = meters.timed(attend, grad.device)
        backward, grads = meters.timed(lambda: torch.autograd.grad(out, (q, k, v), grad), grad.device)
        return (out, *grads), torch.tensor([forward, forward + backward])

    torch.testing.assert_close(*(run(attend)[0] for attend in contenders), rtol=1e-3, atol=1e-4)
    ratios = [(run(contenders[0])[1] / run(contenders[1])[1]).tolist() for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*ratios)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sparse_attention", description=__doc__)
    for name, default in {"length": 4096, "heads": 2, "dim": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)
    if min(vars(args).values()) < 1:
        parser.error("each size must be at least 1")
    print(f"Times as fast as dense masked attention, in float32 on {torch.get_num_threads()} threads")
    print(f"{'':30}{'density':>8}{'forward':>9}{'+ backward':>12}")
    for name, (pattern, causal) in PATTERNS.items():
        forward, both = speedups(pattern, causal, (1, args.heads, args.length, args.dim), args.rounds)
        print(f"{name:30}{pattern.density(args.length, causal=causal):8.1%}{forward:9.1f}{both:12.1f}", flush=True)


if __name__ == "__main__":
    main()
