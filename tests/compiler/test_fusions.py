"""The compiler finds each kernel's pattern, and nothing else, under every transform.

Here the fused ops run their torch forms, so that they can be compared in fp64. `test_kernels.py` runs Triton's.
"""

import functools
import math
from collections import Counter

import colofunc_kernels
import optree
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, gpt_batch, normal, stack, torch_value_and_grad, train
from simulator import simulate

import colofunc as cf
from colofunc import P, nn
from colofunc.compiler import build
from colofunc.graph import adamw, table
from colofunc.models import gpt, llama

BACKWARD = [name for name in table.TABLE if name not in ("fp8", "overflow", "lamb", "adamw", "attention")]
KERNELS = {*BACKWARD, *(f"{name}_backward" for name in BACKWARD), "safe_masked_softmax", "quantize_fp8", "taints"}


class Fused:
    """Turns fusion on in a `with` block, and counts the kernels in the largest graph built there."""

    def __enter__(self):
        def noted(*args):
            graphs.append(fuse_steps(*args))
            self.graph = max(graphs, key=lambda graph: len(graph.nodes))
            self.kernels = Counter(str(node.op) for node in self.graph.nodes if str(node.op) in KERNELS)
            return graphs[-1]

        self._patch, fuse_steps, graphs = pytest.MonkeyPatch(), build.fuse_steps, []
        self._patch.setattr(colofunc_kernels, "available", lambda *_: True)
        self._patch.setattr(build, "fuse_steps", noted)
        return self

    def __exit__(self, *_):
        self._patch.undo()


def both(*names):
    return {*names, *(f"{name}_backward" for name in names)}


def by_hand(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def gpt2_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def turned(x, cos, sin, at=2):
    return x * cos + torch.cat([-x[..., at:], x[..., :at]], -1) * sin


def hooked(x):
    x.register_hook(lambda grad: 2 * grad)
    return x


ANGLES, MASK, INDEX = normal(2, 4, 4), torch.ones(4, 4).triu(1).bool(), torch.tensor([[0, 3, 3], [2, 1, 0]])[..., None]
BLIND = torch.zeros(4, 4, dtype=torch.float64).masked_fill(MASK.T.logical_not(), -math.inf)  # nothing in row 0

# x and y are [2, 4, 4], so that a pattern which takes one dim for another still finds the shapes right.
CASES = {
    "layer norm": (lambda x, y, w: F.layer_norm(x, (4,), w, w * 2), both("layer_norm")),
    "its residual": (lambda x, y, w: F.layer_norm(s := x + y, (4,)) * s, both("layer_norm")),
    "a sum beside it": (lambda x, y, w: (x + y) * F.layer_norm(x, (4,), w), both("layer_norm")),
    "a broadcast residual": (lambda x, y, w: F.layer_norm(x + y[0], (4,), w), both("layer_norm")),
    "a scaled residual": (lambda x, y, w: F.layer_norm(torch.add(x, y, alpha=2), (4,), w), both("layer_norm")),
    "a norm of two dims": (lambda x, y, w: F.layer_norm(x, (4, 4)), set()),
    "rms norm": (lambda x, y, w: F.rms_norm(s := x + y, (4,), w, 1e-5) + s, both("rms_norm")),
    "by hand": (lambda x, y, w: (1 + w) * by_hand(x), both("rms_norm")),
    "with a gain for each row": (lambda x, y, w: w[:, None] * by_hand(x), both("rms_norm")),
    "over rows": (lambda x, y, w: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-5), set()),
    "its square read twice": (lambda x, y, w: x * torch.rsqrt((s := x**2).mean(-1, keepdim=True) + 1e-5) + s, set()),
    "a detached factor": (lambda x, y, w: x * torch.rsqrt((x**2).mean(-1, True) + 1e-5).detach(), {"rms_norm"}),
    "gelu": (lambda x, y, w: F.gelu(F.linear(x, y[0], w)), both("bias_gelu")),
    "gelu of tanh": (lambda x, y, w: F.gelu(x + w, approximate="tanh"), both("bias_gelu")),
    "GPT-2's": (lambda x, y, w: gpt2_gelu(F.linear(x, y[0], w)), both("bias_gelu")),
    "with no bias": (lambda x, y, w: gpt2_gelu(x), both("bias_gelu")),
    "another cubic": (lambda x, y, w: gpt2_gelu(x + w, 0.05), set()),
    "swiglu": (lambda x, y, w: y * F.silu(x), both("swiglu")),
    "of one tensor": (lambda x, y, w: F.silu(x) * x, both("swiglu")),
    "a broadcast gate": (lambda x, y, w: F.silu(x[0]) * y, set()),
    "with a hook": (lambda x, y, w: hooked(F.silu(x)) * y, {"swiglu"}),
    "rope": (lambda x, y, w: nn.rope(x), both("rope")),
    "Hugging Face's": (lambda x, y, w: turned(x, *ANGLES), both("rope")),
    "uneven halves": (lambda x, y, w: turned(x, *ANGLES, at=1), set()),
    "softmax": (lambda x, y, w: (x @ y * 0.3 + ANGLES[0]).softmax(-1), both("masked_softmax")),
    "filled": (lambda x, y, w: (x @ y / 3).masked_fill(MASK, -math.inf).softmax(-1), {"masked_softmax"}),
    "a hidden row": (lambda x, y, w: ((x @ y).detach() + BLIND).softmax(-1).nan_to_num(7) * x, {"masked_softmax"}),
    "filled with a number": (lambda x, y, w: (x @ y).masked_fill(MASK, -2).softmax(-1), set()),
    "softmax of columns": (lambda x, y, w: (x @ y * 0.3).softmax(1), set()),
    "a learned bias": (lambda x, y, w: F.scaled_dot_product_attention(x, y, y, y[0]), {"safe_masked_softmax"}),
    "cross-entropy": (lambda x, y, w: F.cross_entropy(x[0], torch.tensor([1, -100, 0, 3])), both("cross_entropy")),
    "gather": (lambda x, y, w: x.gather(1, INDEX.expand(-1, -1, 4)), both("dispatch")),
    "of some features": (lambda x, y, w: x.gather(1, INDEX.expand(-1, -1, 2)), set()),
}


