import functools
import itertools
import math
from unittest import mock

import pytest
import torch
from attending import assert_near, assert_same, dense, inputs
from colofunc_kernels import attention, flash
from colofunc_kernels.launching import recording
from interpreted import interpreted

KERNELS = {"attend", "query_gradients", "key_gradients"}


@pytest.fixture(params=["triton", "torch"])
def form(request):
    if request.param == "torch":
        with mock.patch.dict(flash._SCORES, {True: 5000}):  # several runs of queries
            yield
    else:
        with interpreted() as names:
            yield
        assert set(names) == KERNELS


def lower(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril()


def with_lse(**options):
    return functools.partial(attention, return_lse=True, **options)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "value_width", "causal", "dtype"),
    [
        (1, 1, 1, 1, True, torch.float32),
        (127, 127, 127, 127, True, torch.bfloat16),
        (129, 129, 16, 8, True, torch.float32),
        (129, 127, 1, 1, False, torch.float16),
        (1, 129, 129, 129, False, torch.bfloat16),
        (33, 70, 127, 129, True, torch.float32),
        (70, 33, 256, 256, True, torch.float16),
    ],
)
def test_values_and_gradients(form, queries, keys, width, value_width, causal, dtype):
    tensors, seen = inputs(queries, keys, width, value_width, dtype=dtype), lower(queries, keys) if causal else None
    assert_same(with_lse(causal=causal), functools.partial(dense, seen=seen), tensors)


def test_groups_of_heads_in_a_batch_at_another_scale(form):
    tensors = inputs(5, 7, batch=2, heads=6, key_heads=2)
    assert_same(functools.partial(attention, scale=-0.7), lambda *qkv: dense(*qkv, scale=-0.7)[0], tensors)


@pytest.mark.parametrize("shape", [(2, 2, 9, 40), (2, 1, 1, 40), (9, 1)])
def test_masks_and_rows_that_see_nothing(form, shape):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.6
    mask[0] = False
    tensors = inputs(9, 40, batch=2)
    assert_same(with_lse(mask=mask, causal=True), functools.partial(dense, seen=mask & lower(9, 40)), tensors)


def test_a_bias_is_added(form):
    bias = torch.arange(2 * 9 * 40.0).view(2, 9, 40).sin() * 3
    bias[0, 1:3, :35], bias[1, 2] = torch.finfo(torch.float32).min, -math.inf
    assert_same(with_lse(mask=bias), functools.partial(dense, bias=bias), inputs(9, 40))
    bias[0, 0] = torch.finfo(torch.float32).min  # as in torch, a row of "very negative" is a plain mean
    q, k, v = inputs(9, 40)
    torch.testing.assert_close(attention(q, k, v, mask=bias)[0, 0, 0], v[0, 0].mean(0))


def test_a_learned_bias_gets_its_gradient():
    tensors = [*inputs(3, 4, dtype=torch.float64), torch.arange(12.0).double().view(3, 4).sin()]
    assert_same(lambda *x: attention(*x[:3], mask=x[3]), lambda *x: dense(*x[:3], bias=x[3])[0], tensors)


@pytest.mark.parametrize(
    ("rows", "columns", "causal"),
    [
        ([[0, 1, 1, 70, 100]], None, True),
        ([[0, 3, 90], [2, 66, 67]], None, False),
        ([[0, 5, 5, 60, 100]], [[0, 0, 10, 20, 100]], True),
    ],
)
def test_packed_sequences(form, rows, columns, causal):
    seen = torch.zeros(len(rows), 1, 100, 100, dtype=torch.bool)
    for mask, own, other in zip(seen, rows, columns or rows):
        for (a, b), (c, d) in zip(itertools.pairwise(own), itertools.pairwise(other)):
            mask[0, a:b, c:d] = lower(b - a, d - c) if causal else True
    rows, columns = (x and torch.tensor(x, dtype=torch.int32).squeeze(0) for x in (rows, columns))
    packed = with_lse(causal=causal, cu_seqlens=rows, cu_seqlens_k=columns)
    assert_same(packed, functools.partial(dense, seen=seen), inputs(100, batch=2, heads=1))


def test_empty_inputs(form):
    for sizes in ({"queries": 0, "keys": 3}, {"queries": 3, "keys": 0}, {"queries": 3, "batch": 0}):
        assert_same(with_lse(), dense, inputs(**sizes))


