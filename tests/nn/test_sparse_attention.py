import functools

import optree
import pytest
import torch
import torch.nn.functional as F
from attending import assert_near, dense, inputs
from harness import (
    assert_close,
    count_collectives,
    gradient_programs,
    on_mesh,
    run_on_meta,
    stack,
    starts,
    torch_value_and_grad,
)
from interpreted import interpreted
from simulator import simulate

import colofunc as cf
from colofunc import P, nn
from colofunc.nn import patterns

PATTERN = patterns.BigBird(block=2, window_blocks=1, layouts=3)  # three layouts for four heads
HEADS = cf.shard(params={"*/out/weight": P(None, "tp"), "*/weight": P("tp")})


def model(dtype=torch.float64, length=13):
    torch.manual_seed(0)
    params = [optree.tree_map(lambda x: x.to(dtype), nn.init_attention(8, 4, kv_heads=2, std=0.4)) for _ in range(2)]
    mask = torch.arange(length) < torch.tensor([length, 9, 0, 4])[:, None]
    return params, {"x": torch.randn(4, length, 8, dtype=dtype), "mask": mask}


def loss(params, batch, pattern=PATTERN, wrap=lambda fn: fn):
    x = batch["x"]
    for layer in params:
        x = x + wrap(nn.attention)(layer, x, heads=4, causal=True, mask=batch["mask"], rotate=nn.rope, pattern=pattern)
    return x.square().mean()


def dense_loss(params, batch, pattern=PATTERN):
    x = batch["x"]
    seen = pattern.mask(x.shape[1], heads=4, causal=True) & batch["mask"][:, None, None]
    for layer in params:
        x = x + nn.attention(layer, x, heads=4, rotate=nn.rope, attend=lambda *qkv: dense(*qkv, seen)[0])
    return x.square().mean()


@functools.cache
def expected():
    return torch_value_and_grad(dense_loss, *model())


def gradients(mesh, fn, *args):
    return cf.unshard(cf.value_and_grad(fn, mesh=mesh)(*(args or model())))


def test_eagerly_and_under_torch_func():
    for fn in (loss, functools.partial(loss, wrap=cf.remat)):
        assert_close(torch_value_and_grad(fn, *model()), expected())
        assert_close(torch.func.grad(fn)(*model()), expected()[1])


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({"dp": 3}, [cf.zero(stage=3)]),
        ({"tp": 2}, [HEADS, cf.remat]),
        ({"tp": 4}, [cf.shard(params={"*/out/weight": P(None, "tp"), "*/query/weight": P("tp")})]),
        ({"pp": 2, "tp": 2}, [HEADS, cf.pipeline(microbatches=2), cf.remat(policy="attention")]),
        ({"sp": 2}, [cf.shard(batch=P(None, "sp"))]),
        ({"sp": 2}, [cf.shard(batch=P(None, "sp"), attention="ulysses")]),
    ],
)
def test_under_transforms(sizes, transforms):
    for found in simulate(sizes, gradients, stack(loss, *transforms), alike=True):
        assert_close(found, expected())


def test_on_real_ranks():
    for found in on_mesh({"tp": 2}, gradients, HEADS(loss)):
        assert_close(found, expected())


def test_the_triton_kernels_know_each_ranks_heads():
    pattern = patterns.Fixed(window_blocks=3, layouts=3)
    q, k, v = inputs(64, heads=2)

    def fn(q, kv):
        return nn.sparse_attention(q, *kv, pattern).sin().sum()

    with interpreted() as launched:
        found = simulate({"tp": 2}, gradients, cf.shard(fn, params=P(None, "tp")), q, (k, v), alike=True)[0]
    reference = torch.func.grad(lambda q: dense(q, k.double(), v.double(), pattern.mask(64, heads=2))[0].sin().sum())
    assert_near(found[1], reference(q.double()), torch.float32)
    assert {"attend", "query_gradients"} <= set(launched)


def test_split_heads_and_sequences_gather_nothing():
    (by_heads,) = gradient_programs({"tp": 2}, HEADS(loss), *model(), ranks=[1])
    assert set(count_collectives(by_heads)) == {"all_reduce"} and list(run_on_meta(by_heads))
    (by_position,) = gradient_programs({"sp": 2}, cf.shard(loss, batch=P(None, "sp")), *model(length=16), ranks=[0])
    gathered = [part for each in starts(by_position, "all_gather") for part in each.call.parts]
    assert starts(by_position, "all_to_all") and len(gathered) <= 2  # the layers' padding masks


def test_precision_narrows_it_and_its_flops_follow_the_density():
    seen, (params, batch) = [], model(torch.float32)
    fn = cf.precision(cf.remat(loss, policy=seen.append), compute=torch.bfloat16)
    for found in (
        gradients(cf.Mesh("cpu"), fn, params, batch),
        torch_value_and_grad(cf.precision(loss, compute=torch.bfloat16), params, batch),
    ):
        torch.testing.assert_close(found, torch_value_and_grad(dense_loss, params, batch), rtol=0.05, atol=0.02)
    op = next(op for op in seen if op.name == "sparse_attention")
    assert op.dtype == torch.bfloat16
    assert op.flops == round(4 * (4 * 4 * 13 * 2) * 13 * PATTERN.density(13, causal=True))


def test_torch_func_inside_a_runner():
    def penalty(attend, params, x):
        slope = torch.func.vmap(torch.func.grad(lambda x: attend(x * params, x, x).sin().sum()))(x)
        return slope.square().sum()

    args = torch.tensor([0.5, 2.0]).double(), torch.stack(inputs(7, width=2, heads=1, dtype=torch.float64))
    found = gradients(cf.Mesh("cpu"), functools.partial(penalty, lambda *x: nn.sparse_attention(*x, PATTERN)), *args)
    plain = functools.partial(penalty, lambda *x: dense(*x, PATTERN.mask(7))[0])
    assert_close(found, torch_value_and_grad(plain, *args))


def test_dropout_is_that_of_masked_attention():
    q, k, v = inputs(9, dtype=torch.float64)
    torch.manual_seed(0)
    found = nn.sparse_attention(q, k, v, PATTERN, dropout=0.5)
    torch.manual_seed(0)
    assert_close(found, F.scaled_dot_product_attention(q, k, v, PATTERN.mask(9, heads=2), 0.5, enable_gqa=True))


def test_placed_tensors():
    tensors = inputs(9, batch=2, dtype=torch.float64)

    def work(mesh):
        return cf.unshard(nn.sparse_attention(*cf.place(tensors, P("dp"), mesh=mesh), PATTERN))

    assert_close(simulate({"dp": 2}, work)[0], dense(*tensors, PATTERN.mask(9, heads=2))[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: patterns.Fixed(window_blocks=0), r"Fixed\(\): window_blocks"),
        (lambda: nn.sparse_attention(*inputs(4, 5), PATTERN), "one length"),
        (lambda: nn.sparse_attention(*inputs(4), patterns.BigBird), "expected a pattern"),
        (lambda: nn.sparse_attention(*inputs(4), PATTERN, dropout=2), "between 0 and 1"),
        (lambda: nn.attention(model()[0][0], model()[1]["x"], heads=4, pattern=PATTERN, attend=max), "pattern"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(cf.Error, match=message):
        call()
