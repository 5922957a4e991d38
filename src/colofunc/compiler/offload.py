"""Keeps chosen registers off the device between their uses, and runs on the host the updates that read them.

A register with a *home* has a copy there whenever it is not in use. Each run of uses in one place is a *stay*, for
which it is fetched a little ahead. This pass changes no communication, so each rank decides for itself.
"""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from colofunc.compiler.task import Task, bases_of
from colofunc.core.program import Instruction, Move, Register, Wait
from colofunc.core.stores import HOST, Store

Place = Store | None  # None is the device

_WINDOWS = 128  # how far a move runs ahead or behind, as a share of all that has a home,
_MOST_BYTES = 1 << 25  # and at most


@dataclass(eq=False)
class Stay:
    register: Register
    place: Place
    start: int  # the task before which it is fetched
    last: int  # the last task that uses it
    clock: int  # the bytes of all stays that were needed before it, and its own


class Stays:
    """`homes` has the registers to keep away. Inputs among them arrive there, and `stored` outputs end there."""

    def __init__(
        self, tasks: list[Task], outputs: Sequence[Register | None], homes: Mapping[Register, Store], stored: set[int]
    ) -> None:
        self.tasks, self.outputs, self.stored = tasks, outputs, stored
        self.homes = _on_bases(tasks, homes, {outputs[index] for index in stored})
        self.views: dict[Register, Task] = {}  # of registers with a home. They are taken again from each copy.
        self.on_host: set[Task] = set()
        self.of: dict[Register, list[Stay]] = defaultdict(list)
        self.window = min(sum(register.bytes for register in self.homes) // _WINDOWS, _MOST_BYTES)
        self.events: list[tuple[int, int]] = []  # the task and the clock at which each stay is first needed
        self._fetches: list[tuple[int, int]] = []  # likewise, by a clock that counts only what is fetched
        self._hosted = set[Register]()

        for index, task in enumerate(tasks):
            reads = [self.base(register) for register in task.reads]
            if task.view and reads[0] in self.homes and task.writes[0] not in self.homes:
                self.views[task.writes[0]] = task
                continue
            if task.anywhere and any(x.shape and (x in self.homes or x in self._hosted) for x in reads):
                self.on_host.add(task)
                self._hosted.update(task.writes)
            place = HOST if task in self.on_host else None
            self._use(index, reads, place)
            self._use(index, [register for register in task.writes if register in self.homes], place, made=True)
        rest = [self.base(register) for index, register in enumerate(outputs) if register and index not in stored]
        self._use(len(tasks), rest, None)

    def base(self, register: Register) -> Register:
        while register in self.views:
            register = self.views[register].reads[0]
        return register

    def _use(self, index: int, used: list[Register], place: Place, made: bool = False) -> None:
        clock = before = self.events[-1][1] if self.events else 0
        recent = self._window_ago(self.events, index)
        # A fetch starts before the task that last needed a window's worth of others, whatever has been made since.
        ahead = min(recent, self._window_ago(self._fetches, index))
        for register in used:
            if register in self.homes:
                stays = self.of[register]
                if stays and stays[-1].place == place and (stays[-1].last >= recent or place == self.homes[register]):
                    stays[-1].last = index
                    continue
                start = index if made else min(index, max(ahead, stays[-1].last + 1 if stays else 0))
                clock += register.bytes
                stays.append(Stay(register, place, start, index, clock))
        if clock > before:
            self.events.append((index, clock))
        if clock > before and not made:
            self._fetches.append((index, clock - before + (self._fetches[-1][1] if self._fetches else 0)))

    def _window_ago(self, events: list[tuple[int, int]], index: int) -> int:
        if not events:
            return index
        first = bisect.bisect_right(events, events[-1][1] - self.window, key=lambda event: event[1])
        return events[min(first, len(events) - 1)][0]

    def gaps(self, among: set[Register]) -> list[tuple[Stay, Stay]]:
        """Where a register leaves the device only to come back."""
        pairs = (pair for register, stays in self.of.items() if register in among for pair in pairwise(stays))
        return [(first, second) for first, second in pairs if first.place is None and second.place is None]

    def close(self, gaps: Sequence[tuple[Stay, Stay]]) -> None:
        for first, second in sorted(gaps, key=lambda gap: -gap[1].start):
            first.last = second.last
            self.of[first.register].remove(second)


def _on_bases(tasks: list[Task], homes: Mapping[Register, Store], fixed: set[Any]) -> dict[Register, Store]:
    """To move a view would leave its base behind."""
    bases = bases_of(task for task in tasks if task.view and task.writes[0] not in fixed)
    return {bases.get(register, register): home for register, home in homes.items()}


class Offloaded:
    """The tasks with their moves. They are copies, so one list can be planned in several ways."""

    def __init__(self, stays: Stays, inputs: set[Register], donated: set[Register]) -> None:
        self.tasks: list[Task] = []
        self.sources: list[int] = []  # for each, the index of the task that it comes from or stands beside
        self._stays, self._index = stays, 0
        self._copies: dict[Register, dict[Place, Register]] = defaultdict(dict)
        self._views: dict[tuple[Register, Register], Register] = {}
        self._flying: dict[Register, Register] = {}  # the handle of each copy that is still being made
        self._leaving: list[tuple[int, Register]] = []  # copies on their way home, with the clock that they left at
        self.inputs = {
            register: Register(register.shape, register.dtype, stays.homes[register])
            for register in inputs.intersection(stays.homes)
        }
        for register, given in self.inputs.items():
            self._copies[register][given.place] = given

        starts, ends = defaultdict(list), defaultdict(list)
        for register, own in stays.of.items():
            for stay in own[register not in inputs :]:
                starts[stay.start].append(stay)
            for stay in own:
                ends[stay.last].append(stay)
        kept = {stays.outputs[index] for index in stays.stored}
        clocks, clock = dict(stays.events), 0
        for self._index, task in enumerate([*stays.tasks, None]):
            for stay in sorted(starts[self._index], key=lambda stay: stay.clock):
                self._fetch(stay.register, stay.place)
            if task is None:
                break
            self._run(task)
            clock = clocks.get(self._index, clock)
            while self._leaving and clock - self._leaving[0][0] > stays.window:
                self._ready(self._leaving.pop(0)[1])
            for stay in ends[self._index]:
                self._end(stay, clock, stay.register in kept)

        self.outputs = [
            register and self._output(register, index in stays.stored, register in inputs - donated)
            for index, register in enumerate(stays.outputs)
        ]
        for copy in list(self._flying):
            self._ready(copy)

    def _emit(self, task: Task) -> None:
        self.tasks.append(task)
        self.sources.append(self._index)

    def _move(self, source: Register, place: Place) -> Register:
        copy = Register(source.shape, source.dtype, place)
        self._emit(Task(Instruction(Move(place), (self._ready(source),), handle := Register())))
        self._flying[copy] = handle
        return copy

    def _ready(self, copy: Register) -> Register:
        if handle := self._flying.pop(copy, None):
            self._emit(Task(Instruction(Wait(), (handle,), [copy])))
        return copy

    def _fetch(self, register: Register, place: Place) -> Register:
        copies = self._copies[register]
        if not copies:
            copies[None] = register
        if place not in copies:
            copies[place] = self._move(next(iter(copies.values())), place)
        return copies[place]

    def _end(self, stay: Stay, clock: int, kept: bool) -> None:
        register, home = stay.register, self._stays.homes[stay.register]
        later = [other for other in self._stays.of[register] if other.last > stay.last]
        copies = self._copies[register]
        if later and later[0].start <= stay.last + 1 and home not in copies:
            self._fetch(register, later[0].place)  # it is needed elsewhere at once
        elif (later or kept) and home not in copies:
            self._leaving.append((clock, self._fetch(register, home)))
        if stay.place != home and len(copies) > 1:
            del copies[stay.place]

    def _at(self, register: Register, place: Place) -> Register:
        if (view := self._stays.views.get(register)) is None:
            return self._ready(self._fetch(register, place))
        base = self._at(view.reads[0], place)
        if (register, base) not in self._views:
            self._views[register, base] = copy = Register(register.shape, register.dtype, place)
            self._emit(_renamed(view, {view.reads[0]: base, register: copy}))
        return self._views[register, base]

    def _run(self, task: Task) -> None:
        if task.view and task.writes[0] in self._stays.views:
            return
        place = HOST if task in self._stays.on_host else None
        names = {register: self._at(register, place) for register in task.reads}
        for register in task.writes:
            names[register] = Register(register.shape, register.dtype, place) if place else register
            self._copies[register][place] = names[register]
        copy = _renamed(task, names)
        copy.into = {result: target for result, target in task.into.items() if target not in self._stays.homes}
        self._emit(copy)

    def _output(self, register: Register, stored: bool, lent: bool) -> Register:
        if not stored:
            return self._at(register, None)
        copy = self._fetch(register, self._stays.homes[register])
        return self._move(copy, copy.place) if lent else copy


def _renamed(task: Task, names: Mapping[Register, Register]) -> Task:
    def rename(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(rename, item))
        return names.get(item, item) if isinstance(item, Register) else item

    old = task.instruction
    kwargs = {name: rename(item) for name, item in old.kwargs.items()}
    instruction = dataclasses.replace(old, args=rename(old.args), results=rename(old.results), kwargs=kwargs)
    return dataclasses.replace(task, instruction=instruction, overwrites=rename(task.overwrites))
