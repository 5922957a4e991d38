"""The optimizers' kernels, fp8 and bits."""

import math

import colofunc_kernels as kernels
import numpy
import pytest
import torch
from harness import normal

from colofunc.transforms.precision import fp8

SHAPES = [(1,), (0, 3), (127,), (3, 43), (), (8192 + 129,), (0,), (8192 + 8,), (2, 8)]
OPTIONS = {"b1": 0.8, "b2": 0.95, "eps": 1e-3, "weight_decay": 0.1}


@pytest.fixture(params=["triton", "torch"])
def form(request, launched):
    kernels.set_enabled(request.param == "triton")
    yield
    assert bool(launched) == (request.param == "triton")


def leaves(seed, dtype=torch.float32):
    """The matrices are not contiguous."""
    found = [normal(*shape, seed=seed).to(dtype) for shape in SHAPES]
    return [x.T.contiguous().T if x.dim() == 2 else x for x in found]


def state(dtype=torch.float32):
    params = leaves(0, dtype)
    return params, *([torch.zeros_like(x) for x in params] for _ in range(2))


def lamb(param, grad, mu, nu, step):
    mu, nu = 0.8 * mu + 0.2 * grad, 0.95 * nu + 0.05 * grad**2
    direction = mu / (1 - 0.8**step) / ((nu / (1 - 0.95**step)).sqrt() + 1e-3) + 0.1 * param
    return param - 0.1 * (param.norm() / direction.norm() if param.norm() else 1) * direction, mu, nu


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 1.6e-2)]
)
def test_adamw_equals_torchs(dtype, tolerance, form):
    params, mus, nus = state(dtype)
    expected = [x.double() for x in params]
    optimizer = torch.optim.AdamW(expected, 0.1, (0.8, 0.95), 1e-3, 0.1)
    for step, rate in (1, 0.1), (torch.tensor(2), torch.tensor(0.1)):
        grads = [x.half() if index % 2 else x for index, x in enumerate(leaves(int(step)))]
        skipped = kernels.adamw_step(params, [x * 64 for x in grads], mus, nus, step, rate, loss_scale=64, **OPTIONS)
        for x, grad in zip(expected, grads):
            x.grad = grad.double()
        optimizer.step()
        assert not skipped
    moments = [[optimizer.state[x][name] for x in expected] for name in ("exp_avg", "exp_avg_sq")]
    torch.testing.assert_close(
        [params, mus, nus], [expected, *moments], rtol=tolerance, atol=tolerance, check_dtype=False
    )


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lamb_equals_its_definition(grad_dtype, form):
    params, mus, nus = state()
    params[2].zero_()
    expected = [[x.double() for x in leaf] for leaf in zip(params, mus, nus)]
    for step in (1, 2):
        grads = [x.to(grad_dtype) if index % 2 else x for index, x in enumerate(leaves(step))]
        kernels.lamb_step(params, grads, mus, nus, step, 0.1, **OPTIONS)
        expected = [lamb(param, grad.double(), mu, nu, step) for (param, mu, nu), grad in zip(expected, grads)]
    torch.testing.assert_close(list(zip(params, mus, nus)), expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_lamb_on_a_piece_takes_the_whole_norms(form):
    param, grad, mu, nu = normal(5).float(), normal(5, seed=1).float(), torch.zeros(5), torch.zeros(5)
    expected, rest = lamb(param, grad, mu, nu, 1)[0], []
    for part, reduce in (slice(2, 5), lambda x: rest.append(x) or x), (slice(2), lambda x: x + rest[0]):
        kernels.lamb_step([param[part]], [grad[part]], [mu[part]], [nu[part]], 1, 0.1, reduce=reduce, **OPTIONS)
    torch.testing.assert_close(param[:2], expected[:2])


@pytest.mark.parametrize("step", [kernels.adamw_step, kernels.lamb_step])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_anywhere_changes_nothing(step, bad, form):
    (params, mus, nus), grads = state(), leaves(1, torch.float16)
    grads[5][-1] = bad
    assert step(params, grads, mus, nus, 1, 0.1, loss_scale=torch.tensor(2.0))
    assert step(params, leaves(1), mus, nus, 1, 0.1, skip=torch.tensor(True))
    torch.testing.assert_close((params, mus, nus), state(), rtol=0, atol=0)
    assert not kernels.overflowed([torch.full((9,), 3e38)])


def test_autograd_learns_of_a_step(form):
    param = torch.nn.Parameter(torch.ones(2))
    loss = param.square().sum()
    kernels.adamw_step([param], [torch.ones(2)], [torch.zeros(2)], [torch.zeros(2)], 1, 0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def assert_same_codes(x, dim, dtype):
    (codes, factors), expected = kernels.quantize_fp8(x, dim, dtype=dtype), fp8.quantized(x, dim, dtype)
    assert codes.dtype == dtype
    torch.testing.assert_close(
        (codes.float(), factors), (expected[0].float(), expected[1]), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [fp8.FORWARD, fp8.BACKWARD])
def test_fp8_has_torchs_bits(dtype, form):
    for width, source in (1, torch.float32), (127, torch.float16), (129, torch.bfloat16), (2100, torch.float32):
        x = (normal(6, width) * (normal(6, width, seed=1) * 2).exp()).to(source)
        x[1], x[2], x[3, 0], x[4, -1] = 0, x[2] * 1e-35, math.inf, math.nan
        assert_same_codes(x, 1, dtype)
        assert_same_codes(x.T.contiguous(), 0, dtype)
    assert_same_codes(normal(3, 4, 10).float()[..., ::2], 1, dtype)
    assert_same_codes(torch.ones(0, 3), 1, dtype)

    every = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    every = every[every.isfinite()].sort().values
    ties = (every[1:] + every[:-1]) / 2
    assert_same_codes(torch.cat([every, ties, ties * (1 + 2**-22), ties * (1 - 2**-22)]), 0, dtype)


def test_bits_equal_numpys(form):
    for count in (0, 1, 127, 129, 4096 + 9):
        bools = (normal(count, 2) > 0)[:, 0]
        packed = kernels.pack_bits(bools)
        assert packed.tolist() == numpy.packbits(bools.numpy(), bitorder="little").tolist()
        assert torch.equal(kernels.unpack_bits(packed.repeat_interleave(2)[::2], count), bools)
