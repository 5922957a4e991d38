import dataclasses
import functools

import optree
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, count_collectives, gradient_programs, on_mesh, peak_bytes, torch_value_and_grad

import colofunc as cf
from colofunc import P
from colofunc.models import bert, gpt, llama, vit

SIZES = {"layers": 2, "heads": 4, "width": 16}
LLAMA = llama.Config(vocabulary=11, kv_heads=2, hidden=10, rope_stretch=(1.0, 2.0), **SIZES)
MODELS = {
    "gpt": (gpt, gpt.Config(vocabulary=11, length=6, **SIZES)),
    "llama": (llama, LLAMA),
    "experts": (llama, dataclasses.replace(LLAMA, tied=True, experts=4, expert_axis="dp")),
    "bert": (bert, bert.Config(vocabulary=11, length=6, **SIZES)),
    "vit": (vit, vit.Config(size=4, patch=2, classes=3, **SIZES)),
}


def example(model, config):
    """Params in which no gain is one and no bias zero, and a batch with padding."""
    torch.manual_seed(0)
    params = optree.tree_map(lambda x: x.double() + 0.2 * torch.randn_like(x), model.init(config))
    if model is vit:
        return params, {"images": torch.randn(8, 3, 4, 4).double(), "targets": torch.randint(3, (8,))}
    (tokens, targets), mask = torch.randint(11, (2, 8, 5)), torch.arange(5) < torch.randint(1, 6, (8, 1))
    batch = {"tokens": tokens, "targets": targets.masked_fill(~mask, -100)}
    return params, batch | ({"mask": mask, "segments": tokens % 2} if model is bert else {})


def test_gradients_on_a_mesh_equal_torchs():
    models = {name: (model, dataclasses.replace(config, layers=1)) for name, (model, config) in MODELS.items()}

    def work(mesh):
        found = {}
        for name, (model, config) in models.items():
            loss = cf.zero(cf.shard(model.loss, params=model.layouts(config)), stage=3)
            found[name] = cf.unshard(cf.value_and_grad(loss, mesh=mesh)(*example(model, config), config))
        return found

    expected = {name: torch_value_and_grad(m.loss, *example(m, config), config) for name, (m, config) in models.items()}
    assert_close(on_mesh({"dp": 2, "tp": 2}, work)[0], expected)


@pytest.mark.parametrize("name", ["gpt", "llama", "bert", "vit"])
def test_a_block_takes_four_all_reduces_and_no_gather(name):
    counts, (model, config) = [], MODELS[name]
    for layers in (1, 2):
        config = dataclasses.replace(config, layers=layers)
        loss = cf.shard(model.loss, params=model.layouts(config))
        (program,) = gradient_programs({"tp": 2}, loss, *example(model, config), config, ranks=[0])
        counts.append(count_collectives(program))
    assert counts[1] - counts[0] == {"all_reduce": 4} and set(counts[1]) == {"all_reduce"}


@pytest.mark.parametrize("name", ["gpt", "experts", "bert", "vit"])
def test_remat_lowers_the_peak(name):
    (model, config), peaks = MODELS[name], []
    for remat in (False, True):
        config = dataclasses.replace(config, layers=3, remat=remat)
        params, batch = example(model, config)
        batch = optree.tree_map(lambda x: torch.cat([x] * 16), batch)
        loss = cf.shard(model.loss, batch=P("dp"))
        peaks.append(peak_bytes(gradient_programs({"dp": 1}, loss, params, batch, config)[0]))
    assert peaks[1] < 0.7 * peaks[0]


