"""From text files to an indexed dataset, in memory that does not grow with them."""

import codecs
import itertools
import marshal
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy

from colofunc.core.errors import Error
from colofunc.data import text
from colofunc.data.indexed import SUFFIXES, IndexedDataset, PathLike, stem, write_indexed
from colofunc.data.tokenizer import Tokenizer

Piece = tuple[int, str]  # the number of a document, and some of its text

_BATCH = 1 << 19  # characters that are encoded at once


def prepare(
    files: PathLike | Iterable[PathLike],
    prefix: PathLike,
    *,
    tokenizer: str | Tokenizer = "bytes",
    documents: str | None = None,
    key: str = "text",
    end: str | None = None,
    encoding: str = "utf-8",
    progress: Callable[[int], object] = lambda characters: None,
) -> IndexedDataset:
    """Tokenizes text or JSON Lines into `prefix.idx` and `prefix.bin`, and opens them.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "a.jsonl").write_text('{"text": "hi"}\\n{"text": "ho"}\\n')
    ...     dataset = prepare(f"{folder}/a.jsonl", f"{folder}/a", tokenizer="characters")
    ...     dataset[1], dataset.tokenizer.decode(dataset.tokens)
    (tensor([1, 3, 0]), 'hi\\nho\\n')

    `documents` says what one is: a "file", a "paragraph", a "line", or with "jsonl" the string under a record's `key`.
    `end` follows each: a special token or any text, by default the tokenizer's end of text, or else a newline.
    `encoding` is for files with no byte-order mark. With "characters", the alphabet is that of the files.
    `progress` is told of each run of characters that has been encoded.
    """
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))
    _check(paths, stem(prefix), documents, encoding)
    texts = itertools.chain.from_iterable(text.read_documents(path, documents, key, encoding) for path in paths)
    pieces: Iterable[Piece] = ((number, piece) for number, document in enumerate(texts) for piece in document)
    if tokenizer == "characters":
        alphabet = set("\n" if end is None else end)
        pieces = _read_ahead(pieces, alphabet, Path(prefix))
        tokenizer = Tokenizer("characters", "".join(sorted(alphabet)))
    elif not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer(os.fspath(tokenizer))
    special = tokenizer.end if end is None else tokenizer.special.get(end)
    ending = tokenizer.encode("\n" if end is None else end) if special is None else numpy.array([special])
    grouped = itertools.groupby(_encoded(pieces, tokenizer, progress), lambda piece: piece[0])
    sequences = (_ended((tokens for _, tokens in group), ending) for _, group in grouped)
    return write_indexed(prefix, sequences, vocabulary=tokenizer.vocabulary, tokenizer=tokenizer)


def _check(paths: list[Path], prefix: str, documents: str | None, encoding: str) -> None:
    """All that can be known before hours of tokenizing."""
    if not paths:
        raise Error("prepare(): give at least one file.")
    if documents not in (None, *text.DOCUMENTS):
        raise Error(f"prepare(): documents must be one of {', '.join(text.DOCUMENTS)}, not {documents!r}.")
    try:
        codecs.lookup(encoding), "".encode(encoding)
    except LookupError:
        raise Error(f"There is no text encoding {encoding!r}. Python's names include utf-16-le and cp1252.") from None
    for path in paths:
        if path.is_dir() or not os.access(path, os.R_OK):
            cause = "it is a folder" if path.is_dir() else "no permission" if path.exists() else "there is no such file"
            raise Error(f"Cannot read {path}: {cause}. Name a file of text or JSON Lines.")
        if path.is_file() and not path.stat().st_size:
            raise Error(f"{path} is empty. Give a file with text in it.")
        if path.resolve() in [Path(prefix + suffix).resolve() for suffix in SUFFIXES]:
            raise Error(f"{path} is both an input and an output. Choose another prefix.")


def _read_ahead(pieces: Iterable[Piece], alphabet: set[str], near: Path) -> Iterator[Piece]:
    """Adds every character to `alphabet` now, and gives the pieces again from a file, since a pipe is read once."""
    folder = next(parent for parent in near.absolute().parents if parent.is_dir())

    def twice() -> Iterator[Piece]:
        with tempfile.TemporaryFile(dir=folder) as spool:
            for batch in _batches(pieces):
                alphabet.update(*(piece for _, piece in batch))
                marshal.dump(batch, spool)
            size = spool.tell()
            spool.seek(0)
            yield -1, ""
            while spool.tell() < size:
                yield from marshal.load(spool)

    try:
        next(again := twice())
    except OSError as error:
        raise Error(f"Cannot write in {folder}: {error.strerror}. Choose another place.") from error
    return again


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[1]) + 64) > _BATCH:  # a short piece takes more memory than its text
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(
    pieces: Iterable[Piece], tokenizer: Tokenizer, progress: Callable[[int], object]
) -> Iterator[tuple[int, numpy.ndarray]]:
    """Some tokenizers mark the start of a text. So a later piece is encoded after the character that precedes it."""
    before = (-1, "")
    for batch in filter(None, _batches(pieces)):
        contexts = [last[-1] if its == number else "" for (its, last), (number, _) in zip([before, *batch], batch)]
        encoded = tokenizer.encode_all([context + piece for context, (_, piece) in zip(contexts, batch)])
        for (number, piece), context, tokens in zip(batch, contexts, encoded):
            if context:
                own = tokenizer.encode(context)
                tokens = tokens[len(own) :] if numpy.array_equal(tokens[: len(own)], own) else tokenizer.encode(piece)
            yield number, tokens
        before = batch[-1]
        progress(sum(len(piece) for _, piece in batch))


def _ended(sequences: Iterator[numpy.ndarray], ending: numpy.ndarray) -> Iterator[numpy.ndarray]:
    last = next(sequences)
    for following in sequences:
        yield last
        last = following
    yield numpy.concatenate([last, ending])
