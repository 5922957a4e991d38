import itertools

import pytest

import colofunc as cf
from colofunc.schedules import build, simulate
from colofunc.schedules.named import NAMED

F, B, W = 5.0, 4.0, 3.0
TIMES = {"forward": F, "input_grad": B, "weight_grad": W}
COUNTS = [(1, 3), (2, 4), (3, 7), (4, 8), (4, 11), (6, 24)]


def idle(found, microbatches):
    return found.span - microbatches * (F + B + W)


@pytest.mark.parametrize("name", NAMED)
def test_any_counts_work(name):
    chunkings = [None, 1, 2, 3] if name in ("gpipe", "interleaved", "forward-only") else [None]
    for ranks, microbatches, chunks in itertools.product([1, 2, 3, 5], [1, 2, 3, 4, 7, 11], chunkings):
        schedule = build(name, ranks=ranks, microbatches=microbatches, chunks=chunks)
        stages = ranks * (chunks or (2 if name in ("interleaved", "zb-v", "dualpipe-v") else 1))
        kinds = "F" if name == "forward-only" else "FB" if name in ("gpipe", "1f1b", "interleaved") else "FBW"
        wanted = itertools.product(kinds, range(stages), range(microbatches))
        assert sorted(itertools.chain(*schedule.rows)) == sorted(wanted)


@pytest.mark.parametrize(("p", "m"), [*COUNTS, (4, 2)])
def test_gpipe_and_1f1b_idle_alike_and_hold_differently(p, m):
    gpipe, steady = simulate("gpipe", p, m, **TIMES), simulate("1f1b", p, m, **TIMES)
    assert idle(gpipe, m) == idle(steady, m) == (p - 1) * (F + B + W)
    assert gpipe.makespan == steady.makespan == gpipe.span
    assert gpipe.bubble == pytest.approx((p - 1) / (p - 1 + m))
    assert gpipe.peak == m
    assert steady.peaks == tuple(min(p - rank, m) for rank in range(p))


@pytest.mark.parametrize("v", [1, 2, 3])
@pytest.mark.parametrize(("p", "m"), COUNTS)
def test_interleaving_divides_the_idle_time(p, m, v):
    found = simulate("interleaved", p, m, v, **TIMES)
    assert idle(found, m) == pytest.approx((p - 1) * (F + B + W) / v)
    if m % p == 0:
        assert found.peak == pytest.approx(p + (p - 1) / v)


@pytest.mark.parametrize(("p", "m"), COUNTS)
def test_zero_bubble_formulas(p, m):
    h1, h2 = simulate("zb-h1", p, m, **TIMES), simulate("zb-h2", p, m, **TIMES, link=0.25)
    assert (idle(h1, m), h1.peak) == ((p - 1) * (F + B - W), p)
    assert (idle(h2, m), h2.peak) == ((p - 1) * (F + B + 2 * 0.25 - 2 * W), 2 * p - 1)
    v, dual = simulate("zb-v", p, m), simulate("dualpipe-v", p, m)
    assert (v.bubble, v.peak, v.makespan) == (0, p, 3 * m + (p - 1) / 2)
    assert (dual.bubble, dual.peak) == (0, p + 0.5)


@pytest.mark.parametrize("chunks", [1, 2])
def test_forward_only_fills_the_pipe_once(chunks):
    found = simulate("forward-only", 4, 10, chunks, forward=F)
    assert (found.makespan, found.peak) == (10 * F + 3 * F / chunks, 1 / chunks)


def test_published_bubble_rates():
    """The first setting of the Zero Bubble paper."""
    costs = {"forward": 18.522, "input_grad": 18.086, "weight_grad": 9.337, "link": 0.601}
    found = [round(simulate(name, ranks=8, microbatches=24, **costs).bubble, 4) for name in ("1f1b", "zb-h1", "zb-h2")]
    assert found == [0.2431, 0.1585, 0.1083]


def test_placements():
    assert cf.schedules.build("interleaved", ranks=2, microbatches=1, chunks=3).placement == (0, 1, 0, 1, 0, 1)
    assert cf.schedules.build("zb-v", ranks=3, microbatches=1).placement == (0, 1, 2, 2, 1, 0)
