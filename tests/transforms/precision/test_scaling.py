"""The loss scale, under each runner."""

import functools

import pytest
import torch
from harness import gpt_batch, gpt_loss, gpt_params, peak_bytes, run_on_meta, stack, step_programs
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.graph import adamw

TINY = 2.0**-30  # a gradient of this size is zero in float16
ONES = torch.ones(2, 2)


def fp16(fn, loss_scale):
    return cf.precision(fn, compute=torch.float16, loss_scale=loss_scale)


def linear(w, x, factor=1.0):
    return (x @ w).mean() * factor


def by_backward(fn):
    def gradient(w, *args):
        fn(w := w.clone().requires_grad_(), *args).backward()
        return w.grad

    return gradient


def by_a_step(fn):
    step = cf.train_step(fn, cf.optim.sgd(0.0), metrics=lambda grads, *_: {"grads": grads})
    return lambda w, *args: cf.unshard(step(step.init(w, *args), *args)[1]["grads"])


def on_placed(fn):
    return lambda w, *args: cf.unshard(torch.func.grad(fn)(cf.place(w, P(), mesh=cf.Mesh(dp=1)), *args))


@pytest.mark.parametrize("runner", [cf.grad, torch.func.grad, by_backward, by_a_step, on_placed])
def test_small_gradients_survive_and_come_back_unscaled(runner):
    assert not runner(fp16(linear, None))(ONES, ONES, TINY).any()
    assert torch.equal(runner(fp16(linear, 2**16))(ONES, ONES, TINY), ONES * TINY / 2)


def test_the_value_is_not_scaled():
    loss = fp16(linear, 1024)
    assert loss(ONES, ONES) == cf.jit(loss)(ONES, ONES) == cf.value_and_grad(loss)(ONES, ONES)[0] == 2


@pytest.mark.parametrize("factor", [TINY, 1.0, 2.0**14])
def test_grad_finds_a_dynamic_scale_that_fits(factor):
    def work(mesh):
        loss = cf.zero(fp16(lambda params, x: (linear(params["w"], x, factor), x.sum()), "dynamic"))
        return cf.unshard(cf.grad(loss, mesh=mesh, has_aux=True)({"w": ONES, "unused": ONES}, ONES))

    for found in simulate({"dp": 2}, work):
        torch.testing.assert_close(found, ({"w": ONES * factor / 2, "unused": 0 * ONES}, ONES.sum()), rtol=0, atol=0)


def test_second_derivatives_are_unscaled_too():
    def square(w):
        return (w @ w).sum()

    for second in (torch.func.hessian, lambda fn: torch.func.jacrev(torch.func.grad(fn))):
        torch.testing.assert_close(second(fp16(square, 64))(ONES), second(square)(ONES), rtol=0, atol=0)


def test_an_eager_scale_refuses_a_closed_over_weight():
    w = ONES.clone().requires_grad_()
    with pytest.raises(cf.Error, match="not among its arguments"):
        fp16(functools.partial(linear, w), 8)(ONES)


def test_a_scale_inside_the_function_is_refused():
    with pytest.raises(cf.Error, match="outermost function"):
        cf.grad(lambda w, x: fp16(linear, 8)(w, x))(ONES, ONES)


