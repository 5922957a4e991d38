"""An explanation as tables, in which the layers of a model share their rows; and those tables as text."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from colofunc.planner.anatomy import pattern
from colofunc.planner.output import aligned, escaped, scaled, size

if TYPE_CHECKING:
    from colofunc.planner.explanation import Explanation

_ROWS = 24  # of a printed table
_SCHEDULED = 160  # actions, up to which a schedule is drawn in text


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    figures: int  # how many of the last columns are numbers


def duration(seconds: float) -> str:
    return scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _flops(count: float) -> str:
    return scaled(count, 1000, ("", "k", "M", "G", "T", "P", "E")) if count else "-"


def _short(source: str) -> str:
    """A line, with only the last folder of its file."""
    return os.sep.join(source.split(os.sep)[-2:])


def headline(found: "Explanation") -> list[tuple[str, str]]:
    memory = found.memory
    away = [
        f", and {size(count)} on the {place}"
        for place, count in (("host", memory.host), ("disk", memory.disk))
        if count
    ]
    return [
        ("Step time", f"{duration(found.seconds)}, at {found.utilisation:.1%} of the peak FLOP/s"),
        ("Peak memory", f"{size(found.peak_bytes)} of {size(memory.limit)}{''.join(away)}"),
        ("Sent", size(found.bytes_sent)),
        ("Model FLOPs", _flops(found.model_flops)),
    ]


def heading(found: "Explanation") -> str:
    axes = ", ".join(f"{axis}={count}" for axis, count in found.mesh.items())
    return f"{found.title}: rank {found.rank} of Mesh({axes}), predicted for {found.cluster}"


def shares(found: "Explanation") -> list[Table]:
    def rows(amounts: dict[str, Any], shown: Any) -> list[tuple[str, ...]]:
        return [(name, shown(x), f"{x / sum(amounts.values()):.0%}") for name, x in amounts.items() if x]

    at, _, source = found.memory.at.partition(", ")
    where = ", ".join(filter(None, (at, _short(source))))
    return [
        Table("Time", (), rows(found.time, duration), 2),
        Table(f"Memory at its peak ({where})", (), rows(found.memory.by_kind, size), 2),
    ]


def _summed(items: Sequence[tuple[tuple[str, ...], tuple[int, ...]]]) -> dict[tuple[str, ...], list[int]]:
    groups = defaultdict(list)
    for key, figures in items:
        groups[key].append(figures)
    return {key: list(map(sum, zip(*figures))) for key, figures in groups.items()}


def details(found: "Explanation", by_pattern: bool = True) -> list[Table]:
    name = pattern if by_pattern else str
    leaves = _summed(
        [
            (
                (
                    name(x.path) if x.argument == "params" and x.path else f"{x.argument} {name(x.path)}".strip(),
                    f"{x.dtype}{list(x.shape)}",
                    *_layouts((x.used, x.stored, x.gradient, x.moments), by_pattern and name(x.path) != x.path),
                ),
                (1, x.bytes),
            )
            for x in found.leaves
        ]
    )
    collectives = _summed(
        [((x.kind, ",".join(x.axes), x.phase, name(x.part), _short(x.source)), x[-3:]) for x in found.collectives]
    )
    flops = _summed([((name(x.part),), x[1:]) for x in found.flops])
    return [
        Table(
            "Layouts",
            ("leaf", "shape", "used", "stored", "gradient", "moments", "leaves", "on this rank"),
            [(*key, str(count), size(held)) for key, (count, held) in leaves.items()],
            2,
        ),
        Table(
            "Collectives",
            ("kind", "axes", "phase", "at or after", "line", "times", "bytes", "sent"),
            [
                (*key, str(count), size(whole), size(sent))
                for key, (count, whole, sent) in sorted(collectives.items(), key=lambda item: -item[1][1])
            ],
            3,
        ),
        Table(
            "FLOPs",
            ("part", "model", "recomputed", "optimizer", "on this rank"),
            [(*key, *map(_flops, counts)) for key, counts in sorted(flops.items(), key=lambda item: -item[1][0])],
            4,
        ),
    ]


def _layouts(layouts: Sequence[str | None], in_layers: bool) -> list[str]:
    """Layers that differ only in their stage share a row. "same" repeats the column before."""
    shown = ["same" if x and x == before else x or "-" for before, x in zip((None, *layouts), layouts)]
    return [f"{layout.partition(' on ')[0]} by stage" if in_layers and " on " in layout else layout for layout in shown]


def _printed(table: Table) -> list[str]:
    sides = "<" * (len(table.rows[0]) - table.figures) + ">" * table.figures
    lines = aligned([row for row in (table.header, *table.rows[:_ROWS]) if row], sides)
    lines += [f"... and {len(table.rows) - _ROWS} more, which .save('plan.html') shows"] * (len(table.rows) > _ROWS)
    return ["", escaped(table.title), *(f"  {line}" for line in lines)]


def schedule_line(found: "Explanation") -> str:
    schedule = found.schedule
    counts = ((len(schedule.placement), "stage", "s"), (schedule.microbatches, "microbatch", "es"))
    return ", ".join(f"{count} {noun}{ending * (count > 1)}" for count, noun, ending in counts)


def summary(found: "Explanation") -> str:
    lines = [escaped(heading(found)), *(f"  {name:13}{value}" for name, value in headline(found))]
    lines += [f"  Warning: {escaped(warning)}" for warning in found.warnings]
    for table in (*shares(found), *details(found)):
        lines += _printed(table) if table.rows else []
    if found.fallbacks:
        lines += ["", "Ops with no rule, which run whole on every rank", *(f"  {escaped(x)}" for x in found.fallbacks)]
    if len(found.schedule.placement) * found.schedule.microbatches > 1:
        lines += ["", f"Schedule: {schedule_line(found)}"]
        if sum(map(len, found.schedule.rows)) <= _SCHEDULED:
            lines += [f"  {line}".rstrip() for line in str(found.schedule).splitlines()]
    return "\n".join(lines)
