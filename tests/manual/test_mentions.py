"""What the pages point to exists: files, headings, names and keywords."""

import ast
import contextlib
import functools
import inspect
import re

import pytest
from manual.pages import PAGES, Page

import colofunc as cf

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=str)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", page.prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]+`", "", page.prose))


@each_page
def test_links_lead_somewhere(page):
    def leads(link):
        file, _, anchor = link.partition("#")
        path = page.path.parent / file if file else page.path
        return path.exists() and (not anchor or anchor in anchors(Page(path)))

    assert [link for link in links(page) if not leads(link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{name}" for name in PAGES if name != "README.md"} <= set(links(PAGES["README.md"]))


def named(path):
    return functools.reduce(getattr, path.split(".")[1:], cf)


@each_page
def test_the_names_and_keywords_in_sentences_exist(page):
    for span in page.spans:
        for path in re.findall(r"(?<![\w.])cf(?:\.\w+)+", span):
            named(path)
        with contextlib.suppress(SyntaxError):
            for call in ast.walk(ast.parse(re.sub(r"=(?=[,)])", "=...", span))):
                if isinstance(call, ast.Call) and re.fullmatch(r"cf(\.\w+)+", path := ast.unparse(call.func)):
                    inspect.signature(named(path)).bind_partial(**{x.arg: None for x in call.keywords if x.arg})
