"""An explanation as one HTML page. Users' names reach it only as escaped text, or as JSON that its script draws."""

import json
import string
from html import escape
from importlib import resources
from typing import TYPE_CHECKING

from colofunc.planner import text

if TYPE_CHECKING:
    from colofunc.planner.explanation import Explanation


def _table(table: text.Table, name: str = "") -> str:
    def row(cells: tuple[str, ...], tag: str) -> str:
        sides = [""] * (len(cells) - table.figures) + [' class="n"'] * table.figures
        return f"<tr>{''.join(f'<{tag}{side}>{escape(cell)}</{tag}>' for cell, side in zip(cells, sides))}</tr>"

    head = f"<thead>{row(table.header, 'th')}</thead>" if table.header else ""
    rows = "\n".join(row(cells, "td") for cells in table.rows)
    return f'<div class="scroll {name}"><table>{head}<tbody>{rows}</tbody></table></div>'


def _data(found: "Explanation") -> str:
    """Spans name their strings by number, since most repeat."""
    names: dict[str, int] = {}
    spans = [
        (span.rank, *(names.setdefault(x, len(names)) for x in span[1:4]), *(float(f"{x:.7g}") for x in span[4:]))
        for span in found.timeline
    ]
    memory = found.memory
    data = {"seconds": found.seconds, "rank": found.rank, "names": [*names], "spans": spans}
    data |= {"kinds": [*memory.by_kind], "curve": memory.curve, "limit": memory.limit}
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def render(found: "Explanation") -> str:
    notes = [*found.warnings, *(f"No rule, so it runs whole on every rank: {each}" for each in found.fallbacks)]
    details = [
        f"<h2>{grouped.title}</h2>{_table(grouped, 'grouped')}{_table(apart, 'apart')}"
        for grouped, apart in zip(text.details(found), text.details(found, by_pattern=False))
        if grouped.rows
    ]
    template = string.Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        title=escape(text.heading(found)),
        figures="".join(f"<div><dt>{name}</dt><dd>{escape(x)}</dd></div>" for name, x in text.headline(found)),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        schedule=text.schedule_line(found),
        shares="".join(f"<div><h2>{escape(table.title)}</h2>{_table(table)}</div>" for table in text.shares(found)),
        details="\n".join(details),
        data=_data(found),
    )


def framed(page: str) -> str:
    """For a notebook, whose own styles and scripts it must not meet."""
    return f'<iframe sandbox="allow-scripts" style="width:100%;height:720px;border:0" srcdoc="{escape(page)}"></iframe>'
