import dataclasses
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, mlp_batch, mlp_loss, mlp_params, normal, peak_bytes, step_programs, torch_train, train
from simulator import simulate

import colofunc as cf
from colofunc.planner import DEVICES, Cluster, Link, Plan, Prediction, cluster, finalists
from colofunc.planner.finalists import _in_order

ADAMW, CPUS = cf.optim.adamw(1e-2), cluster("cpu", gpus=2)


@pytest.fixture(autouse=True)
def few_builds(monkeypatch):
    monkeypatch.setattr(finalists, "_COMPILED", 2)


def deep(params, x):
    for weight in params["layers"]:
        x = x + (x @ weight).tanh().sin()
    return x.square().mean()


def normed(params, x):
    for weight in params["layers"]:
        x = F.batch_norm(x @ weight, None, None, training=True).tanh().sin()
    return x[:, 0].mean()


def shapes(layers, width, rows):
    with torch.device("meta"):
        return {
            "params": {"layers": [torch.empty(width, width) for _ in range(layers)]},
            "batch": torch.empty(rows, width),
        }


def programs(fn, mesh, given):
    return step_programs(mesh.shape, cf.train_step(fn, ADAMW), given["params"], given["batch"])


def _planned_and_trained(_, options):
    params, batches = {"layers": [normal(6, 6, seed=seed) for seed in range(2)]}, [normal(7, 6), normal(7, 6, seed=1)]
    loss = cf.auto(deep, params=params, batch=batches[0], optimizer=ADAMW, **options)
    assert_close(train(cf.train_step(loss, ADAMW, mesh=loss.mesh), params, batches), torch_train(deep, params, batches))
    return str(loss), loss.mesh.size


def _with_own_memory():
    return _planned_and_trained(None, {"memory": 10**9 if cf.rank() == 0 else 1})


def test_real_ranks_train_as_torch_does_under_the_plan_of_rank_0():
    first, second = cf.launch(_with_own_memory, 2)
    assert first == second and first[1] == 2


@pytest.mark.parametrize("axis", ["pp", "tp"])
def test_a_given_mesh_is_kept(axis):
    first, second = simulate({"all": 2}, _planned_and_trained, {"mesh": cf.Mesh(**{axis: 2})})
    assert first == second and f"{axis}=2" in first[0]


def test_a_mesh_fills_the_cluster_and_may_be_of_gpus_that_are_absent():
    assert cf.auto(deep, cluster=CPUS, mesh=cf.Mesh(dp=-1, pp=2), **shapes(2, 8, 2)).mesh.size == 2
    assert cf.auto(deep, mesh=cf.Mesh("cuda", dp=2), **shapes(1, 8, 2)).mesh.device.type == "cuda"


def test_every_rank_hears_that_nothing_fits():
    def attempt(_):
        with pytest.raises(cf.Error, match="no plan fits in 9 B "):
            cf.auto(lambda w, x: (w * x).sum(), params=torch.ones(2), batch=torch.ones(2, 2), memory=9)

    simulate({"all": 2}, attempt)


def test_the_plan_suits_the_shape():
    rows, weights = (cf.auto(deep, cluster=CPUS, **shapes(2, *size)).plan for size in ((8, 1 << 16), (2048, 2)))
    assert (rows.dp, rows.remat, weights.dp) == (2, None, 1)


@pytest.mark.parametrize("fn", [deep, normed])
def test_the_programs_keep_to_the_limit(fn):
    given = shapes(5, 16, 2048)
    limit = max(map(peak_bytes, programs(Plan(dp=2)(fn), cf.Mesh(dp=2), given))) * 3 // 4
    loss = cf.auto(fn, cluster=CPUS, memory=limit, mesh=cf.Mesh(dp=2), **given)
    assert max(map(peak_bytes, programs(loss, loss.mesh, given))) <= limit and loss.predictions[0].compiled
    counts = {each.plan.microbatches for each in loss.predictions}
    assert (counts == {1} and loss.plan.remat) if fn is normed else max(counts) > 1


def test_the_smallest_plan_is_named_and_then_fits():
    options = {"cluster": cluster("cpu", gpus=1), **shapes(3, 16, 1024)}
    with pytest.raises(
        cf.Error, match=r"(?s)activations.*cf\.Mesh.*cannot have microbatches.*combines samples"
    ) as info:
        cf.auto(normed, memory="1KiB", **options)
    least = int(re.search(r"smallest needs (\d+) bytes", str(info.value))[1])
    assert cf.auto(normed, memory=least, **options).predictions[0].peak_bytes <= least


