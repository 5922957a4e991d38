import pickle

import numpy as np
import pytest

import colofunc as cf
from colofunc.schedules import (
    Action,
    Costs,
    Schedule,
    alternate,
    build,
    check,
    fill_gaps,
    in_rounds,
    place,
    simulate,
    split_backward,
)


def words(schedule, rank=0):
    return " ".join(f"{kind}{stage}.{microbatch}" for kind, stage, microbatch in check(schedule).rows[rank])


def test_a_schedule_is_a_value():
    schedule = Schedule([[["F", 0, 0], ("B", 0, 0)]])
    assert schedule.rows == ((Action("F", 0, 0), Action("B", 0, 0)),)
    assert {schedule, pickle.loads(pickle.dumps(schedule)), eval(repr(schedule))} == {place([0], 1)}
    with pytest.raises(AttributeError):
        schedule.rows = ()


def test_numpy_integers_count():
    assert repr(Schedule([[("F", np.int64(0), np.int32(0))]])) == repr(place([0], 1).only("F"))
    assert alternate(place(np.arange(2), 3), np.array([1, 0]).__getitem__) == build("1f1b", ranks=2, microbatches=3)


def test_only_and_repeated():
    schedule = build("zb-h1", ranks=3, microbatches=5)
    assert schedule.only("FB") == build("1f1b", ranks=3, microbatches=5)
    assert schedule.only(["F"]) == build("forward-only", ranks=3, microbatches=5)
    assert words(place([0, 1], 1).repeated(2), 1) == "F1.0 B1.0 F1.1 B1.1"
    assert check(schedule.repeated(3)).microbatches == 15


def test_place_takes_any_placement():
    schedule = place([1, 0, 1], 2)
    assert schedule.placement == (1, 0, 1)
    assert words(schedule, 1) == "F0.0 F0.1 F2.0 F2.1 B2.0 B2.1 B0.0 B0.1"


def test_rounds_are_nearly_equal():
    assert words(in_rounds(place([0], 5), 2)) == "F0.0 F0.1 F0.2 B0.0 B0.1 B0.2 F0.3 F0.4 B0.3 B0.4"
    assert words(in_rounds(place([0], 2), 7)) == "F0.0 B0.0 F0.1 B0.1"


def test_turns_name_kinds_or_chunks():
    assert words(alternate(place([0], 3), warmup=1)) == "F0.0 F0.1 B0.0 F0.2 B0.1 B0.2"
    assert words(alternate(place([0], 3), steady=lambda rank: "FFBB")) == "F0.0 F0.1 B0.0 B0.1 F0.2 B0.2"
    mixed = alternate(place([0, 0], 2), warmup=[("F", 0), ("F", 1), "B"], steady=["F", ("B", 0), ("F", 1), ("B", 1)])
    assert words(mixed) == "F0.0 F1.0 B1.0 F0.1 B0.0 F1.1 B1.1 B0.1"


def test_splitting_again_replaces_the_ws():
    lagged = split_backward(place([0], 2), lag=5)
    assert words(lagged) == "F0.0 F0.1 B0.0 B0.1 W0.0 W0.1"
    assert words(split_backward(lagged)) == "F0.0 F0.1 B0.0 W0.0 B0.1 W0.1"


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zb-h2"])
def test_filling_gaps_keeps_the_order_and_the_peak(name):
    given = simulate(name, 4, 8)
    filled = simulate(fill_gaps(given.schedule))
    assert filled.schedule.only("FB") == given.schedule.only("FB")
    assert filled.peak <= given.peak
    assert filled.span < given.span or filled.span == given.span == 8 * 3


def test_a_w_overruns_its_gap_only_where_that_is_harmless():
    times = {"forward": 2, "input_grad": 2, "weight_grad": 1, "link": 0.25}
    deep = alternate(place(range(4), 16), warmup=lambda rank: 3 * (3 - rank))
    assert simulate(fill_gaps(deep, Costs(**times, memory=16)), **times).span < 16 * 5 + 1
    assert simulate(fill_gaps(deep, Costs(**times, memory=10)), **times).peak == 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Schedule([[("X", 0, 0)]]), r"not \('X', 0, 0\)"),
        (lambda: Schedule([[("F", 0, -1)]]), "counted from 0"),
        (lambda: Schedule([("F", 0, 0)]), "an action is"),
        (lambda: Schedule(3), "actions for each rank"),
        (lambda: place([0], 1).only("B"), "each kind needs those before it"),
        (lambda: place([0], 1).repeated(0), "times must be a positive integer"),
        (lambda: place([0, 2], 1), "no rank left out"),
        (lambda: place(4, 8), "the rank of each stage"),
        (lambda: place([0], 0), "microbatches must be a positive integer"),
        (lambda: in_rounds(place([0], 1), 0), "rounds must be a positive integer"),
        (lambda: alternate("1f1b"), "takes a Schedule"),
        (lambda: alternate(place([0, 1], 2), lambda rank: -rank), "for rank 1 it is -1"),
        (lambda: alternate(place([0], 2), steady=["F", ("B", 1)]), r"rank 0 has no turn \('B', 1\)"),
        (lambda: alternate(place([0], 2), steady="F"), "no turn takes B0 of stage 0"),
        (lambda: split_backward(place([0], 2), lag=0.5), "lag must be a whole number"),
        (lambda: split_backward(place([0], 2).only("F")), "no backward pass"),
        (lambda: fill_gaps(place([0], 4), Costs(memory=3)), "F and B alone hold 4"),
        (lambda: fill_gaps(place([0], 4), {"memory": 3}), "must be a cf.schedules.Costs"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(cf.Error, match=message):
        call()