@pytest.mark.parametrize(
    ("loss_scale", "overflows", "scales"),
    [
        (8, "x.x.", [8, 8, 8, 8]),
        ("dynamic", "xx..", [65536, 32768, 16384, 16384]),
        (cf.DynamicScale(initial=8, interval=2, minimum=4), "...x..xxx.", [8, 8, 16, 16, 8, 8, 16, 8, 4, 4]),
        (cf.DynamicScale(initial=8, interval=2, hysteresis=2), "x.xx..x.x.", [8, 8, 8, 4, 2, 2, 4, 4, 4, 2]),
    ],
)
def test_the_scale_follows_its_rule(loss_scale, overflows, scales):
    step = cf.train_step(fp16(linear, loss_scale), cf.optim.sgd(1.0))
    state, found = step.init(ONES, ONES), []
    for mark in overflows:
        state, metrics = step(state, ONES * (torch.inf if mark == "x" else 1))
        found.append((metrics["loss_scale"].item(), metrics["skipped"].item()))
    assert found == [(scale, mark == "x") for scale, mark in zip(scales, overflows)]
    assert torch.equal(cf.unshard(state.params), ONES * (1 - overflows.count(".") / 2))


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [({"dp": 2}, [cf.shard(batch=P("dp"))]), ({"pp": 2, "dp": 2}, [cf.pipeline(microbatches=2), cf.zero])],
)
def test_an_overflow_on_one_rank_leaves_no_trace_on_any(sizes, transforms):
    def loss(params, x):
        params["seen"].detach().add_(x.mean(0))
        return ((x @ params["first"]).tanh() @ params["second"] * x).mean()

    params, clean = {"first": torch.eye(4), "second": torch.eye(4), "seen": torch.zeros(4)}, torch.rand(4, 4)
    poisoned = clean.index_fill(0, torch.tensor([3]), torch.inf)

    def work(mesh):
        optimizer = cf.optim.chain(cf.optim.clip_by_global_norm(0.1), cf.optim.adamw(lambda count: 0.1 / (1 + count)))
        step, results = cf.train_step(stack(fp16(loss, 128), *transforms), optimizer, mesh=mesh), []
        for batches in ([clean, clean], [clean, poisoned, clean]):
            state = step.init(params, clean)
            for batch in batches:
                state, metrics = step(state, batch)
                assert metrics["skipped"] == (batch is poisoned)
            results.append(cf.unshard((state.params, state.opt_state.inner_state)))
        return results

    for without, skipping in simulate(sizes, work, alike=True):
        torch.testing.assert_close(skipping, without, rtol=0, atol=0)
        assert not torch.equal(without[0]["first"], params["first"])


def test_apply_gradients_takes_unscaled_ones_and_skips_overflows():
    step = cf.train_step(loss := fp16(linear, "dynamic"), cf.optim.sgd(1.0))
    state = step.apply_gradients(step.init(ONES, ONES), ONES * torch.inf)
    assert state.opt_state.skipped
    state = step.apply_gradients(state, cf.grad(loss)(state.params, ONES))
    assert torch.equal(cf.unshard(state.params), ONES / 2)


def test_adamw_stays_fused_and_the_host_never_waits():
    params = gpt_params(2, 8, 32, vocab=64, dtype=torch.float32, device="meta")
    steps = (cf.train_step(cf.zero(fp16(gpt_loss, scale)), cf.optim.adamw(0.1)) for scale in (None, "dynamic"))
    plain, scaled = (step_programs({"dp": 2}, step, params, gpt_batch(), ranks=[0])[0] for step in steps)
    calls = [each.call for each in scaled.instructions]
    assert adamw.STEP.kernel in calls and adamw.ADAMW.kernel not in calls
    assert len(list(run_on_meta(scaled))) == len(calls)  # a meta tensor has no value to wait for
    assert peak_bytes(scaled) < 1.1 * peak_bytes(plain)


def test_another_steps_state_is_refused():
    plain, scaled = (cf.train_step(fp16(linear, scale), cf.optim.adamw(0.1)) for scale in (None, 8))
    with pytest.raises(cf.Error, match="has no scale"):
        scaled(plain.init(ONES, ONES), ONES)
    with pytest.raises(cf.Error, match="not what this step's optimizer makes"):
        plain(scaled.init(ONES, ONES), ONES)


@pytest.mark.parametrize("options", [{"initial": 0}, {"interval": 0}, {"hysteresis": 1.5}, {"initial": 0.5}])
def test_a_bad_rule_is_refused(options):
    with pytest.raises(cf.Error, match=next(iter(options))):
        cf.DynamicScale(**options)
