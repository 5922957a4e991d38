"""Policies, budgets and offload. The programs that are weighed are large, and run on the meta device."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from harness import (
    MEGATRON,
    assert_close,
    count_collectives,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    live_bytes,
    stack,
    torch_value_and_grad,
)
from simulator import simulate

import colofunc as cf


def written_block(layer, x):
    """With its attention written out, dropout, and a name."""
    q, k, v = torch.einsum("bsd,dchw->cbhsw", F.layer_norm(x, x.shape[-1:], layer["gains"][0]), layer["qkv"])
    weights = F.dropout((q @ k.mT / 2 + torch.ones(q.shape[2], q.shape[2]).triu(1) * -9).softmax(-1), 0.1)
    x = x + (weights @ v).transpose(1, 2).flatten(2) @ layer["out"]
    return x + F.gelu(cf.named(x @ layer["up"], "hidden")) @ layer["down"]


def per_block(block=gpt_block, **options):
    return functools.partial(gpt_loss, block=cf.remat(block, **options))


def nested(layer, x):
    return cf.remat(written_block, policy=["hidden"], offload="disk")(layer, x.tanh())


WRITTEN = functools.partial(gpt_loss, block=written_block)
LOSSES = {
    "keep_matmuls": (per_block(written_block, policy="keep_matmuls"), WRITTEN),
    "attention": (cf.remat(WRITTEN, policy="attention"), WRITTEN),
    "predicate": (per_block(written_block, policy=lambda op: op.name == "gelu", offload="cpu"), WRITTEN),
    "nothing": (cf.remat(WRITTEN, policy="nothing", offload="disk"), WRITTEN),
    "nested": (per_block(nested), functools.partial(gpt_loss, block=lambda p, x: written_block(p, x.tanh()))),
}
MESHES = {
    "one rank": ({}, []),
    "pp,dp,tp": (
        {"pp": 2, "dp": 2, "tp": 2},
        [cf.shard(params=MEGATRON), cf.zero(), cf.pipeline(microbatches=2, schedule="zb-h1")],
    ),
}


def gradients(sizes, loss, *args):
    def work(mesh):
        return cf.unshard(cf.value_and_grad(loss, mesh=mesh)(*args, seed=1))

    return simulate(sizes, work, alike=True)[-1]


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", LOSSES)
def test_every_policy_keeps_the_gradients(name, mesh):
    (loss, plain), (sizes, transforms), args = LOSSES[name], MESHES[mesh], (gpt_params(2), gpt_batch(rows=8))
    assert_close(gradients(sizes, stack(loss, *transforms), *args), cf.value_and_grad(plain)(*args, seed=1))


def least_budget(attempt):
    with pytest.raises(cf.Error, match="least budget") as caught:
        attempt(1)
    return int(re.search(r"can be met is (\d+) bytes", str(caught.value))[1])


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("inner", [gpt_block, cf.remat(gpt_block, policy="keep_matmuls")], ids=["plain", "nested"])
def test_the_least_budget_keeps_the_gradients(mesh, inner):
    (sizes, transforms), args = MESHES[mesh], (gpt_params(), gpt_batch(rows=8))

    def attempt(budget):
        loss = cf.remat(functools.partial(gpt_loss, block=inner), budget=budget, offload="cpu")
        return gradients(sizes, stack(loss, *transforms), *args)

    assert_close(attempt(least_budget(attempt)), torch_value_and_grad(gpt_loss, *args))


def large(layers=4, rows=64):
    """Its weights are small beside its activations."""
    params = gpt_params(layers, 4, 16, vocab=64, length=256, dtype=torch.float32, device="meta")
    return params, gpt_batch(rows=rows, length=256)


def weighed(loss, args=None, rank=0, **sizes):
    """The peak of activations, and the number of matmuls."""
    program = gradient_programs(sizes, loss, *(args or large()), ranks=[rank])[0]
    live = live_bytes(program)
    return max(live) - live[0], sum("mm" in getattr(each.call, "__name__", "") for each in program.instructions)


def test_policies_trade_matmuls_for_memory():
    plain, everything, matmuls, attention, name, nothing, away = (
        weighed(per_block(written_block, **options))
        for options in (
            *({"policy": policy} for policy in ("nothing", "everything", "keep_matmuls", "attention", ["hidden"])),
            {"policy": lambda op: True},
            {"policy": "nothing", "offload": "cpu"},
        )
    )
    assert plain == nothing == weighed(WRITTEN)
    assert everything[0] < name[0] < attention[0] < matmuls[0] < plain[0]
    assert plain[1] == matmuls[1] == attention[1] - 4 and name[1] == everything[1] - 4
    assert away[0] < 0.45 * plain[0] and away[1] == plain[1]


def test_under_tensor_parallelism_inputs_are_kept_split_and_kept_sums_are_not_reduced_again():
    def growth(ranks):
        loss = cf.shard(per_block(), params=MEGATRON)
        return weighed(loss, large(6), tp=ranks)[0] - weighed(loss, large(2), tp=ranks)[0]

    assert growth(4) < 0.3 * growth(1)
    program = gradient_programs({"tp": 2}, cf.shard(per_block(policy="keep_matmuls"), params=MEGATRON), *large(2))[0]
    assert count_collectives(program)["all_reduce"] == 4 * 2


def test_a_budget_holds_and_more_of_it_computes_less():
    args = large(8)
    whole, fewest = weighed(gpt_loss, args)
    found = []
    for budget in (int(share * whole) for share in (0.25, 0.4, 0.7)):
        peak, matmuls = weighed(cf.remat(gpt_loss, budget=budget), args)
        assert 0.9 * budget < peak < 1.05 * budget
        found.append(matmuls)
    assert found[0] > found[1] > found[2] > fewest == weighed(cf.remat(gpt_loss, budget="1TiB"), args)[1]


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb-h1"])
def test_a_budget_counts_the_microbatches_that_the_schedule_holds(schedule):
    args, loss = large(6), cf.pipeline(gpt_loss, microbatches=4, schedule=schedule)
    least = least_budget(lambda budget: weighed(cf.remat(loss, budget=budget), args, pp=2))
    budget = (least + max(weighed(loss, args, rank, pp=2)[0] for rank in (0, 1))) // 2
    peaks = [weighed(cf.remat(loss, budget=budget), args, rank, pp=2)[0] for rank in (0, 1)]
    assert 0.6 * budget < max(peaks) < 1.1 * budget


def test_bad_options():
    with pytest.raises(cf.Error, match="keep_matmuls"):
        cf.remat(gpt_block, policy="dots")
    with pytest.raises(cf.Error, match="Give one"):
        cf.remat(gpt_block, policy="attention", budget=1)
    with pytest.raises(cf.Error, match=r"keeps \['hiden'\].*\['hidden'\]"):
        cf.jit(per_block(written_block, policy=["hiden"]))(gpt_params(), gpt_batch(), seed=0)


def masked_block(layer, x):
    """As Hugging Face's models do, each block makes a mask for the whole batch, from its shape alone."""
    mask = torch.ones(len(x), 1, x.shape[1], x.shape[1], dtype=torch.bool).tril()
    q, k, v = torch.einsum("bsd,dchw->cbhsw", x, layer["qkv"])
    return x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2) @ layer["out"]


@pytest.mark.parametrize(
    ("loss", "sizes"),
    [
        (functools.partial(gpt_loss, block=masked_block), {}),
        (cf.shard(gpt_loss, batch=cf.P(None, "cp"), attention="ring"), {"cp": 2}),
        (cf.pipeline(gpt_loss, microbatches=2, schedule="interleaved", chunks=2), {"pp": 2}),
    ],
    ids=["masks", "ring", "two stages on a rank"],
)
def test_the_least_budget_is_near_what_its_plan_needs(loss, sizes):
    least = least_budget(lambda budget: weighed(cf.remat(loss, budget=budget), **sizes))
    assert 0.8 * least < weighed(cf.remat(loss, budget=least), **sizes)[0] < 1.1 * least
