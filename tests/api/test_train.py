import collections
import dataclasses

import cloudpickle
import optree
import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_close,
    mlp_batch,
    mlp_loss,
    mlp_params,
    normal,
    stack,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import on_ranks, simulate

import colofunc as cf
from colofunc import P
from colofunc.api import job

BATCHES = [mlp_batch(seed) for seed in range(3)]
ADAMW = cf.optim.adamw(1e-2)
SPLIT = [cf.zero(), cf.pipeline(microbatches=2)]


def addresses(tree):
    return [x.data_ptr() for x in optree.tree_leaves(cf.local(tree)) if x.dim() and x.numel()]


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(dp=2)
def test_donated_state_is_updated_in_place(mesh, stage):
    step, params = cf.train_step(cf.zero(mlp_loss, stage=stage), ADAMW, mesh=mesh), mlp_params()
    state = first = step.init(params, BATCHES[0])
    before = addresses(state)
    for batch in BATCHES:
        state, _ = step(state, batch)
        assert addresses(state) == before
    assert_close((params, BATCHES[0]), (mlp_params(), mlp_batch()))
    assert "donated" in repr(first.params["up"])
    for use in (lambda: step(first, BATCHES[0]), lambda: first.params["up"] + 1, lambda: cf.local(first)):
        with pytest.raises(cf.Error, match="donated"):
            use()
    assert_close(cf.unshard(state.params), torch_train(mlp_loss, params, BATCHES)[1])


@on_ranks(dp=2)
def test_without_donation_a_state_is_a_value(mesh):
    step = cf.train_step(cf.zero(mlp_loss), ADAMW, mesh=mesh, donate=False)
    state, _ = step(step.init(mlp_params(), BATCHES[0]), BATCHES[0])
    before = cf.unshard(state)
    once, again = (cf.unshard(step(state, BATCHES[1])) for _ in range(2))
    assert_close((cf.unshard(state), again), (before, once))


def test_nothing_is_traced_or_built_after_the_first_step(monkeypatch):
    events, build = [], job.build
    monkeypatch.setattr(job, "build", lambda *args: events.append("build") or build(*args))

    def loss(params, batch):
        events.append("trace")
        return mlp_loss(params, batch)

    step = cf.train_step(stack(loss, *SPLIT), cf.optim.chain(cf.optim.clip_by_global_norm(1), ADAMW))
    state = step.init(mlp_params(), BATCHES[0])
    for batch in BATCHES:
        state, _ = step(state, batch)
    assert events == ["trace", "build", "build"]


@on_ranks(pp=2, dp=2)
def test_metrics_and_aux(mesh):
    def metrics(grads, updates, params):
        return {"norm": cf.optim.global_norm(grads), "ratio": updates["up"].norm() / params["up"].norm(), "all": grads}

    loss = stack(lambda params, batch: (mlp_loss(params, batch), {"rows": batch["x"].sum(1)}), *SPLIT)
    step = cf.train_step(loss, cf.optim.sgd(0.5), mesh=mesh, has_aux=True, metrics=metrics)
    params = {**mlp_params(), "unused": normal(2)}
    state, found = step(step.init(params, BATCHES[0], seed=7), BATCHES[0])
    value, grads = torch_value_and_grad(mlp_loss, params, BATCHES[0])
    norm, ratio = torch.nn.utils.get_total_norm(grads.values()), 0.5 * grads["up"].norm() / params["up"].norm()
    expected = {"loss": value, "aux": {"rows": BATCHES[0]["x"].sum(1)}, "norm": norm, "ratio": ratio, "all": grads}
    assert_close(cf.unshard(found), expected)
    assert type(found["norm"]) is type(state.step) is torch.Tensor and (state.step, state.seed) == (1, 7)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(pp=2, dp=2)
def test_apply_gradients_is_the_update_alone(mesh, stage):
    loss, params = stack(mlp_loss, cf.zero(stage=stage), SPLIT[1]), {**mlp_params(), "unused": normal(2)}
    step = cf.train_step(loss, ADAMW, mesh=mesh)
    state = step.init(params, BATCHES[0])
    shapes = [x.shape for x in optree.tree_leaves(cf.local(state))]
    state = step.apply_gradients(state, cf.grad(loss)(state.params, BATCHES[0]))
    plain = torch_value_and_grad(mlp_loss, cf.unshard(state.params), BATCHES[1])[1]
    state = step.apply_gradients(state, collections.OrderedDict({**plain, "unused": None}))
    assert [x.shape for x in optree.tree_leaves(cf.local(state))] == shapes and state.step == 2
    assert_close(cf.unshard(state.params), torch_train(mlp_loss, params, BATCHES[:2])[1])


