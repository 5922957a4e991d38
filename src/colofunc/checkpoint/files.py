"""Safetensors files, written as a stream and read by slices, with a checksum for each block.

The `safetensors` library opens them too. It is not used here: it writes only what is all in memory, never syncs, and
cannot check a block as it reads it.
"""

import contextlib
import functools
import json
import math
import os
import resource
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from xxhash import xxh3_64_digest

from colofunc.checkpoint import slices
from colofunc.checkpoint.slices import SLAB_BYTES, Array
from colofunc.core.errors import Error
from colofunc.core.layout import Shape

Tensor = torch.Tensor

BLOCK_BYTES = 4096  # a page, which is the least that a system reads anyway
CHECKSUMS, METADATA = "__checksums__", "__metadata__"
CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_SUM_BYTES = 8
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_FLUSH_BYTES = 16 << 20
_READERS, _LEAST_SHARE = 4, 2 << 20  # threads for one piece, and the bytes that make one worth starting
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)  # from parsing odd JSON


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: Shape

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stored(self) -> "Entry":
        """A dtype that safetensors has no name for is stored as its bytes."""
        return self if self.dtype in CODES else Entry(torch.uint8, (*self.shape, self.dtype.itemsize))


def damaged(path: Path, cause: str) -> Error:
    return Error(f"{path} is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint.")


def counts(numbers: Any) -> tuple[int, ...]:
    if not isinstance(numbers, list) or not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError(f"{numbers!r:.80} is not a list of counts")
    return tuple(numbers)


@contextlib.contextmanager
def opened(path: Path, root: Path) -> Iterator[Any]:
    """A file under `root`. A link that leads out of it is refused, and so is a pipe or a device."""
    try:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
            raise Error(f"{path} is a link that leads out of {root}. Put a copy of the file in its place.")
        if path.exists() and not path.is_file():
            raise damaged(path, "it is not a regular file")
        with open(path, "rb", buffering=0) as file:
            yield file
    except FileNotFoundError:
        raise Error(f"{path} is missing. It was not copied with the rest, or has been deleted or saved over.") from None
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error


def bytes_of(x: Tensor) -> Array:
    """A flat view of a tensor's memory, or of a copy if it is not dense and on the host."""
    dense = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _checksums(view: memoryview, spans: list[tuple[int, int]], block: int) -> bytes:
    return b"".join([xxh3_64_digest(view[at : at + block]) for span in spans for at in range(*span, block)])