def test_the_printed_code_gives_the_same_programs():
    def loss(params, x):
        for weight in params.values():
            x = sum((x @ weight).chunk(2, 1)).tanh()
        return x.square().mean()

    names = ["it's", 'a "b"\n', "c[0]", *(f"{'long ' * 6}{index}" for index in range(2))]
    given = {"params": {name: torch.empty(64, 128, device="meta") for name in names}, "batch": torch.empty(4, 64)}
    chosen = cf.auto(loss, cluster="cpu", mesh=cf.Mesh(pp=2, dp=2, tp=2), **given).plan
    layouts, cuts = {"*": cf.P(None, cf.parts(2, "tp"))}, ['a "b"\n', "c[[]0]", names[3]]
    for plan in (
        chosen,
        Plan(pp=2, dp=2, tp=2, layouts=layouts, zero=3, schedule="interleaved", cuts=cuts, remat="1GB"),
    ):
        exec(str(plan), scope := {"cf": cf, "loss": loss})
        printed, applied = (programs(fn, plan.mesh, given)[0].digest for fn in (scope["loss"], plan(loss)))
        assert scope["mesh"] == plan.mesh and printed == applied


def _unequal(**changes):
    device = dataclasses.replace(DEVICES["a100"], memory=1 << 34)
    other = dataclasses.replace(device, **changes)  # calibration gives them one name
    return Cluster(tuple(cluster(each, gpus=1, between=Link(0, 1e-12)).hosts[0] for each in (device, other)))


def test_stages_suit_their_hosts_speed_and_memory():
    def second_stage(**changes):
        plan = cf.auto(deep, cluster=_unequal(**changes), mesh=cf.Mesh(pp=2), **shapes(8, 8192, 1 << 12)).plan
        starts = [0, *(int(cut.split("/")[1]) for cut in plan.cuts), 8]
        ranks = cf.schedules.build(plan.schedule, ranks=2, microbatches=1, chunks=plan.chunks).placement
        return sum(stop - start for start, stop, rank in zip(starts, starts[1:], ranks) if rank)

    assert second_stage(efficiency=DEVICES["a100"].efficiency / 3) == 2
    assert second_stage(memory=9 << 29) < 4


def test_it_keeps_precision_and_freeze_and_adds_nothing_that_changes_numbers():
    own = cf.freeze(cf.precision(deep, compute=torch.bfloat16), params=["layers/0"])
    loss = cf.auto(own, cluster=cluster("h100", gpus=1), **shapes(2, 1024, 8))
    assert set(own.transforms) <= set(loss.transforms) and "precision" not in str(loss)
    assert loss.predictions[0].by_kind["optimizer"] // 1024**2 == 2 * 4


def test_it_decorates_and_takes_a_builder_more_arguments_and_aux():
    @cf.auto(
        params=mlp_params, batch=mlp_batch(), rest=(torch.ones(()), "sum"), has_aux=True, optimizer=cf.optim.sgd(1)
    )
    def loss(params, batch, scale, name):
        return scale * mlp_loss(params, batch), {name: batch["x"].sum()}

    assert (loss.mesh.size, loss.__name__, loss.predictions[0].by_kind["optimizer"] <= 8) == (1, "loss", True)
    assert_close(loss(mlp_params(), mlp_batch(), 2.0, "sum")[0], 2 * mlp_loss(mlp_params(), mlp_batch()))


def _stacked(weights, x):
    return functools.reduce(torch.matmul, weights.unbind(), x).sum()


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (cf.zero(mlp_loss), {}, "already under zero"),
        (mlp_loss, {"memory": "lots"}, "memory must be"),
        (mlp_loss, {"memory": 0}, "memory must be"),
        (mlp_loss, {"cluster": "abacus"}, "is none of these"),
        (mlp_loss, {"mesh": cf.Mesh(ep=2)}, "among pp, dp and tp"),
        (mlp_loss, {"optimizer": torch.optim.SGD}, "needs init and update"),
        (mlp_loss, {"rest": torch.ones(1)}, "rest is a tuple"),
        (mlp_loss, {"batch": {}}, "tensors with rows"),
        (lambda _, batch: batch["x"].sum(), {}, "nothing to train"),
        (_stacked, {"params": torch.ones(4, 2, 2), "batch": torch.ones(2, 2), "mesh": cf.Mesh(pp=2)}, "stack several"),
    ],
)
def test_mistakes_are_named(fn, options, message):
    with pytest.raises(cf.Error, match=message):
        cf.auto(fn, **{"params": mlp_params(), "batch": mlp_batch()} | options)


def test_a_tie_goes_to_the_plan_whose_ranks_wait_least():
    def order(*times):
        plans = [Plan(dp=2, zero=3), Plan(tp=2), Plan(dp=2)]
        found = [Prediction(plan, time, 0, {}, compiled=True) for plan, time in zip(plans, times)]
        return [plans.index(each.plan) for each in _in_order(found)]

    assert order(1.0, 1.005, 1.01) == [2, 0, 1]
    assert order(1.0, 1.01, 1.1) == [0, 1, 2]
    assert order(1.1, 1.0, 1.2) == [1, 0, 2]
