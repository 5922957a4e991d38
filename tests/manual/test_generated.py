"""The record of public names holds, and what `make manual` writes is current."""

import pytest
from manual import pictures, reference, surface
from manual.pages import PAGES, ROOT


def test_nothing_public_is_gone_or_takes_other_arguments():
    assert surface.broken(surface.recorded(), surface.lines()) == []


def test_all_that_is_public_is_recorded():
    assert surface.lines() == surface.recorded(), "If it is meant to be public for good, run `make manual`."


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("f(a, b=1, c=None, *, k=2, more=0)", True),
        ("f(a=0, b=1, k=2)", True),
        ("f(a, b=1, *, k=2, needed)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, k=3)", False),
        ("f(a, b, *, k=2)", False),
        ("f(a, *, b=1, k=2)", False),
        ("f(a, c=0, b=1, *, k=2)", False),
        ("f(x, b=1, *, k=2)", False),
        ("f(a, /, b=1, *, k=2)", False),
        ("f", False),
        ("g(a, b=1, *, k=2)", False),
    ],
)
def test_which_changes_of_a_signature_count(new, fine):
    assert surface.broken(["f(a, b=1, *, k=2)"], [new]) == ([] if fine else ["f(a, b=1, *, k=2)"])


def test_which_changes_of_a_command_count():
    old = ["c run", "c run --a VALUE", "c run --b VALUE", "c run needs --a"]
    assert surface.broken(old, [*old[:3], "c run --new", "c other", "c other needs --x"]) == []
    assert surface.broken(old, [*old, "c run needs --b"]) == ["c run needs --b"]
    assert surface.broken(old, ["c run", "c run --a"]) == old[1:3]


def test_every_public_function_and_class_has_a_docstring():
    names = [name for name in surface.names() if name.kind in ("module", "function", "class")]
    assert [name.path for name in names if not reference.docstring(name)] == []


def test_the_reference_is_current():
    assert PAGES["reference.md"].text == reference.page(), "Run `make manual`."


def test_the_pictures_are_current():
    drawn = {path: path.read_text("utf-8") for path in ROOT.glob("docs/*/*.svg")}
    assert dict(pictures.pictures()) == drawn, "Run `make manual`."
