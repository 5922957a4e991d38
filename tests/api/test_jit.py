import collections
import dataclasses
import functools
import types
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from harness import assert_close, mlp_batch, mlp_loss, mlp_params, normal, stack, torch_value_and_grad
from simulator import on_ranks, simulate

import colofunc as cf
from colofunc import P

ALL = [cf.remat, cf.shard(params={"up": P(None, "tp")}), cf.zero(), cf.pipeline(microbatches=2)]


def test_decorated_code_is_still_a_function():
    loss, args = stack(mlp_loss, *ALL), (mlp_params(), mlp_batch())
    value, grads = torch_value_and_grad(mlp_loss, *args)
    assert (loss.__name__, loss.__doc__, loss.__wrapped__) == ("mlp_loss", mlp_loss.__doc__, mlp_loss)
    assert_close((loss(*args), cf.jit(loss)(*args), cf.grad(loss)(*args)), (value, value, grads))
    assert type(cf.grad(loss)(*args)["up"]) is torch.Tensor
    for transform in (torch.func.grad, torch.func.hessian, functools.partial(torch.func.vmap, in_dims=(None, 0))):
        assert_close(transform(loss)(*args), transform(mlp_loss)(*args))


@on_ranks(dp=2)
def test_aux_rest_and_keywords(mesh):
    def loss(params, batch, teacher, temperature, *, power):
        hidden = batch["x"] @ params["up"]
        return ((hidden - batch["x"] @ teacher) / temperature).pow(power).mean(), {"hidden": hidden, "note": "n"}

    teacher, temperature = normal(3, 5, seed=1), torch.tensor(2.0)
    grads, (value, aux) = torch.func.grad_and_value(
        lambda params: (lambda value, aux: (value, aux["hidden"]))(
            *loss(params, mlp_batch(), teacher, temperature, power=4)
        ),
        has_aux=True,
    )(mlp_params())
    split = stack(loss, cf.zero(), cf.accumulate(microbatches=2))
    args = mlp_params(), mlp_batch(), cf.place(teacher, P(None, "dp"), mesh=mesh), temperature
    (found, found_aux), found_grads = cf.value_and_grad(split, has_aux=True)(*args, power=4)
    assert type(found) is torch.Tensor and found_aux["note"] == "n"
    assert_close(cf.unshard((found, found_aux["hidden"], found_grads)), (value, aux, grads))
    found_grads, found_aux = cf.grad(functools.partial(split, power=4), has_aux=True)(*args)
    assert_close(cf.unshard((found_grads, found_aux["hidden"])), (grads, aux))
    assert cf.local(found_grads)["down"].untyped_storage().nbytes() <= 8, "an unreached leaf's zeros take no memory"


@on_ranks(dp=2)
def test_any_mapping_or_named_tuple_is_a_node(mesh):
    Pair = collections.namedtuple("Pair", "up rest")
    params = Pair(
        normal(3, 5), collections.OrderedDict(bias=normal(5), down=normal(5, 2), steps=torch.arange(2), act="tanh")
    )
    grad = cf.grad(cf.zero(lambda params, batch: mlp_loss({"up": params.up, **params.rest}, batch)), mesh=mesh)
    expected = torch_value_and_grad(mlp_loss, mlp_params(), mlp_batch())[1]
    for kind in (collections.UserDict, types.MappingProxyType, lambda batch: dict(reversed(batch.items()))):
        found = cf.unshard(grad(params, kind(mlp_batch())))
        assert type(found) is Pair and list(found.rest) == list(params.rest) and not found.rest["steps"].any()
        assert_close((found.up, found.rest["down"]), (expected["up"], expected["down"]))


@dataclasses.dataclass
class Settings:
    scale: float


def test_tracing_is_by_shape_and_by_static_value():
    traces = []

    @cf.jit
    def scaled(x, by):
        traces.append(by)
        return x * getattr(by, "scale", by)

    x, settings = torch.ones(2, dtype=torch.int64), Settings(2)
    for _ in range(2):
        assert [scaled(x, by).dtype for by in (1, 1.0, numpy.float64(3))] == [x.dtype, torch.float32, torch.float32]
        assert scaled(x + 1, settings).tolist() == [4, 4]
    assert len(traces) == 4
    settings.scale = 3
    assert scaled(x, settings).tolist() == [3, 3] and scaled(torch.ones(3), 1).shape == (3,) and len(traces) == 6


