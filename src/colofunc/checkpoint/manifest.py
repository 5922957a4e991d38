"""The manifest, which describes a checkpoint, and reading the tensors that it describes. See docs/checkpoints.md."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from colofunc.checkpoint import encoding, memory, slices
from colofunc.checkpoint.files import BLOCK_BYTES, MALFORMED, Entry, File, counts, damaged, opened
from colofunc.core.errors import Error, describe
from colofunc.core.layout import REPLICATED, Box, Factor, Shape, shape_of
from colofunc.core.lazy import Lazy
from colofunc.core.mesh import world_size
from colofunc.core.tree import Tree

NAME, FORMAT, VERSION = "manifest.json", "colofunc checkpoint", 1
OUR_FILE = re.compile(r"colofunc-([0-9a-f]{16})(-\d+\.safetensors)?(\.tmp)?")
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}

Cuts = tuple[tuple[tuple[int, ...], ...], ...]  # for each dim and each of its factors, the lengths of the runs


class NewerFormat(Error):
    pass


def file_name(save_id: str, number: int) -> str:
    return f"colofunc-{save_id}-{number:05}.safetensors"


@functools.lru_cache(maxsize=1024)
def _cells(factors: tuple[tuple[int, ...], ...]) -> list[tuple[Factor, ...]]:
    """The parts into which one dim is cut."""
    runs = [[Factor(sum(own), *run) for run in zip(itertools.accumulate(own, initial=0), own)] for own in factors]
    return list(itertools.product(*runs))


@dataclass(frozen=True)
class Stored:
    """A tensor as a grid of pieces. `files` has the number of the file that holds each, in row-major order."""

    dtype: torch.dtype
    shape: Shape
    cuts: Cuts
    files: tuple[int, ...]

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "dtype": str(self.dtype).removeprefix("torch.")}

    @staticmethod
    def from_json(item: dict[str, Any]) -> "Stored":
        cuts = tuple(tuple(map(counts, factors)) for factors in item["cuts"])
        stored = Stored(DTYPES[item["dtype"]], counts(item["shape"]), cuts, counts(item["files"]))
        covered = tuple(math.prod(map(sum, factors)) for factors in cuts)
        if covered != stored.shape or len(stored.files) != math.prod(len(own) for dim in cuts for own in dim):
            raise ValueError("a tensor's pieces do not make up its shape")
        counts([math.prod(filter(None, stored.shape)) * stored.dtype.itemsize])
        return stored


def _checksum(content: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def text_of(save_id: str, saved_ns: int, tree: encoding.Json, tensors: dict[str, Stored]) -> str:
    content = {
        "format": FORMAT,
        "version": VERSION,
        "id": save_id,
        "saved_ns": saved_ns,
        "block_bytes": BLOCK_BYTES,
        "tree": tree,
        "tensors": {name: stored.as_json() for name, stored in tensors.items()},
    }
    return json.dumps({**content, "checksum": _checksum(content)}) + "\n"


def is_ours(folder: Path) -> bool:
    """Whether the folder's manifest is one of ours, even a damaged one, and not another program's of the same name."""
    if not (folder / NAME).is_file():
        return False
    with opened(folder / NAME, folder) as file:
        return FORMAT.encode() in file.read(256) or any(
            (match := OUR_FILE.fullmatch(path.name)) and not match[3] for path in folder.iterdir()
        )


class Manifest:
    """A checkpoint, opened. A data file is first touched when a piece in it is wanted."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, dict[int, File]()
        with opened(folder / NAME, folder) as file:
            text = file.read()
        try:
            self._parse(json.loads(text))
        except MALFORMED as error:
            raise damaged(folder / NAME, f"it cannot be read ({error!r:.200})") from None

    def _parse(self, content: dict[str, Any]) -> None:
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if type(content["version"]) is not int or content["version"] < 1:
            raise ValueError(f"its version is {content['version']!r}")
        if content["version"] > VERSION:
            raise NewerFormat(
                f"{self.folder / NAME} has format version {content['version']}, which is newer than this colofunc's "
                f"{VERSION}. Upgrade colofunc to read it."
            )
        if content.pop("checksum") != _checksum(content):
            raise damaged(self.folder / NAME, "it does not match its checksum")
        self.version, self.id, self._tree = content["version"], content["id"], content["tree"]
        self.saved_ns, self._block = counts([content["saved_ns"], content["block_bytes"]])
        if not re.fullmatch("[0-9a-f]{16}", self.id) or not self._block:
            raise ValueError("its id or its block size is not valid")
        self.tensors = {name: Stored.from_json(item) for name, item in content["tensors"].items()}
        encoding.decode(self._tree, self._check_leaf)

    def _check_leaf(self, kind: str, name: str) -> None:
        dtype = self.tensors[name].dtype
        if kind != "tensor":
            torch.empty(0, dtype=dtype, device="cpu").numpy()  # not every dtype is one of numpy's

    def file(self, number: int) -> File:
        if number not in self._files:
            file = File(self.folder / file_name(self.id, number), self.folder, self._block)
            if (name := file.metadata.get("file")) != file.path.name:
                raise damaged(file.path, f"it was written as {name}")
            self._files[number] = file
        return self._files[number]

    def files(self) -> list[File]:
        """All of them. Each is there, has its full length and has a sound header, or this raises."""
        return [self.file(number) for number in self._numbers()]

    def _numbers(self) -> list[int]:
        return sorted({0}.union(*(stored.files for stored in self.tensors.values())))

    def tree(self, read: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> Tree:
        """With `read` of a lazy leaf for each tensor."""

        def leaf(kind: str, name: str) -> Any:
            stored = self.tensors[name]
            x = Lazy(stored.shape, stored.dtype, functools.partial(self._read, name), f"{self.id} {name}")
            x.fill = functools.partial(self._read, name)
            return read(x) if kind == "tensor" else x.numpy() if kind == "array" else x.numpy()[()]

        return encoding.decode(self._tree, leaf)

    def _piece(self, name: str, indices: Sequence[int]) -> tuple[File, Shape]:
        """The piece at that place of the grid, once its file's header has confirmed it."""
        stored, place, box = self.tensors[name], 0, []
        for cells, index in zip(map(_cells, stored.cuts), indices):
            place = place * len(cells) + index
            box.append(cells[index])
        file, shape = self.file(stored.files[place]), shape_of(tuple(box))
        if file.entries.get(name) != Entry(stored.dtype, shape).stored():
            raise damaged(file.path, f"it lacks the {describe(stored.dtype, shape)} of {name} that {NAME} lists")
        return file, shape

    def _pieces(self, name: str, box: Box) -> Iterator[tuple[File, Shape, slices.Overlaps]]:
        """The stored pieces that have a part of the box."""
        if 0 in (stored := self.tensors[name]).shape:
            return
        grid = list(map(_cells, stored.cuts))
        if any(len(factors) > 1 for factors in stored.cuts):
            # Listing overlaps takes a step for each index of an outer factor, so a file must vouch for their number.
            lengths = [shape_of(tuple(cells)) for cells in grid]
            self._piece(name, [own.index(max(own)) for own in lengths])
        dims = [
            [(index, shared) for index, cell in enumerate(cells) if (shared := slices.overlaps(cell, wanted))]
            for cells, wanted in zip(grid, box)
        ]
        for parts in itertools.product(*dims):
            yield *self._piece(name, [index for index, _ in parts]), [shared for _, shared in parts]

    def _read(self, name: str, box: Box, into: torch.Tensor | None = None) -> torch.Tensor:
        pieces = list(self._pieces(name, box))
        target = memory.empty(shape_of(box), self.tensors[name].dtype) if into is None else into
        alone = 0 < target.numel() * world_size() <= math.prod(self.tensors[name].shape)
        for file, shape, shared in pieces:
            file.read(name, shape, shared, target, alone)
        return target

    def verify(self) -> list[Error]:
        """Reads everything, and gives the first fault of each file."""
        faults = []
        for number in self._numbers():
            try:
                self.file(number).verify()
            except Error as error:
                faults.append(error)
        for name, stored in () if faults else self.tensors.items():
            list(self._pieces(name, REPLICATED.box(stored.shape, {}, {})))
        return faults
