"""Follows the memory of the real tensors through one run of a program."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch

from colofunc.core import compat
from colofunc.core.layout import Shape
from colofunc.core.program import Move, Register, Start, Wait, registers
from colofunc.planner.dry import Buffer
from colofunc.planner.profiling.script import Script

Storage = tuple[int, int]  # what tells it from the others that exist at the time, and its bytes


class Tensors(NamedTuple):
    """Tensors of one shape that come from one place, and are alive at the peak."""

    bytes: int  # of them all
    count: int  # type: ignore[assignment]
    shape: Shape  # of this rank's piece
    dtype: torch.dtype
    kind: str
    source: str  # a leaf's path, or the op and the user's line


def storages(items: Sequence[Any]) -> list[Storage | None]:
    """Holds on to none of them."""
    return [
        (compat.storage_id(x), x.untyped_storage().nbytes()) if isinstance(x, torch.Tensor) else None for x in items
    ]


class Live:
    """`seen` has the storages of the program's inputs, and then those of each instruction's results."""

    def __init__(self, script: Script, seen: list[list[Storage | None]]) -> None:
        program, end = script.program, len(script.program.instructions)
        self._script, self._buffers = script, list[Buffer]()
        self._alive: dict[Storage, Buffer] = {}
        self._ids: dict[Register, Storage] = {}
        self._holders: Counter[Storage] = Counter()

        self._hold(program.inputs, seen[0], 0, end)
        self._buffers += [Buffer(x.bytes, 0, end, [x]) for x in program.constants]
        kept = {*program.inputs} - program.donated  # by the caller
        flights: dict[Register, tuple[int, list[Storage]]] = {}
        for index, (each, found) in enumerate(zip(program.instructions, seen[1:])):
            since, released = index, list[Storage]()
            if isinstance(each.call, Start | Move):  # it holds its inputs, and has made room for its results
                assert isinstance(each.results, Register)
                given = [self._ids[x] for x in registers(each.args) if x in self._ids]
                flights[each.results] = index, given
                self._holders.update(given)
            elif isinstance(each.call, Wait):
                since, released = flights.pop(each.args[0])
            self._hold(registers(each.results), found, since, end)
            for key in released + [self._ids.pop(x) for x in each.frees if x in self._ids and x not in kept]:
                self._holders[key] -= 1
                if not self._holders[key]:
                    self._alive.pop(key).until = index

        changes = numpy.zeros(end + 2, numpy.int64)
        for buffer in self._buffers:
            changes[buffer.since] += buffer.bytes
            changes[buffer.until + 1] -= buffer.bytes
        self.bytes = changes.cumsum()[:-1]  # during each instruction, and after the last

    def _hold(self, named: Sequence[Register | None], found: list[Storage | None], since: int, end: int) -> None:
        for register, key in zip(named, found):
            if register and key and not register.place:
                if key not in self._alive:
                    self._buffers.append(buffer := Buffer(key[1], since, end))
                    self._alive[key] = buffer
                self._alive[key].registers.append(register)
                self._ids[register] = key
                self._holders[key] += 1

    @property
    def peak(self) -> int:
        return int(self.bytes.max())

    def at_peak(self) -> list[Tensors]:
        """The largest first."""
        index, sizes, numbers = self.bytes.argmax(), Counter[Any](), Counter[Any]()
        for buffer in self._buffers:
            if buffer.since <= index <= buffer.until and buffer.bytes:
                first = buffer.registers[0]
                key = first.shape, first.dtype, *self._script.describe(buffer.registers)
                sizes[key] += buffer.bytes
                numbers[key] += 1
        return [Tensors(size, numbers[key], *key) for key, size in sizes.most_common()]
