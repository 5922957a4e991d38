"""Rotor against a search of every plan, each of which is played out link by link."""

import functools
import itertools
import random

import pytest

from colofunc.compiler.rotor import Link, least, solve


def plans(i, stop, outermost=False):
    """Every nesting of spans. A span that reaches the end of the one around it would save nothing."""
    if i == stop:
        yield ()
        return
    yield from plans(i + 1, stop, outermost)
    for k in range(i + 1, stop + outermost):
        for inner, rest in itertools.product(plans(i, k), plans(k, stop, outermost)):
            yield ((i, k), *inner, *rest)


def play(links, spans, held=1):
    """The time spent computing again, and the peak."""
    spans, peaks, time = list(spans), [], 0

    def run(i, stop, base, gradient):
        """Forward, then backward. Gives what was held between the two."""
        nonlocal time
        while i < stop:
            if spans and spans[0][0] == i:
                _, k = spans.pop(0)
                time += sum(link.time for link in links[i:k])
                flowing = gradient if k < stop else 0
                peaks.append(base + links[i].other_input + max(link.forward for link in links[i:k]) + flowing)
                run(i, k, base, links[k - 1].gradient)
                base += links[i].other_input + (links[k].saved_input if k < len(links) else 0)
                i = k
            else:
                peaks.append(base + max(links[i].backward, links[i].forward + gradient * (i < stop - 1)))
                base += links[i].saved
                i += 1
        return base

    waiting = run(0, len(links), links[0].saved_input, links[-1].gradient)
    return time, max(*peaks, waiting) + (held - 1) * waiting


def chain(seed, count=6):
    size = functools.partial(random.Random(seed).randint, 0)
    saves = [size(9) for _ in range(count)]
    return [Link(1 + size(9), saved, size(2), size(2), size(5), saved + size(4), size(2)) for saved in saves]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("held", [1, 3])
def test_no_plan_is_faster_or_smaller(seed, held):
    links = chain(seed)
    played = [play(links, spans, held) for spans in plans(0, len(links), outermost=held > 1)]
    smallest = min(peak for _, peak in played)
    assert least(links, held) == smallest
    for memory in range(smallest, play(links, (), held)[1] + 1, held):
        time, peak = play(links, solve(links, memory, held), held)
        assert peak <= memory
        assert time == min(time for time, peak in played if peak <= memory)


def test_sizes_that_must_be_rounded():
    size = random.Random(0).randint
    links = [Link(1, saved := size(10**6, 10**7), 10**6 + 1, 7, 10**6, saved + 10**6, 10**6) for _ in range(30)]
    for memory in (least(links), 3 * least(links)):
        assert 0.9 * memory < play(links, solve(links, memory))[1] < 1.02 * memory