def torch_layer(layer, config, norm_first):
    """torch's own block, with our weights."""
    module = torch.nn.TransformerEncoderLayer(
        config.width, config.heads, 4 * config.width, 0.0, "gelu", config.eps, True, norm_first, dtype=torch.float64
    )
    own = {"norm1": layer["attention_norm"], "norm2": layer["mlp_norm"]}
    own |= {"self_attn.out_proj": layer["attention"]["out"], "linear1": layer["mlp"]["up"]}
    own |= {"linear2": layer["mlp"]["down"]}
    weights = {f"{name}.{kind}": x for name, part in own.items() for kind, x in part.items()}
    for kind in ("weight", "bias"):
        parts = [layer["attention"][name][kind] for name in ("query", "key", "value")]
        weights[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
    module.load_state_dict(weights)
    return module


def test_bert_equals_torchs_encoder():
    params, batch = example(*MODELS["bert"])
    config, tokens, head = MODELS["bert"][1], batch["tokens"], params["head"]
    norm = functools.partial(F.layer_norm, normalized_shape=(16,), eps=config.eps)
    x = params["embed"][tokens] + params["positions"][:5] + params["segments"][batch["segments"]]
    x = norm(x, **params["embed_norm"])
    for layer in params["layers"]:
        x = torch_layer(layer, config, norm_first=False)(x, src_key_padding_mask=~batch["mask"])
    logits = norm(F.gelu(F.linear(x, **head["dense"])), **head["norm"]) @ params["embed"].T + head["bias"]
    assert_close(bert.apply(params, tokens, config, mask=batch["mask"], segments=batch["segments"]), logits)
    assert_close(bert.loss(params, batch, config), F.cross_entropy(logits.mT, batch["targets"]))
    assert_close(bert.encode(params, tokens, config), bert.encode(params, tokens, config, segments=0 * tokens))


def test_vit_equals_a_convolution_and_torchs_encoder():
    (params, batch), config = example(*MODELS["vit"]), MODELS["vit"][1]
    x = F.conv2d(batch["images"], params["embed"]["weight"].view(16, 3, 2, 2), params["embed"]["bias"], stride=2)
    x = torch.cat([params["class_token"].repeat(8, 1, 1), x.flatten(2).mT], 1) + params["positions"]
    for layer in params["layers"]:
        x = torch_layer(layer, config, norm_first=True)(x)
    logits = F.linear(F.layer_norm(x, (16,), **params["norm"], eps=config.eps), **params["head"])[:, 0]
    assert_close(vit.apply(params, batch["images"], config), logits)


@pytest.mark.parametrize("name", ["gpt", "bert", "vit"])
def test_dropout_acts_in_training_only(name):
    model, config = MODELS[name]
    loss, dropping = functools.partial(model.loss, *example(model, config)), dataclasses.replace(config, dropout=0.5)
    assert loss(dropping, training=False) == loss(config) != loss(dropping)


def test_the_routers_losses_count_in_training_only():
    config = dataclasses.replace(MODELS["experts"][1], balance_weight=2.0, z_weight=3.0)
    params, batch = example(llama, config)
    for layer in params["layers"]:
        layer["mlp"]["router"]["weight"].zero_()  # even odds: a balance loss of 1, and a log-sum-exp of log 4
    entropy = F.cross_entropy(llama.apply(params, batch["tokens"], config).mT, batch["targets"])
    assert_close(llama.loss(params, batch, config, training=False), entropy)
    assert_close(llama.loss(params, batch, config), entropy + 2 + 3 * entropy.new_tensor(4).log() ** 2)


def test_the_default_configs_have_the_published_sizes():
    with torch.device("meta"):
        sizes = [sum(x.numel() for x in optree.tree_leaves(m.init(m.Config()))) for m in (gpt, llama, bert, vit)]
    assert sizes == [124_439_808, 6_738_415_616, 109_514_298, 86_567_656]


def test_gpt_shrinks_the_weights_that_write_to_the_stream():
    torch.manual_seed(0)
    layer = gpt.init(gpt.Config(vocabulary=2, length=2, layers=8, heads=2, width=64))["layers"][0]
    found = {name: part["weight"].std().item() for name, part in (layer["attention"] | layer["mlp"]).items()}
    wanted = {name: 0.005 if name in ("out", "down") else 0.02 for name in found}
    assert found == pytest.approx(wanted, rel=0.05)


def test_inputs_that_do_not_fit_the_config_are_named():
    for name, inputs in (("gpt", torch.zeros(1, 7)), ("bert", torch.zeros(1, 7)), ("vit", torch.zeros(1, 3, 6, 6))):
        model, config = MODELS[name]
        with pytest.raises(cf.Error, match="the config's"):
            model.apply(model.init(config), inputs, config)
    with pytest.raises(cf.Error, match="must divide size"):
        vit.Config(size=30)
