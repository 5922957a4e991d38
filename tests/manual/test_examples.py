"""Runs every Python block of every page, in an empty working folder."""

import inspect

import pytest
from manual.pages import PAGES
from manual.walks import WALKS


# The reference's examples are those of the docstrings, which test_docstrings.py runs.
@pytest.mark.parametrize(
    "name", [name for name in PAGES if PAGES[name].blocks("python", "pycon") and name != "reference.md"]
)
def test_the_examples_run(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    walk = WALKS.get(name, lambda page: page.run())
    walk(PAGES[name], *map(request.getfixturevalue, list(inspect.signature(walk).parameters)[1:]))
    assert not PAGES[name].not_run(), "Run these blocks in the page's walk, in tests/manual/walks.py."


def test_every_walk_has_a_page_with_examples():
    assert all(PAGES[name].blocks("python", "pycon") for name in WALKS)


@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_every_block_is_in_a_language_that_is_checked(page):
    assert list(map(str, page.blocks())) == list(map(str, page.blocks("python", "pycon", "sh", "toml", "json", "text")))


@pytest.mark.parametrize("page", [page for name, page in PAGES.items() if name.startswith("writing")], ids=str)
def test_an_extension_takes_under_40_lines(page):
    assert max(block.text.count("\n") for block in page.blocks()) < 40
