"""Programs run Triton's kernels in its interpreter, and pick them for a GPU that is not there."""

import contextlib
import functools
import os
import warnings
from collections import Counter
from unittest import mock

import colofunc_kernels
import pytest
import torch
import torch.nn.functional as F
import transformers
from colofunc_kernels import activations, choice
from harness import META, gpt_batch, normal, on_mesh, stack, torch_value_and_grad, train
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.api.call import Call
from colofunc.api.jit import gradient_job
from colofunc.graph import table
from colofunc.graph.ir import Primitive
from colofunc.models import gpt, llama

CUDA = torch.device("cuda")


def both(*names):
    return {f"{name}_{direction}" for name in names for direction in ("forward", "backward")}


@contextlib.contextmanager
def interpreted():
    """Gives the names of the kernels whose Triton form a program has run."""
    ran, chosen = set(), choice.Kernel.chosen

    def noted(kernel, *args, **options):
        if found := chosen(kernel, *args, **options):
            ran.add(kernel.__name__)
        return found

    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1", COLOFUNC_PREFER="attention,adamw"),
        mock.patch.object(choice.Kernel, "chosen", noted),
    ):
        yield ran


def test_a_gpt_trains_on_two_ranks_with_the_losses_of_the_torch_path():
    config = gpt.Config(vocabulary=11, length=5, layers=1, heads=2, width=8)

    def work(mesh):
        def losses():
            loss = cf.shard(functools.partial(gpt.loss, config=config), params=gpt.layouts(config))
            step = cf.train_step(loss, cf.optim.adamw(3e-2), mesh=mesh)
            return torch.stack(train(step, lambda: gpt.init(config), [gpt_batch(rows=3)] * 4)[0])

        with interpreted() as ran, warnings.catch_warnings():
            warnings.simplefilter("error", colofunc_kernels.FallbackWarning)
            with colofunc_kernels.set_enabled(False):
                expected, unwanted = losses(), set(ran)
            return losses(), expected, ran, unwanted

    for found, expected, ran, unwanted in on_mesh({"tp": 2}, work):
        torch.testing.assert_close(found, expected)
        assert found[-1] < found[0] - 0.1
        assert ran == both("layer_norm", "bias_gelu", "attention", "cross_entropy") | {"adamw_update"}
        assert not unwanted


def test_experts_dropout_and_a_chunked_loss_in_bfloat16(monkeypatch):
    config = llama.Config(vocabulary=11, layers=1, heads=2, kv_heads=1, width=8, hidden=6, experts=2)

    def loss(params, batch):
        return llama.loss(params | {"embed": F.dropout(params["embed"], 0.2)}, batch, config)

    def gradients(**options):
        found = cf.grad(cf.precision(cf.remat(loss), **options))(params, gpt_batch(rows=3), seed=0)
        return torch.cat([x.flatten() for x in cf.core.tree.leaves(found)])

    monkeypatch.setattr(table, "loss_chunks", lambda *_: 2)
    torch.manual_seed(0)
    params = llama.init(config)
    exact, narrow = gradients(compute=torch.float32), gradients(compute=torch.bfloat16)
    with interpreted() as ran:
        found = gradients(compute=torch.bfloat16)
    assert (found - exact).norm() < 1.5 * (narrow - exact).norm()
    expected = both("rms_norm", "rope", "swiglu", "dispatch", "combine", "attention", "cross_entropy")
    assert ran == expected | {"bias_dropout_add_forward"}


def test_a_hidden_row_of_a_softmax_stays_nan():
    def weights(x, mask):
        return (x @ x.T + mask).softmax(-1)

    args = normal(3, 4).float(), torch.full((3, 3), -torch.inf).triu()
    with interpreted() as ran:
        torch.testing.assert_close(cf.jit(weights)(*args), weights(*args), equal_nan=True)
    assert ran == {"masked_softmax_forward"}


def test_ring_attention_uses_ours():
    def loss(params, batch):
        return F.scaled_dot_product_attention(*(batch * x for x in params), is_causal=True).square().sum()

    def work(mesh):
        return cf.unshard(cf.value_and_grad(cf.shard(loss, batch=P(None, None, "cp")), mesh=mesh)(*args))

    args = list(normal(3, 8).float()), normal(1, 1, 8, 8).float()
    with interpreted() as ran:
        found = simulate({"cp": 2}, work, alike=True)[0]
    torch.testing.assert_close(found, torch_value_and_grad(loss, *args), rtol=1e-4, atol=1e-4)
    assert ran == both("attention")


