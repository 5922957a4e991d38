"""Time against activation memory on a 24-layer GPT, for `remat`'s budgets and policies and `torch.utils.checkpoint`.

`python -m benchmarks.remat [plot.svg]`
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

import colofunc as cf
from benchmarks import gpt, meters

MODEL = gpt.Config(layers=24, width=64, heads=2, length=128, vocabulary=256, batch=32)
BUDGETS = (0.15, 0.3, 0.5, 0.75)  # of the memory without recomputation
ROUNDS = 5
CPU = torch.device("cpu")


class Point(NamedTuple):
    family: str
    label: str
    run: Callable[[], Any]
    budget: int | None = None


def _points() -> list[Point]:
    module, batch = gpt.Gpt(MODEL), gpt.workload(MODEL).batches[0]
    params, apply = cf.from_module(module)
    blocks, forward = list(module.blocks.values()), gpt.Block.forward

    def ours(loss: Any) -> Callable[[], Any]:
        (run := functools.partial(cf.grad(loss), params, batch))()
        return run

    def theirs(every: int) -> Any:
        for block in blocks[::every] if every else ():
            block.forward = functools.partial(checkpoint, forward, block, use_reentrant=False)
        gradients = torch.autograd.grad(module(batch), list(module.parameters()))
        for block in blocks:
            vars(block).pop("forward", None)
        return gradients

    def by_block(policy: str) -> Any:
        return cf.from_module(module, wrap={"blocks.*": cf.remat(policy=policy)})[1]

    whole = _peak(plain := ours(apply))
    budgets = [int(share * whole) for share in BUDGETS]
    return [
        Point("torch.utils.checkpoint", "none", functools.partial(theirs, 0)),
        Point("torch.utils.checkpoint", "every other block", functools.partial(theirs, 2)),
        Point("torch.utils.checkpoint", "every block", functools.partial(theirs, 1)),
        Point("remat(budget=)", "", plain),
        *(Point("remat(budget=)", "", ours(cf.remat(apply, budget=budget)), budget) for budget in budgets[::-1]),
        *(Point("remat(policy=)", policy, ours(by_block(policy))) for policy in ("keep_matmuls", "everything")),
    ]


def _peak(run: Callable[[], Any]) -> int:
    """Beyond the weights and the batch. The weights' gradients are in it, and are 1% of the most."""
    return meters.peak_bytes(lambda: run, CPU)


def _plot(rows: list[tuple[Point, float, float]]) -> str:
    right, low, high = 1.08 * max(row[1] for row in rows), 0.8, max(1.5, *(row[2] + 0.1 for row in rows))

    def at(memory: float, time: float) -> tuple[float, float]:
        return round(60 + 560 * memory / right, 1), round(290 - 270 * (time - low) / (high - low), 1)

    def text(x: float, y: float, words: object, style: str = "") -> str:
        return f'<text x="{x}" y="{y}" {style}>{words}</text>'

    parts = ['<rect width="640" height="340" fill="white"/><path d="M60 20V290H620" fill="none" stroke="black"/>']
    parts += [text(at(mb, low)[0], 306, mb, 'text-anchor="middle"') for mb in range(0, int(right), 50)]
    parts += [text(30, at(0, n / 10)[1] + 4, n / 10) for n in range(8, int(high * 10) + 1)]
    parts += [text(260, 330, "Peak activation memory, MB"), text(68, 24, "Time over plain autograd's")]
    for index, family in enumerate(dict.fromkeys(point.family for point, *_ in rows)):
        colour, own = ("#c44e18", "#1764ab", "#2a7f3f")[index], [row for row in rows if row[0].family == family]
        line = " ".join("{},{}".format(*at(memory, time)) for _, memory, time in own)
        parts += [f'<polyline points="{line}" fill="none" stroke="{colour}"/>'] * (index < 2)
        parts.append(text(470, 30 + 18 * index, family, f'fill="{colour}"'))
        for point, memory, time in own:
            x, y = at(memory, time)
            parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>', text(x + 6, y - 6, point.label)]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


def main(arguments: list[str]) -> None:
    torch.set_num_threads(1)
    points = _points()
    times = [[meters.timed(point.run, CPU)[0] for point in points] for _ in range(ROUNDS)]
    rows = []
    for index, point in enumerate(points):
        peak, ratio = _peak(point.run), min(each[index] for each in times) / min(each[0] for each in times)
        held = f", {peak / point.budget:.3f} of its budget of {point.budget / 1e6:.1f} MB" if point.budget else ""
        print(f"{point.family} {point.label}: time {ratio:.2f}, {peak / 1e6:.1f} MB{held}")
        rows.append((point, peak / 1e6, ratio))
    for path in arguments:
        Path(path).write_text(_plot(rows))


if __name__ == "__main__":
    main(sys.argv[1:])
