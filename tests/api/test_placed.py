"""Plain torch on placed tensors. Each test's body runs on every simulated rank."""

import copy
import pickle

import optree
import pytest
import torch
from harness import assert_close, mlp_batch, mlp_loss, mlp_params, normal, stack, torch_value_and_grad
from simulator import on_ranks

import colofunc as cf
from colofunc import P

OPS = {
    "arithmetic": lambda x, y: 2 * x - y / 3 + 1,
    "plain operand": lambda x, y: x * normal(3),
    "matmul": lambda x, y: x.T @ y,
    "norms": lambda x, y: (x.norm(), x.norm(dim=0), x.abs().max(), x.mean(), x.std(), x.argmax()),
    "numbers": lambda x, y: (x.sum().item(), float(x[4, 1]), len(x), bool(torch.equal(x, x)), torch.allclose(x, y)),
    "shapes": lambda x, y: (x.reshape(-1), x[1:4, None], x[-1], x.chunk(2), torch.cat([x, y]), x.expand(2, 5, 3)),
    "masks": lambda x, y: (x[x > 0], torch.where(x > y, x, 0), (x > 0).nonzero(), x[torch.tensor([4, 0])]),
    "casts": lambda x, y: (x.float(), x.to(torch.int32), x.cpu(), torch.zeros_like(x), x.new_ones(2), x.contiguous()),
    "foreach": lambda x, y: (*torch._foreach_mul([x, y], 2.0), torch.nn.utils.get_total_norm([x, y])),
}


@pytest.mark.parametrize("name", OPS)
@on_ranks(dp=2)
def test_an_op_equals_the_plain_one(mesh, name):
    x, y = normal(5, 3), normal(5, 3, seed=1)
    found = OPS[name](cf.place(x, P("dp"), mesh=mesh), cf.place(y, P(None, "dp"), mesh=mesh))
    assert_close(cf.unshard(found), OPS[name](x, y))


WRITES = {
    "add_": lambda x, y: x.add_(y, alpha=2),
    "itself": lambda x, y: x.mul_(x),
    "through detach": lambda x, y: x.detach().zero_(),
    "through data": lambda x, y: x.data.sub_(y),
    "data": lambda x, y: setattr(x, "data", x.data - y),
    "out": lambda x, y: torch.mul(y, y, out=x),
    "copy_": lambda x, y: x.copy_(normal(3)),
    "element": lambda x, y: x.__setitem__((4, 1), 7.0),
    "rows": lambda x, y: x.__setitem__(slice(1, 4), y[:3]),
    "mask": lambda x, y: x.__setitem__(y > 0, 0.0),
    "foreach": lambda x, y: torch._foreach_add_([x], [y]),
}


@pytest.mark.parametrize("name", WRITES)
@on_ranks(dp=2)
def test_a_write_reaches_the_tensor_and_keeps_its_layout(mesh, name):
    x, y = normal(5, 3), normal(5, 3, seed=1)
    placed = cf.place(x, P("dp"), mesh=mesh), cf.place(y, P(None, "dp"), mesh=mesh)
    WRITES[name](*placed)
    WRITES[name](x, y)
    assert_close(cf.unshard(placed), (x, y))
    assert_close(cf.local(placed[0]), x.tensor_split(2)[cf.rank()])


@on_ranks(dp=2)
def test_one_element_of_a_vector_can_be_set(mesh):
    x = cf.place(torch.zeros(3), P("dp"), mesh=mesh)
    x[2] = 5
    x[0] += 1
    assert cf.unshard(x).tolist() == [1, 0, 5]


@on_ranks(dp=2)
def test_what_would_be_lost_is_refused(mesh):
    x = cf.place(normal(4, 3), P("dp"), mesh=mesh)
    for attempt, message in [
        (lambda: x[:2].zero_(), "would not reach"),
        (lambda: x.view(-1).add_(1), "would not reach"),
        (lambda: x.t_(), "out-of-place"),
        (lambda: setattr(x, "data", torch.ones(2)), "cannot become"),
        (lambda: torch.randn_like(x), "seed"),
        (x.numpy, "unshard"),
        (x.tolist, "unshard"),
        (lambda: pickle.dumps(x), "unshard"),
        (lambda: x + cf.place(normal(4, 3), P("tp"), mesh=cf.Mesh("cpu", tp=2)), "mixes"),
    ]:
        with pytest.raises(cf.Error, match=message):
            attempt()
    assert_close(cf.unshard(x), normal(4, 3))


@on_ranks(dp=2)
def test_a_view_is_refused_once_it_is_out_of_date(mesh):
    x = cf.place(torch.zeros(4), P("dp"), mesh=mesh)
    old = x.view(2, 2).T
    x.add_(1)
    with pytest.raises(cf.Error, match="written to since"):
        old.sum()
    assert x.view(2, 2).sum() == 4