def _disk_reads() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def write(
    path: Path, entries: Mapping[str, Entry], tensors: Iterable[Tensor], metadata: dict[str, str], checked: bool
) -> None:
    """Writes a new file and syncs it. `tensors` are taken one at a time, in the order of `entries`."""
    described = {name: entry.stored() for name, entry in entries.items()}
    if checked:
        count = 1 + sum(_blocks(entry.bytes, BLOCK_BYTES) for entry in entries.values())
        described[CHECKSUMS] = Entry(torch.uint8, (count, _SUM_BYTES))
    header, end = dict[str, Any]({METADATA: metadata}), 0
    for name, entry in described.items():
        header[name] = {"dtype": CODES[entry.dtype], "shape": entry.shape, "data_offsets": [end, end + entry.bytes]}
        end += entry.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % BLOCK_BYTES)
    with open(path, "xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        sums, flushed = [xxh3_64_digest(text)], 0
        for data in map(bytes_of, tensors):
            for start in range(0, len(data), SLAB_BYTES):
                file.write(slab := data[start : start + SLAB_BYTES].data)
                sums += [_checksums(slab, [(0, len(slab))], BLOCK_BYTES)] if checked else []
                if file.tell() - flushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
                    # Linux starts writing these pages now, so the disk works while we copy and not only at the sync.
                    os.posix_fadvise(file.fileno(), flushed, file.tell() - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = file.tell()
        file.writelines(sums if checked else [])
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: bytes) -> None:
    with open(path, "wb") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


class File:
    """A file whose header has been read. With `block`, each block of that many bytes is checked as it is read."""

    def __init__(self, path: Path, root: Path, block: int | None = None) -> None:
        self.path, self._root, self._block = path, root, block
        self.entries: dict[str, Entry] = {}
        self._starts: dict[str, tuple[int, int]] = {}  # of each tensor's bytes, and the number of its first checksum
        with opened(path, root) as file:
            self._stamp = size, _ = self._stamp_of(file)
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _LONGEST_HEADER):
                raise damaged(path, f"it has {size} bytes, and they do not start with a whole safetensors header")
            text = file.read(length)
            try:
                end = self._parse(text)
            except MALFORMED as error:
                raise damaged(path, f"its header cannot be read ({error!r:.200})") from None
            if end != size:
                raise damaged(path, f"it has {size} bytes, and should have {end}")
            if block and self._stored_sums(file, 0, 1) != xxh3_64_digest(text):
                raise damaged(path, "its header does not match its checksum")

    @staticmethod
    def _stamp_of(file: Any) -> tuple[int, int]:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns

    def _parse(self, text: bytes) -> int:
        header, end, block = json.loads(text), 0, 1
        self.metadata = dict(header.pop(METADATA, None) or {})
        for name, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            if item["dtype"] not in _DTYPES:
                raise Error(f"{self.path}: {name} has the dtype {item['dtype']!r}, which colofunc cannot read.")
            self.entries[name] = entry = Entry(_DTYPES[item["dtype"]], counts(item["shape"]))
            if item["data_offsets"] != [end, end + entry.bytes]:
                raise ValueError(f"the offsets of {name} do not fit its shape")
            self._starts[name] = 8 + len(text) + end, block
            end, block = end + entry.bytes, block + _blocks(entry.bytes, self._block or BLOCK_BYTES)
        if self._block and self.entries.pop(CHECKSUMS).shape != (self._starts[CHECKSUMS][1], _SUM_BYTES):
            raise ValueError("it lacks a checksum for each block")
        return 8 + len(text) + end

    def _stored_sums(self, file: Any, first: int, count: int) -> bytes:
        return os.pread(file.fileno(), count * _SUM_BYTES, self._starts[CHECKSUMS][0] + first * _SUM_BYTES)

    def read(self, name: str, shape: Shape, shared: slices.Overlaps, target: Tensor, alone: bool = False) -> None:
        """Copies the part that `shared` describes from a stored tensor of that shape into the dense `target`.

        With `alone`, no other rank needs that part. If it is all of the tensor and comes from the disk, it is dropped
        from the system's cache, or a load would take twice its size in new memory.
        """
        width, whole = target.element_size(), [slices.Overlap(0, 0, target.element_size())]
        with opened(self.path, self._root) as file:
            if not self._block and self._stamp_of(file) != self._stamp:  # nothing else would notice
                raise Error(f"{self.path} has changed since it was loaded. Load it again.")
            fetch, into = functools.partial(self._fetch, file, name), bytes_of(target).reshape(*target.shape, width)
            copy, before = functools.partial(slices.copy, fetch, (*shape, width), target=into), _disk_reads()
            # One thread waits for the disk while another fills new memory. A part of a piece is many short reads,
            # which would only fight for the GIL, and a background save may outlast the time when threads can start.
            size = self.entries[name].bytes if slices.count(shared) == math.prod(shape) else 0
            count = min(size // _LEAST_SHARE, _READERS)
            if count > 1 and threading.current_thread() is threading.main_thread():
                with ThreadPoolExecutor(count) as readers:
                    list(readers.map(copy, slices.shares([*shared, whole], count)))
            else:
                copy([*shared, whole])
            if alone and size and _disk_reads() > before and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), self._starts[name][0], size, os.POSIX_FADV_DONTNEED)

    def verify(self) -> None:
        with opened(self.path, self._root) as file:
            for name, entry in self.entries.items():
                for start in range(0, entry.bytes, SLAB_BYTES):
                    self._fetch(file, name, start, min(start + SLAB_BYTES, entry.bytes), None, None)

    def _fetch(
        self, file: Any, name: str, start: int, stop: int, wanted: tuple[Array, Array] | None, into: Array | None
    ) -> Array:
        """What `slices.copy` asks for, read as whole blocks."""
        block, (offset, first_sum) = self._block or BLOCK_BYTES, self._starts[name]
        first, last = start // block, _blocks(stop, block)
        low, high = first * block, min(last * block, self.entries[name].bytes)
        buffer = into if into is not None and (low, high) == (start, stop) else numpy.empty(high - low, numpy.uint8)
        view, spans = buffer.data, [(0, high - low)]
        if wanted is not None:
            lows, highs = wanted[0] // block * block - low, -(-wanted[1] // block) * block - low
            gaps = lows[1:] > highs[:-1]
            spans = list(zip(lows[numpy.append(True, gaps)].tolist(), highs[numpy.append(gaps, True)].tolist()))
        for begin, end in spans:
            while begin < min(end, len(view)):
                if not (count := os.preadv(file.fileno(), [view[begin:end]], offset + low + begin)):
                    raise damaged(self.path, f"it ends inside {name}")
                begin += count
        if self._block:
            sums = self._stored_sums(file, first_sum + first, last - first)
            if wanted is not None:
                sums = b"".join([sums[begin // block * _SUM_BYTES : end // block * _SUM_BYTES] for begin, end in spans])
            if _checksums(view, spans, block) != sums:
                raise damaged(self.path, f"a block of {name} does not match its checksum")
        return buffer if buffer is into else buffer[start - low : stop - low]
