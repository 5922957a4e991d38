"""Text in, as people save it, and text out, safe for a terminal."""

import codecs
import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor

import colofunc as cf

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HELD_OUT = 10  # one character in this many, from the end


@dataclass(frozen=True)
class Corpus:
    """A token is the index of its character in `alphabet`."""

    alphabet: str
    train: Tensor
    held_out: Tensor


def read(path: Path) -> str:
    """The file's text, the same whatever its Unicode encoding, line ends and way of composing accents."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise cf.Error(f"--data: cannot read {path}: {error.strerror}.") from error
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    if "\0" in data.decode(encoding, "replace"):
        raise cf.Error(
            f"--data: {path} has zero bytes, so it is binary, compressed, or UTF-16 with no byte-order mark. "
            "Give plain text in UTF-8."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _with_newlines(data[: error.start].decode(encoding)).count("\n") + 1
        raise cf.Error(
            f"--data: {path} is not {encoding.upper()}: line {line} has the byte {data[error.start]:#04x}. "
            "Save it as UTF-8."
        ) from error
    # Files joined end to end keep their marks, and DOS ended a file with Ctrl-Z.
    text = _with_newlines(text).replace("\ufeff", "").removesuffix("\x1a")
    return text and unicodedata.normalize("NFC", text.rstrip("\n")) + "\n"


def _with_newlines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def load(path: Path | None, length: int) -> Corpus:
    """The characters of a file, or of Python's help topics. Each part has a window of `length` and its target."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics.values())
    else:
        text = read(path)
    if not text.strip():
        raise cf.Error(f"--data: {path} is {'blank' if text else 'empty'}. Give a file with text in it.")
    if len(text) < (least := _HELD_OUT * (length + 1)):
        raise cf.Error(f"--data: {path} is too short: it has {len(text)} characters, and training needs {least}.")

    points = numpy.frombuffer(text.encode("utf-32-le"), "<u4")
    present = numpy.zeros(points.max() + 1, bool)
    present[points] = True
    tokens = (present.cumsum(dtype=numpy.int32) - 1)[points]
    cut = len(tokens) - len(tokens) // _HELD_OUT
    return Corpus("".join(map(chr, present.nonzero()[0])), *map(torch.from_numpy, (tokens[:cut], tokens[cut:])))


def printable(text: str) -> str:
    """The text with an escape for each character that a terminal would obey, or that stdout cannot encode."""

    def shown(character: str) -> str:
        joiner = character in "\u200c\u200d"  # invisible, but part of the spelling of Persian and of emoji
        obeyed = unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp") and character not in "\n\t" and not joiner
        return character.encode("unicode_escape").decode() if obeyed else character

    encoding = sys.stdout.encoding or "utf-8"
    return "".join(map(shown, text)).encode(encoding, "backslashreplace").decode(encoding)
