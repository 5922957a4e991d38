"""Rotor (Beaumont et al.): the least recomputation with which a chain of links fits in a given memory.

To differentiate links i..j, either keep all that i saves and solve i+1..j in what is left, or run i..k-1 keeping only
their input, solve k..j in what is left, and then solve i..k-1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

_SLOTS = 384  # into which the memory is divided
_MARGIN = 16  # more of them, for a plan that fits and that rounding makes seem not to
_SHARES = 64  # ways to divide the memory between the microbatches that wait and the one that runs


class Link(NamedTuple):
    """All but the time in bytes. What is saved counts for the link that makes it."""

    time: float  # of its forward pass
    saved: int
    saved_input: int  # what crosses into it and is saved anyway,
    other_input: int  # and what is kept only if recomputation starts here
    forward: int  # the most alive during a forward pass that saves nothing
    backward: int  # and during its backward pass, with what it saved
    gradient: int  # of its output


Span = tuple[int, int]  # links that are computed again together: the first, and the one after the last


def least(links: Sequence[Link], held: int = 1) -> int:
    """The least memory for any plan, if `held` microbatches are between their two passes at once."""
    _, saved, saved_input, other_input, forward, backward, gradient = map(numpy.array, zip(*links))
    count = len(links)
    needs = numpy.zeros((count + 1, count), numpy.int64)
    for j in range(count):
        for i in reversed(range(j + 1)):
            needs[i, j] = max(backward[i], forward[i] + gradient[j] * (i < j), saved[i] + needs[i + 1, j])
            if i < j:
                k = numpy.arange(i + 1, j + 1)
                running = other_input[i] + numpy.maximum.accumulate(forward[i:j]) + gradient[j]
                options = numpy.maximum.reduce(
                    [other_input[i] + saved_input[k] + needs[k, j], needs[i, k - 1], running]
                )
                needs[i, j] = min(needs[i, j], options.min())
    return int(needs[0, -1] + held * saved_input[0] + (held - 1) * other_input[0])


def solve(links: Sequence[Link], memory: int, held: int = 1, lent: int = 0) -> list[Span]:
    """The spans to compute again, each before those inside it. `memory` is at least `least(links, held)`.

    Of it, `lent` is only to work in: other chains have it between this one's two passes.
    """
    sizes = [size for link in links for size in link[1:]]
    unit = max(math.gcd(*sizes), -(-memory // _SLOTS), 1)
    room = (memory - held * links[0].saved_input) // unit
    table = _Table(links, unit, room + _MARGIN + 1)
    for slots in range(room, room + _MARGIN + 1):
        # Each microbatch that waits holds `share`. The one that runs has that too, and all that the others leave.
        most = max(slots - lent // unit, 0) // held
        shares = numpy.unique(numpy.linspace(0, most, _SHARES).astype(int)) if held > 1 else [most]
        plans = [(table.outermost(share, slots - held * share), share, slots - held * share) for share in shares]
        times, share, slack = min(plans, key=lambda plan: plan[0][0, plan[1]])
        if times[0, share] < math.inf:
            return table.spans(0, len(links) - 1, share, times, slack)
    if held > 1 or lent:
        return [(0, len(links)), *solve(links, least(links))]
    return solve(links, memory + memory // _MARGIN + 1)


class _Table:
    def __init__(self, links: Sequence[Link], unit: int, width: int) -> None:
        time, saved, *others = map(numpy.array, zip(*links))
        self._count, self._slots = len(links), numpy.arange(width)
        self._elapsed = numpy.concatenate([[0], time.cumsum()])
        self._saved = numpy.diff(numpy.rint(saved.cumsum() / unit), prepend=0).astype(int)  # errors do not add up
        rounded = (numpy.rint(numpy.append(sizes, 0) / unit).astype(int) for sizes in others)
        self._saved_input, self._other_input, self._forward, self._backward, self._gradient = rounded
        # times[i, j, m] is the time that links i..j spend computing again, in m slots.
        self._times = numpy.zeros((self._count + 1, self._count, width), numpy.float64)
        for j in range(self._count):
            for i in reversed(range(j + 1)):
                self._times[i, j] = self._options(i, j, self._slots, self._times[:, j]).min(0)

    def _options(self, i: int, j: int, slots: Any, rest: Any, slack: int | None = None) -> Any:
        """Row 0 keeps what link i saves, and row n computes n links again. `rest[k]` has the times of k..j.

        At the outermost level, `slack` more slots are there to work in, and a span may reach the end.
        """
        k = numpy.arange(i + 1, j + 1 + (slack is not None))
        work = numpy.minimum(slots + (slack or 0), self._slots[-1])

        def after(k: Any, taken: Any) -> Any:
            left = slots - taken[:, None]
            return numpy.where(left < 0, math.inf, rest[k[:, None], left.clip(0)])

        needed = max(self._backward[i], self._forward[i] + self._gradient[j] * (i < j))
        kept = numpy.where(work < needed, math.inf, after(numpy.array([i + 1]), self._saved[i : i + 1]))
        again = after(k, self._other_input[i] + self._saved_input[k]) + self._times[i, k - 1][:, work]
        again += (self._elapsed[k] - self._elapsed[i])[:, None]
        running = self._other_input[i] + numpy.maximum.accumulate(self._forward[k - 1]) + self._gradient[j] * (k <= j)
        return numpy.concatenate([kept, numpy.where(work < running[:, None], math.inf, again)])

    def outermost(self, share: int, slack: int) -> Any:
        """The times of i..end when only m slots outlast the forward pass, and `slack` more are there during it."""
        times = numpy.zeros((self._count + 1, share + 1))
        for i in reversed(range(self._count)):
            times[i] = self._options(i, self._count - 1, self._slots[: share + 1], times, slack).min(0)
        return times

    def spans(self, i: int, j: int, slots: int, rest: Any, slack: int | None = None) -> list[Span]:
        found = []
        while i <= j:
            if length := int(self._options(i, j, numpy.array([slots]), rest, slack).argmin()):
                last, work = i + length - 1, min(slots + (slack or 0), self._slots[-1])
                found += [(i, i + length), *self.spans(i, last, work, self._times[:, last])]
            slots -= self._other_input[i] + self._saved_input[i + length] if length else self._saved[i]
            i += length or 1
        return found
