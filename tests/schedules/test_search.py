import random

import pytest

from colofunc.schedules import Costs, build, simulate
from colofunc.schedules.search import search

# Two settings of the Zero Bubble paper: counts and times, the width and heads that give its memory
# model, and its bubble rates when searching under caps of p and 2p.
PAPER = [
    ((8, 24, 18.522, 18.086, 9.337, 0.601), (2304, 24), (0.1585, 0.0433)),
    ((16, 48, 11.347, 11.248, 8.132, 0.377), (5120, 40), (0.1397, 0.0066)),
]


@pytest.mark.parametrize(("setting", "model", "published"), PAPER)
def test_it_matches_or_beats_the_published_search(setting, model, published):
    (p, m, *times), (width, heads) = setting, model
    kept = 32 * width / (34 * width + 5 * heads * 1024)
    for chunks, memory, bound in ((1, p, published[0]), (1, 2 * p, published[1]), (2, p, published[0] / 2)):
        found = simulate("search", p, m, chunks, *times, memory=memory, kept_for_weight_grad=kept)
        assert found.peak <= memory
        assert round(found.bubble, 4) <= bound


@pytest.mark.parametrize("seed", range(60))
def test_it_keeps_the_cap_and_loses_to_no_named_schedule_that_fits(seed):
    draw = random.Random(seed)
    p, m, chunks = draw.randint(1, 5), draw.randint(1, 12), draw.choice([1, 1, 2, 2, 3])
    names = ("forward", "input_grad", "weight_grad", "link")
    costs = {name: [draw.uniform(0.5, 2) * (draw.random() > 0.15) for _ in range(p * chunks)] for name in names}
    costs["kept_for_weight_grad"] = draw.choice([0, 0.4, 1])
    memory = draw.choice([1, 1.5, p, p + 0.5, 2 * p, float("inf")])

    found = simulate("search", p, m, chunks, memory=memory, **costs)
    assert found.peak <= memory
    assert found.schedule.placement == build("search", ranks=p, microbatches=m, chunks=chunks).placement
    for name in {1: ["gpipe", "1f1b", "zb-h1", "zb-h2"], 2: ["zb-v", "dualpipe-v"], 3: []}[chunks]:
        named = simulate(name, p, m, **costs)
        assert named.peak > memory or found.span <= named.span * (1 + 1e-9), name


def test_memory_buys_time():
    found = [simulate("search", 4, 16, memory=memory).span for memory in (1, 2, 4, 6, 8)]
    assert found == sorted(set(found), reverse=True)
    assert found[-1] == 16 * 3
    assert simulate("search", 4, 16).peak == 4


def test_a_v_runs_well_in_half_the_memory_of_1f1b():
    found = simulate("search", 8, 32, chunks=2, memory=4)
    assert found.peak == 4
    assert found.span < 1.15 * simulate("1f1b", 8, 32).span


def test_only_the_ratios_of_times_matter():
    found = [search(4, 9, 2, Costs(3 * unit, 4 * unit, 2 * unit, unit / 2)) for unit in (1, 2.0**-30, 2.0**40)]
    assert found[0] == found[1] == found[2]


def test_it_finds_the_same_schedule_again():
    costs = Costs([1, 2, 1.5], 1.3, 0.7, 0.1, memory=4)
    assert search.__wrapped__(3, 7, 1, costs) == search.__wrapped__(3, 7, 1, costs)


def test_actions_that_take_no_time():
    assert simulate("search", 3, 4, 2, forward=0, input_grad=0, weight_grad=0).span == 0
