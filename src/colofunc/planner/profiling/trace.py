"""A recording as events in Chrome's trace format, which Perfetto opens. Each rank is a process."""

import itertools
import json
import zlib
from collections.abc import Iterator
from typing import Any

from colofunc.core.program import Move, Start, Wait
from colofunc.planner.profiling.recording import Recording, Run
from colofunc.planner.traffic import sent_by_part

Event = dict[str, Any]


def packed_events(recording: Recording, rank: int, origin: float) -> bytes:
    """The rank's events as compressed lines of JSON, to be sent to rank 0. Times count from `origin`."""
    events = _Events(rank + 1)  # Perfetto takes process 0 for the kernel's idle task
    events.name("process_name", 0, name=f"rank {rank}")
    events.name("process_sort_index", 0, sort_index=rank)
    events.name("thread_name", 0, name="compute")
    numbers = {run: number for number, run in enumerate(recording.steps)}
    for run in recording.runs:
        # Whole microseconds, so that a slice ends exactly where its last inner one does.
        times = [round((mark - origin) * 1e6) for mark in run.marks]
        events.slice(f"step {numbers[run]}" if run in numbers else "other call", "call", times[0], times[-1])
        events.compute(run, times)
        events.traffic(run, times)
        if live := recording.live.get(run.script):
            peaks = [int(live.bytes[first : last + 1].max()) for _, first, last in run.script.stretches]
            events.memory(times, [*peaks, int(live.bytes[-1])])
    return zlib.compress(",\n".join(json.dumps(event, separators=(",", ":")) for event in events.found).encode())


def document(packed: list[bytes]) -> str:
    events = ",\n".join(zlib.decompress(each).decode() for each in packed)
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{events}\n]}}\n'


class _Events:
    def __init__(self, process: int) -> None:
        self.found: list[Event] = []
        self._process, self._lanes = process, list[int]()  # when each lane of communication is free again

    def _add(self, kind: str, name: str, thread: int, **fields: Any) -> None:
        # No two processes may have a thread of the same number, and a process's first has the process's.
        self.found.append(
            {"ph": kind, "name": name, "pid": self._process, "tid": self._process + (thread << 20), **fields}
        )

    def name(self, what: str, thread: int, /, **args: Any) -> None:
        self._add("M", what, thread, args=args)

    def slice(self, name: str, category: str, start: int, end: int, thread: int = 0, **args: Any) -> None:
        if end > start:
            self._add("X", name, thread, cat=category, ts=start, dur=end - start, **({"args": args} if args else {}))

    def memory(self, times: list[int], sizes: list[int]) -> None:
        for _, alike in itertools.groupby(zip(times, sizes), lambda point: point[1]):
            time, size = next(alike)
            self._add("C", "tensors", 0, ts=time, args={"bytes": size})

    def compute(self, run: Run, times: list[int]) -> None:
        """A schedule's actions hold the layers, which hold the ops."""
        spans = [(stretch.label, *span) for stretch, span in zip(run.script.stretches, itertools.pairwise(times))]
        for action, within in _grouped(spans, lambda label: label.action):
            if action:
                self.slice(str(action), "action", within[0][1], within[-1][2])
            for (phase, layer), parts in _grouped(within, lambda label: (label.phase, label.layer)):
                if phase != "waiting":
                    self.slice(f"{layer} {phase}".strip(), phase, parts[0][1], parts[-1][2])
                for label, start, end in parts:
                    if phase == "waiting":
                        self.slice(layer, phase, start, end, source=label.op)
                    elif label.op:
                        self.slice(label.op.partition(" ")[0], "op", start, end, source=label.op)

    def traffic(self, run: Run, times: list[int]) -> None:
        """From a start to the end of its wait. Slices of one thread must nest, so each takes a lane that is free."""
        script = run.script
        firsts = [script.program.instructions[stretch.first] for stretch in script.stretches]
        ends = {each.args[0]: end for each, end in zip(firsts, times[1:]) if isinstance(each.call, Wait)}
        for each, start in zip(firsts, times):
            if isinstance(each.call, Start):
                name, size = str(each.call.kind), round(sum(sent_by_part(each.call, script.rank)))
                args = {"bytes sent": size, "tensors": len(each.call.parts), "ranks": len(each.call.group)}
            elif isinstance(each.call, Move):
                name, args = "offload" if each.call.to else "fetch", {"bytes": each.args[0].bytes}
            else:
                continue
            lane = next((lane for lane, free in enumerate(self._lanes) if free <= start), len(self._lanes))
            if lane == len(self._lanes):
                self.name("thread_name", lane + 1, name="in flight")
            self._lanes[lane : lane + 1] = [ends[each.results]]
            self.slice(name, "communication", start, ends[each.results], lane + 1, source=each.source, **args)


def _grouped(spans: list[Any], key: Any) -> Iterator[tuple[Any, list[Any]]]:
    return ((found, list(alike)) for found, alike in itertools.groupby(spans, lambda span: key(span[0])))
