import pytest
import torch
from harness import assert_close, mlp_batch, mlp_loss, mlp_params
from simulator import on_ranks

import colofunc as cf


def _fails_on_one_rank(params, batch):
    if cf.rank() == 1:
        raise cf.Error("a missing file")
    return mlp_loss(params, batch)


def _closing_over(scale):
    return lambda params, batch: mlp_loss(params, batch) * scale


DISAGREEMENTS = {
    r"argument 1: x  float64\[4, 3\] against float64\[5, 3\]": lambda r: (cf.zero(mlp_loss), mlp_batch(rows=4 + r)),
    "equal on ranks 0 and 1, and are not:\n  argument 1: x": lambda r: (cf.zero(mlp_loss), mlp_batch(seed=r)),
    "same transforms": lambda r: (cf.zero(mlp_loss, stage=2 + r), mlp_batch()),
    "different plans": lambda r: (cf.zero(_closing_over(r + 2.0)), mlp_batch()),
    "closed-over tensor": lambda r: (cf.zero(_closing_over(torch.tensor(r))), mlp_batch()),
    "a missing file": lambda r: (cf.zero(_fails_on_one_rank), mlp_batch()),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
@on_ranks(dp=2)
def test_ranks_that_disagree_all_raise_and_can_go_on(mesh, message):
    loss, batch = DISAGREEMENTS[message](cf.rank())
    with pytest.raises(cf.Error, match=message):
        cf.grad(loss, mesh=mesh)(mlp_params(), batch)
    assert_close(cf.jit(cf.zero(mlp_loss), mesh=mesh)(mlp_params(), mlp_batch()), mlp_loss(mlp_params(), mlp_batch()))


@on_ranks(dp=2)
def test_unseeded_params_are_noticed_by_init(mesh):
    params = {name: x + cf.rank() for name, x in mlp_params().items()}
    for given in (params, lambda: params):
        with pytest.raises(cf.Error, match="Seed all ranks alike"):
            cf.train_step(mlp_loss, cf.optim.sgd(1), mesh=mesh).init(given, mlp_batch())


@on_ranks(dp=2)
def test_one_rank_can_work_alone_on_plain_tensors(mesh):
    if cf.rank() == 1:
        assert cf.jit(cf.zero(torch.add))(torch.ones(()), torch.ones(())) == 2
