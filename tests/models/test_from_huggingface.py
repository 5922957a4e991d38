import subprocess
import sys

import optree
import pytest
import torch
import transformers

import colofunc as cf
from colofunc.models import from_huggingface, gpt, llama

GPT = {"n_layer": 2, "n_head": 2, "n_embd": 8, "n_positions": 9}
LLAMA = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 12,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def built(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=13, bos_token_id=0, eos_token_id=0, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("ours", "kind", "settings"),
    [
        (gpt, "gpt2", GPT),
        (gpt, "gpt2", GPT | {"activation_function": "gelu", "n_inner": 5, "layer_norm_epsilon": 0.1}),
        (llama, "llama", LLAMA),
        (llama, "llama", LLAMA | {"tie_word_embeddings": True, "head_dim": 6, "rms_norm_eps": 0.1}),
        (llama, "llama", LLAMA | {"rope_parameters": LLAMA_3}),
        (llama, "llama", LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
        (llama, "mixtral", LLAMA | {"num_local_experts": 4}),
    ],
)
def test_the_logits_are_the_same(ours, kind, settings):
    model, tokens = built(kind, **settings), torch.randint(13, (3, 7))
    (config, params), expected = from_huggingface(model), model(tokens).logits
    for weight in model.parameters():
        weight.data.zero_()  # the params are a copy
    torch.testing.assert_close(ours.apply(params, tokens, config), expected)
    assert optree.tree_map(torch.Tensor.size, params) == optree.tree_map(torch.Tensor.size, ours.init(config))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gpt2", GPT | {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("llama", LLAMA | {"hidden_act": "relu", "mlp_bias": True}, "hidden_act='relu'\n  mlp_bias=True"),
        ("llama", LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("mixtral", LLAMA | {"sliding_window": 4}, "sliding_window=4"),
        ("mixtral", LLAMA | {"num_experts_per_tok": 1}, "num_experts_per_tok=1"),
        ("mistral", LLAMA, "not a MistralForCausalLM"),
    ],
)
def test_what_would_change_the_logits_is_refused(kind, settings, message):
    with pytest.raises(cf.Error, match=message):
        from_huggingface(built(kind, **settings))


def test_importing_colofunc_does_not_import_transformers():
    check = "import sys, colofunc.cli, colofunc.models; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
