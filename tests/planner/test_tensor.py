"""The integer program finds the layouts that people write, and the compiler then does what it costed."""

import functools
import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import (
    MEGATRON,
    assert_close,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    mlp_batch,
    mlp_loss,
    mlp_params,
    normal,
    starts,
    torch_value_and_grad,
)
from simulator import simulate
from torch import nn

import colofunc as cf
from colofunc import P, parts
from colofunc.core import spec, tree
from colofunc.graph.cost import flops
from colofunc.models import gpt, llama
from colofunc.planner.forecast import Forecast
from colofunc.planner.tensor import Rates, tensor_layout, trace_loss
from colofunc.planner.tensor.globs import as_globs
from colofunc.planner.tensor.repeats import Repeats
from colofunc.planner.traffic import whole_bytes

ROWS, COLUMNS = P("tp"), P(None, "tp")
LLAMA = {f"*.{name}_proj.weight": ROWS for name in ("q", "k", "v", "gate", "up")}
LLAMA |= {"*.o_proj.weight": COLUMNS, "*.down_proj.weight": COLUMNS}
GPT2 = {
    "*.c_attn.weight": P(None, parts(3, "tp")),
    "*.c_attn.bias": P(parts(3, "tp")),
    "*.c_proj.weight": ROWS,
    "*.c_fc.weight": COLUMNS,
    "*.c_fc.bias": ROWS,
}
BERT = {f"*.{name}.*": ROWS for name in ("query", "key", "value", "intermediate.dense")}
BERT |= {"*.output.dense.weight": COLUMNS}
TINY = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL = TINY | {"intermediate_size": 36}
LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8}


def hugging_face(name, device="cpu", shape=(3, 5), **settings):
    kind = getattr(transformers, name)
    with torch.random.fork_rng(devices=[]), torch.device(device):
        torch.manual_seed(0)
        params, apply = cf.from_module(kind(kind.config_class(**settings)).double(), training=False)

    def loss(params, tokens):
        return F.cross_entropy(apply(params, input_ids=tokens).logits.flatten(0, 1), tokens.flatten())

    return loss, params, torch.randint(67, shape, generator=torch.Generator().manual_seed(0))


def module(*layers, shape):
    params, apply = cf.from_module(nn.Sequential(*layers).double())
    return lambda params, x: apply(params, x).square().mean(), params, normal(*shape)


def ours(model, **settings):
    config = model.Config(vocabulary=67, layers=1, width=16, **{"heads": 4} | settings)
    params = tree.tree_map(torch.Tensor.double, model.init(config))
    return functools.partial(model.loss, config=config), params, gpt_batch(vocab=67)


def searched(case, size):
    return tensor_layout(trace_loss(*case), "tp", size, Rates.of(cf.planner.cluster("h100"), size, torch.bfloat16))


def check_against_the_compiler(case, size, found, tolerance=None, exactly=True):
    """It emits the collectives that were costed, but for the loss's scalar, with no fallback and torch's gradients."""
    loss, params, batch = case
    sharded = cf.shard(loss, params=found.specs)
    plan = Forecast(cf.value_and_grad(sharded), (params, batch), mesh=cf.Mesh("cpu", tp=size)).first
    calls = [each.call for each in starts(plan.program)]
    passed = Counter((call.kind, whole_bytes(call, part)) for call in calls for part in call.parts if part.shape)
    assert passed == found.traffic if exactly else passed.total() == found.traffic.total()
    assert not plan.fallbacks

    def work(mesh):
        return cf.unshard(cf.value_and_grad(sharded, mesh=mesh)(params, batch))

    result, expected = simulate({"tp": size}, work, alike=True)[0], torch_value_and_grad(loss, params, batch)
    torch.testing.assert_close(result, expected, **tolerance) if tolerance else assert_close(result, expected)
    return plan.graph


FP32 = {"rtol": 1e-5, "atol": 1e-6}  # Hugging Face's Llama takes its norms in fp32, whatever the weights' dtype


