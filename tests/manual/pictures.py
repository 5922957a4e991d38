"""The manual's pictures, drawn from what the planner and the simulator of schedules really give."""

import math
import re

from manual.pages import PAGES, ROOT

import colofunc as cf
from colofunc import schedules
from colofunc.api.call import Call
from colofunc.api.function import opened
from colofunc.api.jit import gradient_job

UNEVEN = {"forward": [2, 2, 2, 2.5], "input_grad": [1, 2, 2, 2.5], "weight_grad": 1.5, "link": 0.25, "memory": 6}
MESHES = {"by_rows": {"dp": 2}, "stored_once": {"dp": 2}, "by_units": {"tp": 2}, "by_layers": {"pp": 2}}
_UNIT, _ROW, _COLUMN, _LEFT, _TOP = 1.5, 60, 66, 130, 44  # pixels


def _text(x, y, text, anchor="middle"):
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="#222">{text}</text>'


def _rectangle(x, y, rows, columns, style):
    return f'<rect x="{x:g}" y="{y:g}" width="{columns * _UNIT:g}" height="{rows * _UNIT:g}" {style}/>'


def layout(fn, params, batch, sizes):
    """A row for each rank and a box for each matrix, in which the piece that the rank stores is filled."""
    plain, transforms = opened("layout()", fn)
    job = gradient_job(plain, transforms, False, True, Call((params, batch)), True, cf.Mesh("meta", **sizes))
    *weights, _, tokens = job.planned.leaves
    leaves = [tokens, *sorted(weights, key=lambda leaf: leaf.path.replace("up", "a"))]
    ranks, parts = math.prod(sizes.values()), []
    for column, leaf in enumerate(leaves):
        folder, _, name = leaf.path.rpartition("/")
        middle = _LEFT + (column + 0.5) * _COLUMN
        parts += [_text(middle, 18, "batch" if leaf is tokens else folder), _text(middle, 32, name)]
    for rank in range(ranks):
        at = {axis: rank // math.prod(list(sizes.values())[i + 1 :]) % sizes[axis] for i, axis in enumerate(sizes)}
        y = _TOP + (rank + 0.5) * _ROW - 6
        where = " ".join(f"{axis}={index}" for axis, index in at.items())
        parts += [_text(8, y - 3, f"rank {rank}", "start"), _text(8, y + 11, where, "start")]
        for column, leaf in enumerate(leaves):
            x0, y0 = _LEFT + (column + 0.5) * _COLUMN - leaf.shape[1] * _UNIT / 2, y - leaf.shape[0] * _UNIT / 2
            if leaf.stored.holds(at):
                rows, columns = (leaf.stored.positions(leaf.shape, dim, sizes, at).tolist() for dim in (0, 1))
                fill = f'fill="{"#f0a050" if leaf is tokens else "#6aa5e0"}"'
                parts.append(_rectangle(x0 + columns[0] * _UNIT, y0 + rows[0] * _UNIT, len(rows), len(columns), fill))
            parts.append(_rectangle(x0, y0, *leaf.shape, 'fill="none" stroke="#777"'))
    width, height = _LEFT + len(leaves) * _COLUMN, _TOP + ranks * _ROW
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="11">', f'<rect {size} fill="#fff"/>', *parts, "</svg>"])


def _of_the_tutorial():
    page = PAGES["tutorial.md"]
    names = {"__name__": "__main__"}
    for code in (
        page.block("def make_params").text,
        *re.findall(r">>> (\w+ = .*)", page.text),
        page.block("def all_four").text,
    ):
        exec(code, names)
    for name, sizes in (MESHES | {"all_four": names["mesh"].shape}).items():
        yield name, layout(names[name], names["make_params"](), names["batch"], dict(sizes))
    for name in ("1f1b", "zb-v"):
        yield name, schedules.simulate(name, ranks=2, microbatches=4)._repr_svg_()


def pictures():
    for name in re.findall(r"\(schedules/([\w-]+)\.svg\)", PAGES["schedules.md"].text):
        found = schedules.simulate(name, ranks=4, microbatches=8, **(UNEVEN if name == "search" else {}))
        yield ROOT / "docs" / "schedules" / f"{name}.svg", found._repr_svg_() + "\n"
    for name, picture in _of_the_tutorial():
        yield ROOT / "docs" / "tutorial" / f"{name}.svg", picture + "\n"
