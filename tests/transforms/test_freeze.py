import optree
import pytest
import torch
from harness import (
    MEGATRON,
    assert_close,
    bytes_sent,
    gpt_batch,
    gpt_loss,
    gpt_params,
    mlp_batch,
    mlp_loss,
    mlp_params,
    stack,
    step_programs,
    torch_train,
    torch_value_and_grad,
)
from simulator import simulate

import colofunc as cf
from colofunc import P

FROZEN = cf.freeze(params=["embed", "layers/[01]/*"], keep=["layers.1.up"])


def detached(params, batch):
    first, second = optree.tree_map(torch.Tensor.detach, params["layers"][:2])
    layers = [first, {**second, "up": params["layers"][1]["up"]}, params["layers"][2]]
    return gpt_loss({**params, "embed": params["embed"].detach(), "layers": layers}, batch)


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({"dp": 3}, [FROZEN, cf.zero(stage=1), cf.remat]),
        ({"pp": 2, "dp": 2, "tp": 2}, [cf.shard(params=MEGATRON), cf.pipeline(microbatches=2), cf.zero(), FROZEN]),
    ],
)
def test_frozen_leaves_keep_their_bits_and_the_others_train(sizes, transforms):
    batches = [gpt_batch(seed, rows=8) for seed in range(2)]

    def work(mesh):
        step = cf.train_step(stack(gpt_loss, *transforms), cf.optim.adamw(1e-2), mesh=mesh)
        state = step.init(gpt_params(), batches[0])
        for batch in batches:
            state, _ = step(state, batch)
        return cf.unshard(state.params), len(optree.tree_leaves(state.opt_state.mu))

    for params, moments in simulate(sizes, work, alike=True):
        assert_close(params, torch_train(detached, gpt_params(), batches)[1])
        assert torch.equal(params["embed"], gpt_params()["embed"])
        assert moments == 2 + len(optree.tree_leaves(params["layers"][2]))


def test_it_works_eagerly_inside_a_function_and_stacked():
    expected = torch_value_and_grad(detached, gpt_params(), gpt_batch())[1]
    twice = stack(gpt_loss, cf.freeze(params="embed"), cf.freeze(params="layers/[01]/*", keep="*/1/up"))
    assert_close(torch.func.grad(FROZEN(gpt_loss))(gpt_params(), gpt_batch()), expected)
    assert_close(cf.grad(lambda *args: twice(*args))(gpt_params(), gpt_batch()), expected)


def test_a_frozen_leaf_has_no_gradient_traffic():
    def sent(loss):
        step = cf.train_step(cf.shard(loss, batch=P("dp")), cf.optim.sgd(1))
        return bytes_sent(step_programs({"dp": 2}, step, mlp_params(), mlp_batch(), ranks=[0])[0])

    assert sent(mlp_loss) - sent(cf.freeze(mlp_loss, keep=["bias", "down"])) == mlp_params()["up"].nbytes


def test_a_frozen_leaf_that_the_function_changes_is_carried():
    def loss(params, batch):
        params["seen"].add_(batch.sum())
        return (params["w"] * batch).sum()

    step = cf.train_step(cf.freeze(loss, params=["seen"]), cf.optim.sgd(1))
    state, _ = step(step.init({"w": torch.ones(2), "seen": torch.ones(())}, torch.ones(2)), torch.ones(2))
    assert state.params["seen"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": ["upp"]}, "match nothing"),
        ({"keep": ["nothing"]}, "match nothing"),
        ({"params": {"up": False}}, "list of patterns"),
        ({"keep": None}, "list of patterns"),
        ({}, "nothing to train"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(cf.Error, match=message):
        cf.train_step(cf.freeze(mlp_loss, **options), cf.optim.sgd(1)).init(mlp_params(), mlp_batch())
