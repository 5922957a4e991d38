"""Text files as people save them, streamed as the same documents whatever their encoding, line ends or compression."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from colofunc.core.errors import Error

DOCUMENTS = ("file", "paragraph", "line", "jsonl")
PIECE = 1 << 16  # characters, at most

_COMPRESSED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open, rb"\xfd7zXZ": lzma.open}
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_JSON_LINES = re.compile(r"\.(jsonl?|ndjson|jsonlines)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
# Places to cut, best first. Tokenizers do not merge across the first, and few do across the second.
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*[^\W_](?= )", r".*\S\n(?=\S)", r".*\S(?=\s)", r".*")]


def _marked(error: Any) -> tuple[str, int]:
    """A byte that is not text becomes a lone surrogate, and is reported once its line is known."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("colofunc", _marked)


def read_documents(path: Path, documents: str | None, key: str, encoding: str) -> Iterator[Iterator[str]]:
    """Each document that is not empty, in pieces. Use up one document before taking the next."""
    blocks = _blocks(path, encoding)
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if documents is None:
        documents = "jsonl" if _JSON_LINES.search(path.name) or _is_record(first, key) else "file"
    texts = _records(blocks, path, key) if documents == "jsonl" else _plain(blocks, documents)
    found = False
    for pieces in map(_pieces, texts):
        if head := next(pieces, None):
            found = True
            yield itertools.chain([head], pieces)
    if not found:
        raise Error(f"{path} is {'blank' if first else 'empty'}. Give a file with text in it.")


def read_text(path: Path) -> str:
    """All of a small file."""
    return "".join(_blocks(path, "utf-8"))


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text, with newlines for line ends."""
    line, held = 1, ""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            for magic, opener in _COMPRESSED.items():
                if re.match(magic, file.peek(10)):
                    file = stack.enter_context(opener(file))
            encoding = next((name for mark, name in _MARKS.items() if file.peek(4).startswith(mark)), encoding)
            reader = io.TextIOWrapper(file, encoding, "colofunc", newline="")
            while (block := reader.read(PIECE)) or held:
                # A line end may straddle two blocks. DOS ended a file with Ctrl-Z, and joined files keep their marks.
                text = (held + block).replace("\ufeff", "")
                whole = len(text.rstrip("\r\x1a"))
                text, held = (text[:whole], text[whole:]) if block else (text.removesuffix("\x1a"), "")
                text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
                _check_text(text, path, line, encoding)
                line += text.count("\n")
                yield text
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise Error(f"{path} is damaged or cut short after line {line}: {error}. Copy it again.") from error
    except (OSError, UnicodeError) as error:
        raise Error(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _check_text(text: str, path: Path, line: int, encoding: str) -> None:
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise Error(
            f"{path} has a zero byte on line {line}, so it is binary, an archive, or UTF-16 with no byte-order mark. "
            "Give text, plain or in gzip, bzip2 or xz, or name its encoding."
        )
    if not text.isascii() and (bad := _SURROGATE.search(text)):
        line += text.count("\n", 0, bad.start())
        raise Error(
            f"{path} is not {encoding.upper()}: line {line} has the byte {ord(bad[0]) & 0xFF:#04x}. "
            "Save it as UTF-8, or name its encoding, such as cp1252."
        )


def _fragments(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Lines without their ends, by number. A long one comes in several parts."""
    number = 1
    for block in blocks:
        yield from enumerate(parts := block.split("\n"), number)
        number += len(parts) - 1


def _plain(blocks: Iterable[str], documents: str) -> Iterator[Iterable[str]]:
    """The texts of the documents, without the blank lines around them."""
    breaks = {"file": float("inf"), "paragraph": 2, "line": 1}[documents]  # newlines that part two documents

    def numbered() -> Iterator[tuple[int, str]]:
        number, gap = 0, "\n"  # the gap is the white space since the last text
        for block in blocks:
            for space, text in re.findall(r"(\s*)(\S(?:[^\n]*\S)?)?", block):
                gap += space
                if text and (not number or gap.count("\n") >= breaks):
                    yield number, gap.partition("\n")[0]
                    number, gap = number + 1, gap.rpartition("\n")[2]
                if text:
                    yield number, gap + text
                    gap = ""
        yield number, gap.partition("\n")[0]

    return ((text for _, text in parts) for _, parts in itertools.groupby(numbered(), lambda part: part[0]))


def _is_record(block: str, key: str) -> bool:
    """Whoever names a key of their own means JSON Lines, also if they mistype it."""
    line, ended, _ = block.lstrip().partition("\n")
    if not ended and len(block) > PIECE // 2 and re.match(r'\{\s*"[^"]*"\s*:', line):  # it is longer than a block
        return True
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(record := json.loads(line), dict) and (key in record or key != "text")
    return False


def _records(blocks: Iterable[str], path: Path, key: str) -> Iterator[Iterable[str]]:
    for number, parts in itertools.groupby(_fragments(blocks), lambda part: part[0]):
        if not (line := "".join(text for _, text in parts).strip()):
            continue
        where = f"{path}, line {number},"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise Error(f"{where} is not JSON: {cause}. JSON Lines has one whole object on each line.") from error
        if not isinstance(record, dict):
            raise Error(f"{where} is {line[:20]!r}..., which is no object. JSON Lines has one on each line.")
        if key not in record:
            raise Error(f"{where} has no key {key!r}. Name the key of the text, among {list(record)[:10]}.")
        if not isinstance(text := record[key], str):
            raise Error(f"{where} has {json.dumps(text)[:40]} under {key!r}, and not a string. Mend or remove it.")
        if bad := _SURROGATE.search(text):
            raise Error(f"{where} has {bad[0]!a}, which is half of a character. Mend or remove it.")
        if text.strip():
            yield (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """The text with composed accents, cut between words. The cuts depend on the text alone, and not on its parts."""
    waiting, size = [], 0
    for part in itertools.chain(parts, [None]):
        waiting.append(part or "")
        if (size := size + len(part or "")) > 2 * PIECE or part is None:
            text = unicodedata.normalize("NFC", "".join(waiting))
            while len(text) > (PIECE if part is None else 2 * PIECE):  # the end may yet compose with what follows
                cut = next(found.end() for pattern in _CUTS if (found := pattern.match(text, 0, PIECE)))
                yield text[:cut]
                text = text[cut:]
            waiting, size = [text], len(text)
    yield text
