import warnings

import pytest
import torch
from harness import assert_close, count_collectives, gradient_programs, on_mesh
from simulator import simulate

import colofunc as cf
from colofunc import P


def call(name, *args):
    """By name, since an op cannot be sent to a rank."""
    return getattr(torch.ops.interop, name)(*args)


def custom_product(name):
    @torch.library.custom_op(f"interop::{name}", mutates_args=())
    def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x @ w

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return product(grad, w.T), product(x.T, grad)

    product.register_fake(lambda x, w: x @ w)
    product.register_autograd(backward, setup_context=save)
    return product, cf.shard(lambda w, x: call(name, x, w).sin().sum(), params=P("tp"), batch=P("dp"))


def arguments():
    torch.manual_seed(0)
    return torch.randn(5, 4, dtype=torch.float64), torch.randn(7, 5, dtype=torch.float64)


@pytest.mark.parametrize("form", ["pair", "function"])
def test_a_rule_keeps_a_custom_op_split(form):
    (op, loss), rule, sizes = custom_product(form), (["mk", "kn"], ["mn"]), {"dp": 2, "tp": 2}
    assert "all_gather" in count_collectives(gradient_programs(sizes, loss, *arguments(), ranks=[0])[0])
    cf.register_rule(op, rule if form == "pair" else lambda x, w: rule)
    assert "all_gather" not in count_collectives(gradient_programs(sizes, loss, *arguments(), ranks=[0])[0])
    with warnings.catch_warnings(action="error"):
        for found in simulate(sizes, lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh)(*arguments()))):
            assert_close(found, torch.func.grad(lambda w, x: (x @ w).sin().sum())(*arguments()))


def test_a_rule_that_does_not_fit_is_refused():
    op, loss = custom_product("misfit")
    for rule, message in [((["mk", "k"], ["mn"]), "one label"), ((["mk", "nk"], ["mn"]), "one length")]:
        cf.register_rule(op, rule)
        with pytest.raises(cf.Error, match=f"interop::misfit.*test_interop.py.*{message}"):
            gradient_programs({"dp": 2, "tp": 2}, loss, *arguments())
    with pytest.raises(cf.Error, match="of your own"):
        cf.register_rule(torch.mm, rule)


def test_dtensor_both_ways():
    whole = torch.arange(96.0).view(8, 12)
    specs = {"even": P("x", "y"), "reversed": P(("y", "x")), "fused": P(None, cf.parts(3, "y")), "odd": P(("x", "y"))}
    wholes = dict.fromkeys(specs, whole) | {"odd": whole[:5]}

    def work(mesh):
        from torch.distributed.tensor import DTensor, Partial, Shard

        theirs = cf.to_dtensor(cf.place(wholes, specs, mesh=mesh))
        assert theirs["even"].placements == (Shard(0), Shard(1))
        pending = DTensor.from_local(whole, theirs["even"].device_mesh, [Partial(), Partial()])
        ours = cf.from_dtensor({**theirs, "pending": pending / 4})
        assert cf.local(ours["even"]).shape == (4, 6)
        return {name: x.full_tensor() for name, x in theirs.items()}, cf.unshard(ours)

    for theirs, ours in on_mesh({"x": 2, "y": 2}, work):
        assert_close(theirs, wholes)
        assert_close(ours, {**wholes, "pending": whole})