def test_pieces_of_the_keys_add_up_as_in_a_ring(form):
    (q, k, v), grad = inputs(9, 20), inputs(9)[0].flip(2)
    pieces = [(q, k[:, :, part], v[:, :, part], None, False, 0.3) for part in (slice(7), slice(7, None))]
    outs, sums = map(torch.stack, zip(*(flash.attention_forward(*piece) for piece in pieces)))
    out, lse = (outs * sums.softmax(0)[..., None]).sum(0), sums.logsumexp(0)
    dq, dk, dv = zip(*(flash.attention_backward(grad, out, lse, *piece) for piece in pieces))
    whole, pull = torch.func.vjp(lambda *qkv: dense(*qkv, scale=0.3)[0], q.double(), k.double(), v.double())
    for pair in zip((out, sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), (whole, *pull(grad.double()))):
        assert_near(*pair, torch.float32)


def test_offsets_pass_32_bits(launched):
    """Only the pages that are touched take memory."""
    memory, small = torch.empty(2**31 + 2**12, dtype=torch.float16), inputs(3, width=3, batch=3, dtype=torch.float16)
    for dim in (0, 2, 3):
        spread = []
        for index, x in enumerate(small):
            strides = [*x.contiguous().stride()]
            strides[dim] = 2**30
            spread.append(memory.as_strided(x.shape, strides, 100 * index).copy_(x))
        assert_same(with_lse(), dense, spread)
    assert set(launched) == KERNELS


def test_torch_func_runs_the_kernels(launched):
    def per_example(fn, q, k, v):
        loss = torch.func.grad(lambda q, k: fn(q, k, v)[0].sin().sum(), (0, 1))
        return torch.func.vmap(loss, (0, None))(torch.stack([q, q * 2]), k)

    tensors = inputs(5, batch=2)
    found = per_example(with_lse(cu_seqlens=[0, 5]), *tensors)
    for pair in zip(found, per_example(dense, *(x.double() for x in tensors))):
        assert_near(*pair, torch.float32)
    assert set(launched) == KERNELS


def test_forward_mode_and_second_derivatives():
    tensors = [x.requires_grad_() for x in inputs(3, width=2, dtype=torch.float64)]
    assert torch.autograd.gradcheck(with_lse(causal=True), tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(with_lse(causal=True), tensors, check_fwd_over_rev=True, fast_mode=True)


def test_autocast_narrows_the_inputs():
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = attention(*inputs(5), return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_near(lse, dense(*(x.bfloat16().double() for x in inputs(5)))[1], torch.float32)


@pytest.mark.parametrize(("flag", "expected"), [("highest", "ieee"), ("high", "tf32")])
def test_float32_is_exact_unless_torch_allows_tf32(flag, expected):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(flag)
    try:
        with recording() as launches:
            attention(*(x.to("meta") for x in inputs(5)))
    finally:
        torch.set_float32_matmul_precision(before)
    assert [launch.options["PRECISION"] for launch in launches] == [expected]


def test_what_the_kernels_cannot_take_runs_on_torch(launched):
    assert_same(with_lse(), dense, inputs(3, width=257))
    assert_same(with_lse(), dense, inputs(3, dtype=torch.float64))
    assert not launched


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 4, 8)}, "batch, heads, length, dim"),
        ({"k": torch.zeros(1, 1, 4, 7)}, "do not fit"),
        ({"k": torch.zeros(1, 3, 4, 8), "v": torch.zeros(1, 3, 4, 8)}, "divides"),
        ({"v": torch.zeros(1, 1, 4, 8).half()}, "one dtype"),
        ({"mask": torch.zeros(3, 4)}, "broadcast"),
        ({"cu_seqlens": [0, 3, 2]}, "must rise"),
        ({"cu_seqlens": [0, 5]}, "at most the length"),
        ({"cu_seqlens": [0.0, 4.0]}, "must be integers"),
        ({"cu_seqlens_k": [0, 4]}, "give cu_seqlens and"),
        ({"cu_seqlens": [0, 4], "cu_seqlens_k": [0, 2, 4]}, "but cu_seqlens_k"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        attention(**dict(zip("qkv", inputs(4))) | change)
