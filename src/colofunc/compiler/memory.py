"""Writes results over arguments that nobody reads again, and frees every register at its last use."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from colofunc.compiler.task import Task, last_uses
from colofunc.core.program import Instruction, Move, Register, Start, Wait, registers


@dataclass(eq=False)
class _Buffer:
    bytes: int
    until: int  # the last task that needs what it holds
    ours: bool  # made by the program, or donated to it
    since: int = 0
    on_device: bool = True


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _replaced(item: Any, old: Register, new: Register, count: list[int]) -> Any:
    """With the first `old` replaced."""
    if isinstance(item, tuple) and type(item) is tuple:
        return tuple(_replaced(inner, old, new, count) for inner in item)
    if item is old and not count:
        count.append(1)
        return new
    return item


class Memory:
    def __init__(self, tasks: list[Task], outputs: list[Register | None], donated: set[Register]) -> None:
        self.instructions: list[Instruction] = []
        self._donated, self._index = donated, 0
        self._buffers: dict[Register, _Buffer] = {}
        self._overlapping: set[Register] = set()  # views in which elements share memory

        self._until = last_uses(tasks, outputs)
        self._waits = {task.reads[0]: task for task in tasks if isinstance(task.instruction.call, Wait)}

        for self._index, task in enumerate(tasks):
            self._visit(self._index, task)
        self._index = len(tasks)
        taken: set[_Buffer] = set()
        self.outputs = [register and self._hand_out(register, taken) for register in outputs]
        _mark_frees(self.instructions, self.outputs)

    def on_device(self) -> Any:
        """The bytes that the device holds during each task, and after the last."""
        changes = numpy.zeros(self._index + 2, numpy.int64)
        for buffer in set(self._buffers.values()):
            if buffer.on_device:
                changes[buffer.since] += buffer.bytes
                changes[max(buffer.since, buffer.until) + 1 if buffer.ours else -1] -= buffer.bytes
        return changes.cumsum()[:-1]

    def _buffer(self, register: Register) -> _Buffer:
        if register not in self._buffers:  # an input or a constant
            self._make(register, register in self._donated, since=0)
        return self._buffers[register]

    def _make(self, register: Register, ours: bool, since: int) -> None:
        buffer = _Buffer(register.bytes, self._until.get(register, -1), ours, since, register.place is None)
        self._buffers.setdefault(register, buffer)

    def _take_over(self, buffer: _Buffer, result: Register) -> None:
        self._buffers[result], buffer.until = buffer, max(buffer.until, self._until.get(result, -1))

    def _writable(self, register: Register, index: int, reads: Iterable[Register]) -> bool:
        buffer = self._buffer(register)
        alone = sum(self._buffer(other) is buffer for other in reads) <= 1
        return buffer.ours and buffer.until <= index and alone and register not in self._overlapping

    def _copied(self, register: Register, call: Any = _copy) -> Register:
        copy = Register(register.shape, register.dtype, register.place)
        self.instructions.append(Instruction(call, (register,), copy))
        if call is _copy:
            self._make(copy, True, self._index)
        return copy

    def _visit(self, index: int, task: Task) -> None:
        instruction, reads, results = task.instruction, task.reads, task.writes
        if task.view:
            self._buffers[results[0]] = self._buffer(reads[0])
            if task.view == "overlapping" or reads[0] in self._overlapping:
                self._overlapping.add(results[0])
        elif task.in_place and len(results) == 1:
            commutes = instruction.call in (torch.add, torch.mul) and len(reads) == 2 and not instruction.kwargs
            for position, x in enumerate(instruction.args[: 1 + commutes]):
                alike = isinstance(x, Register) and (x.shape, x.dtype) == (results[0].shape, results[0].dtype)
                if alike and self._writable(x, index, reads):
                    instruction.call, instruction.args = task.in_place, instruction.args[:: -1 if position else 1]
                    self._take_over(self._buffer(x), results[0])
                    break

        free = [self._writable(register, index, reads) for register, _ in task.overwrites]
        for (register, result), writable in zip(task.overwrites, free):
            if not writable:
                instruction.args = _replaced(instruction.args, register, register := self._copied(register), [])
            self._take_over(self._buffer(register), result)
        if isinstance(instruction.call, Start | Move):
            self._start(index, task)
        for result in results:
            self._make(result, True, index)
        self.instructions.append(instruction)

    def _start(self, index: int, task: Task) -> None:
        wait, reads = self._waits[task.writes[0]], task.reads
        if task.into:
            targets: list[Register | None] = []
            for source, result in zip(reads, wait.writes):
                target = task.into.get(result)
                others = [register for register in reads if register is not source]
                if target and self._writable(target, index, [target, *others]):
                    self._take_over(self._buffer(target), result)
                    targets.append(target)
                else:
                    targets.append(None)
            task.instruction.args += (tuple(targets),)
        for result in wait.writes:
            self._make(result, True, index)
        for register in reads:  # in flight until the wait
            buffer = self._buffer(register)
            buffer.until = max(buffer.until, self._until[task.writes[0]])

    def _hand_out(self, register: Register, taken: set[_Buffer]) -> Register:
        """An output is dense, and shares memory with no other output and no input that the caller still has."""
        buffer = self._buffer(register)
        if buffer.ours and buffer not in taken and buffer.bytes == register.bytes and register not in self._overlapping:
            taken.add(buffer)
            return (
                register if register.place and register.place.disk else self._copied(register, torch.Tensor.contiguous)
            )
        return self._copied(register)


def _mark_frees(instructions: list[Instruction], outputs: list[Register | None]) -> None:
    seen = set(outputs)
    for instruction in reversed(instructions):
        used = dict.fromkeys(registers((instruction.args, instruction.kwargs, instruction.results)))
        instruction.frees = tuple(register for register in used if register not in seen)
        seen.update(used)
