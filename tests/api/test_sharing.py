"""Under plain data parallelism, each rank updates only its share of a large leaf."""

import optree
import pytest
import torch
from harness import assert_close, bytes_sent, count_collectives, normal, step_programs, torch_train
from simulator import simulate

import colofunc as cf
from colofunc import P

PARAMS = {"up": normal(67, 129) / 8, "bias": normal(129), "down": normal(129, 65) / 8}
BATCHES = [normal(7, 67, seed=seed) for seed in range(3)]
CLIPPED = cf.optim.chain(cf.optim.clip_by_global_norm(1.0), cf.optim.adamw(1e-2))


def loss(params, x):
    return ((x @ params["up"] + params["bias"]).tanh() @ params["down"]).square().mean()


def held(tree):
    return sum(x.numel() for x in optree.tree_leaves(cf.local(tree)) if x.dim())


@pytest.mark.parametrize(("optimizer", "clip", "shared"), [(cf.optim.adamw(1e-2), None, True), (CLIPPED, 1.0, False)])
def test_the_state_is_split_unless_the_update_needs_every_gradient(optimizer, clip, shared):
    def work(mesh):
        split = cf.shard(loss, batch=P("dp"))
        step = cf.train_step(split, optimizer, mesh=mesh)
        state = step.init(PARAMS, BATCHES[0])
        for batch in BATCHES[:2]:
            state, _ = step(state, batch)
        state = step.apply_gradients(state, cf.grad(split, mesh=mesh)(state.params, BATCHES[2]))
        return cf.local(state.params), held(state.opt_state)

    results = simulate({"dp": 3}, work, alike=True)
    assert_close([params for params, _ in results], [torch_train(loss, PARAMS, BATCHES, clip=clip)[1]] * 3)
    large, small = PARAMS["up"].numel() + PARAMS["down"].numel(), 129
    assert sum(count for _, count in results) == 2 * (3 * small + large * (1 if shared else 3))


def test_it_sends_what_an_all_reduce_does():
    def sent(optimizer):
        step = cf.train_step(cf.shard(loss, batch=P("dp")), optimizer)
        return sum(map(bytes_sent, step_programs({"dp": 3}, step, PARAMS, BATCHES[0])))

    assert sent(cf.optim.adamw(1e-2)) == pytest.approx(sent(CLIPPED))


def test_a_state_with_whole_moments_keeps_them_whole():
    def work(mesh):
        step = cf.train_step(cf.shard(loss, batch=P("dp")), cf.optim.adamw(1e-2), mesh=mesh)
        state, _ = step(cf.unshard(step.init(PARAMS, BATCHES[0])), BATCHES[0])
        return cf.local(state.params), count_collectives(next(iter(step._steps._programs.values())).program)

    for params, collectives in simulate({"dp": 2}, work):
        assert_close(params, torch_train(loss, PARAMS, BATCHES[:1])[1])
        assert set(collectives) == {"all_reduce"}


def test_whole_gradients_and_no_moments_need_no_gather():
    def work(mesh):
        step = cf.train_step(cf.shard(loss, batch=P("dp")), cf.optim.sgd(1.0), mesh=mesh)
        state = step.apply_gradients(step.init(PARAMS, BATCHES[0]), PARAMS)
        return held(state.params), count_collectives(next(iter(step._updates._programs.values())).program)

    assert simulate({"dp": 2}, work) == [(held(PARAMS), {})] * 2


def test_rounded_gradients_keep_their_all_reduce():
    def work(mesh):
        split = cf.compress(cf.shard(loss, batch=P("dp")), dtype=torch.bfloat16)
        return held(cf.train_step(split, cf.optim.adamw(1e-2), mesh=mesh).init(PARAMS, BATCHES[0]).opt_state)

    assert simulate({"dp": 2}, work, alike=True) == [2 * held(PARAMS)] * 2
