import pytest

import colofunc as cf
from colofunc.schedules import Costs, Schedule, build, place
from colofunc.schedules.named import resolve, validate


def test_a_function_gets_the_options_that_it_names():
    seen = []

    def mine(ranks, microbatches, chunks=3, costs=None):
        seen.append(costs)
        return place([*range(ranks)] * chunks, microbatches)

    assert len(resolve(mine, 2, 4).placement) == 6
    assert len(resolve(mine, 2, 4, chunks=2, costs=Costs(link=1)).placement) == 4
    assert Costs(link=1) in seen
    assert resolve(lambda p, m: place(range(p), m), 2, 4, 1, Costs()) == build("gpipe", ranks=2, microbatches=4)


def test_a_schedule_that_fits_is_returned():
    schedule = place([0, 1, 1, 0], 3)
    assert resolve(schedule, 2, 3) is resolve(schedule, 2, 3, chunks=2) is schedule


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zbv", 2, 4), "no schedule 'zbv'.*'zb-v'"),
        (("1f1b", 0, 4), "ranks must be a positive integer"),
        (("1f1b", 2, 4.0), "microbatches must be a positive integer"),
        (("interleaved", 2, 4, 0), "chunks must be a positive integer"),
        (("1f1b", 2, 4, 2), "'1f1b' has 2 stages on 2 ranks, which is not chunks=2"),
        (("zb-v", 2, 4, 1), "'zb-v' has 4 stages on 2 ranks, which is not chunks=1"),
        (("search", 2, 4, None, (1, 1, 1)), "must be a cf.schedules.Costs"),
        ((place([0, 1], 3), 2, 4), "is for 2 ranks and 3 microbatches, but there are 2 and 4"),
        ((lambda p, m: place([0], m), 2, 4), "is for 1 ranks"),
        ((lambda p: None, 2, 4), r"must take \(ranks, microbatches\)"),
        ((lambda p, m: [], 2, 4), "returned list"),
        ((lambda p, m: Schedule([[("B", 0, 0), ("F", 0, 0)]]), 1, 1), "deadlocks"),
        ((lambda p, m, costs=None: place([1, 0] if costs else [0, 1], m), 2, 4, None, Costs()), "by their costs"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises(cf.Error, match=message):
        resolve(*arguments)


@pytest.mark.parametrize("given", ["1F1B", None, [[("F", 0, 0)]], Schedule([[("B", 0, 0)]])])
def test_validate_needs_no_counts(given):
    with pytest.raises(cf.Error, match="schedule"):
        validate(given)
