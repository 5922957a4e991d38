"""1-bit Adam, against a loop over ranks in plain torch."""

import functools
from unittest import mock

import optree
import pytest
import torch
from harness import (
    assert_close,
    bytes_sent,
    gpt_batch,
    gpt_loss,
    gpt_params,
    mlp_batch,
    mlp_loss,
    mlp_params,
    on_mesh,
    run_on_meta,
    stack,
    step_programs,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc import P, optim

RATE, B1, B2, WARMUP = 0.01, 0.9, 0.999, 2
dp = cf.shard(batch=P("dp"))
BATCHES = [mlp_batch(seed, rows=12) for seed in range(5)]


def onebit(**options):
    return optim.onebit_adam(RATE, **{"warmup_steps": WARMUP, "max_step": None} | options)


def one_bit(x):
    return torch.where(x >= 0, 1, -1) * x.square().mean().sqrt()


def paper(loss, params, batches, ranks, limit=torch.inf, decay=0.0):
    """Algorithm 1 of Tang et al., with Adam's corrections. Each rank's gradient is that of its own rows."""
    weights, structure = optree.tree_flatten(params)
    mu, nu, server = ([torch.zeros_like(x) for x in weights] for _ in range(3))
    worker = [x.new_zeros(ranks, *x.shape) for x in weights]
    for count, batch in enumerate(batches, 1):
        shares = [{name: x.chunk(ranks)[rank] for name, x in batch.items()} for rank in range(ranks)]
        own = [optree.tree_leaves(torch_value_and_grad(loss, structure.unflatten(weights), x)[1]) for x in shares]
        for i, grads in enumerate(map(torch.stack, zip(*own))):
            if count <= WARMUP:
                mu[i], nu[i] = B1 * mu[i] + (1 - B1) * grads.mean(0), B2 * nu[i] + (1 - B2) * grads.mean(0) ** 2
            else:
                wanted = B1 * mu[i] + (1 - B1) * grads + worker[i]
                sent = torch.stack([one_bit(x) for x in wanted])
                mu[i] = one_bit(mean := sent.mean(0) + server[i])
                worker[i], server[i] = wanted - sent, mean - mu[i]
            step = mu[i] / (1 - B1**count) / ((nu[i] / (1 - B2 ** min(count, WARMUP))).sqrt() + 1e-8)
            weights[i] = weights[i] - RATE * (
                (step.clamp(-limit, limit) if count > WARMUP else step) + decay * weights[i]
            )
    return structure.unflatten(weights)


def trained(loss, optimizer, mesh, params=None, batches=BATCHES):
    return train(cf.train_step(loss, optimizer, mesh=mesh), params or mlp_params(), batches)[1]


def test_the_warm_up_is_adam():
    found = simulate({"dp": 2}, functools.partial(trained, dp(mlp_loss), onebit(warmup_steps=5)), alike=True)[0]
    assert_close(found, torch_train(mlp_loss, mlp_params(), BATCHES, lambda x: torch.optim.Adam(x, RATE))[1])


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({"dp": 1}, []),
        ({"dp": 3}, [cf.accumulate(microbatches=2)]),
        ({"dp": 2, "tp": 2}, [cf.shard(params={"up": P(None, "tp"), "bias": P("tp"), "down": P("tp")})]),
        ({"dp": 2, "pp": 2}, [cf.pipeline(microbatches=2)]),
        ({"dp": 2, "fsdp": 2}, [cf.shard(batch=P("fsdp")), cf.zero(axis="fsdp")]),
    ],
)
def test_compressed_steps_follow_the_paper(sizes, transforms):
    def loss(params, batch):
        return mlp_loss(params, {**batch, "x": batch["x"] * params["gain"]})

    params = {**mlp_params(), "gain": torch.tensor(1.5, dtype=torch.float64)}
    work = functools.partial(trained, stack(loss, dp, *transforms), onebit(), params=params)
    for found in simulate(sizes, work, alike=True):
        assert_close(found, paper(loss, params, BATCHES, sizes["dp"]))


def test_real_ranks_with_a_bound_and_decay():
    for found in on_mesh({"dp": 2}, functools.partial(trained, dp(mlp_loss), onebit(max_step=0.5, weight_decay=0.1))):
        assert_close(found, paper(mlp_loss, mlp_params(), BATCHES, 2, limit=0.5, decay=0.1))


def test_eagerly_and_under_apply_gradients():
    optimizer, params, expected = onebit(), mlp_params(), paper(mlp_loss, mlp_params(), BATCHES, 1)
    state = optimizer.init(params)
    for batch in BATCHES:
        updates, state = optimizer.update(torch.func.grad(mlp_loss)(params, batch), state, params)
        params = optim.apply_updates(params, updates)
    assert_close(params, expected)

    def work(mesh):
        step, gradient = cf.train_step(dp(mlp_loss), optimizer, mesh=mesh), cf.grad(dp(mlp_loss), mesh=mesh)
        state = step.init(mlp_params(), BATCHES[0])
        for batch in BATCHES:
            state = step.apply_gradients(state, gradient(state.params, batch))
        return cf.unshard(state.params)

    assert_close(simulate({"dp": 2}, work, alike=True)[0], expected)


