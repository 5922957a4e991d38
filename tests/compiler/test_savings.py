"""State is really split and bytes are really saved. The programs are large, and run on the meta device."""

import functools

import optree
import pytest
import torch
from harness import (
    MEGATRON,
    bytes_sent,
    count_collectives,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    live_bytes,
    peak_bytes,
    run_on_meta,
    stack,
    starts,
    step_programs,
)

import colofunc as cf
from colofunc import P
from colofunc.core import compat
from colofunc.core.program import Start, Wait

LAYERS, RANKS = 6, 4


def model(layers=LAYERS, rows=4, length=4):
    params = gpt_params(layers, 8, 64, vocab=512, length=length, dtype=torch.float32, device="meta")
    return params, gpt_batch(rows=rows, length=length)


WEIGHTS = sum(x.nbytes for x in optree.tree_leaves(model()[0]))


@functools.cache
def zero_step(stage):
    loss = cf.zero(gpt_loss, stage=stage) if stage else cf.shard(gpt_loss, batch=P("dp"))
    optimizer = cf.optim.adamw(1e-3)
    if not stage:  # with no clipping, data parallelism would split the update as stage 1 does
        optimizer = cf.optim.chain(cf.optim.clip_by_global_norm(1.0), optimizer)
    return step_programs({"dp": RANKS}, cf.train_step(loss, optimizer), *model(), ranks=[0])[0]


def matmuls(program):
    names = [getattr(each.call, "__name__", "") for each in program.instructions]
    return [index for index, name in enumerate(names) if "mm" in name]


def in_flight(program, kind):
    """For each collective of a kind, the positions of its start and its wait."""
    waits = {each.args[0]: index for index, each in enumerate(program.instructions) if isinstance(each.call, Wait)}
    return [(program.instructions.index(each), waits[each.results]) for each in starts(program, kind)]


@pytest.mark.parametrize(
    ("stage", "kept", "most"),
    [(0, 3, 4), (1, 1 + 2 / RANKS, 2 + 2 / RANKS), (2, 1 + 2 / RANKS, 1 + 3 / RANKS), (3, 3 / RANKS, 4 / RANKS)],
)
def test_zero_holds_what_its_formula_says(stage, kept, most):
    """In units of the weights: between steps, and with the gradients. Three buckets are in flight besides."""
    program = zero_step(stage)
    assert sum(register.bytes for register in program.outputs) == pytest.approx(kept * WEIGHTS, rel=0.01)
    assert peak_bytes(program) <= (most + 0.5) * WEIGHTS


@pytest.mark.parametrize("sizes", [{}, {"dp": 2}])
def test_an_update_that_waits_for_no_other_gradient_frees_its_own_at_once(sizes):
    adamw = cf.optim.adamw(cf.optim.warmup_cosine_decay_schedule(0, 1, 2, 4))
    alone, clipped = (
        peak_bytes(step_programs(sizes, cf.train_step(cf.zero(gpt_loss), optimizer), *model(12), ranks=[0])[0])
        for optimizer in (adamw, cf.optim.chain(cf.optim.clip_by_global_norm(1), adamw))
    )
    assert alone < 0.86 * clipped


@pytest.mark.parametrize(("stage", "passes"), [(0, 2), (1, 2), (2, 2), (3, 3)])
def test_zero_sends_what_its_formula_says(stage, passes):
    assert bytes_sent(zero_step(stage)) == pytest.approx(passes * WEIGHTS * (RANKS - 1) / RANKS, rel=0.05)


@pytest.mark.parametrize(("stage", "kind"), [(0, "all_reduce"), (2, "reduce_scatter"), (3, "all_gather")])
def test_collectives_go_in_buckets_and_overlap_with_matmuls(stage, kind):
    program = zero_step(stage)
    spans, work = in_flight(program, kind), matmuls(program)
    assert 4 <= len(spans) <= count_collectives(program)[kind] / 2
    assert sum(not any(start < index < wait for index in work) for start, wait in spans) <= 3


@pytest.mark.parametrize(("stage", "optimizer"), [(0, cf.optim.adamw(1)), (1, cf.optim.sgd(1, momentum=0.9))])
def test_new_weights_are_gathered_during_the_backward_pass(stage, optimizer):
    loss = cf.zero(gpt_loss, stage=stage) if stage else cf.shard(gpt_loss, batch=P("dp"))
    program = step_programs({"dp": RANKS}, cf.train_step(loss, optimizer), *model(), ranks=[0])[0]
    work = matmuls(program)
    for kind in ("reduce_scatter", "all_gather"):
        sizes = {span: sum(x.bytes for x in program.instructions[span[0]].args[0]) for span in in_flight(program, kind)}
        hidden = [size for (start, wait), size in sizes.items() if any(start < index < wait for index in work)]
        assert sum(hidden) >= 0.75 * sum(sizes.values()) > 0  # all but the first layer's and the embedding's