@on_ranks(pp=2, dp=2)
def test_a_state_moves_between_meshes_and_stacks(mesh):
    """From one device's whole tensors, to a pipeline's, to another layout's, with a last short batch."""
    batches = [*BATCHES[:2], mlp_batch(rows=1)]
    alone = cf.train_step(mlp_loss, ADAMW)
    state = cf.unshard(alone(alone.init(mlp_params(), batches[0]), batches[0])[0])
    state, _ = cf.train_step(stack(mlp_loss, *SPLIT), ADAMW, mesh=mesh)(state, batches[1])
    state, _ = cf.train_step(cf.shard(mlp_loss, params=P("pp"), batch=P("dp")), ADAMW)(state, batches[2])
    assert_close(cf.unshard(state.params), torch_train(mlp_loss, mlp_params(), batches)[1])


@on_ranks(dp=2, tp=2)
def test_each_rank_can_load_its_own_rows(mesh):
    step = cf.train_step(stack(mlp_loss, cf.zero(), cf.accumulate(microbatches=2)), ADAMW, mesh=mesh)
    index, count = step.data_shard
    assert (index, count) == (cf.rank() // 2, 2)
    own = [{name: x.tensor_split(count)[index] for name, x in batch.items()} for batch in BATCHES]
    found = train(step, mlp_params(), [cf.place(batch, P("dp"), mesh=mesh, local=True) for batch in own])
    assert_close(found, torch_train(mlp_loss, mlp_params(), BATCHES))
    assert step.data_shard == (index, count)


@on_ranks(dp=2, tp=2)
def test_data_shard_follows_the_layout_of_the_batch(mesh):
    def step(specs):
        return cf.train_step(cf.shard(mlp_loss, batch=specs), ADAMW, mesh=mesh)

    dp, tp = divmod(cf.rank(), 2)
    assert step(P(("tp", "dp"))).data_shard == (2 * tp + dp, 4)
    assert step(P(None, "dp")).data_shard == cf.train_step(mlp_loss, ADAMW, mesh=mesh).data_shard == (0, 1)
    by_path = step({"[xy]": P("tp")})
    with pytest.raises(cf.Error, match="call init first"):
        _ = by_path.data_shard
    by_path.init(mlp_params(), {"a table": normal(2), **BATCHES[0]})
    assert by_path.data_shard == (tp, 2)


@on_ranks(dp=2)
def test_rest_is_neither_trained_nor_donated(mesh):
    def loss(params, batch, teacher):
        return mlp_loss(params, batch) * mlp_loss(teacher, batch).detach() + (params["up"] * teacher["up"]).sum()

    step, teacher = cf.train_step(cf.zero(loss), ADAMW, mesh=mesh), cf.place(mlp_params(), P("dp"), mesh=mesh)
    state = step.init(teacher, BATCHES[0], teacher)
    for batch in BATCHES:
        state, _ = step(state, batch, teacher)
    expected = torch_train(lambda params, batch: loss(params, batch, mlp_params()), mlp_params(), BATCHES)[1]
    assert_close(cf.unshard((state.params, teacher)), (expected, mlp_params()))


@on_ranks(dp=2)
def test_a_leaf_that_no_gradient_reaches_has_no_moments_and_no_decay(mesh):
    def loss(params, batch):
        return mlp_loss({**params, "bias": params["bias"].detach()[params["order"]]}, batch)

    params = {**mlp_params(), "order": torch.arange(5).flip(0), "unused": normal(4)}
    step = cf.train_step(cf.zero(loss), ADAMW, mesh=mesh)
    state = step.init({**params, "name": "mlp"}, BATCHES[0])
    assert [name for name, x in state.opt_state.mu.items() if x is not None] == ["up", "down"]
    found = train(step, {**params, "name": "mlp"}, BATCHES)
    assert found[1].pop("name") == "mlp"
    assert_close(found, torch_train(loss, params, BATCHES))


@on_ranks(pp=2, dp=2)
def test_a_pipelines_params_serve_functions_with_other_transforms(mesh):
    params = cf.train_step(stack(mlp_loss, *SPLIT), ADAMW, mesh=mesh).init(mlp_params(), BATCHES[0]).params
    expected = torch_value_and_grad(mlp_loss, mlp_params(), BATCHES[0])
    for loss in (mlp_loss, cf.shard(mlp_loss, batch=P(("pp", "dp")))):
        assert_close(cf.jit(loss)(params, BATCHES[0]), expected[0])
        assert_close(cf.unshard(cf.value_and_grad(loss)(params, BATCHES[0])), expected)


def _doubling(params, batch):
    batch["x"].mul_(2)
    return mlp_loss(params, batch)


AWKWARD = {
    "strided and expanded": lambda: (mlp_loss, {**mlp_params(), "up": normal(5, 3).T, "bias": normal(1).expand(5)}),
    "parameters": lambda: (mlp_loss, {name: torch.nn.Parameter(x) for name, x in mlp_params().items()}),
    "single elements": lambda: (lambda p, b: ((b["x"] * p[0]).tanh() * p[1]).sin().mean(), [normal(), normal(1, 1)]),
    "writes to the batch": lambda: (_doubling, mlp_params()),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_arguments_train_and_are_left_as_they_were(name):
    def work(mesh):
        (loss, params), batches = AWKWARD[name](), [mlp_batch(seed) for seed in range(2)]
        found = train(cf.train_step(stack(loss, *SPLIT), ADAMW, mesh=mesh), params, batches)
        assert_close((params, batches), (AWKWARD[name]()[1], BATCHES[:2]))
        assert_close(found, torch_train(loss, params, batches))

    simulate({"pp": 2, "dp": 2}, work, alike=True)


def test_a_static_argument_changed_in_place_is_seen():
    @dataclasses.dataclass
    class Settings:
        scale: float

    step, settings = cf.train_step(lambda w, x, settings: (w * x).sum() * settings.scale, cf.optim.sgd(0)), Settings(1)
    state = step.init(torch.ones(1), torch.ones(1), settings)
    settings.scale = 2
    assert step(state, torch.ones(1), settings)[1]["loss"] == 2


def _drawn():
    return {"up": torch.randn(3, 5), "bias": torch.nn.init.uniform_(torch.empty(5)), "down": torch.randn(5, 2)}


def _looked_at():
    return {name: x / x.abs().max().item() for name, x in _drawn().items()}


def _own_generator():
    generator = torch.Generator().manual_seed(5)
    return {name: torch.randn(x.shape, generator=generator) for name, x in mlp_params().items()}


def _built(mesh, builder, seed):
    step = cf.train_step(stack(mlp_loss, *SPLIT), ADAMW, mesh=mesh)
    return cf.unshard(step.init(builder, {name: x.float() for name, x in BATCHES[0].items()}, seed=seed).params)


@pytest.mark.parametrize("builder", [_drawn, _looked_at, _own_generator])
def test_a_builder_gives_the_same_params_on_every_mesh(builder):
    before = torch.get_rng_state()
    alone = _built(None, builder, 1)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(simulate({"pp": 2, "dp": 2}, _built, builder, 1), [alone] * 4)
    if builder is _own_generator:
        assert_close(alone, builder())
    else:
        assert not torch.equal(alone["up"], _built(None, builder, 2)["up"])


def test_a_builders_own_error_is_raised():
    with pytest.raises(KeyError, match="width"):
        _built(None, lambda: {}["width"], 0)


def test_dropout_follows_the_seed_and_the_step():
    step = cf.train_step(lambda w, x: ((w * x).sum(), F.dropout(x)), cf.optim.sgd(0), has_aux=True, donate=False)
    state = step.init(torch.ones(64), torch.ones(64))

    def mask(state):
        return tuple(cf.unshard(step(state, torch.ones(64))[1]["aux"]).tolist())

    following = step(state, torch.ones(64))[0]
    assert mask(following) == mask(state.replace(step=1))
    assert len({mask(state), mask(following), mask(state.replace(seed=1)), mask(state.replace(seed=1, step=1))}) == 4


def test_a_step_that_has_run_can_still_be_sent_to_ranks():
    step = cf.train_step(cf.zero(mlp_loss), ADAMW)
    expected = train(step, mlp_params(), BATCHES)
    assert_close(train(cloudpickle.loads(cloudpickle.dumps(step)), mlp_params(), BATCHES), expected)


def _step(fn=mlp_loss, optimizer=ADAMW, **options):
    step = cf.train_step(fn, optimizer, **options)
    return step, step.init(mlp_params(), BATCHES[0])


def _once(**options):
    step, state = _step(**options)
    step(state, BATCHES[0])


def _updating(update):
    _once(optimizer=cf.optim.GradientTransformation(lambda params: (), update))


def _late():
    step, state = _step(lambda params, batch, name="up": params[name].sum())
    step(state, BATCHES[0], "down")


MISTAKES = {
    "needs init and update": lambda: cf.train_step(mlp_loss, torch.optim.AdamW),
    "the state that step.init": lambda: _step()[0](mlp_params(), BATCHES[0]),
    "nothing to train": lambda: _step(lambda params, batch: batch["x"].sum()),
    "no optimizer state:\n  down": _late,
    "must return a dict": lambda: _once(metrics=lambda *_: {"loss": 0}),
    r"must return \(updates, state\)": lambda: _updating(lambda grads, state, params: grads),
    "change the shapes": lambda: _updating(lambda grads, *_: (optree.tree_map(lambda x: x[None], grads), ())),
    "not what this step's optimizer makes": lambda: _step()[0](_step(optimizer=cf.optim.sgd(1))[1], BATCHES[0]),
    r"bias  float64\[5\] has the gradient None": lambda: cf.train_step(mlp_loss, ADAMW).apply_gradients(_step()[1], {}),
    "meta device": lambda: cf.train_step(torch.dot, ADAMW, mesh=cf.Mesh("cpu")).init(normal(2).to("meta"), normal(2)),
    "from_module": lambda: cf.train_step(mlp_loss, ADAMW).init(torch.nn.Linear(1, 1), BATCHES[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(cf.Error, match=message):
        MISTAKES[message]()
