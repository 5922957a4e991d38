import pytest
import torch
from simulator import simulate

import colofunc as cf


def test_a_failure_at_run_time_names_the_line_that_was_traced():
    with pytest.raises((IndexError, RuntimeError), match=r"traced from .*test_executor.py"):
        cf.jit(lambda table, ids: table[ids])(torch.ones(3, 2), torch.tensor([5]))


def line_of(fn, offset):
    return f"test_executor.py:{fn.__code__.co_firstlineno + offset}"


def unstable(params, x):
    hidden = (x @ params[0]).tanh()
    hidden = hidden * x.log()
    return (cf.stage_boundary(hidden) @ params[1]).square().mean()


@pytest.fixture
def debugging(monkeypatch):
    monkeypatch.setenv("COLOFUNC_DEBUG_NANS", "1")


def test_all_ranks_name_the_op_and_the_rank_of_the_first_nan(debugging):
    def work(mesh):
        step = cf.train_step(cf.zero(cf.pipeline(unstable, microbatches=2)), cf.optim.adamw(1e-2), mesh=mesh)
        x = torch.full((4, 3), 2.0)
        state, _ = step(step.init([torch.eye(3)] * 2, x), x)
        x[3, 0] = -1
        with pytest.raises(cf.Error) as caught:
            step(state, x)
        return str(caught.value)

    (message,) = set(simulate({"pp": 2, "dp": 2}, work))
    assert "on rank 1, the first NaN came from log at" in message and line_of(unstable, 2) in message


def test_the_search_can_be_turned_on_for_a_program_that_has_run(monkeypatch):
    grad = cf.grad(lambda w, x: (w * x).sqrt().sum())
    assert grad(torch.ones(2), torch.zeros(2)).isnan().all()
    monkeypatch.setenv("COLOFUNC_DEBUG_NANS", "1")
    with pytest.raises(cf.Error, match=r"from mul in the backward pass at .*infinity from div in"):
        grad(torch.ones(2), torch.zeros(2))


def test_a_discarded_nan_is_no_fault_and_is_not_blamed(debugging):
    def safe(x):
        return torch.where(x > 0, x.log(), x)

    x = torch.tensor([-1.0, 1.0])
    assert cf.jit(safe)(x).tolist() == [-1, 0]
    with pytest.raises(cf.Error, match="from sqrt at"):
        cf.jit(lambda x: safe(x).sqrt())(x)


def test_a_nan_in_an_argument_is_told_apart(debugging):
    with pytest.raises(cf.Error, match=r"exp at .* already in an argument.*float32\[2\]"):
        cf.jit(lambda x: x.exp())(torch.tensor([torch.nan, 1.0]))


def test_a_step_that_a_loss_scale_skips_is_no_fault(debugging):
    loss = cf.precision(lambda w, x: (x @ w).sum(), compute=torch.float16, loss_scale="dynamic")
    step, x = cf.train_step(loss, cf.optim.adamw(1e-2)), torch.tensor([[0.0, 1.0]])
    assert step(step.init(torch.eye(2), x), x)[1]["skipped"]
