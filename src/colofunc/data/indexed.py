"""Megatron's indexed dataset: raw tokens in a `.bin` file, and where each sequence lies in an `.idx` file."""

import contextlib
import json
import operator
import os
import secrets
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import torch

from colofunc.core.errors import Error, check_count
from colofunc.data.tokenizer import Tokenizer

Array = numpy.ndarray
PathLike = str | os.PathLike[str]

NOTES = ".colofunc.json"  # beside the two files, which cannot say what their tokens mean
SUFFIXES = (".bin", NOTES, ".idx")  # the index is last: a dataset is whole once that is there

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype's code, sequences, documents + 1
# Releases of Megatron disagree on the widths of the two floats, so the offsets decide.
_DTYPES = {1: ["u1"], 2: ["i1"], 3: ["<i2"], 4: ["<i4"], 5: ["<i8"], 6: ["<f8", "<f4"], 7: ["<f4", "<f8"], 8: ["<u2"]}
_BLOCK = 1 << 16  # entries that are checked at a time
_BLOCKS = 256  # at most, spread over the index, so that opening a huge one stays quick


def stem(prefix: PathLike) -> str:
    """The prefix, also if it is given as the name of one of its two files."""
    name = os.fspath(prefix)
    return name[:-4] if name.endswith((".idx", ".bin")) and not os.path.exists(f"{name}.idx") else name


def _mapped(path: str) -> Array:
    try:
        if not os.path.getsize(path):
            return numpy.empty(0, "u1")
        return numpy.asarray(numpy.memmap(path, "u1", "r"))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. A dataset is PREFIX.idx and PREFIX.bin.") from error


class _Run(NamedTuple):
    path: str
    dtype: Any
    offset: int
    length: int

    def __reduce__(self) -> Any:
        return numpy.memmap, (self.path, self.dtype, "r", self.offset, (self.length,))


def by_reference(tokens: Any) -> Any:
    """To pickle in the place of a run of a read-only file, so that a rank or a worker maps it and gets no copy."""
    whole = tokens
    while isinstance(whole, Array) and isinstance(whole.base, Array):
        whole = whole.base
    if not (isinstance(whole, numpy.memmap) and whole.mode == "r" and tokens.flags.c_contiguous and tokens.ndim == 1):
        return tokens
    return _Run(str(whole.filename), tokens.dtype, whole.offset + tokens.ctypes.data - whole.ctypes.data, len(tokens))


def as_tensor(values: Array) -> torch.Tensor:
    """A copy, with integers as int64."""
    return torch.from_numpy(values.astype(numpy.int64 if values.dtype.kind in "iu" else values.dtype))


def check_tokens(tokens: Array, vocabulary: int, where: str) -> None:
    if len(tokens) and (tokens.min() < 0 or tokens.max() >= vocabulary):
        token = tokens.min() if tokens.min() < 0 else tokens.max()
        raise Error(
            f"{where} has the token {token}, which is outside the vocabulary of {vocabulary}. "
            "Use the tokenizer that the model was made for, or a larger vocabulary."
        )


