import re
from xml.etree import ElementTree

import numpy as np
import pytest

import colofunc as cf
from colofunc.schedules import Action, Costs, Schedule, build, place, simulate, split_backward

SVG = "{http://www.w3.org/2000/svg}"


def test_each_stage_has_its_own_times_and_only_links_between_ranks_cost():
    costs = {"forward": [1, 2, 3], "input_grad": [4, 5, 6], "weight_grad": [7, 8, 9], "link": [0.5, 100]}
    found = simulate(split_backward(place([0, 1, 1], 1)), **costs)
    assert [found.times[action] for action in found.schedule.rows[0]] == [(0, 1), (27, 31), (31, 38)]
    assert found.times[Action("W", 1, 0)] == (26.5, 34.5)
    assert (found.makespan, found.span) == (38, 38)
    assert found.bubble == pytest.approx(1 - 45 / 2 / 38)


def test_the_span_leaves_out_a_ranks_wait_for_its_first_input():
    found = simulate("zb-h2", ranks=4, microbatches=8)
    assert (found.span, found.makespan, found.bubble) == (24, 27, 0)


def test_b_frees_all_but_what_w_needs():
    peaks = [simulate("zb-h1", 4, 8, kept_for_weight_grad=kept).peaks for kept in (1, 0.25, 0)]
    assert peaks == [(4, 4, 4, 4), (4, 3.25, 2.5, 1.75), (4, 3, 2, 1)]


def test_costs_are_a_value_however_they_are_given():
    assert {Costs(np.array([1, 2]), np.float32(3)), Costs([1.0, 2.0], 3)} == {Costs((1, 2), 3.0)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": None}, "ranks must be a positive integer"),
        ({"forward": -1}, "forward must be a finite time"),
        ({"link": float("nan")}, "link must be a finite time"),
        ({"input_grad": "1"}, "input_grad must be a finite time"),
        ({"weight_grad": [1, 2, 3]}, "weight_grad has 3 entries for 2 stages"),
        ({"kept_for_weight_grad": 1.5}, "a share from 0 to 1"),
        ({"memory": 0.5}, "it is 1 or more"),
        ({"memory": "2GiB"}, "memory counts the microbatches"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(cf.Error, match=message):
        simulate("search", **{"ranks": 2, "microbatches": 4, **options})


def test_text_is_drawn_to_scale():
    assert str(simulate("1f1b", 2, 2, forward=2, input_grad=3, weight_grad=3, link=2)).splitlines() == [
        "rank 0  F0 F1 .  .  .  .  .  B0------ .  B1------",
        "rank 1  .  .  F0 B0------ F1 B1------",
        "makespan 28, span 28, bubble 42.86%, peak 2",
    ]


@pytest.mark.parametrize("costs", [{}, {"forward": 1.7, "weight_grad": 0, "link": 0.3}, {"link": 200}])
def test_long_text_wraps_and_loses_no_action(costs):
    found = simulate("zb-v", 3, 20, **costs)
    lines = str(found).splitlines()
    assert max(map(len, lines)) <= 120
    for rank, row in enumerate(found.schedule.rows):
        shown = re.findall(r"[FBW]\d+'*", " ".join(line for line in lines if line.startswith(f"rank {rank}")))
        assert shown == [f"{kind}{index}" + "'" * (stage > 2) for kind, stage, index in row]


def test_the_picture_has_each_action_at_its_time():
    found = simulate("dualpipe-v", 2, 5, forward=2, link=0.3)
    groups = ElementTree.fromstring(found._repr_svg_()).iter(f"{SVG}g")
    lefts = {group.find(f"{SVG}title").text: float(group.find(f"{SVG}rect").get("x")) for group in groups}
    starts = {str(action): start for action, (start, _) in found.times.items()}
    scale = (max(lefts.values()) - min(lefts.values())) / max(starts.values())
    assert lefts == pytest.approx({name: min(lefts.values()) + scale * time for name, time in starts.items()}, abs=0.2)
    assert ElementTree.fromstring(build("gpipe", ranks=2, microbatches=2)._repr_svg_()).tag == f"{SVG}svg"


def test_a_broken_schedule_can_still_be_looked_at():
    broken = Schedule([[("B", 0, 0), ("F", 0, 0)]])
    assert str(broken) == "rank 0  B0@0 F0@0"
    assert "deadlocks" in "".join(ElementTree.fromstring(broken._repr_svg_()).itertext())