@on_ranks(dp=2)
def test_printing_never_communicates(mesh):
    x = cf.place(normal(5, 3), P("dp"), mesh=mesh)
    if cf.rank() == 0:
        assert isinstance(x, torch.Tensor) and x.shape == (5, 3)
        assert all("float64[5, 3]" in text and "dp" in text for text in (repr(x), str(x), f"{x}", str({"x": x})))


@on_ranks(dp=2)
def test_copies_are_independent(mesh):
    x = cf.place(normal(5, 3), P("dp"), mesh=mesh)
    copies = [x.clone(), copy.deepcopy({"x": x})["x"], cf.place(x, P("dp")), cf.unshard(x), cf.jit(lambda x: x)(x)]
    x.zero_()
    assert_close(cf.unshard(copies), [normal(5, 3)] * 5)


def _placed(mesh):
    loss = stack(mlp_loss, cf.zero(), cf.pipeline(microbatches=2))
    return loss, cf.train_step(loss, cf.optim.sgd(0.1), mesh=mesh).init(mlp_params(), mlp_batch()).params


@on_ranks(pp=2, dp=2)
def test_first_order_gradients_of_a_direct_call(mesh):
    (loss, params), batch = _placed(mesh), mlp_batch()
    value, grads = torch_value_and_grad(mlp_loss, mlp_params(), batch)
    assert_close(loss(params, batch), value)
    assert_close(cf.unshard(torch.func.grad(loss)(params, batch)), grads)
    _, pull = torch.func.vjp(lambda params: loss(params, batch), params)
    assert_close(cf.unshard(pull(torch.tensor(2.0, dtype=torch.float64))[0]), optree.tree_map(lambda g: 2 * g, grads))


@on_ranks(dp=2)
def test_backward_feeds_an_optimizer_of_torch(mesh):
    def trained(loss, params):
        optimizer = torch.optim.AdamW([x.requires_grad_() for x in params.values()], 0.1)
        for seed in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                (loss(params, mlp_batch(seed)).square() + params["bias"].square().sum()).backward()
            torch.nn.utils.clip_grad_norm_(params.values(), 0.5)
            optimizer.step()
        return cf.unshard({name: x.detach() for name, x in params.items()})

    assert_close(
        trained(cf.zero(mlp_loss), cf.place(mlp_params(), P("dp"), mesh=mesh)), trained(mlp_loss, mlp_params())
    )


@on_ranks(dp=2)
def test_gradients_flow_through_results_that_are_not_scalars(mesh):
    def layer(params, batch):
        return {"hidden": (batch["x"] @ params["up"]).tanh(), "best": batch["x"].argmax(1), "name": "layer"}

    def loss(layer, params):
        return layer(params, mlp_batch())["hidden"].cos().sum()

    params = cf.place(mlp_params(), P("dp"), mesh=mesh)
    found = torch.func.grad(loss, 1)(cf.shard(layer, batch=P("dp")), params)
    assert_close(cf.unshard(found), torch.func.grad(loss, 1)(layer, mlp_params()))


@on_ranks(dp=1)  # forward mode has global state, which simulated ranks would share
def test_other_derivatives_of_a_direct_call_are_refused(mesh):
    loss, params, batch = cf.zero(mlp_loss), cf.place(mlp_params(), P("dp"), mesh=mesh), mlp_batch()

    def scaled(scale):
        return cf.zero(lambda params, batch: mlp_loss(params, batch) * scale)(params, batch) + scale

    for attempt in [
        lambda: torch.func.grad(lambda params: torch.func.grad(loss)(params, batch)["up"].sum())(params),
        lambda: torch.func.grad(loss, argnums=1)(params, batch),
        lambda: torch.func.jvp(lambda params: loss(params, batch), (params,), (params,)),
        lambda: torch.func.vmap(loss, (None, 0))(params, batch),
        lambda: torch.func.grad(cf.jit(loss))(params, batch),
        lambda: torch.func.grad(scaled)(torch.tensor(2.0)),
        lambda: scaled(torch.tensor(2.0, requires_grad=True)),
    ]:
        with pytest.raises(cf.Error):
            attempt()
    with torch.no_grad():
        assert_close(scaled(torch.tensor(2.0, requires_grad=True)), 2 * mlp_loss(mlp_params(), batch) + 2)


@on_ranks(dp=2)
def test_a_direct_call_takes_a_seed_for_both_passes(mesh):
    loss = cf.zero(lambda w, batch: torch.nn.functional.dropout(w, 0.5).sum())
    w = cf.place(torch.ones(64), P("dp"), mesh=mesh)
    with pytest.raises(cf.Error, match="seed"):
        loss(w, {})
    grad, value = torch.func.grad_and_value(loss)(w, {}, seed=3)
    assert 0 < value < 128 and grad.sum() == value
