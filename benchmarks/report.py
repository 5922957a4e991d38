"""Measurements as JSON values and as a table."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.comparisons import LIMIT, OURS
from benchmarks.race import Record

Json = dict[str, Any]

_HEADER = ("", "ms a step", "/ colofunc", "/ limit", "peak MB", "sent MB", "first step s")


def summarize(records: Mapping[str, Record]) -> Json:
    def ratio(record: Record, base: str) -> Json | None:
        # Steps of one round meet the same load on the machine, so dividing first cancels most of the noise.
        return _spread([a / b for a, b in zip(record.seconds, records.get(base, Record()).seconds)])

    return {
        name: {
            "step_ms": _spread([1e3 * seconds for seconds in record.seconds]),
            "over_colofunc": ratio(record, OURS),
            "over_limit": ratio(record, LIMIT),
            **dataclasses.asdict(record),
        }
        for name, record in records.items()
    }


def table(title: str, summary: Json) -> str:
    rows = [_HEADER] + [
        (
            name,
            _number(row["step_ms"]["median"], 1),
            "-" if name == OURS else _ratio(row["over_colofunc"]),
            "-" if name == LIMIT else _ratio(row["over_limit"]),
            _number(row["peak_bytes"], 1e6),
            _number(row["bytes_sent"], 1e6),
            _number(row["first_step_seconds"], 1),
        )
        for name, row in summary.items()
        if not row["not_applicable"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    lines += [f"{name}: not applicable: {why}" for name, row in summary.items() if (why := row["not_applicable"])]
    if sum(row[0] != LIMIT for row in rows[1:]) < 2:
        lines.append("No two contenders ran, so no losses were compared.")
    return "\n  ".join([title, *lines]) + "\n"


def _spread(values: list[float]) -> Json | None:
    return dict(zip(("q1", "median", "q3"), np.percentile(values, (25, 50, 75)).tolist())) if values else None


def _ratio(spread: Json | None) -> str:
    return "-" if spread is None else "{median:.2f} ({q1:.2f}-{q3:.2f})".format(**spread)


def _number(value: float | None, unit: float) -> str:
    return "-" if value is None else f"{value / unit:.2f}"
