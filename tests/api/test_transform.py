"""Users' own transforms, written with public names alone."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch
from harness import (
    assert_close,
    gradient_programs,
    mlp_batch,
    mlp_loss,
    mlp_params,
    stack,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc import P


class Affine(cf.Transform):
    def __init__(self, factor, offset):
        self.factor, self.offset = factor, offset

    def wrap(self, fn):
        return lambda params, batch: self.factor * fn(params, batch) + self.offset * params["bias"].sum()


class Columns(cf.Transform):
    def layout(self, plan):
        for leaf in plan.params:
            if leaf.path == "up":
                plan.use(leaf, P(None, "tp"))
        for leaf in plan.batch:
            plan.use(leaf, P("dp"))


@dataclass(frozen=True)
class Stored(cf.Transform):
    stage: int
    largest: float = math.inf

    def storage(self, plan):
        for leaf in plan.params:
            if math.prod(leaf.shape) <= self.largest:
                plan.store(leaf, "dp", stage=self.stage)


def text(sizes, fn):
    return [
        str(each.call) for each in gradient_programs(sizes, fn, mlp_params(), mlp_batch(), ranks=[0])[0].instructions
    ]


def test_all_three_phases_train_as_torch_does_under_ours():
    batches = [mlp_batch(seed, rows=8) for seed in range(2)]
    loss = stack(mlp_loss, Stored(3), cf.accumulate(microbatches=2), Affine(2, 0.5), cf.remat, Columns())

    def work(mesh):
        step = cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh)
        state = step.init(mlp_params(), batches[0])
        moved = step.apply_gradients(step.init(mlp_params(), batches[0]), mlp_params())
        shapes = [cf.local(each.params["up"]).shape for each in (state, moved)]
        return train(step, mlp_params(), batches), shapes, step.data_shard

    expected = torch_train(Affine(2, 0.5).wrap(mlp_loss), mlp_params(), batches)
    found = simulate({"dp": 2, "tp": 2}, work, alike=True)
    for trained, (before, after), _ in found:
        assert_close(trained, expected)
        assert before == after
    assert sum(shapes[0].numel() for _, shapes, _ in found) == mlp_params()["up"].numel()
    assert [share for *_, share in found] == [(0, 2), (0, 2), (1, 2), (1, 2)]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_passes_can_do_what_shard_and_zero_do(stage):
    ours = [cf.shard(params={"up": P(None, "tp")}, batch=P("dp")), cf.zero(stage=stage), cf.accumulate(microbatches=2)]
    theirs = [Columns(), Stored(stage), ours[-1]]
    assert text({"dp": 2, "tp": 2}, stack(mlp_loss, *theirs)) == text({"dp": 2, "tp": 2}, stack(mlp_loss, *ours))


def test_stage_0_undoes_zero_for_a_leaf():
    def work(mesh, *transforms):
        step = cf.train_step(stack(mlp_loss, *transforms), cf.optim.adamw(1e-2), mesh=mesh)
        state, _ = step(step.init(mlp_params(), mlp_batch()), mlp_batch())
        return [cf.local(state.params[name]).shape == mlp_params()[name].shape for name in ("bias", "up")]

    for transforms in itertools.permutations([cf.zero(), Stored(0, largest=5)]):
        assert simulate({"dp": 2}, work, *transforms, alike=True) == [[True, False]] * 2


def test_wrappers_that_do_not_commute_stack_in_any_order_and_inside_ours():
    transforms = [Affine(2, 1), Affine(3, 5), cf.freeze(params="bias")]
    first, *others = (
        torch_value_and_grad(stack(mlp_loss, *order), mlp_params(), mlp_batch())
        for order in itertools.permutations(transforms)
    )
    assert_close(others, [first] * 5)
    assert not first[1]["bias"].any() and first[1]["up"].any()


def test_it_is_a_decorator_and_runs_with_no_mesh():
    @Columns()
    @Stored(3)
    @Affine(2, 0)
    def loss(params, batch):
        return mlp_loss(params, batch)

    assert loss.__name__ == "loss" and "Affine(factor=2, offset=0), Columns()" in repr(loss)
    assert_close(cf.grad(loss)(mlp_params(), mlp_batch()), torch.func.grad(loss)(mlp_params(), mlp_batch()))
    assert_close(loss(mlp_params(), mlp_batch()), 2 * mlp_loss(mlp_params(), mlp_batch()))


def test_only_a_wrapper_alone_goes_on_an_inner_function():
    def outer(transform):
        return cf.jit(lambda params, batch: transform(mlp_loss)(params, batch))(mlp_params(), mlp_batch())

    assert_close(outer(Affine(2, 0)), 2 * mlp_loss(mlp_params(), mlp_batch()))
    with pytest.raises(cf.Error, match=r"has Columns\(\) from inside"):
        outer(Columns())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"wrap": lambda self, fn: None}, "must return a function"),
        ({"scaling": 2.0}, "another name"),
        ({"layout": lambda self, plan: plan.store(plan.params[0], "dp")}, r"in the transform's storage\(\)"),
        ({"storage": lambda self, plan: plan.use(plan.params[0], P())}, r"in the transform's layout\(\)"),
        ({"layout": lambda self, plan: plan.use(plan.params[0], "dp")}, "must be a P"),
        ({"layout": lambda self, plan: plan.use(plan.params[0], P("ep"))}, "'ep'"),
        ({"layout": lambda self, plan: plan.use(plan.params[0], P(None, None, "dp"))}, "fewer dims"),
        ({"storage": lambda self, plan: plan.store(plan.params[0], "ep")}, "'ep'"),
        ({"storage": lambda self, plan: plan.store(plan.params[0], "dp", stage=4)}, "stage must be"),
        ({"storage": lambda self, plan: plan.store(plan.batch[0], "dp")}, "not one of plan.params"),
    ],
)
def test_mistakes_are_refused(members, message):
    with pytest.raises(cf.Error, match=message):
        text({"dp": 2}, type("Mine", (cf.Transform,), members)()(mlp_loss))
