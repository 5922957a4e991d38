"""Which dtype each op runs in, and which dtype travels."""

import functools

import optree
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import (
    MEGATRON,
    bytes_sent,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    normal,
    stack,
    starts,
    torch_value_and_grad,
)
from simulator import simulate

import colofunc as cf
from colofunc import P

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
bf16 = cf.precision(compute=BF16)
RUNNERS = {"eager": lambda fn: fn, "jit": cf.jit}


def error(found, expected):
    found, expected = (
        torch.cat([x.double().flatten() for x in optree.tree_leaves(each)]) for each in (found, expected)
    )
    return float((found - expected).norm() / expected.norm())


def matmul_dtypes(program):
    return {each.results.dtype for each in program.instructions if each.call in (torch.mm, torch.bmm, torch.addmm)}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("compute", [BF16, FP16])
def test_the_table(runner, compute):
    def ops(w, x):
        y, index = x @ w, torch.arange(4)
        narrow = [y, F.linear(x, w, w[0]), torch.einsum("ij,jk", x, w), F.gelu(y), y.clone().index_put_((index,), w)]
        narrow += [F.conv1d(x, w[..., None]), F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=w)]
        wide = [y.softmax(-1), F.layer_norm(y, (4,), w[0]), y.sum(), y.exp(), y**2, F.cross_entropy(y, index), x + y]
        wide += [F.mse_loss(y, y), F.embedding(index, w), torch.lerp(y, w, 0.5), torch.linalg.inv(y), F.prelu(y, w[0])]
        return narrow, wide

    narrow, wide = RUNNERS[runner](cf.precision(ops, compute=compute))(normal(4, 4).float(), torch.eye(4))
    assert [x.dtype for x in narrow + wide] == [compute] * len(narrow) + [FP32] * len(wide)
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_innermost_block_wins(runner):
    w, x = normal(4, 4).float(), normal(3, 4).float()

    @cf.precision(compute=FP32)
    def exact(w, x, y):
        y.mul_(2)
        return x @ w, y.tanh(), cf.precision(torch.mm, compute=FP16)(x, w)

    @bf16
    def outer(w, x):
        with torch.autocast("cpu", enabled=False):
            exempt = x @ w
        return exempt, *exact(w, x, y := x @ w), y

    y = 2 * (x.bfloat16() @ w.bfloat16())
    expected = x @ w, x @ w, y.float().tanh(), x.half() @ w.half(), y
    torch.testing.assert_close(RUNNERS[runner](outer)(w, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("compute", "least", "most"), [(BF16, 1e-3, 4e-2), (FP16, 1e-4, 5e-3)])
def test_gradients_are_near_the_exact_ones_however_they_are_taken(compute, least, most):
    params, batch, loss = gpt_params(2, dtype=FP32), gpt_batch(), cf.precision(gpt_loss, compute=compute)
    exact = torch_value_and_grad(gpt_loss, params, batch)[1]
    eager = torch_value_and_grad(loss, params, batch)[1]
    for found in (eager, torch.func.grad(loss)(params, batch), cf.grad(loss)(params, batch)):
        assert {x.dtype for x in optree.tree_leaves(found)} == {FP32} and least < error(found, exact) < most
    assert matmul_dtypes(gradient_programs({}, loss, params, batch)[0]) == {compute}


def test_vmap_jvp_and_an_inner_gradient():
    w, x = normal(4, 4).float(), normal(3, 4).float()

    def plain(w, x):
        return (x @ w).tanh().sum()

    def adapted(w, x):
        return plain(w - 0.1 * torch.func.grad(plain)(w, x), x)

    for transform in (
        lambda fn: torch.func.vmap(torch.func.grad(fn), (None, 0))(w, x),
        lambda fn: torch.func.jvp(fn, (w, x), (w, x))[1],
    ):
        assert 0 < error(transform(bf16(plain)), transform(plain)) < 0.05
    assert 0 < error(cf.grad(bf16(adapted))(w, x), torch.func.grad(adapted)(w, x)) < 0.05


def test_eager_remat_recomputes_in_the_same_dtypes():
    params, batch = gpt_params(1, dtype=FP32), gpt_batch()
    expected = torch_value_and_grad(bf16(gpt_loss), params, batch)[1]
    for loss in (bf16(functools.partial(gpt_loss, block=cf.remat(gpt_block))), cf.remat(bf16(gpt_loss))):
        assert error(torch_value_and_grad(loss, params, batch)[1], expected) < 1e-6
        assert error(torch.func.grad(loss)(params, batch), expected) < 1e-6


@pytest.mark.parametrize(
    ("sizes", "transforms", "factor"),
    [
        ({}, [cf.accumulate(microbatches=4)], 1),
        ({}, [cf.accumulate(microbatches=4, per_microbatch=True)], 4),
        ({"dp": 4}, [cf.shard(batch=P("dp"))], 1),
        ({"dp": 2}, [cf.zero(stage=3), cf.accumulate(microbatches=2)], 1),
        ({"dp": 2, "pp": 2}, [cf.zero(stage=1), cf.pipeline(microbatches=2, schedule="zb-h1"), cf.remat], 1),
    ],
)
def test_gradients_are_summed_in_fp32(sizes, transforms, factor):
    """Each row's gradient is exact in bfloat16, and their sum is not."""
    params = [{"weight": torch.eye(2), "bias": torch.zeros(2)} for _ in range(2)]
    batch = torch.tensor([[1.0], [2**-9], [2**-18], [0]]).expand(4, 2)

    def loss(params, x):
        y = x
        for layer in params:
            y = cf.stage_boundary(F.linear(y, **layer))
        return (y * x).sum() * factor

    def work(mesh):
        return cf.unshard(cf.grad(stack(loss, bf16, *transforms), mesh=mesh)(params, batch))

    expected = {"weight": torch.full((2, 2), 1 + 2**-18), "bias": torch.full((2,), 1 + 2**-9 + 2**-18)}
    torch.testing.assert_close(simulate(sizes, work, alike=True)[0], [expected] * 2, rtol=0, atol=0)


def test_the_uses_of_a_tied_weight_are_summed_in_fp32():
    loss = bf16(lambda w, x: sum((x * 2.0**-power @ w.T).sum() for power in (0, 9, 18)))
    assert cf.grad(loss)(torch.ones(1, 1), torch.ones(1, 1)) == 1 + 2**-9 + 2**-18


def layers(params, tokens, block=lambda w, x: F.linear(x, w).tanh()):
    x = F.embedding(tokens, params["embed"])
    for w in params["layers"]:
        x = block(w, x)
    return F.cross_entropy(x @ params["embed"].T, tokens)


@pytest.mark.parametrize("others", [[], [cf.remat], [cf.accumulate(microbatches=2)], [cf.freeze(params=["layers/0"])]])
def test_weights_are_gathered_in_the_compute_dtype(others):
    params = {"embed": torch.empty(512, 512), "layers": [torch.empty(512, 512) for _ in range(3)]}

    def gathered(*transforms):
        (program,) = gradient_programs({"dp": 4}, stack(layers, *transforms), params, torch.arange(8), ranks=[0])
        assert {part.dtype for each in starts(program, "reduce_scatter") for part in each.call.parts} == {FP32}
        parts = [part for each in starts(program, "all_gather") for part in each.call.parts]
        return [part.dtype for part in parts], bytes_sent(program)

    (wide, before), (narrow, after) = gathered(cf.zero, *others), gathered(bf16, cf.zero, *others)
    assert narrow == [BF16] * len(wide) and after < 0.75 * before


def test_norms_between_the_matrices_do_not_break_up_their_buckets():
    loss, params = cf.zero(bf16(gpt_loss)), gpt_params(3, dtype=FP32)
    (program,) = gradient_programs({"dp": 2}, loss, params, gpt_batch(), ranks=[0])
    assert [each.call.parts[0].dtype for each in starts(program, "all_gather")] == [BF16, FP32]


def test_a_block_gathers_its_own_weights_in_its_dtype():
    params = {"embed": torch.empty(8, 4), "layers": [torch.empty(4, 4)]}
    loss = cf.zero(functools.partial(layers, block=bf16(lambda w, x: (x @ w).float())))
    (program,) = gradient_programs({"dp": 2}, loss, params, torch.arange(8), ranks=[0])
    parts = {(part.shape, part.dtype) for each in starts(program, "all_gather") for part in each.call.parts}
    assert parts == {((8, 4), FP32), ((4, 4), BF16)}


def test_tensor_parallelism_reduces_activations_once_and_narrow():
    def attend(params, x):
        h = F.layer_norm(x @ params["first"], (8,))
        return (((h @ params["q"]) * (h @ params["k"]) * (h @ params["v"])) @ params["o"]).square().mean()

    loss = cf.shard(bf16(attend), params={"[qkv]": P(None, "tp"), "o": P("tp")})
    params = {name: torch.empty(8, 8) for name in ("first", *"qkvo")}
    (program,) = gradient_programs({"tp": 2}, loss, params, torch.empty(6, 8), ranks=[0])
    assert [(part.shape, part.dtype) for each in starts(program) for part in each.call.parts] == [((6, 8), BF16)] * 2


def test_it_composes_in_any_order():
    params, batch = gpt_params(2, dtype=FP32), gpt_batch()
    transforms = [cf.precision(compute=FP16, loss_scale=256), cf.shard(params=MEGATRON), cf.zero, cf.remat]
    transforms += [cf.pipeline(microbatches=2), cf.freeze(params=["position"])]
    sizes = {"pp": 2, "dp": 2, "tp": 2}

    def work(mesh):
        return cf.unshard(cf.grad(stack(gpt_loss, *transforms), mesh=mesh)(params, batch))

    exact = torch_value_and_grad(gpt_loss, params, batch)[1]
    exact["position"].zero_()
    assert error(simulate(sizes, work, alike=True)[0], exact) < 5e-3
    stacks = (stack(gpt_loss, *order) for order in (transforms, transforms[::-1]))
    assert len({gradient_programs(sizes, loss, params, batch, ranks=[0])[0].digest for loss in stacks}) == 1


@pytest.mark.parametrize("compute", [BF16, FP16, torch.float8_e4m3fn])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_hugging_face_models(family, compute):
    torch.manual_seed(0)
    shape = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **shape, intermediate_size=32, bos_token_id=0, eos_token_id=0)
    params, apply = cf.from_module(transformers.AutoModelForCausalLM.from_config(config), training=False)
    tokens = torch.randint(32, (2, 6))
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}

    def loss(params, batch):
        return apply(params, **batch).loss

    exact = torch_value_and_grad(loss, params, batch)[1]
    assert 0 < error(cf.grad(cf.precision(loss, compute=compute))(params, batch), exact) < torch.finfo(compute).eps * 2


