"""`compile=True`. Inductor takes seconds for a region, so most tests run the traced regions as they are."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import (
    MEGATRON,
    assert_close,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    normal,
    stack,
    torch_train,
    train,
    uncompiled_regions,
)
from simulator import simulate

import colofunc as cf
from colofunc.compiler.inductor import Fused
from colofunc.core import compat

BATCHES = [gpt_batch(seed, rows=8) for seed in range(2)]


def regions(step):
    (compiled,) = step._steps._programs.values()
    return [each.call for each in compiled.program.instructions if isinstance(each.call, Fused)]


def test_inductor_trains_as_torch_does_and_caches_on_disk(tmp_path, monkeypatch):
    def loss(params, x):
        return (F.silu(x @ params["gate"]) * (x @ params["up"])).square().sum()

    def run():
        from torch._dynamo.utils import counters

        found = train(cf.train_step(loss, cf.optim.adamw(1e-2), compile=True), params, batches)
        return found, {name: counters["inductor"][f"fxgraph_cache_{name}"] for name in ("hit", "miss")}

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    params = {"gate": normal(3, 5), "up": normal(3, 5, seed=1)}
    batches = [normal(4, 3), normal(3, 4).T]
    (first, cold), (second, warm) = cf.launch(run, 1)[0], cf.launch(run, 1)[0]
    assert_close([first, second], [torch_train(loss, params, batches)] * 2)
    assert cold["miss"] and warm["hit"] and not warm["miss"]


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({"dp": 2, "tp": 2}, [cf.shard(params=MEGATRON), cf.zero(stage=3)]),
        ({"pp": 2}, [cf.pipeline(microbatches=4, schedule="zb-v")]),
        ({"dp": 2}, [cf.accumulate(microbatches=2), cf.zero(stage=2, offload="cpu")]),
    ],
)
def test_regions_keep_the_meaning_under_transforms(sizes, transforms):
    def work(mesh):
        loss = stack(functools.partial(gpt_loss, block=cf.remat(gpt_block, offload="cpu")), *transforms)
        step = cf.train_step(loss, cf.optim.sgd(0.1, momentum=0.9), mesh=mesh, compile=True)
        return train(step, gpt_params(), BATCHES), len(regions(step))

    expected = torch_train(gpt_loss, gpt_params(), BATCHES, lambda leaves: torch.optim.SGD(leaves, 0.1, 0.9))
    with uncompiled_regions():
        for found, count in simulate(sizes, work, alike=True):
            assert_close(found, expected)
            assert count >= 8


def test_more_layers_and_microbatches_compile_nothing_more():
    def distinct(layers, microbatches):
        loss = cf.accumulate(gpt_loss, microbatches=microbatches)
        step = cf.train_step(loss, cf.optim.adamw(1e-2), compile=True)
        train(step, gpt_params(layers), [gpt_batch(rows=2 * microbatches)])
        return len(set(regions(step)))

    with uncompiled_regions():
        assert 0 < distinct(3, 3) == distinct(6, 4)


def test_a_region_reads_each_microbatch_where_it_lies():
    """A piece of one row is sliced again inside the region, which all microbatches share."""

    def loss(w, x):
        return ((x.sin() * 2) @ w).square().sum()

    split = stack(loss, cf.accumulate(microbatches=3), cf.pipeline(microbatches=3))
    w, batches = normal(4, 2), [normal(3, 4)]
    with uncompiled_regions():
        found = train(cf.train_step(split, cf.optim.adamw(1e-2), compile=True), w, batches)
    assert_close(found, torch_train(loss, w, batches))


def test_a_donated_cache_is_still_written_in_place():
    def decode(cache, x):
        cache[2:3] = (x * 2).sin()
        return (cache + 1).sum()

    cache, x = cf.place(torch.zeros(4, 3), cf.P()), torch.ones(3)
    address = cf.local(cache).data_ptr()
    with uncompiled_regions():
        total = cf.jit(decode, compile=True, donate_argnums=0)(cache, x)
    assert cf.local(cache).data_ptr() == address
    torch.testing.assert_close(total, decode(torch.zeros(4, 3), x))


def test_a_result_that_inductor_passes_through_has_memory_of_its_own():
    def fn(x, w):
        hidden = x @ w
        return hidden * torch.ones_like(hidden) + x @ w.T, hidden @ w

    x, w = normal(4, 3), normal(3, 3)
    with mock.patch.object(compat, "through_inductor", lambda *_: lambda hidden: [hidden]):  # it may drop the `* 1`
        compiled = cf.jit(fn, compile=True)
        assert_close([compiled(x, w), compiled(x, w)], [fn(x, w)] * 2)


def test_inductor_keeps_the_nan_of_a_product_with_zero():
    found = cf.jit(lambda x: x * 0 + 1, compile=True)(torch.tensor([1.0, torch.inf]))
    assert found.isnan().tolist() == [False, True]


def test_inductor_refuses_a_negative_token_as_torch_does():
    def fn(table, tokens):
        return F.embedding(tokens, table).sin()

    compiled, table, tokens = cf.jit(fn, compile=True), normal(5, 4), torch.tensor([0, 4])
    assert_close(compiled(table, tokens), fn(table, tokens))
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(table, tokens - 1)


def test_what_inductor_cannot_do_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compat, "through_inductor", fail)
    with pytest.raises(cf.Error, match=r"test_regions.py.*No working C\+\+ compiler(.|\n)*compile=False"):
        cf.jit(lambda x: x.sin().cos(), compile=True)(torch.ones(2))
    with pytest.raises(cf.Error, match="True or False"):
        cf.jit(torch.sin, compile="max-autotune")