@pytest.mark.parametrize(
    ("name", "settings", "size", "blocks", "tolerance"),
    [
        ("GPT2LMHeadModel", TINY, 2, GPT2, None),
        ("BertForMaskedLM", SMALL, 2, BERT, None),
        ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 2}, 2, LLAMA, FP32),
        ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 2}, 4, LLAMA, FP32),
    ],
)
def test_tiny_hugging_face_models_get_megatrons_layout(name, settings, size, blocks, tolerance):
    found = searched(case := hugging_face(name, **settings), size)
    assert {glob: found.specs[glob] for glob in found.specs if glob.startswith("*")} == blocks
    ends = sum(any(word in glob for word in ("wte", "embed")) * 2 + ("lm_head" in glob) for glob in found.specs)
    assert found.traffic["all_reduce", 3 * 5 * 16 * 8] == 4 * 2 + ends
    check_against_the_compiler(case, size, found, tolerance)


@pytest.mark.parametrize(
    ("name", "settings", "sizes", "expected", "vocabulary"),
    [
        ("BertForMaskedLM", {}, [4], BERT, ["bert.embeddings.word_embeddings.weight", "cls.predictions.bias"]),
        ("LlamaForCausalLM", LLAMA_70B, [8, 16], LLAMA, ["model.embed_tokens.weight", "lm_head.weight"]),
    ],
)
def test_real_sizes_get_it_too_with_the_vocabulary_split(name, settings, sizes, expected, vocabulary):
    """GPT-2 is the page's example."""
    loss, params, tokens = hugging_face(name, "meta", (4, 512), num_hidden_layers=2, **settings)
    traced = trace_loss(cf.precision(loss, compute=torch.bfloat16), tree.tree_map(torch.Tensor.float, params), tokens)
    for size, cluster in itertools.product(sizes, ("h100", "l4")):
        rates = Rates.of(cf.planner.cluster(cluster, hosts=2), size, torch.bfloat16)
        found = tensor_layout(traced, "tp", size, rates).specs
        if cluster == "l4":  # over slow links, a lookup's all-reduce may cost more than its table's update
            found.setdefault(vocabulary[0], ROWS)
        assert found == expected | dict.fromkeys(vocabulary, ROWS)


@pytest.mark.parametrize("model", [gpt, llama])
def test_our_models_get_the_layouts_that_they_come_with(model):
    config, tokens = model.Config(layers=2), torch.zeros(1, 1024, dtype=torch.int64)
    loss, build = functools.partial(model.loss, config=config), functools.partial(model.init, config)
    found = cf.planner.layouts(
        cf.precision(loss, compute=torch.bfloat16), build, {"tokens": tokens, "targets": tokens}, size=4
    )
    with torch.device("meta"):
        params = build()
    leaves, structure = tree.flatten(params)
    laid = functools.partial(spec.assign, "", paths=tree.paths(structure), leaves=leaves, sizes={"tp": 4})
    assert laid(found) == laid(model.layouts(config))


def stacked_loss(params, x):
    for up, down in zip(params["up"], params["down"]):
        x = x + (x @ up).tanh() @ down
    return x.square().mean()


def listed_loss(layers, x):
    for *weights, out in layers:
        q, k, v = ((x @ weight).unflatten(-1, (2, -1)).transpose(1, 2) for weight in weights)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ out
    return x.square().mean()