def test_repeated_tracing_warns_once_and_names_the_leaf():
    total = cf.jit(lambda params, batch: batch["tokens"].sum())
    with pytest.warns(UserWarning, match=r"tokens  float32\[7\] -> float32\[8\]") as caught:
        for length in range(1, 12):
            total({}, {"tokens": torch.ones(length)})
    assert [warning.filename for warning in caught] == [__file__]


@torch.library.custom_op("colofunc_tests::smoothed", mutates_args=())
def smoothed(x: torch.Tensor) -> torch.Tensor:
    return x + x.roll(1, 0)


smoothed.register_fake(torch.empty_like)


def _smoothed_rows(mesh):
    return cf.unshard(cf.jit(cf.shard(lambda _, x: smoothed(x), batch=P("dp")), mesh=mesh)({}, normal(5, 3)))


def test_an_op_without_a_rule_is_right_and_reported():
    with pytest.warns(UserWarning, match=r"smoothed at .*test_jit.py"):
        assert_close(simulate({"dp": 2}, _smoothed_rows), [smoothed(normal(5, 3))] * 2)


def test_an_op_with_rules_warns_of_nothing():
    with warnings.catch_warnings(action="error"):
        simulate({"dp": 2}, lambda mesh: cf.grad(cf.zero(mlp_loss), mesh=mesh)(mlp_params(), mlp_batch()))


@pytest.mark.parametrize("placed", [False, True])
@on_ranks(dp=2)
def test_only_a_donated_argument_is_written_to(mesh, placed):
    def append(cache, row, position):
        cache["keys"][:, position] = row
        return cache, cache["keys"].sum()

    def fresh():
        return cf.place({"keys": torch.zeros(4, 3)}, P("dp"), mesh=mesh) if placed else {"keys": torch.zeros(4, 3)}

    cache = fresh()
    assert cf.jit(append, mesh=mesh)(cache, torch.ones(4), 1)[1] == 4
    assert cache["keys"].sum() == 0
    address, donating = cf.local(cache)["keys"].data_ptr(), cf.jit(append, mesh=mesh, donate_argnums=0)
    for position in (0, 2):
        returned, total = donating(cache, torch.ones(4), position)
    assert total == 8 and returned["keys"] is cache["keys"] and cf.local(cache)["keys"].data_ptr() == address
    assert cf.unshard(cache)["keys"].tolist() == [[1, 0, 1]] * 4


@on_ranks(dp=2)
def test_a_donated_argument_is_gone_if_placed_and_intact_if_plain(mesh):
    doubled, plain = cf.jit(lambda x: x * 2, mesh=mesh, donate_argnums=(0,)), normal(4)
    placed = cf.place(plain, P("dp"), mesh=mesh)
    assert_close(cf.unshard((doubled(placed), doubled(plain), plain)), (2 * normal(4), 2 * normal(4), normal(4)))
    with pytest.raises(cf.Error, match="donated"):
        placed.sum()


@on_ranks(dp=2)
def test_an_argument_that_shares_memory_with_a_donated_one_is_read_as_it_was(mesh):
    twice = cf.jit(lambda x, y: (x * 2).exp() + y, mesh=mesh, donate_argnums=0)
    for alias in (lambda x: x, torch.Tensor.detach, cf.local):
        x = cf.place(normal(4), P(), mesh=mesh)
        assert_close(cf.unshard(twice(x, alias(x))), (normal(4) * 2).exp() + normal(4))


def _noise(mesh, seed):
    noisy = cf.shard(lambda _, x: (F.dropout(x, 0.25), torch.randn_like(x), torch.rand_like(x)), batch=P("dp", "tp"))
    return cf.unshard(cf.jit(noisy, mesh=mesh)({}, torch.ones(51, 41), seed=seed))


