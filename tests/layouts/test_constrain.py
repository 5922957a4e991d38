import pytest
import torch
from harness import assert_close, normal, stack
from simulator import simulate

import colofunc as cf
from colofunc import P


@pytest.mark.parametrize(
    ("batch", "spec"), [(P(), P("dp")), (P("dp"), P(("dp", "tp"))), (P("dp"), P("tp", "dp")), (P(("dp", "tp")), P())]
)
def test_a_constraint_leaves_uneven_microbatches_their_rows(batch, spec):
    def plain(params, x):
        return (cf.constrain(torch.tanh(x @ params[0]), spec) @ params[1]).sin().mean()

    args = [normal(3, 4), normal(4, 2)], normal(7, 3)
    loss = stack(plain, cf.shard(batch=batch), cf.accumulate(microbatches=3))
    for found in simulate({"dp": 2, "tp": 2}, lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh)(*args)), alike=True):
        assert_close(found, torch.func.grad(plain)(*args))