def test_only_its_own_leaves_of_a_partition_are_compressed():
    def loss(params, batch):
        return mlp_loss(params["signs"], batch) + mlp_loss(params["whole"], batch)

    optimizer = optim.partition({1: onebit(), 2: optim.adamw(RATE)}, {"signs": 1, "whole": 2})
    work = functools.partial(trained, dp(loss), optimizer, params={"signs": mlp_params(), "whole": mlp_params()})
    expected = paper(mlp_loss, mlp_params(), BATCHES, 2), torch_train(mlp_loss, mlp_params(), BATCHES)[1]
    assert_close(simulate({"dp": 2}, work, alike=True)[0], dict(zip(("signs", "whole"), expected)))


def test_skipped_steps_do_not_count():
    loss = dp(cf.precision(mlp_loss, compute=torch.float64, loss_scale=4))
    bad = {**BATCHES[0], "y": BATCHES[0]["y"].index_fill(0, torch.tensor(0), torch.inf)}
    work = functools.partial(trained, loss, onebit(), batches=[BATCHES[0], bad, *BATCHES[1:3], bad, *BATCHES[3:]])
    assert_close(simulate({"dp": 2}, work, alike=True)[0], paper(mlp_loss, mlp_params(), BATCHES, 2))


def test_the_count_is_read_only_at_the_start_and_at_the_switch():
    step = cf.train_step(mlp_loss, onebit(warmup_steps=3))
    state, reads = step.init(mlp_params(), BATCHES[0]), []
    with mock.patch.object(torch.Tensor, "__int__", lambda x: reads.append(x.item()) or reads[-1]):
        for batch in BATCHES * 2:
            state, _ = step(state, batch)
    assert reads == [0, 3]


def test_a_checkpoint_resumes_before_and_after_the_switch(tmp_path):
    def work(mesh):
        for number, batch in enumerate(BATCHES):
            step = cf.train_step(dp(mlp_loss), onebit(), mesh=mesh)
            state = step.init(mlp_params(), batch)
            state, _ = step(cf.checkpoint.load(tmp_path / str(number), like=state) if number else state, batch)
            cf.checkpoint.save(tmp_path / str(number + 1), state)
        return cf.unshard(state.params)

    assert_close(simulate({"dp": 2}, work)[0], paper(mlp_loss, mlp_params(), BATCHES, 2))
    with pytest.raises(cf.Error, match="errors of 2 ranks, but 'dp' has 1"):
        cf.train_step(dp(mlp_loss), onebit())(cf.checkpoint.load(tmp_path / "3"), BATCHES[0])


@pytest.mark.parametrize(
    ("sizes", "transforms", "clip"),
    [
        ({"dp": 4}, [], False),
        ({"dp": 2}, [cf.precision(compute=torch.float16, loss_scale="dynamic"), cf.accumulate(microbatches=2)], True),
    ],
)
def test_compressed_steps_send_thirty_times_fewer_bytes(sizes, transforms, clip):
    def loss(params, batch):
        return gpt_loss({**params, "position": params["position"][:5]}, batch)

    params, programs = gpt_params(1, 4, 32, 512, length=8, dtype=torch.float32, device="meta"), []
    for started in (False, True):
        optimizer = optim.chain(*[optim.clip_by_global_norm(1.0)] * clip, onebit())
        step = cf.train_step(stack(loss, dp, *transforms), optimizer)
        programs += step_programs(sizes, step, params, gpt_batch(rows=8), ranks=[0], started=started)
    assert bytes_sent(programs[0]) > 30 * bytes_sent(programs[1])
    assert list(run_on_meta(programs[1]))  # so nothing in it waits for the host


@pytest.mark.parametrize(
    ("transform", "optimizer", "message"),
    [
        *((cf.zero(stage=stage), onebit(), r"zero\(\).* divides these") for stage in (1, 3)),
        (dp, onebit(axis="data"), "'data'"),
        (dp, optim.chain(optim.add_decayed_weights(0.1), onebit()), "only scaling and clip_by_global_norm"),
    ],
)
def test_what_cannot_work_is_refused_by_the_first_step(transform, optimizer, message):
    with pytest.raises(cf.Error, match=message):
        simulate({"dp": 2}, functools.partial(trained, transform(mlp_loss), optimizer, batches=BATCHES[:1]))


@pytest.mark.parametrize("options", [{"warmup_steps": 0}, {"axis": ("a", "b")}, {"max_step": -1}, {"b1": 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(cf.Error, match=next(iter(options))):
        onebit(**options)