OTHERS = {
    "numbers for names": (
        lambda: (listed_loss, [[normal(4, 4, seed=4 * i + j) for j in range(4)] for i in range(2)], normal(2, 3, 4)),
        2,
        {"*/0": COLUMNS, "*/1": COLUMNS, "*/2": COLUMNS, "*/3": ROWS},
    ),
    "uneven": (lambda: (mlp_loss, mlp_params(), mlp_batch()), 2, {"up": COLUMNS, "bias": ROWS, "down": ROWS}),
    "einsum": (lambda: (gpt_loss, gpt_params(2), gpt_batch()), 2, MEGATRON),
    "square layers alternate": (
        lambda: module(*(nn.Linear(8, 8) for _ in range(12)), shape=(3, 8)),
        2,
        {"*[02468].*": ROWS, "*[13579].weight": COLUMNS},
    ),
    "stacked layers": (
        lambda: (stacked_loss, {"up": normal(4, 4, 8), "down": normal(4, 8, 4)}, normal(3, 4)),
        2,
        {"up": P(None, None, "tp"), "down": COLUMNS},
    ),
    "torch's encoder": (
        lambda: module(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), shape=(2, 3, 8)),
        2,
        {
            "*.in_proj_weight": P(parts(3, "tp")),
            "*.in_proj_bias": P(parts(3, "tp")),
            "*.out_proj.weight": COLUMNS,
            "*.linear1.*": ROWS,
            "*.linear2.weight": COLUMNS,
        },
    ),
    "convolutions": (
        lambda: module(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3, bias=False), shape=(2, 4, 6, 6)),
        2,
        {"0.*": ROWS, "2.weight": COLUMNS},
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_functions(name):
    make, size, expected = OTHERS[name]
    found = searched(case := make(), size)
    assert found.specs == expected
    check_against_the_compiler(case, size, found)


@pytest.mark.parametrize(
    ("settings", "size", "whole"),
    [
        ({"experts": 4}, 2, 0.1),  # the router
        ({"heads": 8, "kv_heads": 2}, 4, 0.1),
        ({"heads": 3, "head_width": 4}, 2, 0.2),  # attention
    ],
)
def test_awkward_models_have_most_of_their_work_split(settings, size, whole):
    found = searched(case := ours(llama, hidden=32, **settings), size)
    assert not any("router" in glob or "norm" in glob for glob in found.specs)
    nodes = check_against_the_compiler(case, size, found, exactly=False).nodes
    left = sum(flops(node) for node in nodes if not any(x.layout.splits() for x in node.inputs))
    assert left <= whole * sum(map(flops, nodes))


def test_more_layers_make_the_program_no_larger():
    few, many = (Repeats(trace_loss(gpt_loss, gpt_params(layers, device="meta"), gpt_batch())) for layers in (3, 6))
    assert len(few.distinct) == len(many.distinct) < len(few.sites) / 2


def test_with_nothing_to_split_there_are_no_specs():
    assert cf.planner.layouts(mlp_loss, mlp_params(), mlp_batch(), size=1) == {}
    assert cf.planner.layouts(lambda w, x: (w * x).sum(), torch.ones(4), torch.ones(4), size=2) == {}


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 10**9}, {"axis": 1}, {"cluster": "abacus"}])
def test_bad_options_are_refused(options):
    with pytest.raises(cf.Error, match=next(iter(options))):
        cf.planner.layouts(mlp_loss, mlp_params(), mlp_batch(), **{"size": 2} | options)


def test_a_stream_that_is_split_by_position_keeps_megatrons_layout():
    loss = functools.partial(gpt_loss, block=lambda layer, x: cf.constrain(gpt_block(layer, x), P(None, "tp")))
    found = cf.planner.layouts(loss, gpt_params(length=6), gpt_batch(length=6), size=2)
    assert {glob: found[glob] for glob in found if glob != "embed"} == MEGATRON


def test_marks_and_regions_on_other_axes_are_no_obstacle():
    def loss(params, x):
        x = cf.stage_boundary(cf.constrain(x @ params["up"], P("dp", "tp")).tanh()) @ params["down"]
        return cf.shard_map(lambda x: cf.pmean(x.square().mean(), "dp"), in_specs=P("dp"), out_specs=P())(x)

    case = loss, {"up": normal(4, 8), "down": normal(8, 4)}, normal(4, 4)
    assert searched(case, 2).specs == {"up": COLUMNS, "down": ROWS}


def test_globs_give_each_path_its_own_spec_whatever_its_name():
    specs = {"a[0]*": ROWS, "a0": P(), "layers/0/w": ROWS, "layers/1/w": P(), "layers/10/w": COLUMNS, "?/2/w": ROWS}
    specs |= {"": COLUMNS, "x[1]/3/weight": ROWS}
    globs = as_globs(specs)
    assert [globs.get(glob, P()) for glob in tree.first_matches("", globs, list(specs))] == list(specs.values())
