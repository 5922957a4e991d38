import codecs
import gzip
import io
import sys
import unicodedata

import pytest

import colofunc as cf
from colofunc.cli import text

CLEAN = "Été, 夏 and 👩\u200d🎨.\n\n\tIndented, with a space at the end \n" * 20

SAVED = {
    "utf-8": CLEAN.encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "joined marks": CLEAN[:30].encode("utf-8-sig") + CLEAN[30:].encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "notepad": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-32-le": codecs.BOM_UTF32_LE + CLEAN.encode("utf-32-le"),
    "separate accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "blank last lines": CLEAN.encode() + b"\n\n",
    "ctrl-z": CLEAN.encode() + b"\x1a",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_same_tokens_however_it_was_saved(form, tmp_path):
    (path := tmp_path / "my téxt (2).TXT").write_bytes(SAVED[form])
    corpus, alphabet = text.load(path, 8), sorted(set(CLEAN))
    assert corpus.alphabet == "".join(alphabet)
    assert corpus.train.tolist() + corpus.held_out.tolist() == [alphabet.index(character) for character in CLEAN]
    assert len(corpus.held_out) == len(CLEAN) // 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b" \r\n" * 500, "is blank"),
        (b"a" * 88 + b"\n", "89 characters, and training needs 90"),
        (gzip.compress(CLEAN.encode()), "binary, compressed"),
        (CLEAN.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("one\r\ntwo\r\ncafé\r\n".encode("cp1252"), "not UTF-8: line 3 has the byte 0xe9"),
        ("one\ntwo".encode("utf-16")[:-1], "not UTF-16: line 2"),
    ],
    ids=["empty", "only a mark", "blank", "short", "gzip", "unmarked utf-16", "cp1252", "cut short"],
)
def test_a_file_that_is_no_text_to_train_on_is_named(data, message, tmp_path):
    (path := tmp_path / "bad.txt").write_bytes(data)
    with pytest.raises(cf.Error, match=f"bad.txt .*{message}"):
        text.load(path, 8)


def test_the_default_text_is_pythons_help():
    corpus = text.load(None, 64)
    assert len(corpus.train) > 100_000
    assert "statement" in "".join(corpus.alphabet[token] for token in corpus.train[:5000].tolist())


def test_a_terminal_obeys_nothing_that_is_printed():
    assert text.printable("\x1b]0;title\x07\r\x9b2J\u202e\x08") == r"\x1b]0;title\x07\r\x9b2J\u202e\x08"
    assert text.printable(CLEAN) == CLEAN


def test_what_stdout_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert text.printable("café") == r"caf\xe9"
