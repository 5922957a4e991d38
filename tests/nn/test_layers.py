import functools
import math

import optree
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close

import colofunc as cf
from colofunc import nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scrambled(params):
    """So that no gain is one and no bias zero."""
    return optree.tree_map(lambda x: torch.randn_like(x, dtype=torch.float64) * 0.5, params)


def affine(params, x):
    return x @ params["weight"].T + params.get("bias", 0)


@pytest.mark.parametrize("bias", [False, True])
def test_norms(bias):
    params, x = scrambled(nn.init_norm(5, bias=bias)), torch.randn(3, 5).double()
    for norm, centred in ((nn.rms_norm, x), (nn.layer_norm, x - x.mean(1, keepdim=True))):
        normal = centred / (centred.square().mean(1, keepdim=True) + 0.1).sqrt()
        assert_close(norm(params, x, eps=0.1), normal * params["weight"] + params.get("bias", 0))


def test_mlps():
    x, params = torch.randn(3, 4).double(), scrambled(nn.init_mlp(4, 7, bias=True))
    assert_close(nn.mlp(params, x), affine(params["down"], F.gelu(affine(params["up"], x))))
    params = scrambled(nn.init_mlp(4, 7, gated=True))
    hidden = affine(params["gate"], x).tanh() * affine(params["up"], x)
    assert_close(nn.mlp(params, x, activation=torch.tanh), affine(params["down"], hidden))


def test_rope_is_a_product_of_complex_numbers():
    x, positions = torch.randn(2, 3, 4).double(), torch.tensor([[0, 1, 2], [7, 3, 900]])
    speeds = torch.tensor([1 / 2, 100**-0.5 / 4], dtype=torch.float64)
    turned = torch.complex(x[..., :2], x[..., 2:]) * (1j * (positions[..., None] * speeds)).exp()
    rope = functools.partial(nn.rope, base=100.0, stretch=(2, 4))
    assert_close(rope(x, positions), torch.cat([turned.real, turned.imag], -1))
    assert_close(rope(x[0]), rope(x, positions)[0])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_equals_a_loop_over_heads(causal, masked):
    params, x = scrambled(nn.init_attention(5, 4, kv_heads=2, head_width=6, bias=True)), torch.randn(2, 3, 5).double()
    mask = torch.tensor([[1, 1, 1], [1, 0, 1]]) if masked else torch.ones(2, 3)
    hidden = (mask[:, None] == 0) | (torch.ones(3, 3).triu(1).bool() & causal)
    q, k, v = (affine(params[name], x).split(6, -1) for name in ("query", "key", "value"))
    scores = [nn.rope(q[head]) @ nn.rope(k[head // 2]).mT / math.sqrt(6) for head in range(4)]
    heads = [score.masked_fill(hidden, -math.inf).softmax(-1) @ v[head // 2] for head, score in enumerate(scores)]
    found = nn.attention(params, x, heads=4, causal=causal, mask=mask if masked else None, rotate=nn.rope)
    assert_close(found, affine(params["out"], torch.cat(heads, -1)))


@pytest.mark.parametrize("run", [lambda draw: draw(), lambda draw: cf.jit(draw)(seed=0)], ids=["eager", "keyed"])
def test_initialisers_have_their_distributions(run):
    assert run(lambda: nn.normal(200, 200, std=3.0)).std().item() == pytest.approx(3, rel=0.02)
    cut = run(lambda: nn.truncated_normal(200, 200, std=3.0))
    assert 5.9 < cut.abs().max() <= 6
    assert cut.std().item() == pytest.approx(3 * 0.8796, rel=0.02)  # the deviation of a normal cut at two of them


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.init_attention(10, 4), r"heads \(4\) must divide the width \(10\)"),
        (lambda: nn.init_attention(12, 4, kv_heads=3), r"kv_heads \(3\) must divide heads"),
        (lambda: nn.attention(nn.init_attention(4, 2), torch.ones(1, 2, 4), heads=3), r"heads \(3\) must divide"),
        (lambda: nn.attention(nn.init_attention(4, 2), torch.ones(2, 4), heads=2), r"but x is \[2, 4\]"),
        (lambda: nn.attention({}, torch.ones(1, 2, 4), heads=2, mask=torch.ones(2, 2)), r"the mask \[2, 2\]"),
        (lambda: nn.rope(torch.ones(2, 3)), "odd number"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(cf.Error, match=message):
        call()
