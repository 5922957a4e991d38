import io
import sys

from colofunc.cli import text

CLEAN = "Été, 夏 and 👩\u200d🎨.\n\n\tIndented, with a space at the end \n"


def test_a_terminal_obeys_nothing_that_is_printed():
    assert text.printable("\x1b]0;title\x07\r\x9b2J\u202e\x08") == r"\x1b]0;title\x07\r\x9b2J\u202e\x08"
    assert text.printable(CLEAN) == CLEAN


def test_what_stdout_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert text.printable("café") == r"caf\xe9"