def test_a_rank_whose_kernel_fails_its_check_stays_in_step():
    def loss(params, batch):
        return (F.silu(batch @ params[0]) * (batch @ params[1])).square().mean()

    def work(mesh):
        with interpreted() as ran, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            if cf.rank():
                activations.swiglu_forward.triton = torch.mul
            found = cf.unshard(cf.value_and_grad(stack(loss, cf.zero()), mesh=mesh)(*args))
        return found, ran, [each.category for each in said].count(colofunc_kernels.FallbackWarning)

    args = list(normal(2, 4, 6).float()), normal(4, 4).float()
    found, ran, warned = zip(*on_mesh({"dp": 2}, work))
    torch.testing.assert_close(found, (torch_value_and_grad(loss, *args),) * 2)
    assert (ran, warned) == ((both("swiglu"), {"swiglu_backward"}), (0, 1))


def for_a_gpu(loss, params, batch):
    """How often each of our ops occurs in the graph, and how many of torch's pass over whole activations."""
    job = gradient_job(loss, (), False, True, Call((params, batch)), True, cf.Mesh(META))
    nodes = job.build({}, 0, CUDA).graph.nodes
    fused = [
        node for node in nodes if isinstance(node.op, Primitive) and node.op.name.startswith((*table.TABLE, "linear"))
    ]
    return Counter(node.op.name for node in fused), {
        str(node.op).split(".")[1] for node in nodes if "aten" in str(node.op)
    }


def counts(**forward):
    return {f"{name}{suffix}": count for name, count in forward.items() for suffix in ("", "_backward")}


def hugging_face(config):
    with torch.device("meta"):
        params, apply = cf.from_module(transformers.AutoModelForCausalLM.from_config(config), training=True)
    loss = cf.precision(lambda params, tokens: apply(params, tokens, labels=tokens).loss, compute=torch.bfloat16)
    return loss, params, torch.zeros(8, 1024, dtype=torch.int64)


def test_what_gpt2_gets_on_a_gpu():
    ours, others = for_a_gpu(*hugging_face(transformers.GPT2Config(n_layer=2)))
    dropouts = {"bias_dropout_add": 6, "bias_dropout_add_backward": 4}  # one gradient has no bias to sum
    assert ours == counts(layer_norm=5, bias_gelu=2, attention=2) | dropouts | {"linear_loss": 1}
    assert not others & {"tanh", "pow", "_log_softmax", "native_layer_norm", "native_dropout_backward"}


def test_what_llama_gets_on_a_gpu_and_with_the_switch_off():
    model = hugging_face(transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8))
    ours, others = for_a_gpu(*model)
    assert ours == counts(rms_norm=5, rope=4, swiglu=2, attention=2) | {"linear_loss": 1}
    assert not others & {"silu", "pow", "rsqrt", "neg", "_log_softmax"}
    with colofunc_kernels.set_enabled(False):
        assert for_a_gpu(*model)[0] == counts(attention=2) | {"linear_loss": 1}


def test_the_op_that_rms_norm_traces_to_on_a_gpu():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            y, rstd = torch.ops.aten._fused_rms_norm(x, [8], weight, 1e-5)
            ctx.save_for_backward(x, rstd, weight)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, rstd, weight = ctx.saved_tensors
            return torch.ops.aten._fused_rms_norm_backward(grad, x, [8], rstd, weight, [True, True])

    params = [torch.empty(shape, device=META) for shape in ((3, 8), (8,))]
    ours, _ = for_a_gpu(lambda params, batch: Norm.apply(params[0] + batch, params[1]).sin().sum(), params, params[0])
    assert ours == counts(rms_norm=1)


def test_vendors_kernels_stay_the_default(monkeypatch):
    def picked():
        return {name for name in table.TABLE if table.ours(name, CUDA, torch.bfloat16, (2, 4, 8, 64))}

    assert table.TABLE.keys() - picked() == {"attention", "adamw"}
    assert not any(table.ours(name, torch.device("cpu"), torch.float32, (8, 8)) for name in table.TABLE)
    assert not table.ours("rms_norm", CUDA, torch.float64, (8, 8))
    monkeypatch.setenv("COLOFUNC_PREFER", "adamw")
    assert table.TABLE.keys() - picked() == {"attention"}
    monkeypatch.setenv("COLOFUNC_PREFER", "adam")
    with pytest.raises(cf.Error, match="names 'adam', which is no kernel"):
        picked()
