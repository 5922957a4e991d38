"""A schedule as a timeline: text for a terminal, and SVG for a notebook. A prime marks each later chunk of a rank."""

import math

from colofunc.core.errors import Error
from colofunc.schedules.schedule import Action, Schedule
from colofunc.schedules.timeline import Times, timeline

_COLUMNS = 110  # of text, before time continues in a new block
_WIDEST, _UNIT, _ROW, _LEFT, _EDGE = 1000, 28, 24, 56, 8  # pixels
_FILLS = {"F": ("#b5d4f4", "#2a6cb0"), "B": ("#fbd0a0", "#b85c0c"), "W": ("#bfe3bd", "#36803f")}  # even, odd chunks


def text(schedule: Schedule, times: Times | None = None) -> str:
    try:
        times = times or timeline(schedule)
    except Error:  # a schedule that cannot run has no times, and is the one that most needs looking at
        lists = (" ".join(f"{kind}{index}@{stage}" for kind, stage, index in row) for row in schedule.rows)
        return "\n".join(f"rank {rank}  {actions}" for rank, actions in enumerate(lists))
    chunks = _chunks(schedule)
    cell = len(f"F{schedule.microbatches - 1} ") + max(chunks)
    scale = cell / _short_time(times)
    lines = []
    for row in schedule.rows:
        line = ""
        for action in row:
            start, end = (round(time * scale) for time in times[action])
            line += "".join(" " if column % cell else "." for column in range(len(line), start - 1)) if start else ""
            label = f"{action.kind}{action.microbatch}" + "'" * chunks[action.stage]
            line = line.ljust(start)
            line += label.ljust(end - len(line) - 1, "-" if end - start > cell else " ") + " "
        lines.append(line)

    blocks, digits = [], len(str(len(lines) - 1))
    while any(line.strip() for line in lines):
        width = _COLUMNS // cell * cell
        cuts = [line.rfind(" ", 0, width) + 1 if len(line) > width else width for line in lines]  # between actions
        blocks.append("\n".join(f"rank {r:<{digits}}  {lines[r][:cut]}".rstrip() for r, cut in enumerate(cuts)))
        lines = [" " * (cut - min(cuts)) + line[cut:] for line, cut in zip(lines, cuts)]
    return "\n\n".join(blocks)


def svg(schedule: Schedule, times: Times | None = None, caption: str = "") -> str:
    try:
        times = times or timeline(schedule)
    except Error as error:
        return _picture(640, 20 * len(lines := str(error).splitlines()) + _EDGE, _lines(lines))
    chunks, makespan = _chunks(schedule), max(end for _, end in times.values())
    unit = _UNIT / 2 if any(chunks) else _UNIT  # so that schedules of one and two chunks share a scale
    scale = min(unit / _short_time(times), (_WIDEST - _LEFT - _EDGE) / (makespan or 1))
    parts = []
    for rank, row in enumerate(schedule.rows):
        top = _EDGE + rank * _ROW
        parts += [_label(_EDGE, top, f"rank {rank}"), _box(_LEFT, top, makespan * scale, "#f0f0f0")]
        for action in row:
            start, end = times[action]
            parts.append(_action(action, _LEFT + start * scale, top, (end - start) * scale, chunks[action.stage] % 2))

    left, top = _LEFT, 2 * _EDGE + len(schedule.rows) * _ROW
    names = {"F": "forward", "B": "input gradient" if "W" in schedule.kinds else "backward", "W": "weight gradient"}
    for kind in schedule.kinds:
        for fill in _FILLS[kind][: 1 + max(chunks)]:
            parts.append(f'<rect x="{left}" y="{top + 6}" width="12" height="12" fill="{fill}"/>')
            left += 13
        parts.append(_label(left + 3, top, names[kind]))
        left += 7 * len(names[kind]) + 16
    parts.append(_label(left + _EDGE, top, caption))
    width = max(_LEFT + makespan * scale, left + _EDGE + 7 * len(caption)) + _EDGE
    return _picture(math.ceil(width), top + _ROW + _EDGE // 2, parts)


def _chunks(schedule: Schedule) -> list[int]:
    """For each stage, how many earlier ones share its rank."""
    return [schedule.placement[:stage].count(rank) for stage, rank in enumerate(schedule.placement)]


def _short_time(times: Times) -> float:
    """The time that gets room for one label: the shortest action's, unless the others would then be far too wide."""
    lengths = [end - start for start, end in times.values()]
    return max(min(lengths), max(lengths) / 4) or 1.0


def _action(action: Action, left: float, top: int, width: float, dark: int) -> str:
    parts = [f"<title>{action}</title>", _box(left, top, width, _FILLS[action.kind][dark])]
    if width >= 6.5 * len(number := str(action.microbatch)):
        parts.append(_label(left + width / 2, top, number, "middle", "#fff" if dark else "#222"))
    return f"<g>{''.join(parts)}</g>"


def _box(left: float, top: int, width: float, fill: str) -> str:
    width -= min(1, width / 5)  # a hairline between neighbours
    return f'<rect x="{left:.1f}" y="{top + 1}" width="{width:.1f}" height="{_ROW - 2}" fill="{fill}"/>'


def _label(x: float, top: int, words: str, anchor: str = "start", fill: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{top + 16}" text-anchor="{anchor}" fill="{fill}">{words}</text>' if words else ""


def _lines(lines: list[str]) -> list[str]:
    return [_label(_EDGE, 20 * index, line) for index, line in enumerate(lines)]


def _picture(width: int, height: int, parts: list[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="11">\n<rect width="{width}" height="{height}" fill="#fff"/>'
    )
    return "\n".join([head, *filter(None, parts), "</svg>"])
