import optree
import pytest
import torch
from harness import (
    assert_close,
    mlp_batch,
    mlp_loss,
    mlp_params,
    peak_bytes,
    stack,
    starts,
    step_programs,
    torch_train,
)
from simulator import simulate

import colofunc as cf
from colofunc import P, optim
from colofunc.graph import adamw
from colofunc.optim.finite import all_finite

CLEAN = [mlp_batch(seed, rows=8) for seed in range(3)]
POISONED = {**CLEAN[0], "y": CLEAN[0]["y"].index_fill(0, torch.tensor([7]), torch.inf)}
SPLIT = cf.shard(params={"up": P(None, "tp")}), cf.zero(stage=2), cf.pipeline(microbatches=2)


def _adamw(**options):
    return optim.adamw(lambda step: 0.1 + 0 * step, **options)


@pytest.mark.parametrize(
    ("inner", "theirs"),
    [
        (optim.sgd(0.1, 0.9), lambda x: torch.optim.SGD(x, 0.1, 0.9)),
        (
            optim.chain(optim.clip_by_global_norm(99), _adamw(), optim.track_average()),
            lambda x: torch.optim.AdamW(x, 0.1),
        ),
        (optim.apply_if_finite(_adamw(weight_decay=lambda step: 0.01 + 0 * step)), lambda x: torch.optim.AdamW(x, 0.1)),
    ],
    ids=["sgd", "chain", "nested"],
)
def test_a_bad_row_on_one_rank_skips_the_step_on_all(inner, theirs):
    def work(mesh):
        step = cf.train_step(stack(mlp_loss, *SPLIT), optim.apply_if_finite(inner), mesh=mesh)
        state, _ = step(step.init(mlp_params(), CLEAN[0]), CLEAN[0])
        before = cf.unshard((state.params, state.opt_state.inner_state))
        before = optree.tree_map(torch.clone, before)
        state, _ = step(state, POISONED)
        torch.testing.assert_close(cf.unshard((state.params, state.opt_state.inner_state)), before, rtol=0, atol=0)
        assert [x.item() for x in state.opt_state[:3]] == [1, False, 1]
        for batch in CLEAN[1:]:
            state, _ = step(state, batch)
        assert [x.item() for x in state.opt_state[:3]] == [0, True, 1]
        return cf.unshard(state.params)

    found = simulate({"pp": 2, "dp": 2, "tp": 2}, work, alike=True)
    assert_close(found, [torch_train(mlp_loss, mlp_params(), CLEAN, theirs)[1]] * 8)


def test_adamw_stays_fused_and_in_place():
    def program(optimizer):
        params = [torch.empty(64, 64, device="meta") for _ in range(6)]
        loss = cf.zero(lambda params, x: sum((x @ w).sum() for w in params), stage=2)
        return step_programs({"dp": 2}, cf.train_step(loss, optimizer), params, torch.empty(2, 64), ranks=[0])[0]

    inner = optim.chain(optim.clip_by_global_norm(1), optim.adamw(0.1))
    plain, guarded = program(inner), program(optim.apply_if_finite(inner))
    calls = [each.call for each in guarded.instructions]
    assert calls.count(adamw.STEP.kernel) == 1 and adamw.ADAMW.kernel not in calls
    assert peak_bytes(guarded) < peak_bytes(plain) + 1024
    assert len(starts(guarded)) <= len(starts(plain)) + 1


def test_an_update_that_is_read_too_is_still_skipped():
    step = cf.train_step(
        mlp_loss, optim.apply_if_finite(optim.adamw(0.1)), metrics=lambda g, u, p: {"moved": optim.global_norm(u)}
    )
    state, metrics = step(step.init(mlp_params(), POISONED), POISONED)
    assert metrics["moved"] == 0 and optim.global_norm(state.opt_state.inner_state.nu) == 0
    torch.testing.assert_close(cf.unshard(state.params), mlp_params(), rtol=0, atol=0)


def test_it_gives_up_after_too_many_in_a_row():
    optimizer, bad = optim.apply_if_finite(optim.sgd(1), 2), torch.tensor([torch.inf])
    state, found = optimizer.init(bad), []
    for _ in range(3):
        update, state = optimizer.update(bad, state)
        found.append(update.item())
    assert found == [0, 0, -torch.inf]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_the_largest_numbers_are_finite(dtype):
    large = torch.full((70,), torch.finfo(dtype).max, dtype=dtype)
    assert all_finite([large, -large, large[:0], torch.arange(2)])
    for bad in (torch.inf, -torch.inf, torch.nan):
        assert not any(all_finite([large, large.index_fill(0, torch.tensor(at), bad)]) for at in (0, 33, 69))


def test_a_python_counter_in_the_state_is_refused():
    counting = optim.GradientTransformation(lambda params: 0, lambda grads, count, params: (grads, count + 1))
    optimizer = optim.apply_if_finite(counting)
    with pytest.raises(cf.Error, match="Keep it in a tensor"):
        optimizer.update(torch.ones(1), optimizer.init(torch.ones(1)))
