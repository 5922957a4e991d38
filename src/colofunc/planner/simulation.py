"""Plays the programs of a step's distinct ranks side by side: each computes in order, and waits where its program does.

Ranks that run the same program on their own pieces move in step, so one stands for them all, on the slowest of their
devices and links.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from colofunc.core.errors import Error
from colofunc.core.mesh import coordinates, rank_at
from colofunc.core.program import Group, Kind, Move, Register, Start, Wait
from colofunc.planner.hardware import Cluster, Host, Link
from colofunc.planner.ledger import Ledger
from colofunc.planner.network import groups_along, slowest_link
from colofunc.planner.traffic import is_shift, whole_bytes


class Topology:
    """A mesh on a cluster. Ranks run different programs only along the axes `apart`."""

    def __init__(self, cluster: Cluster, sizes: dict[str, int], apart: Sequence[str]) -> None:
        self.cluster, self._sizes, self._apart = cluster, sizes, apart
        self.alike = {group[0]: group for group in groups_along(sizes, [axis for axis in sizes if axis not in apart])}
        self.leader = {rank: first for first, group in self.alike.items() for rank in group}
        self.link = functools.cache(self._link)
        self.leaders = functools.cache(lambda group: tuple(sorted({self.leader[rank] for rank in group})))

    def _link(self, kind: Kind, group: Group) -> tuple[Link, bool]:
        """Of the slowest of the groups that do the same at the same time, and whether any crosses hosts."""
        places = [coordinates(self._sizes, rank) for rank in group]
        free = [x for x in self._sizes if x not in self._apart and len({at[x] for at in places}) == 1]
        first = rank_at(self._sizes, places[0] | dict.fromkeys(free, 0)) - group[0]
        groups = [tuple(rank + first + offset for rank in group) for offset in groups_along(self._sizes, free)[0]]
        crosses = any(self.cluster.homes[min(each)] != self.cluster.homes[max(each)] for each in groups)
        return slowest_link(self.cluster, kind, groups), crosses


@dataclass(eq=False)
class Flight:
    """A collective, a message or a copy. It begins when the last of its `parties` has asked for it."""

    parties: int
    seconds: float = 0.0
    asked: list[float] = field(default_factory=list)

    @property
    def begin(self) -> float:
        return max(self.asked)


class Transfer(NamedTuple):
    started: int  # the index of that instruction
    begin: float
    end: float


@dataclass(eq=False)
class Lane:
    """One rank's way through the step."""

    ledger: Ledger
    host: Host
    seconds: Sequence[float]  # of each instruction's own work
    now: float = 0.0
    starts: list[float] = field(default_factory=list)  # of each instruction
    stalls: dict[int, tuple[str, float, float]] = field(default_factory=dict)  # by instruction: see `_Play._wait`
    transfers: list[Transfer] = field(default_factory=list)


def play(lanes: Sequence[Lane], topology: Topology) -> None:
    """Fills in the lanes, of which there is one for each of the topology's leaders."""
    flights: dict[Hashable, Flight] = {}
    going = [_Play(lane, topology, flights).run() for lane in lanes]
    while going:
        before = sum(len(lane.starts) for lane in lanes), len(going)
        going = [each for each in going if next(each, False)]
        if before == (sum(len(lane.starts) for lane in lanes), len(going)):
            raise Error("explain(): the stages' programs wait for each other for ever. Please report this plan.")


class _Play:
    def __init__(self, lane: Lane, topology: Topology, flights: dict[Hashable, Flight]) -> None:
        self._lane, self._topology, self._flights = lane, topology, flights
        self._counts: Counter[Hashable] = Counter()
        self._free: dict[Hashable, float] = defaultdict(float)  # when each link is

    def run(self) -> Iterator[bool]:
        """Yields whenever it needs another lane to go on."""
        lane, program = self._lane, self._lane.ledger.program
        pending: dict[Register, tuple[int, str, list[Flight]]] = {}
        if not lane.host.device.overlaps:  # a GPU is still busy while the host wraps its pieces
            lane.now = lane.host.device.time(ops=len(program.inputs) + len(program.outputs))
        for index, each in enumerate(program.instructions):
            lane.starts.append(lane.now)
            lane.now += lane.seconds[index]
            if isinstance(each.call, Start | Move):
                assert isinstance(each.results, Register)
                before, moves = lane.now, isinstance(each.call, Move)
                cause = "offload" if moves else "communication"
                flights = self._start(each.call) if isinstance(each.call, Start) else self._move(each.call, *each.args)
                pending[each.results] = index, cause, flights
                if lane.now > before:
                    lane.stalls[index] = cause, 0.0, lane.now - before
            elif isinstance(each.call, Wait):
                started, cause, flights = pending.pop(each.args[0])
                while any(len(flight.asked) < flight.parties for flight in flights):
                    yield True
                self._wait(index, started, cause, flights)
        lane.starts.append(lane.now)

    def _wait(self, index: int, started: int, cause: str, flights: list[Flight]) -> None:
        """A stall has a cause, the time until the other stages were ready, and the time from then on."""
        lane, last = self._lane, max(flights, key=lambda flight: flight.begin + flight.seconds)
        end = last.begin + last.seconds
        if last.seconds:
            lane.transfers.append(Transfer(started, last.begin, end))
        if end > lane.now:
            idle = max(last.begin - lane.now, 0.0) if last.parties > 1 else 0.0
            lane.stalls[index] = cause, idle, end - lane.now - idle
            lane.now = end

    def _ask(self, key: Hashable, parties: int, link: Hashable, seconds: float, share: float = 1.0) -> Flight:
        """Where a device cannot overlap, it does its `share` of the work itself, at once."""
        lane, flight = self._lane, Flight(parties)
        if parties > 1:
            self._counts[key] += 1
            flight = self._flights.setdefault((key, self._counts[key]), flight)
        if not lane.host.device.overlaps and link != "disk":
            lane.now, seconds = lane.now + seconds * share, 0.0
        flight.asked.append(ready := max(lane.now, self._free[link]))
        flight.seconds, self._free[link] = max(flight.seconds, seconds), ready + seconds
        return flight

    def _start(self, call: Start) -> list[Flight]:
        topology, rank = self._topology, self._lane.ledger.rank
        if call.kind != "exchange":
            link, crosses = topology.link("exchange" if is_shift(call) else call.kind, call.group)
            seconds, leaders = link.time(sum(whole_bytes(call, x) for x in call.parts)), topology.leaders(call.group)
            return [self._ask((call.kind, leaders), len(leaders), crosses, seconds)]
        flights = []
        for part in call.parts:
            ends = (rank, call.group[part.to]) if part.to is not None else (call.group[part.source or 0], rank)
            key, link = tuple(map(topology.leader.get, ends)), topology.link("exchange", ends)[0]
            flights.append(self._ask(key, 2, key, link.time(whole_bytes(call, part)), share=0.5))
        return flights

    def _move(self, call: Move, x: Register) -> list[Flight]:
        host, places = self._lane.host, (x.place, call.to)
        flights = [self._ask(None, 1, "offload", host.offload.time(x.bytes))]
        if any(place and place.disk for place in places):
            flights.append(self._ask(None, 1, "disk", host.disk.time(x.bytes * host.count)))
        return flights
