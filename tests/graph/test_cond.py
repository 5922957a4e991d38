import pytest
import torch
from harness import assert_close, torch_value_and_grad
from simulator import simulate

import colofunc as cf


def branch(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].rsqrt() / 2


def make_loss(cond):
    """Each branch gives NaN where the other is taken, from its operand and from tensors that it closes over."""

    def loss(params, x):
        w, shifted = params["w"], params["w"] * 2

        def positive(y):
            inner = cond(y.sum() > 1e3, lambda z: (-z).sqrt(), torch.sqrt, (y,))
            return {"y": inner + w.sqrt() + Root.apply(shifted), "w": w}

        def negative(y):
            return {"y": y.neg().mul_(2).sqrt() * (-shifted).sqrt(), "w": params["other"].sin()}

        found = cond((x * w).mean() > 0, positive, negative, (x * w,))
        return (found["y"] * found["w"] + shifted).mean()

    return loss


def arguments(sign):
    w = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    return {"w": sign * w, "other": w + 1}, torch.arange(1.0, 13, dtype=torch.float64).view(4, 3)


def test_one_trace_takes_either_branch_and_the_other_leaks_no_nan():
    compiled = cf.value_and_grad(make_loss(torch.cond))
    for sign in (1, -1):
        assert_close(compiled(*arguments(sign)), torch_value_and_grad(make_loss(branch), *arguments(sign)))


def test_on_a_mesh():
    def work(mesh):
        compiled = cf.value_and_grad(cf.zero(cf.remat(make_loss(torch.cond))), mesh=mesh)
        return [cf.unshard(compiled(*arguments(sign))) for sign in (1, -1)]

    expected = [torch_value_and_grad(make_loss(branch), *arguments(sign)) for sign in (1, -1)]
    assert_close(simulate({"dp": 2}, work, alike=True), [expected] * 2)


def root_of_size(x, cond=torch.cond):
    return cond(x > 0, torch.sqrt, lambda x: (-x).sqrt(), (x,))


def test_under_torch_func():
    x = torch.tensor([4.0, -9.0], dtype=torch.float64)
    slopes = torch.tensor([1 / 4, -1 / 6], dtype=torch.float64)
    assert_close(cf.grad(lambda x: torch.func.vmap(root_of_size)(x).sum())(x), slopes)
    assert_close(cf.jit(torch.func.vmap(torch.func.grad(root_of_size)))(x), slopes)
    assert_close(cf.jit(torch.func.grad(root_of_size))(x[1]), slopes[1])


def test_branches_must_agree():
    with pytest.raises(cf.Error, match=r"test_cond.py.*float32\[2\] and float32\[\]"):
        cf.jit(lambda x: torch.cond(x[0] > 0, torch.sin, torch.sum, (x,)))(torch.ones(2))


def test_a_branch_may_not_write_outside_itself():
    with pytest.raises(cf.Error, match="from outside a branch"):
        cf.jit(lambda x: torch.cond(x[0] > 0, lambda x: x.add_(1), torch.sin, (x,)))(torch.ones(2))