@pytest.mark.parametrize(("stage", "passes"), [(0, 2), (1, 2), (2, 4)])
def test_only_zero_2_reduces_after_each_microbatch(stage, passes):
    loss = cf.zero(gpt_loss, stage=stage) if stage else cf.shard(gpt_loss, batch=P("dp"))
    params, batch = model(layers=1, rows=6)
    step = cf.train_step(cf.accumulate(loss, microbatches=3), cf.optim.sgd(1))
    weights = sum(x.nbytes for x in optree.tree_leaves(params))
    assert bytes_sent(step_programs({"dp": 2}, step, params, batch)[0]) == pytest.approx(passes * weights / 2, rel=0.05)


def test_an_untrained_leaf_costs_no_traffic():
    params, batch = model(layers=1)
    found = [
        bytes_sent(step_programs({"dp": 2}, cf.train_step(cf.zero(gpt_loss), cf.optim.adamw(1)), own, batch)[0])
        for own in (params, {**params, "unused": params["embed"]})
    ]
    assert found[0] == found[1]


def test_a_tensor_parallel_block_takes_four_all_reduces():
    program = gradient_programs({"tp": 4}, cf.shard(gpt_loss, params=MEGATRON), *model(layers=2), ranks=[1])[0]
    assert count_collectives(program) == {"all_reduce": 4 * 2}


def activations(program):
    live = live_bytes(program)
    return max(live) - live[0]


def test_remat_and_accumulation_lower_the_peak():
    args = model(rows=16, length=512)
    recomputed = functools.partial(gpt_loss, block=cf.remat(gpt_block))
    plain, remat, accumulated = (
        activations(gradient_programs({}, loss, *args)[0])
        for loss in (gpt_loss, recomputed, cf.accumulate(gpt_loss, microbatches=4))
    )
    assert remat < 0.35 * plain and accumulated < 0.35 * plain


def test_1f1b_holds_fewer_microbatches_than_gpipe_and_stages_hold_their_own_weights():
    """GPipe holds all 8 microbatches, and 1F1B on 2 ranks holds 2 and 1."""
    args = model(layers=2, rows=32, length=512)
    gpipe, alternating = (
        gradient_programs({"pp": 2}, cf.pipeline(gpt_loss, microbatches=8, schedule=name), *args)
        for name in ("gpipe", "1f1b")
    )
    weights = sum(x.nbytes for x in optree.tree_leaves(args[0]))
    for rank, held in enumerate((2, 1)):
        assert activations(alternating[rank]) < (held + 1) / 8 * activations(gpipe[rank])
        assert sum(register.bytes for register in alternating[rank].inputs if register) < 0.7 * weights


class _OnlyOnTheDevice(compat.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a host sync"
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in optree.tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), f"{op} has a tensor on the host"
        return result


def test_a_step_never_waits_for_the_host_or_leaves_the_device():
    table = torch.ones(12)

    def block(layer, x):
        ramp = torch.arange(x.shape[1])[:, None] * torch.tensor(0.5) + torch.ones(1, device="cpu")
        return gpt_block(layer, torch.nn.functional.dropout(x, 0.1) * table + ramp)

    tensor = cf.shard(params={**MEGATRON, "embed": P("tp")})
    loss = stack(functools.partial(gpt_loss, block=cf.remat(block)), tensor, cf.zero(), cf.pipeline(microbatches=2))
    rate = cf.optim.warmup_cosine_decay_schedule(0, 1, 2, 4)
    optimizer = cf.optim.chain(cf.optim.clip_by_global_norm(1), cf.optim.adamw(rate))
    step = cf.train_step(loss, optimizer, metrics=lambda grads, *_: {"norm": cf.optim.global_norm(grads)})
    for program in step_programs({"pp": 2, "dp": 2, "tp": 2}, step, gpt_params(2), gpt_batch(), ranks=[0, 7]):
        assert any(isinstance(each.call, Start) for each in program.instructions)
        with _OnlyOnTheDevice():
            assert len(list(run_on_meta(program))) == len(program.instructions)


def test_remat_makes_no_second_copy_of_the_narrow_weights_that_microbatches_share():
    def peak(block):
        loss = cf.precision(functools.partial(gpt_loss, block=block), compute=torch.bfloat16)
        return peak_bytes(*gradient_programs({}, cf.accumulate(loss, microbatches=4), *model(layers=3)))

    assert peak(cf.remat(gpt_block)) <= peak(gpt_block)