@pytest.mark.parametrize("name", CASES)
def test_patterns(name):
    def loss(params):
        return CASES[name][0](*(x * 1.5 for x in params)).sin().sum()

    params = [normal(2, 4, 4, seed=1), normal(2, 4, 4, seed=2), normal(4)]
    with Fused() as fused:
        found = cf.value_and_grad(loss)(params)
    torch.testing.assert_close(found, torch_value_and_grad(loss, params), rtol=1e-8, atol=1e-9)
    assert set(fused.kernels) == CASES[name][1]


def test_a_rounding_inside_a_pattern_stays():
    with Fused() as fused:
        cf.jit(lambda x, y: F.silu(x).bfloat16() * y)(torch.ones(2, 4), torch.ones(2, 4))
    assert not fused.kernels


def test_a_second_derivative():
    def loss(w, x):
        block = lambda x: (F.silu(y := w * by_hand(x)) * gpt2_gelu(y + w)).sum()  # noqa: E731
        return torch.func.grad(block)(x).square().sum()

    with Fused():
        found = cf.value_and_grad(loss)(normal(4), normal(3, 4))
    assert_close(found, torch_value_and_grad(loss, normal(4), normal(3, 4)))


def test_an_index_out_of_range_is_still_an_error():
    with Fused() as fused, pytest.raises(RuntimeError, match="out of bounds"):
        cf.jit(lambda x, index: x.gather(1, index.expand(-1, -1, 4)))(normal(2, 3, 4), INDEX)
    assert fused.kernels == {"dispatch": 1}


SIZES = {"vocabulary": 11, "layers": 1, "heads": 2, "width": 8, "hidden": 6}
MODELS = {
    "gpt": (gpt, gpt.Config(**SIZES, length=5, dropout=0.25), both("layer_norm", "bias_gelu", "bias_dropout_add")),
    "llama": (llama, llama.Config(**SIZES, kv_heads=1), both("rms_norm", "swiglu", "rope")),
    "moe": (llama, llama.Config(**SIZES, experts=3), both("rms_norm", "swiglu", "rope", "dispatch", "combine")),
}
PLANS = {
    "tp and remat": lambda layouts: ({"tp": 2}, cf.shard(params=layouts), cf.remat()),
    "zero and pipeline": lambda _: ({"dp": 2, "pp": 2}, cf.zero(), cf.pipeline(microbatches=2, schedule="zb-h1")),
    "empty pieces": lambda _: (
        {"dp": 2},
        cf.shard(batch=P("dp")),
        cf.accumulate(microbatches=2),
        cf.remat(budget="1MiB"),
    ),
}


