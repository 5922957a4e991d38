"""Scaled fp8 matmuls, against their definition."""

import pytest
import torch
import torch.nn.functional as F
from harness import gradient_programs, normal, run_on_meta, stack
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.graph import scaled
from colofunc.transforms.precision.fp8 import quantized

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
fp8 = cf.precision(compute=E4M3)


def rounded(x, dim, dtype):
    amax = x.float().abs().amax(dim, keepdim=True)
    scale = {E4M3: 448, E5M2: 57344}[dtype] / torch.where(amax == 0, 1, amax)
    return (x * scale).to(dtype).double() / scale


def assert_within_bfloat16(found, expected, steps=1):
    torch.testing.assert_close(found.double(), expected.double(), rtol=steps * 2**-8, atol=0)


@pytest.mark.parametrize("product", [torch.matmul, lambda x, w: F.linear(x, weight=w.T), lambda x, w: x.mm(w)])
@pytest.mark.parametrize("runner", [cf.grad, torch.func.grad])
def test_forward_is_e4m3_and_gradients_are_e5m2(product, runner):
    sizes = torch.tensor([1e-6, 0, 1, 1e6])[:, None]  # far outside the formats' range, and a row of zeros
    x, w, grad = (each.bfloat16().float() for each in (normal(4, 6) * sizes, normal(6, 5), normal(4, 5)))

    def loss(operands, grad):
        return ((y := product(*operands)) * grad).sum(), y

    (dx, dw), y = runner(fp8(loss), has_aux=True)((x, w), grad)
    assert_within_bfloat16(y, rounded(x, 1, E4M3) @ rounded(w, 0, E4M3))
    assert_within_bfloat16(dx, rounded(grad, 1, E5M2) @ rounded(w.T, 0, E4M3))
    assert_within_bfloat16(dw, x.T @ grad)


def mlp(params, x):
    for layer in params:
        x = (x @ layer["up"]).relu() @ layer["down"]
    return x.square().mean(), x


PARAMS = [{"up": normal(6, 8, seed=seed).float(), "down": normal(8, 6, seed=seed + 9).float()} for seed in range(2)]
BATCH = normal(7, 6).float() * torch.logspace(-1, 1, 7)[:, None]


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({"dp": 3}, [cf.zero, cf.accumulate(microbatches=2), cf.remat]),
        ({"pp": 2}, [cf.pipeline(microbatches=3, schedule="zb-h1")]),
    ],
)
def test_no_scale_depends_on_the_split_of_the_batch(sizes, transforms):
    def work(mesh):
        return cf.unshard(cf.grad(stack(mlp, fp8, *transforms), mesh=mesh, has_aux=True)(PARAMS, BATCH))

    (grads, y), (expected, outputs) = (
        simulate(sizes, work, alike=True)[0],
        cf.grad(fp8(mlp), has_aux=True)(PARAMS, BATCH),
    )
    assert torch.equal(y, outputs)
    for found, whole in zip(grads, expected):
        assert all((found[name] - whole[name]).norm() < 2**-7 * whole[name].norm() for name in whole)


def test_no_scale_depends_on_the_split_of_the_features():
    x, w = normal(4, 6).abs().float() * torch.logspace(-2, 0, 6), normal(6, 5).abs().float()
    split = cf.shard(fp8(lambda w, x: x @ w), params=P("tp"), batch=P(None, "tp"))
    found = simulate({"tp": 2}, lambda mesh: cf.unshard(cf.jit(split, mesh=mesh)(w, x)))[0]
    assert_within_bfloat16(found, rounded(x.bfloat16(), 1, E4M3) @ rounded(w.bfloat16(), 0, E4M3), steps=2)


@pytest.mark.parametrize("inside", [False, True])
def test_around_and_inside_shard_map(inside):
    def total(w, x):
        return (x @ w).sum()

    mapped = cf.shard_map(in_specs=(P(), P("dp")), out_specs=P())
    transforms, args = [fp8, mapped][:: 1 if inside else -1], (torch.ones(3, 2), torch.arange(12.0).view(4, 3))
    loss = stack(lambda w, x: cf.psum(total(w, x), "dp"), *transforms)
    found = simulate({"dp": 2}, lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh)(*args)))[0]
    assert torch.equal(found, torch.func.grad(total)(*args))


def test_vmap_and_jvp():
    w, layer = PARAMS[0]["up"], fp8(lambda w, x: x @ w)
    mapped = torch.func.vmap(layer, (None, 0))
    assert torch.equal(mapped(w, BATCH), layer(w, BATCH)) and torch.equal(cf.jit(mapped)(w, BATCH), layer(w, BATCH))
    tangent = torch.func.jvp(lambda w: layer(w, BATCH), (w,), (w,))[1]
    assert torch.equal(tangent, BATCH.bfloat16() @ w.bfloat16())


def test_an_infinity_is_not_scaled_away():
    assert not fp8(torch.mm)(torch.tensor([[1.0, torch.inf]]), torch.ones(2, 2)).isfinite().any()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_emulation_equals_torchs_kernel(dtype):
    (a, rows), (b, columns) = quantized(normal(5, 32).float(), 1, dtype), quantized(normal(48, 32).float().T, 0, E4M3)
    if scaled.has_kernel(a.device, dtype):
        expected = scaled.native(a, b, rows, columns)
    else:  # it takes one scale for each operand, as on torch 2.11's CPU, so it gets one row and one column at a time
        lefts, rights = [*zip(a.split(1), rows.split(1))], [*zip(b.split(1, 1), columns.split(1, 1))]
        expected = torch.tensor([[scaled.native(x, y, row, column) for y, column in rights] for x, row in lefts])
    assert_within_bfloat16(scaled.emulated(a, b, rows, columns), expected, steps=2)


def test_a_device_with_the_kernel_uses_it(monkeypatch):
    """The meta device checks shapes, strides and dtypes as CUDA does."""
    params = [{"up": torch.empty(32, 48), "down": torch.empty(48, 32)}]
    (program,) = gradient_programs({}, fp8(lambda *args: mlp(*args)[0]), params, torch.empty(5, 32))
    assert scaled.has_kernel(torch.device("meta"), E4M3) and scaled.has_kernel(torch.device("meta"), E5M2)
    calls, native = [], scaled.native
    monkeypatch.setattr(scaled, "native", lambda *args: calls.append(args[0].dtype) or native(*args))
    list(run_on_meta(program))
    assert calls == [E4M3, E4M3, E5M2]
