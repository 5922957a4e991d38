"""The loss curve, as SVG."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 400, 60, 690, 36, 355
_POINTS = 500  # at most in a line: each is the mean of a run of steps
_LINES = {"loss": ("training", "#3b75af"), "val_loss": ("validation", "#d9622b")}


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Round numbers, from below `low` to above `high`."""
    rough = max((high - low) / 6, least)
    gap = next(gap for factor in (1, 2, 5, 10) if (gap := factor * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def draw(records: Iterable[dict[str, Any]], steps: int) -> str:
    sums: dict[str, dict[int, list[float]]] = {key: defaultdict(lambda: [0.0, 0.0, 0]) for key in _LINES}
    for record in records:
        for key in [key for key in _LINES if record.get(key) is not None]:
            total = sums[key][(record["step"] - 1) // -(-max(steps, 1) // _POINTS)]
            total[:] = total[0] + record["step"], total[1] + record[key], total[2] + 1
    lines = {key: [(x / count, y / count) for x, y, count in runs.values()] for key, runs in sums.items() if runs}
    losses = [y for points in lines.values() for _, y in points] or [0]
    across, up = _ticks(0, steps, 1), _ticks(min(losses), max(losses), max(1e-3, 1e-3 * max(losses)))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / across[-1]:.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM + (_TOP - _BOTTOM) * (loss - up[0]) / (up[-1] - up[0]):.1f}"

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for tick in up:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{x(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,.0f}</text>' for tick in across]
    parts.append(f'<text x="{x(across[-1] / 2)}" y="{_BOTTOM + 36}" text-anchor="middle">step</text>')
    parts.append(f'<text x="{_LEFT}" y="20">loss, in nats a token</text>')
    for number, (key, points) in enumerate(lines.items()):
        name, color = _LINES[key]
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.5"/>')
        if len(points) < 50:
            parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{color}"/>' for step, loss in points]
        parts.append(f'<text x="{_RIGHT - 230 + 120 * number}" y="20" fill="{color}">{name} {points[-1][1]:.4g}</text>')
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" style="font: 12px sans-serif">'
    return "\n".join([svg, *parts, "</svg>\n"])
