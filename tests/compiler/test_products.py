"""Matmuls that share an input become one, and each runs on the fastest library."""

import pytest
import torch
import torch.nn.functional as F
from colofunc_kernels import products
from harness import assert_close, gradient_programs, normal, peak_bytes, torch_value_and_grad
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.compiler import merge

PARAMS = {
    name: {"weight": normal(width, 5, seed=seed), "bias": normal(width, seed=seed)}
    for seed, (name, width) in enumerate({"q": 4, "k": 4, "v": 6}.items())
}
ROWS = normal(4, 32, 5)


def attention(params, x, bias=True, turn=lambda x: x):
    q, k, v = (F.linear(x, params[name]["weight"], params[name]["bias"] if bias else None) for name in "qkv")
    y = F.scaled_dot_product_attention(turn(q)[:, None], turn(k)[:, None], v[:, None], is_causal=True)
    for _ in range(40):
        y = y.sin()
    return y.square().mean()


def merged_widths(fn, *args):
    (program,) = gradient_programs({}, fn, *args)
    return [
        each.results.shape[1]
        for each in program.instructions
        if each.call is merge._side_by_side and each.results.shape[1:]
    ]


@pytest.mark.parametrize("bias", [False, True])
def test_merged_matmuls_keep_the_meaning(bias):
    def loss(params, x):
        return attention(params, x, bias)

    def work(mesh):
        return cf.unshard(cf.value_and_grad(cf.shard(loss, batch=P("dp")), mesh=mesh)(PARAMS, ROWS))

    assert merged_widths(loss, PARAMS, ROWS) == [14]
    assert_close(simulate({"dp": 2}, work, alike=True), [torch_value_and_grad(loss, PARAMS, ROWS)] * 2)


def test_weights_that_are_cast_first_merge_too():
    params = {name: {key: x.float() for key, x in layer.items()} for name, layer in PARAMS.items()}
    assert merged_widths(cf.precision(attention, compute=torch.bfloat16), params, ROWS.float()) == [14]


def test_weights_larger_than_the_input_are_not_copied():
    assert merged_widths(attention, PARAMS, ROWS[:1, :8]) == []


def test_a_result_that_lasts_keeps_no_other_alive(monkeypatch):
    def loss(params, x):
        return attention(params, x, turn=lambda x: x.flip(-1))

    assert merged_widths(loss, PARAMS, ROWS) == [8]
    merged = peak_bytes(*gradient_programs({}, loss, PARAMS, ROWS))
    monkeypatch.setattr(merge, "_pays", lambda _: False)
    assert merged <= peak_bytes(*gradient_programs({}, loss, PARAMS, ROWS))


@pytest.mark.parametrize("start", [None, (7,), (5, 7), (1, 7), ()])
@pytest.mark.parametrize("multiply", [products.through_onednn, products.swapped, products.interleaved])
def test_each_form_multiplies_as_torch_does_at_any_strides(monkeypatch, multiply, start):
    monkeypatch.setattr(products, "_RUNS", 3)

    def forms(x):
        return [x, x.T.contiguous().T, x.repeat(1, 2)[:, : x.shape[1]], x[:1].expand_as(x)]

    start = None if start is None else normal(*start).float()
    for left in forms(normal(5, 3).float()):
        for right in forms(normal(3, 7).float()):
            expected = left @ right if start is None else start + left @ right
            torch.testing.assert_close(found := multiply(left, right, start), expected)
            assert found.is_contiguous()


@pytest.mark.parametrize("columns", [7, 16, 21])
@pytest.mark.parametrize("rows", [4, 8, 24, 32])
def test_a_few_rows_meet_a_large_weight(monkeypatch, rows, columns):
    for name, value in {"_chip": lambda: ("Intel", "avx512_f"), "_LARGE_WEIGHT": 1, "_LEAST_WORK": 1}.items():
        monkeypatch.setattr(products, name, value)
    x, weight, bias = normal(rows, 3).float(), normal(columns, 3).float(), normal(columns).float()
    multiply = products.faster(rows, 3, columns, x.dtype, x.device)
    torch.testing.assert_close(multiply(x, weight.T, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize(
    ("chip", "few", "many"),
    [
        (("AMD", "avx512_f"), products.through_onednn, products.through_onednn),
        (("AMD", "avx2"), products.through_onednn, None),
        (("Intel", "avx512_f"), products.swapped, None),
        (("", ""), None, None),
    ],
)
def test_the_form_follows_the_chip_and_the_rows(monkeypatch, chip, few, many):
    monkeypatch.setattr(products, "_chip", lambda: chip)
    assert [products.faster(rows, 768, 3072, torch.float32, torch.device("cpu")) for rows in (16, 512)] == [few, many]


@pytest.mark.parametrize(("maker", "multiply"), [("AMD", products.through_onednn), ("Intel", products.swapped)])
def test_a_step_in_a_chips_own_form_equals_torch(monkeypatch, maker, multiply):
    def loss(params, x):
        return F.linear(F.linear(x, params["up"], params["bias"]).tanh(), params["down"]).square().mean()

    monkeypatch.setattr(products, "_chip", lambda: (maker, "avx512_f"))
    monkeypatch.setattr(products, "_INTERLEAVED", ())
    monkeypatch.setattr(products, "_SWAPPED", range(1, 100))
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    params = {"up": normal(6, 5).float(), "bias": normal(6).float(), "down": normal(3, 6).float()}
    step = cf.train_step(cf.accumulate(loss, microbatches=2), cf.optim.sgd(1.0))
    state, _ = step(step.init(params, ROWS.float()), ROWS.float())
    grads = torch_value_and_grad(loss, params, ROWS.float())[1]
    torch.testing.assert_close(cf.unshard(state.params), {name: x - grads[name] for name, x in params.items()})
    (compiled,) = step._steps._programs.values()
    assert sum(each.call is multiply for each in compiled.program.instructions) == 10
