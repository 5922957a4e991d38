"""From and to Hugging Face's folders. transformers is the oracle on both sides."""

import json
import os

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from harness import on_mesh, torch_train
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.checkpoint import export, exporting, load, save
from colofunc.core.lazy import Lazy
from colofunc.models import gpt, llama, to_huggingface

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "vocab_size": 13}
WIDE = SIZES | {"intermediate_size": 12}
DECODER = WIDE | {"num_key_value_heads": 2}
MODELS = {
    "GPT2LMHeadModel": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 11},
    "BertForMaskedLM": WIDE,
    "ViTForImageClassification": WIDE | {"image_size": 4, "patch_size": 2},
}
TOKENS = torch.arange(10).view(2, 5)


def built(name):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name])).eval()
    for weight in model.parameters():
        weight.data.normal_()
    return model


def on_meta(kind, config):
    with torch.device("meta"):
        return cf.from_module(kind(config), training=False)


def reopened(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_equal(found, expected):
    torch.testing.assert_close(cf.unshard(found), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_sharded_folder_loads_by_slices_and_is_exported_again(tmp_path, monkeypatch, name):
    model, theirs, ours = built(name), tmp_path / "theirs", tmp_path / "ours"
    model.save_pretrained(theirs, max_shard_size=1000)
    kind, config, expected = type(model), model.config, cf.from_module(model)[0]
    assert_equal(load(theirs), expected)
    lazy = load(theirs, like=on_meta(kind, config)[0], lazy=True)
    assert set(map(type, lazy.values())) == {Lazy}
    monkeypatch.setattr(exporting, "SHARD_BYTES", 1000)

    def work(mesh):
        export(ours, cf.place(lazy, lambda _, x: P(*[None] * (x.dim() - 1), "tp"), mesh=mesh), theirs)

    simulate({"tp": 3}, work, alike=True)
    assert len(list(ours.glob("*.safetensors"))) > 1
    assert_equal(cf.from_module(reopened(kind, ours))[0], expected)


def test_a_body_and_a_head_load_each_others_weights(tmp_path):
    model = built("GPT2LMHeadModel")
    model.save_pretrained(tmp_path / "head")
    model.transformer.save_pretrained(tmp_path / "body")
    head, body = cf.from_module(model)[0], cf.from_module(model.transformer)[0]
    assert_equal(load(tmp_path / "body", like=head), head)
    assert_equal(load(tmp_path / "head", like=body), body)
    assert_equal(load(tmp_path / "body" / "model.safetensors", like=head), head)
    assert_equal(load(tmp_path / "head", like=model.state_dict()), model.state_dict())
    halves = {name: x.bfloat16() for name, x in head.items()}
    assert_equal(load(tmp_path / "head", like=halves), halves)


def test_a_new_head_is_opt_in_and_export_names_it(tmp_path):
    built("BertForMaskedLM").save_pretrained(tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
    like = cf.from_module(transformers.BertForSequenceClassification(config))[0]
    with pytest.raises(cf.Error, match=r"(?s)classifier.weight.*cls.predictions.bias"):
        load(tmp_path / "base", like=like)
    export(tmp_path / "tuned", params := load(tmp_path / "base", like=like, partial=True), config, dtype=torch.bfloat16)
    model = reopened(transformers.AutoModelForSequenceClassification, tmp_path / "tuned")
    assert model.config.architectures == ["BertForSequenceClassification"]
    assert_equal(cf.from_module(model)[0], {name: x.bfloat16() for name, x in params.items()})


def test_a_tied_weight_may_be_stored_under_either_name_but_not_with_two_values(tmp_path):
    (model := built("GPT2LMHeadModel")).save_pretrained(tmp_path)
    params, file = cf.from_module(model)[0], tmp_path / "model.safetensors"
    rest = {name: x for name, x in params.items() if "wte" not in name}
    table = params["transformer.wte.weight"]
    for stored in (rest, params):
        safetensors.torch.save_file(stored | {"lm_head.weight": table.clone()}, file)
        assert_equal(load(tmp_path, like=params), params)
    safetensors.torch.save_file(params | {"lm_head.weight": table + 1}, file)
    with pytest.raises(cf.Error, match=r"lm_head.weight"), pytest.warns(match="two different weights"):
        load(tmp_path, like=params)


def test_a_bad_folder_is_refused(tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.torch.save_file({"x": torch.ones(3)}, file := folder / "part.safetensors")
    index = folder / "model.safetensors.index.json"
    for name, message in [("../part.safetensors", "not in its folder"), ("gone.safetensors", "gone.* is missing")]:
        index.write_text(json.dumps({"weight_map": {"x": name}}))
        with pytest.raises(cf.Error, match=message):
            load(folder)
    index.write_text(json.dumps({"weight_map": {"x": file.name}}), encoding="utf-8-sig")
    lazy = load(folder, lazy=True)
    os.truncate(file, file.stat().st_size - 1)
    for read, message in [(lazy["x"].sum, "has changed"), (lambda: load(folder), r"part.safetensors is damaged")]:
        with pytest.raises(cf.Error, match=message):
            read()


def test_a_name_that_is_neither_folder_nor_model_says_both(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("not found")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(cf.Error, match=r"no folder runs/last.*hub.*not found"):
        load("runs/last")


def test_export_refuses_another_models_config_and_a_folder_with_a_model(tmp_path):
    model = built("LlamaForCausalLM")
    params, config = cf.from_module(model)[0], model.config.to_dict()
    with pytest.raises(cf.Error, match=r"model.layers.1.\S+  is missing"):
        export(tmp_path, params, config | {"num_hidden_layers": 2})
    assert not os.listdir(tmp_path)
    export(tmp_path, params, config)
    with pytest.raises(cf.Error, match="already has a model"):
        export(tmp_path, params, config)


SMALL = {"vocabulary": 13, "layers": 2, "heads": 2, "width": 8}


@pytest.mark.parametrize(
    ("model", "config"),
    [
        (gpt, gpt.Config(**SMALL, length=6)),
        (gpt, gpt.Config(**SMALL, length=6, bias=False, tanh_gelu=False, hidden=5, eps=0.1)),
        (llama, llama.Config(**SMALL, hidden=12, kv_heads=1, head_width=6, rope_base=50.0)),
        (llama, llama.Config(**SMALL, hidden=12, tied=True, rope_stretch=(1.5, 8.0))),
        (llama, llama.Config(**SMALL, hidden=12, experts=3, capacity_factor=None)),
    ],
)
def test_our_models_give_the_same_logits_in_transformers(tmp_path, model, config):
    params = cf.core.tree.map_tensors(lambda x: x + 0.3 * torch.randn_like(x), model.init(config))
    save(tmp_path / "ours", params)
    theirs, weights = to_huggingface(config, load(tmp_path / "ours", lazy=True))
    assert all(isinstance(x, Lazy) or x.dim() == 1 for x in weights.values())
    export(tmp_path / "theirs", weights, theirs)
    found = reopened(transformers.AutoModelForCausalLM, tmp_path / "theirs")(TOKENS).logits
    torch.testing.assert_close(found, model.apply(params, TOKENS, config))


@pytest.mark.timeout(900)  # the first run downloads the model
def test_distilgpt2_is_loaded_lazily_trained_on_two_ranks_and_exported(tmp_path):
    name, kind = "distilbert/distilgpt2", transformers.GPT2LMHeadModel
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    text = "Checkpoints saved on one mesh load on any other."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    layouts = {"*.wte.weight": P("tp"), "*.c_attn.weight": P(None, cf.parts(3, "tp")), "*.c_proj.weight": P("tp")}

    def work(mesh):
        def loss(params, tokens):
            return apply(params, tokens, labels=tokens).loss

        like, apply = on_meta(kind, config)
        params = load(name, like=like, lazy=True)
        assert set(map(type, params.values())) == {Lazy}
        step = cf.train_step(cf.shard(loss, params=layouts), cf.optim.sgd(1e-3), mesh=mesh)
        state = step.init(params, tokens)
        for _ in range(2):
            state, _ = step(state, tokens)
        export(tmp_path, state.params, name)
        return cf.unshard(cf.jit(lambda params: apply(params, tokens).logits)(state.params))

    def exact_loss(params, tokens):
        """transformers takes its own loss in float32, whose rounding would move the trained logits by 2e-3."""
        return torch.nn.functional.cross_entropy(apply(params, tokens).logits[0, :-1], tokens[0, 1:])

    logits = on_mesh({"tp": 2}, work)[0]
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt").input_ids
    found = reopened(transformers.AutoModelForCausalLM, tmp_path)(tokens).logits
    params, apply = cf.from_module(kind.from_pretrained(name).double())
    trained = torch_train(exact_loss, params, [tokens] * 2, lambda leaves: torch.optim.SGD(leaves, 1e-3))[1]
    for expected in (logits, apply(trained, tokens).logits.float()):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-3)  # logits are near -100
    assert (found - apply(params, tokens).logits).abs().max() > 1