def model(name, dtype=torch.float64):
    module, config, kernels = MODELS[name]
    torch.manual_seed(0)
    params = optree.tree_map(lambda x: (x + 0.3 * torch.randn_like(x)).to(dtype), module.init(config))
    return (
        functools.partial(module.loss, config=config),
        params,
        module.layouts(config),
        kernels | both("cross_entropy"),
    )


@functools.cache
def unfused(name):
    loss, params, *_ = model(name)
    return cf.value_and_grad(loss)(params, gpt_batch(rows=3), seed=1)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", MODELS)
def test_models_under_transforms(name, plan):
    def work(mesh):
        return cf.unshard(cf.value_and_grad(stack(loss, *transforms), mesh=mesh)(params, gpt_batch(rows=3), seed=1))

    loss, params, layouts, kernels = model(name)
    sizes, *transforms = PLANS[plan](layouts)
    with Fused() as fused:
        found = simulate(sizes, work, alike=True)[-1]
    assert_close(found, unfused(name))
    assert set(fused.kernels) == kernels


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_bfloat16_is_about_as_close_as_without_kernels(name):
    def gradients(dtype):
        grad = cf.grad(cf.precision(loss, compute=dtype))
        found = [grad(params, gpt_batch(seed, rows=16), seed=seed) for seed in range(16)]
        return torch.cat([x.flatten() for x in optree.tree_leaves(found)])

    loss, params, _, kernels = model(name, torch.float32)
    with Fused() as fused:
        found = gradients(torch.bfloat16)
    exact = gradients(torch.float32)
    assert (found - exact).abs().mean() < 1.2 * (gradients(torch.bfloat16) - exact).abs().mean()
    assert set(fused.kernels) == kernels


def test_fp8_has_the_same_bits():
    loss = cf.precision(lambda w, x: (x @ w[0] @ w[1]).square().sum(), compute=torch.float8_e4m3fn)
    args = [normal(4, 6).float(), normal(6, 3).float()], normal(5, 4).float()
    with Fused() as fused:
        found = cf.value_and_grad(loss)(*args)
    torch.testing.assert_close(found, cf.value_and_grad(loss)(*args), rtol=0, atol=0)
    assert fused.kernels == {"quantize_fp8": 6}


def test_a_division_of_the_users_own_is_still_checked():
    def update(grads, state, params):
        return inner.update([x / x.abs().sum() for x in grads], state, params)

    inner = cf.optim.apply_if_finite(cf.optim.lamb(0.1))
    with Fused():
        step = cf.train_step(lambda params, x: params[0] @ x, cf.optim.GradientTransformation(inner.init, update))
        assert train(step, [torch.ones(3)], [torch.zeros(3)])[1][0].tolist() == [1, 1, 1]


def _rate(step):
    return 0.1 / (1 + step)


OPTIMIZERS = {
    "lamb": (cf.optim.lamb(0.1, weight_decay=0.1), None),
    "lamb on schedules, scaled": (cf.optim.lamb(_rate, weight_decay=_rate), "dynamic"),
    "adamw, scaled": (cf.optim.adamw(0.1), "dynamic"),
}


@pytest.mark.parametrize("plan", ["pipeline", "zero"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(monkeypatch, name, plan):
    def loss(params, batch):
        return (cf.stage_boundary((batch @ params[0] + params[1]).tanh()) @ params[2]).square().mean()

    def work(mesh):
        placed = cf.pipeline(loss, microbatches=2) if plan == "pipeline" else cf.zero(loss, axis="pp")
        scaled = cf.precision(placed, compute=torch.float32, loss_scale=scale)
        return train(cf.train_step(scaled, optimizer, mesh=mesh), params, batches)[1]

    monkeypatch.setenv("COLOFUNC_PREFER", "adamw")
    (optimizer, scale), params = OPTIMIZERS[name], [x.float() for x in (normal(3, 4), normal(4), normal(4, 2))]
    batches = [normal(4, 3, seed=seed).float() * (math.inf if scale and seed == 1 else 1) for seed in range(3)]
    with Fused() as fused:
        found = simulate({"pp": 2}, work, alike=True)[0]
    torch.testing.assert_close(found, simulate({"pp": 2}, work, alike=True)[0])
    steps = [adamw.Settings(*node.args[1:]) for node in fused.graph.nodes if node.op is adamw.STEP]
    whole = plan == "pipeline" or "adamw" in name
    assert [(x.trusted, x.loss_scale is not None) for x in steps] == [("lamb" in name, bool(scale))] * 3 * whole
    assert fused.kernels["taints"] == (0 if not scale else 2 if plan == "pipeline" else 1)
