"""The model of layers, against closed forms."""

import dataclasses
import itertools

import pytest

import colofunc as cf
from colofunc.planner import Cluster, Device, Host, Layer, Link, Plan, predict
from colofunc.planner.estimate import Estimate, Training
from colofunc.planner.grid import Grid
from colofunc.planner.layers import Table

FREE = Link(0, 0)
DEVICE = Device("toy", {"float16": 1}, bandwidth=1e30, memory=1 << 40)


def hosts(count, each=1, within=FREE, between=FREE, device=DEVICE):
    return Cluster((Host(device, each, within, between),) * count)


def chain(count, **options):
    return [Layer(str(index), **{"forward": 1.0} | options) for index in range(count)]


@pytest.mark.parametrize("microbatches", [4, 9, 101])
@pytest.mark.parametrize(("schedule", "idle"), [("gpipe", 18), ("1f1b", 18), ("zb-h1", 6)])
def test_bubbles_are_the_published_ones(schedule, idle, microbatches):
    plan = Plan(pp=4, microbatches=microbatches, schedule=schedule)
    found = predict(plan, chain(8), cluster=hosts(4), rows=microbatches)
    assert found.plan.cuts == ("2", "4", "6") and found.seconds == pytest.approx(6 * microbatches + idle)


def test_fixed_time_is_paid_for_each_microbatch():
    times = [predict(Plan(microbatches=m), chain(1, fixed=10), cluster=hosts(1), rows=4).seconds for m in (1, 4)]
    assert times == pytest.approx([3 * (4 + 10), 3 * (4 + 40)])


@pytest.mark.parametrize(
    ("stage", "keep", "kept", "passes"),
    [
        (0, "action", 16, 2),
        (1, "action", 8 + 8 / 4, 2),
        (2, "action", 4 + 12 / 4, 3),
        (3, "action", 4, 6),
        (3, "step", 7, 2),
    ],
)
def test_zero_keeps_and_sends_what_its_formulas_say(stage, keep, kept, passes):
    count, layers = 10**6, chain(10, forward=0, params=4 * 10**5)
    plan = Plan(dp=4, zero=stage, keep=keep, microbatches=2)
    found = predict(plan, layers, cluster=hosts(4, between=Link(0, 1)), rows=8, overlap=False)
    assert sum(found.by_kind[kind] for kind in ("parameters", "optimizer", "gradients")) == kept * count
    assert found.seconds == pytest.approx(passes * 4 * count * 3 / 4)


def test_traffic_hides_behind_computation_only_where_it_may():
    def time(**options):
        layers = chain(100, params=1 << 25)
        return predict(Plan(dp=2, zero=3), layers, cluster=hosts(2, between=Link(0, 2**-25)), rows=2, **options).seconds

    assert time(overlap=False) == pytest.approx(300 + 150) and 300 < time() < 305


@pytest.mark.parametrize(("largest", "collectives"), [(0, 64), (1 << 29, 4)])
def test_each_bucket_pays_the_latency_and_a_large_leaf_is_one(largest, collectives):
    layers, cluster = chain(2, forward=0, params=1 << 30, largest=largest), hosts(2, between=Link(1, 0))
    assert predict(Plan(dp=2), layers, cluster=cluster, rows=2, overlap=False).seconds == pytest.approx(collectives)


def test_each_stage_reduces_at_the_speed_of_its_own_hosts():
    fast, slow = (hosts(1, 2, Link(0, beta), Link(0, 10 * beta)).hosts for beta in (1, 3))
    layers = [Layer("a", forward=0, params=30), Layer("b", forward=0, params=20)]

    def time(plan, *own):
        return predict(plan, layers, cluster=Cluster(sum(own, ())), rows=4, overlap=False).seconds

    assert [time(Plan(pp=2, dp=2), *own) for own in ((fast, slow), (slow, fast))] == pytest.approx([60, 90])
    assert time(Plan(dp=4), fast, slow) == pytest.approx(50 * 2 * 3 / 4 * 30)


def test_a_hosts_devices_share_its_link():
    def time(cluster):
        return predict(Plan(dp=2, tp=2), chain(1, forward=0, params=8), cluster=cluster, rows=2).seconds

    assert [time(hosts(*shape, between=Link(0, 1))) for shape in ((4, 1), (2, 2), (1, 4))] == pytest.approx([8, 16, 0])


