import pytest
import torch
import torch.nn.functional as F
from harness import (
    MEGATRON,
    assert_close,
    count_collectives,
    gpt_batch,
    gpt_loss,
    gpt_params,
    gradient_programs,
    on_mesh,
    stack,
    torch_value_and_grad,
)
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.compiler.ring import Block
from colofunc.core.program import registers
from colofunc.graph import plain_attention


def attention_case(length=8, keys=None, kv_heads=4, value_width=3, mask=None, causal=False, dropout=0.0):
    generator, keys = torch.Generator().manual_seed(0), keys or length
    shapes = {"q": (2, 4, length, 3), "k": (2, kv_heads, keys, 3), "v": (2, kv_heads, keys, value_width)}
    params = {name: torch.randn(shape, generator=generator, dtype=torch.float64) for name, shape in shapes.items()}
    padding = (torch.arange(keys) < torch.tensor([keys, 2])[:, None])[:, None, None]
    masks = {
        "padding": padding,
        "left padding": padding.flip(-1) & torch.ones(length, keys, dtype=torch.bool).tril(),  # some rows see no key
        "additive": torch.randn(1, 4, length, keys, generator=generator, dtype=torch.float64),
    }

    def loss(params, batch):
        out = F.scaled_dot_product_attention(
            *params.values(), masks.get(mask), dropout, is_causal=causal, enable_gqa=True
        )
        return out.sin().sum()

    return loss, params


CASES = {
    "full": {},
    "causal": {"causal": True},
    "causal, uneven": {"causal": True, "length": 7},
    "causal, fewer positions than ranks": {"causal": True, "length": 2},
    "grouped": {"causal": True, "kv_heads": 2},
    "one key head": {"kv_heads": 1},
    "cross": {"length": 5, "keys": 7},
    "wide values": {"causal": True, "value_width": 5},
    "padding": {"mask": "padding"},
    "left padding": {"mask": "left padding", "length": 7},
    "left padding, wide values": {"mask": "left padding", "value_width": 5},
    "additive": {"mask": "additive"},
}


@pytest.mark.parametrize(("attention", "ranks"), [("ring", 3), ("ulysses", 2), ("ulysses", 3)])
@pytest.mark.parametrize("name", CASES)
def test_attention_on_a_split_sequence_equals_torch(name, attention, ranks):
    loss, params = attention_case(**CASES[name])
    split = cf.shard(loss, params=P(None, None, "cp"), attention=attention)
    work = lambda mesh: cf.unshard(cf.value_and_grad(split, mesh=mesh)(params, {}))  # noqa: E731
    for found in simulate({"cp": ranks}, work, alike=True):
        assert_close(found, torch_value_and_grad(loss, params, {}))


@pytest.mark.parametrize("attention", ["ring", "ulysses"])
@pytest.mark.parametrize(
    ("run", "sizes", "others"),
    [
        (on_mesh, {"dp": 1, "cp": 2}, []),
        (simulate, {"dp": 2, "cp": 2, "tp": 2}, [cf.shard(params=MEGATRON), cf.zero()]),
        (simulate, {"pp": 2, "dp": 1, "cp": 2}, [cf.remat, cf.pipeline(microbatches=3), cf.zero(axis="cp")]),
    ],
)
def test_a_gpt_on_a_split_sequence(attention, run, sizes, others):
    params, batch = gpt_params(layers=2), gpt_batch()
    loss = stack(gpt_loss, cf.shard(batch=P("dp", "cp"), attention=attention), *others)
    for found in run(sizes, lambda mesh: cf.unshard(cf.value_and_grad(loss, mesh=mesh)(params, batch))):
        assert_close(found, torch_value_and_grad(gpt_loss, params, batch))


@pytest.mark.parametrize("name", ["causal, uneven", "grouped", "left padding"])
def test_dropout_draws_the_mask_of_the_written_out_form_on_any_mesh(name, monkeypatch):
    monkeypatch.setitem(plain_attention._BLOCK, True, 100)
    loss, params = attention_case(**CASES[name], dropout=0.3)
    written_out = cf.jit(torch.func.grad(loss))(params, {}, seed=5)
    assert not torch.allclose(written_out["v"], torch.func.grad(attention_case(**CASES[name])[0])(params, {})["v"])
    assert_close(cf.grad(loss)(params, {}, seed=5), written_out)

    def work(mesh, attention):
        split = cf.shard(loss, params=P("dp", None, "cp"), attention=attention)
        return cf.unshard(cf.grad(split, mesh=mesh)(params, {}, seed=5))

    for attention in ("ring", "ulysses"):
        assert_close(simulate({"dp": 2, "cp": 2}, work, attention, alike=True), [written_out] * 4)


def test_attention_with_dropout_has_a_second_derivative():
    loss, params = attention_case(causal=True, kv_heads=2, dropout=0.3)

    def penalty(params, batch):
        grads = torch.autograd.grad(loss(params, batch), list(params.values()), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    def written_out(params, batch):
        return sum(grad.square().sum() for grad in torch.func.grad(loss)(params, batch).values())

    assert_close(cf.grad(penalty)(params, {}, seed=1), cf.grad(written_out)(params, {}, seed=1))


def long_programs(attention):
    params, batch = gpt_params(layers=1, length=1024, device="meta"), gpt_batch(rows=2, length=1024)
    return gradient_programs({"cp": 4}, cf.shard(gpt_loss, batch=P(None, "cp"), attention=attention), params, batch)


def test_the_ring_holds_no_whole_sequence_and_shares_causal_work_evenly():
    work = []
    for program in long_programs("ring"):
        shapes = {register.shape for each in program.instructions for register in registers(each.results)}
        assert not [shape for shape in shapes if len(shape) > 2 and 1024 in shape]
        blocks = [x for each in program.instructions for arg in each.args if type(arg) is tuple for x in arg]
        work.append(sum(1 - block.causal / 2 for block in blocks if isinstance(block, Block)))
    assert work == [16] * 4  # of 8 x 8 / 2 chunks, forward and backward


def test_ulysses_takes_four_all_to_alls_each_way():
    counts = count_collectives(long_programs("ulysses")[0], least_bytes=20_000)
    assert counts["all_to_all"] == 8


def test_ulysses_refuses_a_single_head_and_names_the_ring():
    def loss(params, batch):
        return F.scaled_dot_product_attention(*[batch[:, None] @ params] * 3, is_causal=True).sum()

    loss = cf.shard(loss, batch=P(None, "cp"), attention="ulysses")
    with pytest.raises(cf.Error, match=r"parallel.py:\d+ has no heads left to split over 'cp'. Use 'ring'"):
        gradient_programs({"cp": 2}, loss, torch.ones(3, 3), torch.ones(2, 4, 3))


def test_an_unknown_attention_is_refused():
    with pytest.raises(cf.Error, match="'ring' or 'ulysses'"):
        cf.shard(gpt_loss, batch=P(None, "cp"), attention="flash")
