"""The layouts of docs/layouts.md: equal gradients, the collectives that they promise, and their shares of memory."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, count_collectives, gradient_programs, live_bytes, on_mesh, torch_value_and_grad
from simulator import simulate

import colofunc as cf
from colofunc import P

XZ, YZ = ("x", "z"), ("y", "z")
# name: mesh, (a weight that widens, one that narrows, the batch, the residual, the hidden layer), shares held
LAYOUTS = {
    "sequence": ({"tp": 4}, (P(None, "tp"), P("tp"), P(), P(None, "tp"), P(None, None, "tp")), 1 / 4, 1 / 4),
    "2d": ({"x": 2, "y": 2}, (P("x", "y"), P("y", "x"), P("x"), P("x", None, "y"), P("x", None, "y")), 1 / 4, 1 / 4),
    "2.5d": (
        {"x": 2, "y": 2, "z": 2},
        (P("x", "y"), P("y", "x"), P(XZ), P(XZ, None, "y"), P(XZ, None, "y")),
        1 / 4,
        1 / 8,
    ),
    "3d": (
        {"x": 2, "y": 2, "z": 2},
        (P("z", ("y", "x")), P(("y", "x"), "z"), P("x"), P(("x", "y"), None, "z"), P(XZ, None, "y")),
        1 / 8,
        1 / 8,
    ),
}


def make(layers, width, rows, length, device="cpu"):
    torch.manual_seed(0)
    new = functools.partial(torch.randn, dtype=torch.float64, device=device)
    layer = lambda: {"qkv": new(width, 3 * width), "out": new(width, width), "up": new(width, 4 * width)}  # noqa: E731
    return [{**layer(), "down": new(4 * width, width), "gain": new(width)} for _ in range(layers)], new(
        rows, length, width
    )


def transformer(params, x, residual=P(), hidden=P()):  # noqa: B008
    x = cf.constrain(x, residual)
    for layer in params:
        qkv = F.layer_norm(x, x.shape[-1:], layer["gain"]) @ layer["qkv"]
        q, k, v = (cf.constrain(part, hidden).unflatten(-1, (4, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + cf.constrain(mixed @ layer["out"], residual)
        wide = cf.constrain(F.layer_norm(x, x.shape[-1:]) @ layer["up"], hidden)
        x = x + cf.constrain(F.gelu(wide) @ layer["down"], residual)
    return x.square().mean()


def laid_out(name):
    widens, narrows, batch, residual, hidden = LAYOUTS[name][1]
    rows, columns = widens._dims
    params = {"*/qkv": P(rows, cf.parts(3, columns)), "*/up": widens, "*/out": narrows, "*/down": narrows}
    return cf.shard(functools.partial(transformer, residual=residual, hidden=hidden), params=params, batch=batch)


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients_equal_one_device_on_real_ranks(name):
    args, loss = make(layers=1, width=8, rows=4, length=4), laid_out(name)
    for found in on_mesh(LAYOUTS[name][0], lambda mesh: cf.unshard(cf.value_and_grad(loss, mesh=mesh)(*args))):
        assert_close(found, torch_value_and_grad(transformer, *args))


@pytest.mark.parametrize("name", LAYOUTS)
def test_sizes_need_not_divide(name):
    args, loss = make(layers=2, width=12, rows=3, length=5), laid_out(name)
    work = lambda mesh: cf.unshard(cf.value_and_grad(loss, mesh=mesh)(*args))  # noqa: E731
    for found in simulate(LAYOUTS[name][0], work, alike=True):
        assert_close(found, torch_value_and_grad(transformer, *args))


def memory_of_a_layer(sizes, loss):
    """The bytes of weights, and of activations kept for the backward pass, that one more layer adds on rank 0."""
    found = []
    for layers in (2, 3):
        (program,) = gradient_programs(sizes, loss, *make(layers, 256, 16, 512, "meta"), ranks=[0])
        weights = sum(register.bytes for register in program.inputs if register and len(register.shape) == 2)
        found.append((weights, max(live_bytes(program)) - weights))
    return [after - before for before, after in zip(*found)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_shares_of_memory(name):
    sizes, _, weights, activations = LAYOUTS[name]
    whole, split = memory_of_a_layer({}, transformer), memory_of_a_layer(sizes, laid_out(name))
    assert split[0] / whole[0] == weights
    assert 0.9 * activations < split[1] / whole[1] < 1.02 * activations


def test_sequence_parallelism_has_no_all_reduce_of_activations():
    (program,) = gradient_programs({"tp": 4}, laid_out("sequence"), *make(3, 256, 16, 512, "meta"), ranks=[0])
    # A block gathers twice each way, and twice more for its weights' gradients in place of keeping the whole input.
    assert count_collectives(program, least_bytes=10_000) == {"reduce_scatter": 4 * 3, "all_gather": 6 * 3}


def test_a_fused_weight_split_by_parts_needs_no_gather():
    megatron = {"*/qkv": P(None, cf.parts(3, "tp")), "*/up": P(None, "tp"), "*/out": P("tp"), "*/down": P("tp")}
    loss = cf.shard(functools.partial(transformer, hidden=P(None, None, "tp")), params=megatron)
    (program,) = gradient_programs({"tp": 2}, loss, *make(3, 256, 16, 512, "meta"), ranks=[0])
    assert count_collectives(program) == {"all_reduce": 4 * 3}


def test_parts_give_each_rank_its_share_of_every_part():
    work = lambda mesh: cf.local(cf.place(torch.arange(9), P(cf.parts(3, "tp")), mesh=mesh)).tolist()  # noqa: E731
    assert simulate({"tp": 2}, work) == [[0, 1, 3, 4, 6, 7], [2, 5, 8]]
    with pytest.raises(cf.Error, match="not that many equal parts"):
        cf.place(torch.arange(8), P(cf.parts(3, "tp")))


@pytest.mark.parametrize(
    ("source", "target", "moves"),
    [
        (P(), P("x"), {}),
        (P("x"), P(), {"all_gather": 1}),
        (P("x"), P(None, "x"), {"all_to_all": 1}),
        (P("x"), P("y"), {"all_to_all": 1}),
        (P("x", "y"), P("y", "x"), {"all_to_all": 1}),
        (P(("x", "y")), P(("y", "x")), {"all_to_all": 1}),
        (P("x", "y"), P("y"), {"all_gather": 1, "all_to_all": 1}),
    ],
)
def test_resharding_takes_the_cheapest_route(source, target, moves):
    @cf.shard(batch=source)
    def loss(unused, x):
        return unused + cf.constrain(x, target).sum()

    def work(mesh):
        return cf.unshard(cf.place(cf.place(x, source, mesh=mesh), target))

    x, sizes = torch.arange(64.0).view(8, 8), {"x": 2, "y": 2}
    (program,) = gradient_programs(sizes, loss, torch.ones(()), x, ranks=[1])
    assert count_collectives(program, least_bytes=8) == moves
    assert all(torch.equal(found, x) for found in simulate(sizes, work))


def test_constrain_leaves_room_for_microbatches():
    args = make(layers=2, width=8, rows=16, length=4)
    loss = functools.partial(transformer, residual=P(("dp", "tp")), hidden=P("dp", None, "tp"))
    loss = cf.pipeline(cf.zero(loss), microbatches=2)
    work = lambda mesh: cf.unshard(cf.value_and_grad(loss, mesh=mesh)(*args))  # noqa: E731
    for found in simulate({"pp": 2, "dp": 2, "tp": 2}, work, alike=True):
        assert_close(found, torch_value_and_grad(transformer, *args))