def test_all_reduces_grow_with_the_rows():
    layers = chain(2, forward=0, all_reduces=[5, 5], all_reduces_backward=[5])
    assert predict(Plan(tp=2), layers, cluster=hosts(1, 2, Link(100, 1)), rows=4).seconds == pytest.approx(
        6 * (100 + 20)
    )


def test_a_tied_weight_is_held_twice_and_summed_once():
    layers, cluster = chain(2, forward=0, tied={"embed": 1000}), hosts(2, between=Link(0, 1))
    together, apart = (predict(Plan(pp=pp), layers, cluster=cluster, rows=1) for pp in (1, 2))
    assert together.by_kind["parameters"] == apart.by_kind["parameters"] == 1000
    assert (together.seconds, apart.seconds) == pytest.approx((0, 1000))


def test_a_slower_host_gets_fewer_layers():
    slow = dataclasses.replace(DEVICE, name="slow", flops={"float16": 1 / 3})
    cluster, plan = Cluster(hosts(1).hosts + hosts(1, device=slow).hosts), Plan(pp=2, microbatches=8)
    scaled = predict(plan, chain(12), cluster=cluster, rows=8)
    assert scaled == predict(plan, {"toy": chain(12), "slow": chain(12, forward=3)}, cluster=cluster, rows=8)
    assert scaled.plan.cuts == ("9",)
    namesakes = Cluster(hosts(1).hosts + hosts(1, device=dataclasses.replace(slow, name="toy")).hosts)
    assert scaled == predict(plan, {"toy": chain(12)}, cluster=namesakes, rows=8)
    assert predict(Plan(dp=2), chain(12), cluster=cluster, rows=2).seconds == pytest.approx(12 * 3 * 3)


def test_cuts_are_the_best_of_all():
    layers = [Layer(str(index), forward=time) for index, time in enumerate([5, 1, 2, 7, 1, 1, 3, 2])]
    plan, options = Plan(pp=3, microbatches=200), {"cluster": hosts(3), "rows": 200}
    every = [dataclasses.replace(plan, cuts=cuts) for cuts in itertools.combinations("1234567", 2)]
    assert predict(plan, layers, **options).seconds == min(predict(each, layers, **options).seconds for each in every)


def test_recomputation_trades_time_for_memory():
    def run(budget):
        return predict(Plan(remat=budget), chain(16, saved=100, output=1), cluster=hosts(1), rows=1)

    plain, ample, half, least = map(run, (None, 10**6, 800, 120))
    assert (plain.seconds, plain.peak_bytes) == (ample.seconds, ample.peak_bytes) == (48, 1600)
    assert (half.peak_bytes, least.peak_bytes) == (800, 120) and 48 < half.seconds < least.seconds <= 64
    with pytest.raises(cf.Error, match="activations need about"):
        run(50)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v"])
def test_the_searchs_bound_is_never_above_the_time(schedule):
    cluster = hosts(6, between=Link(0.1, 1e-3))
    layers = [Layer(str(index), forward=1 + index % 3, params=300, output=100) for index in range(7)]
    starts = (0, 1, 2, 3, 5, 6) if schedule in ("interleaved", "zb-v") else (0, 1, 5)
    for count, stage in itertools.product((1, 4, 20), (0, 3)):
        plan = Plan(pp=3, dp=2, zero=stage, microbatches=count, schedule=schedule)
        estimate = Estimate(plan, starts, Table(layers, cluster), Grid(cluster, 3, 2, 1), Training(40))
        assert 0 < estimate.least_time() <= estimate.time(None) * (1 + 1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Layer("a", forward=-1), "forward must be finite"),
        (lambda: Layer("a", forward=1, all_reduces=3), "a list of sizes"),
        (lambda: Plan(zero=4), "zero must be one of"),
        (lambda: Plan(cuts="layers/1/*"), "list of layers' names"),
        (lambda: predict(Plan(), chain(1) * 2, cluster="h100", rows=1), "name of its own"),
        (lambda: predict(Plan(), {"a100": chain(1)}, cluster="h100", rows=1), "also has 'h100'"),
        (lambda: predict(Plan(pp=3), chain(2), cluster="h100", rows=1), "3 stages"),
        (lambda: predict(Plan(pp=2, cuts=["x"]), chain(2), cluster="h100", rows=1), "names no layer"),
        (lambda: predict(Plan(microbatches=2), chain(2), cluster="h100", rows=1), "too few"),
        (lambda: predict(Plan(dp=4), chain(2), cluster=hosts(2), rows=4), "only 2 devices"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(cf.Error, match=message):
        call()
