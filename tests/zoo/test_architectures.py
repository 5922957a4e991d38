"""Other people's models, unmodified, against their own eager gradients."""

import functools

import pytest
import torch
import transformers as hf
from harness import META, count_collectives, gradient_programs, peak_bytes, stack, step_programs
from simulator import simulate
from zoo import architectures
from zoo.architectures import ARCHITECTURES

import colofunc as cf
from colofunc import P
from colofunc.api.call import Call
from colofunc.api.function import opened
from colofunc.api.jit import gradient_job
from colofunc.partition.route import move_of

CORE = ["gpt2", "llama", "opt", "bert", "roberta", "deberta", "t5", "vit", "resnet", "transformer", "lora"]
CHECKPOINTED = [name for name in CORE if name not in ("resnet", "transformer")]  # which have no such switch


def functional(name, dropout=0.0, checkpointing=False):
    module, batch = architectures.ARCHITECTURES[name].make(dropout)
    if checkpointing:
        module.gradient_checkpointing_enable()
    params, apply = cf.from_module(module)
    return lambda params, batch: apply(params, **batch)["loss"], params, batch


@functools.cache
def eager(name, chunks=1):
    module, batch = ARCHITECTURES[name].make()
    loss = sum(module(**{key: x.chunk(chunks)[index] for key, x in batch.items()})["loss"] for index in range(chunks))
    (loss / chunks).backward()
    grads = {key: x.grad for key, x in module.named_parameters() if x.grad is not None}
    zeros = {key: torch.zeros_like(x) for key, x in cf.from_module(module)[0].items()}
    return loss.detach() / chunks, zeros | grads


def run(name, sizes, *transforms, **options):
    def work(mesh):
        loss, params, batch = functional(name, **options)
        value, grads = cf.value_and_grad(stack(loss, *transforms), mesh=mesh)(params, batch, seed=0)
        return value, dict(cf.unshard(grads))

    return simulate(sizes, work, alike=True)[-1]


def built(loss, *args, **sizes):
    job = gradient_job(*opened("built()", loss), False, True, Call(args), True, cf.Mesh("cpu", **sizes))
    return job.build(sizes, 0, META)


def assert_same(name, found, expected):
    """Many models compute their loss in fp32 whatever their weights are, and T5 its norms."""
    narrow = expected[0].dtype == torch.float32 or name == "t5"
    torch.testing.assert_close(found, expected, rtol=1e-5 if narrow else 1e-8, atol=1e-6 if narrow else 1e-9)


def tensor_parallel(name):
    return cf.shard(params=ARCHITECTURES[name].layout)


@pytest.mark.filterwarnings("error:colofunc has no partitioning rule")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_under_zero_and_tensor_parallelism(name):
    found = run(name, {"dp": 2, "tp": 2}, cf.zero(), tensor_parallel(name), checkpointing=name in CHECKPOINTED)
    assert_same(name, found, eager(name))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_data_parallelism_gathers_nothing(name):
    loss, params, batch = functional(name, dropout=0.1)
    found = built(cf.shard(loss, batch=P("dp")), params, batch, dp=3)
    assert not found.fallbacks
    assert {move_of(node) for node in found.graph.nodes} <= {None, "slice", "spread", "all_reduce"}


@pytest.mark.parametrize("name", [*CORE, "mixtral", "swin"])
def test_gradients_under_accumulate(name):
    coupled = name in ("resnet", "mixtral")  # by batch norm, and by the loss that balances experts
    found = run(name, {"dp": 1}, cf.accumulate(microbatches=2, per_microbatch=coupled))
    assert_same(name, found, eager(name, 2) if coupled else eager(name))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_gradients_under_a_pipeline_with_no_marks(name):
    assert_same(name, run(name, {"pp": 2}, cf.pipeline(microbatches=2)), eager(name))


@pytest.mark.parametrize("name", [name for name in CORE if name != "resnet"])
def test_dropout_is_the_same_on_a_mesh_and_when_recomputed(name):
    alone = run(name, {"dp": 1}, dropout=0.2)
    assert not torch.allclose(alone[0], eager(name)[0])
    sizes, transform = ({"dp": 3}, cf.zero()) if CORE.index(name) % 2 else ({"tp": 2}, tensor_parallel(name))
    assert_same(name, run(name, sizes, transform, dropout=0.2, checkpointing=name in CHECKPOINTED), alone)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_a_block_takes_four_all_reduces(name):
    loss, params, batch = functional(name, dropout=0.1)
    (program,) = gradient_programs({"tp": 2}, tensor_parallel(name)(loss), params, batch, ranks=[0])
    assert count_collectives(program) == {"all_reduce": 4 * 2}


def test_batch_norm_statistics_are_carried():
    def work(mesh):
        loss, params, batch = functional("resnet")
        step = cf.train_step(cf.zero(loss), cf.optim.sgd(0.1), mesh=mesh)
        return dict(cf.unshard(step(step.init(params, batch), batch)[0].params))

    module, batch = ARCHITECTURES["resnet"].make()
    module(**batch).loss.backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(simulate({"dp": 3}, work, alike=True)[0], dict(module.state_dict()))


def on_meta(kind, config, rows, length):
    with torch.device("meta"):
        module, tokens = kind(config), torch.zeros(rows, length, dtype=torch.int64)
    return module, {"input_ids": tokens, "labels": tokens}


def test_gradient_checkpointing_saves_memory():
    config = hf.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=128, num_hidden_layers=3, num_attention_heads=4
    )
    module, batch = on_meta(hf.LlamaForCausalLM, config, 8, 512)

    def peak():
        params, apply = cf.from_module(module)
        return peak_bytes(gradient_programs({}, lambda p, b: apply(p, **b).loss, params, batch)[0])

    plain = peak()
    module.gradient_checkpointing_enable()
    assert peak() < 0.6 * plain


@pytest.mark.parametrize("mixed", [False, True])
def test_experts_copy_no_matrix_for_a_token(mixed):
    config = hf.MixtralConfig(vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    module, batch = on_meta(hf.MixtralForCausalLM, config, 4, 256)
    params, apply = cf.from_module(module)
    loss = torch.autocast("cpu", enabled=mixed)(lambda p, b: apply(p, **b).loss)
    largest = max(value.numel for node in built(loss, params, batch).graph.nodes for value in node.outputs)
    assert largest < 4 * 256 * (128 * 256) / 8


def test_a_large_model_is_planned_without_weights():
    module, batch = on_meta(hf.LlamaForCausalLM, hf.LlamaConfig(num_hidden_layers=2), 512, 2048)
    params, apply = cf.from_module(module)
    loss = stack(lambda p, b: apply(p, **b).loss, cf.zero(), tensor_parallel("llama"))
    (program,) = step_programs(
        {"dp": 128, "tp": 4}, cf.train_step(loss, cf.optim.adamw(1e-3)), params, batch, ranks=[0]
    )
    assert count_collectives(program, least_bytes=4 * 2048 * 4096 * 4)["all_reduce"] == 4 * 2


def test_a_model_made_on_the_meta_device_runs_on_loaded_weights():
    loss, params, batch = functional("llama")
    with torch.device("meta"):
        hollow = ARCHITECTURES["llama"].build(0.0).double()
    apply = cf.from_module(hollow)[1]
    torch.testing.assert_close(cf.jit(lambda p, b: apply(p, **b).loss)(params, batch), loss(params, batch))