def test_rotary_angles_stay_exact():
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    rotary = LlamaRotaryEmbedding(transformers.LlamaConfig(hidden_size=16, num_attention_heads=2))
    x, positions = torch.ones(1), torch.arange(1000, 1004)[None]
    for runner in RUNNERS.values():
        torch.testing.assert_close(runner(bf16(lambda *args: rotary(*args)))(x, positions), rotary(x, positions))


@pytest.mark.parametrize("runner", RUNNERS)
def test_very_negative_masks_stay_finite(runner):
    def attend(x, mask):
        written = (x @ x.mT).masked_fill(mask < 0, -1e9).softmax(-1)
        return written, F.scaled_dot_product_attention(x, x, x, mask)

    x, mask = torch.ones(1, 1, 2, 8), torch.full((2, 2), torch.finfo(FP32).min)
    found = RUNNERS[runner](cf.precision(attend, compute=FP16))(x, mask)
    torch.testing.assert_close(found, attend(x, mask), check_dtype=False)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T, x.T @ grad


def test_a_function_written_for_autocast_works_eagerly():
    class Decorated(torch.autograd.Function):
        forward = staticmethod(torch.amp.custom_fwd(Product.forward, device_type="cpu"))
        backward = staticmethod(torch.amp.custom_bwd(Product.backward, device_type="cpu"))

    w, x = normal(4, 4).float(), normal(3, 4).float()
    found, expected = (
        torch_value_and_grad(bf16(lambda w, x, fn=fn: fn(x, w).sin().sum()), w, x) for fn in (Decorated.apply, torch.mm)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["encoder", "lstm", "conv", "cond", "function"])