def test_random_ops_follow_the_seed_and_not_the_mesh():
    torch.manual_seed(0)
    dropped, gaussian, uniform = alone = _noise(None, 1)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert abs((dropped == 0).float().mean() - 0.25) < 0.04 and abs(dropped.mean() - 1) < 0.06
    assert abs(gaussian.mean()) < 0.1 and abs(gaussian.std() - 1) < 0.1 and abs(uniform.mean() - 0.5) < 0.03
    assert not any(map(torch.equal, alone, _noise(None, 2)))
    assert_close(simulate({"dp": 2, "tp": 2}, _noise, torch.tensor(1), alike=True), [alone] * 4)


def test_a_function_with_a_seed_of_its_own_gets_it():
    def shifted(x, seed=0):
        return (x + seed).sum()

    x = cf.place(torch.zeros(1), P())
    assert cf.jit(shifted)(x, seed=3) == cf.value_and_grad(shifted)(x, seed=3)[0] == cf.remat(shifted)(x, seed=3) == 3
    assert cf.jit(torch.sum)(x, seed=3) == 0


def test_torch_func_works_inside():
    def loss(params, batch):
        per_row = torch.func.vmap(torch.func.grad(mlp_loss), (None, 0))(params, batch)
        return mlp_loss(params, batch) + per_row["up"].square().mean()

    def work(mesh):
        return cf.unshard(cf.value_and_grad(cf.zero(loss), mesh=mesh)(mlp_params(), mlp_batch()))

    expected = torch.func.grad_and_value(loss)(mlp_params(), mlp_batch())[::-1]
    assert_close(simulate({"dp": 2}, work, alike=True), [expected] * 2)


def test_the_callers_grad_mode_does_not_matter():
    expected = torch_value_and_grad(mlp_loss, mlp_params(), mlp_batch())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(cf.value_and_grad(mlp_loss)(mlp_params(), mlp_batch()), expected)


def _under_autocast():
    with torch.autocast("cpu"):
        cf.jit(torch.sin)(torch.ones(2))


ONES = torch.ones(2)
MISTAKES = {
    "test_jit.py.*branch": lambda: cf.jit(lambda x: x if x.sum() > 0 else -x)(ONES),
    "test_jit.py.*shape": lambda: cf.jit(lambda x: x[x > 0])(ONES),
    "test_jit.py.*no seed": lambda: cf.jit(lambda x: F.dropout(x))(ONES),
    "closed-over tensor in place": lambda: cf.jit(lambda x: ONES.add_(x))(ONES),
    "cf.remat": lambda: cf.grad(lambda x: torch.utils.checkpoint.checkpoint(torch.sum, x, use_reentrant=False))(ONES),
    "64-bit integer": lambda: cf.jit(torch.sin)(ONES, seed=1.5),
    r"returned float32\[2\]": lambda: cf.grad(torch.sin)(ONES),
    r"\(loss, aux\)": lambda: cf.grad(torch.sum, has_aux=True)(ONES),
    "first positional": lambda: cf.grad(torch.sum)(input=ONES),
    "argument 0: box  .SimpleNamespace": lambda: cf.jit(len)({"box": types.SimpleNamespace(x=ONES)}),
    "from_numpy": lambda: cf.jit(len)(numpy.ones(2)),
    "from_module": lambda: cf.jit(len)(torch.nn.Linear(1, 1)),
    "hide tensors": lambda: cf.jit(lambda x: types.SimpleNamespace(x=x))(ONES),
    "sparse": lambda: cf.jit(torch.sum)(ONES.to_sparse()),
    "donate_argnums has 1": lambda: cf.jit(torch.sum, donate_argnums=1)(ONES),
    "must be a function": lambda: cf.zero("dp"),
    "takes a Mesh": lambda: cf.jit(torch.sum, mesh={"dp": 2}),
    r"cf.launch\(fn, 2\)": lambda: cf.jit(torch.sum, mesh=cf.Mesh(dp=2))(ONES),
    "no axis 'dp'": lambda: cf.jit(cf.zero(torch.add), mesh=cf.Mesh(tp=1))(ONES, ONES),
    "outermost function": lambda: cf.jit(lambda *args: cf.zero(torch.add)(*args))(ONES, ONES),
    "inside a traced function": lambda: cf.jit(cf.grad(torch.sum))(ONES),
    "also trains them": lambda: cf.grad(lambda x: (x.detach().mul_(2) * x).sum())(ONES),
    "autocast": _under_autocast,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(cf.Error, match=message):
        MISTAKES[message]()
