"""The examples and pictures of docs/schedules.md. Run this file as a script to redraw the pictures."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

from colofunc import schedules

PAGE = Path(__file__).parents[2] / "docs" / "schedules.md"
UNEVEN = {"forward": [2, 2, 2, 2.5], "input_grad": [1, 2, 2, 2.5], "weight_grad": 1.5, "link": 0.25, "memory": 6}


def pictures():
    for name in re.findall(r"\(schedules/([\w-]+)\.svg\)", PAGE.read_text()):
        found = schedules.simulate(name, ranks=4, microbatches=8, **(UNEVEN if name == "search" else {}))
        yield PAGE.parent / "schedules" / f"{name}.svg", found._repr_svg_() + "\n"


def test_the_pictures_are_current():
    assert dict(pictures()) == {path: path.read_text() for path in PAGE.parent.glob("schedules/*.svg")}


def test_the_page_runs():
    examples = "\n".join(re.findall(r"```pycon\n(.*?)```", PAGE.read_text(), re.DOTALL))
    test = doctest.DocTestParser().get_doctest(examples, {}, PAGE.name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("module", sorted({getattr(schedules, name).__module__ for name in schedules.__all__}))
def test_the_docstrings_run(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


if __name__ == "__main__":
    for path, picture in pictures():
        path.write_text(picture)