class IndexedDataset(torch.utils.data.Dataset[torch.Tensor]):
    """The sequences of `prefix.idx` and `prefix.bin`, memory-mapped. `[i]` is an int64 tensor, and `[i:j]` a dataset.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dataset = write_indexed(f"{folder}/tokens", [[1, 2, 3], [[4], [5, 6]]], vocabulary=10)
    ...     len(dataset), dataset[2], dataset.documents.tolist()
    (3, tensor([5, 6]), [0, 1, 3])

    `tokens` (all of them, end to end), `lengths` and `modes` (or None) are read-only numpy arrays on the files.
    """

    def __init__(self, prefix: PathLike) -> None:
        self.prefix = os.path.abspath(name := stem(prefix))
        index, data = _mapped(f"{name}.idx"), _mapped(f"{name}.bin")
        code, count, bounds = _read_header(index, f"{name}.idx")
        ends = numpy.cumsum([_HEADER.size, 4 * count, 8 * count, 8 * bounds])
        _, lengths, offsets, documents, modes = numpy.split(index, ends)
        self.lengths, self._offsets, self._documents = lengths.view("<i4"), offsets.view("<i8"), documents.view("<i8")
        self.modes = modes.view("i1") if len(modes) else None
        self.tokens = data.view(self._fitting_dtype(name, _DTYPES[code], len(data)))
        self._range = range(count)  # of the files' sequences

    def _fitting_dtype(self, name: str, dtypes: list[str], size: int) -> numpy.dtype[Any]:
        fitting = [each for each in map(numpy.dtype, dtypes) if _adjoin(self.lengths, self._offsets, each.itemsize)]
        bounds = self._documents
        ordered = all((numpy.diff(bounds[part]) >= 0).all() for part in _spread(len(bounds)))
        if not fitting or not ordered or (len(bounds) and (bounds[0] or bounds[-1] > len(self))):
            raise Error(f"{name}.idx is damaged: its lengths, offsets and documents do not agree. Copy it again.")
        sizes = {int(self._offsets[-1:].sum() + each.itemsize * self.lengths[-1:].sum()): each for each in fitting}
        if size not in sizes:
            raise Error(
                f"{name}.bin is {'truncated' if size < min(sizes) else 'too long'}: it has {size:,} bytes, and its "
                f"index describes {min(sizes):,}. Copy both files again, or prepare them again."
            )
        return sizes[size]

    def __len__(self) -> int:
        """The number of sequences."""
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        """A sequence as an int64 tensor, or for a slice a dataset of those sequences."""
        if isinstance(index, slice):
            return self._part(range(len(self))[index])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{self.prefix} has {len(self)} sequences, and none is number {index}.")
        index = operator.index(index) % len(self)
        return as_tensor(self.tokens[self.start_of(index) : self.start_of(index + 1)])

    def start_of(self, index: int) -> int:
        """Where in `tokens` a sequence starts."""
        if index >= len(self):
            return len(self.tokens)
        return int(self._offsets[index] - self._offsets[0]) // self.tokens.itemsize

    @property
    def documents(self) -> Array:
        """Document d is the sequences from `documents[d]` up to `documents[d + 1]`."""
        bounds, first, last = self._documents, self._range.start, self._range.stop
        if not first and len(bounds) and bounds[-1] == last:
            return bounds
        return numpy.concatenate([[0], bounds[(bounds > first) & (bounds < last)] - first, [len(self)]])

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The one that `prepare` used. Files from elsewhere do not say."""
        if not (path := Path(self.prefix + NOTES)).exists():
            return None
        try:
            return Tokenizer(**json.loads(path.read_bytes())["tokenizer"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"{path} is damaged: {error!r}. Prepare the data again, or delete that file.") from error

    def _part(self, chosen: range) -> "IndexedDataset":
        if chosen.step != 1:
            raise Error(f"A slice of an IndexedDataset takes every sequence in its range, not one in {chosen.step}.")
        part, run = object.__new__(IndexedDataset), slice(chosen.start, chosen.start + len(chosen))
        vars(part).update(vars(self))
        part.lengths, part._offsets, part._range = self.lengths[run], self._offsets[run], self._range[run]
        part.tokens = self.tokens[self.start_of(run.start) : self.start_of(run.stop)]
        part.modes = None if self.modes is None else self.modes[run]
        return part

    def __reduce__(self) -> Any:
        return _reopened, (self.prefix, self._range)  # a rank or a worker maps the files, and gets no copy

    def __repr__(self) -> str:
        return f"IndexedDataset({self.prefix!r}: {len(self):,} sequences, {len(self.tokens):,} tokens)"


def _reopened(prefix: str, chosen: range) -> IndexedDataset:
    return IndexedDataset(prefix)._part(chosen)


def _read_header(index: Array, path: str) -> tuple[int, int, int]:
    head = index[: _HEADER.size].tobytes()
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise Error(f"{path} is not a Megatron index: it starts with {head[:9]!r}. `colofunc data prepare` makes one.")
    _, version, code, count, bounds = _HEADER.unpack(head) if len(head) == _HEADER.size else (b"", 1, 1, 0, 0)
    if version != 1 or code not in _DTYPES:
        raise Error(f"{path} has version {version} and dtype code {code}. colofunc reads version 1, and codes 1 to 8.")
    if len(index) not in (size := _HEADER.size + 12 * count + 8 * bounds, size + count):
        raise Error(
            f"{path} is {'truncated' if len(index) < size + count else 'too long'}: it has {len(index):,} bytes, and "
            f"should have {size + count * (len(index) > size):,}. Copy it again, or prepare the data again."
        )
    return code, count, bounds


def _spread(count: int) -> Iterator[slice]:
    """Blocks that overlap by one entry. They cover all but a huge index, and its last entries even then."""
    starts = range(0, count, _BLOCK)
    return (slice(start, start + _BLOCK + 1) for start in {*starts[:: 1 + len(starts) // _BLOCKS], *starts[-1:]})


def _adjoin(lengths: Array, offsets: Array, width: int) -> bool:
    """Whether each sequence starts where the one before it ends."""
    return not offsets[:1].any() and all(
        (lengths[part] >= 0).all() and (numpy.diff(offsets[part]) == lengths[part][:-1].astype("i8") * width).all()
        for part in _spread(len(lengths))
    )


def write_indexed(
    prefix: PathLike, documents: Iterable[Any], *, vocabulary: int, tokenizer: Tokenizer | None = None
) -> IndexedDataset:
    """Writes files that Megatron reads, and opens them. A document is a sequence of tokens, or an iterable of those.

    It streams, and replaces the old files only when the new ones are whole. `tokenizer` is noted beside them.
    """
    check_count("write_indexed()", "vocabulary", vocabulary)
    name, code = stem(prefix), 8 if vocabulary < 65500 else 4 if vocabulary <= 2**31 else 5
    with _replacing(name) as files, contextlib.ExitStack() as stack:
        lengths, offsets, bounds = (
            stack.enter_context(tempfile.TemporaryFile(dir=Path(name).parent)) for _ in range(3)
        )
        count = size = 0
        bounds.write(struct.pack("<q", 0))
        for number, document in enumerate(documents):
            for sequence in _sequences(document, f"write_indexed(): document {number}", vocabulary):
                lengths.write(struct.pack("<i", len(sequence)))
                offsets.write(struct.pack("<q", size))
                count, size = count + 1, size + files[".bin"].write(sequence.astype(_DTYPES[code][0]).tobytes())
            bounds.write(struct.pack("<q", count))
        files[".idx"].write(_HEADER.pack(_MAGIC, 1, code, count, bounds.tell() // 8))
        for column in (lengths, offsets, bounds):
            column.seek(0)
            shutil.copyfileobj(column, files[".idx"])
        if tokenizer:
            files[NOTES].write(json.dumps({"tokenizer": tokenizer.to_dict()}).encode())
    return IndexedDataset(name)


def _is_token(item: Any) -> bool:
    return not isinstance(item, bytes) and not numpy.ndim(item)


def _sequences(document: Any, where: str, vocabulary: int) -> Iterator[Array]:
    single = hasattr(document, "__getitem__") and (not len(document) or _is_token(document[0]))
    for sequence in [document] if single or not isinstance(document, Iterable) else document:
        tokens = numpy.asarray(bytearray(sequence) if isinstance(sequence, bytes) else sequence)
        if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu") or len(tokens) >= 2**31:
            raise Error(f"{where} must hold rows of fewer than 2**31 integers, not {tokens.dtype}{list(tokens.shape)}.")
        check_tokens(tokens, vocabulary, where)
        yield tokens


@contextlib.contextmanager
def _replacing(name: str) -> Iterator[dict[str, BinaryIO]]:
    """A file for each suffix. They take their names if the block succeeds, and vanish if it does not."""
    if not os.path.basename(name) or os.path.basename(name) in (".", ".."):
        raise Error(f"{name!r} is a folder. Give a prefix for the files in it, such as {os.path.join(name, 'text')}.")
    if os.path.exists(f"{name}.bin") and not os.path.exists(f"{name}.idx"):
        raise Error(f"{name}.bin exists and has no index, so it is no dataset. Move it, or choose another prefix.")
    drafts = {suffix: Path(f"{name}{suffix}.{secrets.token_hex(4)}.partial") for suffix in SUFFIXES}
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            files: dict[str, BinaryIO] = {key: stack.enter_context(path.open("xb")) for key, path in drafts.items()}
            yield files
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        for suffix in SUFFIXES[::-1]:  # so that no moment pairs the old index with the new tokens
            Path(name + suffix).unlink(missing_ok=True)
        for suffix, path in drafts.items():
            if suffix != NOTES or path.stat().st_size:
                path.replace(name + suffix)
    except OSError as error:
        raise Error(f"Cannot write {name}.bin and .idx: {error}. Free some space, or choose another place.") from error
    finally:
        for path in drafts.values():
            with contextlib.suppress(OSError):
                path.unlink()
