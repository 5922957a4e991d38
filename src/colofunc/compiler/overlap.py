"""Puts collectives in buckets, starts each as early as it can, and waits for it as late as it can.

Every decision here rests on the task list and on weights that are equal across a group, so its ranks decide alike.
"""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from colofunc.compiler.task import Task, bases_of
from colofunc.core.program import Instruction, Register, Start, Wait
from colofunc.graph import adamw

_BUCKETS = 64  # a bucket is this share of a rank's state, between these sizes:
_LEAST_BYTES, _MOST_BYTES = 1 << 21, 1 << 25
_HEAVY = 3  # buckets
_IN_FLIGHT = 2  # of reductions, of gathers, and of messages; each holds on to its buffers


@dataclass(eq=False)
class _Bucket:
    key: Hashable
    tasks: list[Task] = field(default_factory=list)
    weight: int = 0
    handle: Register | None = None

    @property
    def travels(self) -> bool:
        return isinstance(self.tasks[0].instruction.call, Start)

    @property
    def queue(self) -> str:
        """Gathers count apart, or each would force a wait for a reduction that has only just started."""
        return "refill" if self.tasks[0].refills else self.tasks[0].pace


def bucket_bytes(total: int) -> int:
    return min(max(total // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)


def overlap(tasks: list[Task], limit: int) -> list[Task]:
    _weigh_updates(tasks)
    walk = _Walk(limit)
    for item in _prefetched(tasks, limit):
        walk.take(item)
    return walk.finish()


def _weigh_updates(tasks: list[Task]) -> None:
    """An update weighs as much as the gather that follows it, or one bucket of them would release a burst of those."""
    bases = bases_of(task for task in tasks if task.renames and task.reads)
    updates = {task.writes[0]: task for task in tasks if task.instruction.call is adamw.STEP.kernel}
    for task in tasks:
        if task.refills and (update := updates.get(bases.get(task.reads[0], task.reads[0]))):
            update.weight = task.weight


def _key(task: Task) -> Hashable:
    """Equal for tasks that can share a bucket; None for those that take none."""
    call = task.instruction.call
    if isinstance(call, Start):
        part = call.parts[0]
        return call.kind, call.group, call.op, None if call.kind == "exchange" else (part.dtype, part.wire)
    return (task.writes[0].dtype, task.instruction.args[1:]) if call is adamw.STEP.kernel else None


def _prefetched(tasks: list[Task], limit: int) -> list[Task | _Bucket]:
    """Gathers of weights in waves, each standing where the wave before it is first needed.

    A wave has a bucket for each key, since narrow matrices alternate with the wide gains of norms.
    """
    waves: list[dict[Hashable, _Bucket]] = []
    firsts: dict[Task, int] = {}
    for task in tasks:
        if task.pace == "ahead":
            if not waves or sum(bucket.weight for bucket in waves[-1].values()) >= limit:
                waves.append({})
                firsts[task] = len(waves)
            bucket = waves[-1].setdefault(_key(task), _Bucket(_key(task)))
            bucket.tasks.append(task)
            bucket.weight += task.weight
    waves.append({})
    items: list[Task | _Bucket] = [*waves[0].values()]
    for task in tasks:
        if task.pace != "ahead":
            items.append(task)
        elif task in firsts:
            items.extend(waves[firsts[task]].values())
    return items


class _Walk:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._out: list[Task] = []
        self._pending: dict[Register, Task | _Bucket] = {}  # results still to come, and from what
        self._open: dict[Hashable, _Bucket] = {}
        self._messages: _Bucket | None = None  # adjacent sends and receives, which must progress together
        self._spare: Task | None = None
        self._flying: list[_Bucket] = []
        self._waiters: dict[Register, list[tuple[int, Task]]] = defaultdict(list)
        self._missing: dict[Task, int] = {}

    def take(self, item: Task | _Bucket) -> None:
        if isinstance(item, _Bucket):
            self._pending.update((register, item) for task in item.tasks for register in task.writes)
            self._start(item)
        elif item.pace == "later" and (missing := {r for r in item.reads if r in self._pending}):
            self._missing[item] = len(missing)
            self._pending.update(dict.fromkeys(item.writes, item))
            for register in missing:
                self._waiters[register].append((len(self._missing), item))
        else:
            if item.pace == "spare" or self._blocker(item):
                self._run_spare()
            while bucket := self._blocker(item):
                self._finish(bucket)
            if item.pace == "spare":
                self._spare = item
                self._pending.update(dict.fromkeys(item.writes, _Bucket(None)))
            else:
                self._submit(item)
        for queue in ("later", "refill", "in order") if self._messages is None and len(self._flying) > 1 else ():
            while self._too_many(flying := [b for b in self._flying if b.queue == queue and b.travels]):
                self._finish(flying[0])
        while done := next((bucket for bucket in self._flying if not bucket.travels), None):
            self._finish(done)  # an update, which is over once it has started

    def _too_many(self, flying: list[_Bucket]) -> bool:
        """A leaf that is far larger than a bucket counts for all of them."""
        return len(flying) > _IN_FLIGHT or any(bucket.weight > _HEAVY * self._limit for bucket in flying[:-1])

    def finish(self) -> list[Task]:
        self._run_spare()
        while self._open or self._flying or self._messages:
            self._flush_messages()
            for bucket in [b for b in self._open.values() if b.travels]:
                self._start(bucket)
            self._finish(next(iter([*self._flying, *self._open.values()])))
        return self._out

    def _blocker(self, task: Task) -> _Bucket | None:
        """A bucket that the task waits for, itself or through tasks that were put off."""
        while True:
            cause = next((self._pending[register] for register in task.reads if register in self._pending), None)
            if not isinstance(cause, Task):
                return cause
            task = cause

    def _run_spare(self) -> None:
        if task := self._spare:
            self._spare = None
            self._emit(task)
            self._release(task.writes)

    def _emit(self, task: Task) -> None:
        self._flush_messages()
        self._out.append(task)

    def _flush_messages(self) -> None:
        if bucket := self._messages:
            self._start(bucket)

    def _submit(self, task: Task) -> None:
        if (key := _key(task)) is None:
            return self._emit(task)
        if getattr(task.instruction.call, "kind", None) == "exchange":
            if self._messages and self._messages.key != key:
                self._flush_messages()
            bucket = self._messages = self._messages or _Bucket(key)
        else:
            bucket = self._open.setdefault(key, _Bucket(key)) if task.pace == "later" else _Bucket(key)
        bucket.tasks.append(task)
        bucket.weight += task.weight
        self._pending.update(dict.fromkeys(task.writes, bucket))
        if bucket is not self._messages and (task.pace != "later" or bucket.weight >= self._limit):
            self._start(bucket)

    def _start(self, bucket: _Bucket) -> None:
        if bucket is self._messages:
            self._messages = None
        elif self._open.get(bucket.key) is bucket:
            del self._open[bucket.key]
        first, instructions = bucket.tasks[0].instruction, [task.instruction for task in bucket.tasks]
        bucket.handle = Register()
        if isinstance(first.call, Start):
            call = dataclasses.replace(first.call, parts=tuple(each.call.parts[0] for each in instructions))  # type: ignore[union-attr]
            tensors = tuple(register for each in instructions for register in each.args)
            merged = Instruction(call, (tensors,), bucket.handle, source=first.source)
        else:
            tensors = tuple(register for each in instructions for register in each.args[0])
            results = [register for task in bucket.tasks for register in task.writes]
            merged = Instruction(first.call, (tensors, *first.args[1:]), [*results], source=first.source)
        overwrites = [pair for task in bucket.tasks for pair in task.overwrites]
        into = {result: target for task in bucket.tasks for result, target in task.into.items()}
        self._emit(Task(merged, anywhere=bucket.tasks[0].anywhere, overwrites=overwrites, into=into))
        self._flying.append(bucket)

    def _finish(self, bucket: _Bucket) -> None:
        if bucket.handle is None:
            self._start(bucket)
        self._flying.remove(bucket)
        results, first = [register for task in bucket.tasks for register in task.writes], bucket.tasks[0].instruction
        if isinstance(first.call, Start):
            self._emit(Task(Instruction(Wait(), (bucket.handle,), [*results], source=first.source)))
        self._release(results)

    def _release(self, results: list[Register]) -> None:
        """Runs what was put off for these results."""
        ready: list[tuple[int, Task]] = []
        while True:
            for register in results:
                del self._pending[register]
                for order, task in self._waiters.pop(register, ()):
                    self._missing[task] -= 1
                    if not self._missing[task]:
                        heapq.heappush(ready, (order, task))
            if not ready:
                return
            _, task = heapq.heappop(ready)
            self._submit(task)
            results = task.writes if _key(task) is None else []