def test_other_layers(name):
    torch.manual_seed(0)
    nn = torch.nn
    modules = {
        "encoder": nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", norm_first=True),
        "lstm": nn.LSTM(4, 4),
        "conv": nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.GroupNorm(2, 4)),
    }
    inner, apply = cf.from_module(modules.get(name, nn.Identity()))
    params, batch = {"w": torch.randn(4, 4), "inner": inner}, torch.randn(5, 3, 4)

    def loss(params, x):
        w = params["w"]
        y = optree.tree_leaves(apply(params["inner"], x @ w))[0]
        if name == "cond":
            y = torch.cond(x.sum() > -100, lambda y: y @ w, lambda y: y.exp(), (y,))
        return (Product.apply(y[0], w) if name == "function" else y).sin().sum()

    assert 0 < error(cf.grad(cf.precision(loss, compute=FP16))(params, batch), cf.grad(loss)(params, batch)) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute": "bf16"}, "compute must be one of torch.bfloat16"),
        ({"compute": torch.float8_e5m2}, "compute must be"),
        ({"compute": FP16, "loss_scale": "auto"}, "a number, 'dynamic' or"),
        *(({"compute": FP16, "loss_scale": bad}, "positive number") for bad in (0, -1, True, torch.inf, torch.nan)),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(cf.Error, match=message):
        cf.precision(**options)


def test_twice_on_one_function_is_refused():
    with pytest.raises(cf.Error, match="applied twice"):
        stack(gpt_loss, bf16, cf.zero, cf.precision(compute=FP16))
