import functools
import gc
import os
import re
import resource
import signal
from unittest import mock

import optree
import pytest
import torch
from harness import (
    MEGATRON,
    assert_close,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    mlp_batch,
    mlp_loss,
    mlp_params,
    on_mesh,
    peak_bytes,
    stack,
    step_programs,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc.core.program import Move, Wait, registers
from colofunc.graph import adamw
from colofunc.runtime import disk

BATCHES = [gpt_batch(seed) for seed in range(3)]


def clipped():
    return cf.optim.chain(cf.optim.clip_by_global_norm(0.5), cf.optim.adamw(1e-2))


@functools.cache
def expected():
    return torch_train(gpt_loss, gpt_params(), BATCHES, clip=0.5)


STACKS = {
    "one rank": ({}, 3, []),
    "stage 1": ({"dp": 2}, 1, []),
    "stage 2 in microbatches": ({"dp": 2}, 2, [cf.accumulate(microbatches=2)]),
    "uneven": ({"dp": 3}, 3, [cf.remat(offload="cpu")]),
    "everything": (
        {"pp": 2, "dp": 2, "tp": 2},
        3,
        [cf.shard(params=MEGATRON), cf.pipeline(microbatches=2, schedule="zb-h1"), cf.remat],
    ),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"offload": "disk"}) for name in STACKS),
        *((name, {"offload": "cpu"}) for name in ("one rank", "stage 1", "uneven")),
        ("stage 2 in microbatches", {"offload": "disk", "budget": "100kB"}),
        ("one rank", {"offload": "disk", "budget": "150kB"}),
        ("one rank", {"offload": "cpu", "budget": "190kB"}),
    ],
    ids=str,
)
def test_training_equals_torchs(name, options):
    sizes, stage, others = STACKS[name]
    loss = stack(gpt_loss, cf.zero(stage=stage, **options), *others)

    def work(mesh):
        return train(cf.train_step(loss, clipped(), mesh=mesh), gpt_params(), BATCHES)

    for found in simulate(sizes, work, alike=True):
        assert_close(found, expected())


def test_on_real_ranks_with_a_folder_that_stays_empty(tmp_path):
    loss = cf.zero(gpt_loss, offload="disk", folder=tmp_path / "größe 1")

    def work(mesh):
        found = train(cf.train_step(loss, clipped(), mesh=mesh), gpt_params(), BATCHES)
        files = [os.readlink(entry) for entry in os.scandir("/proc/self/fd")] if os.path.isdir("/proc") else None
        return found, files is None or any(file.startswith(str(tmp_path)) for file in files)

    for found, used in on_mesh({"dp": 2}, work):
        assert_close(found, expected())
        assert used
    assert not list((tmp_path / "größe 1").iterdir())


@pytest.mark.parametrize("donate", [True, False])
def test_state_stays_on_disk_and_serves_every_call(donate, tmp_path):
    loss, batch = cf.zero(mlp_loss, offload="disk", folder=tmp_path), mlp_batch()
    params = {**mlp_params(), "unused": torch.ones(3)}
    step = cf.train_step(loss, cf.optim.sgd(0.1, momentum=0.9), donate=donate)
    first = step.init(params, batch)
    state = step.apply_gradients(step(first, batch)[0], torch_value_and_grad(mlp_loss, params, batch)[1])
    assert all(disk.holds(x) for x in optree.tree_leaves(cf.local(state)) if x.dim())
    whole = cf.unshard(state.params)
    assert_close(cf.unshard(cf.value_and_grad(loss)(state.params, batch)), torch_value_and_grad(mlp_loss, whole, batch))
    assert_close(cf.jit(mlp_loss)(state.params, batch), mlp_loss(whole, batch))
    if not donate:
        assert_close(cf.unshard(first.params), params)


def test_the_disk_does_not_fill_as_steps_go_on(tmp_path):
    step = cf.train_step(cf.zero(mlp_loss, offload="disk", folder=tmp_path), clipped())
    state, _ = step(step.init(mlp_params(), mlp_batch()), mlp_batch())
    gc.collect()
    with mock.patch.object(disk, "reserve", side_effect=AssertionError("it took more room")):
        for _ in range(5):
            state, _ = step(state, mlp_batch())


def test_a_full_disk_is_named_and_leaves_the_state_whole(tmp_path):
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        step = cf.train_step(cf.zero(mlp_loss, offload="disk", folder=tmp_path), clipped())
        state = step.init(mlp_params(), mlp_batch())
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        try:
            with pytest.raises(cf.Error, match=f"cannot get .* in {re.escape(str(tmp_path))}: File too large"):
                step(state, mlp_batch())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return cf.unshard(state.params)

    assert_close(cf.launch(work, 1)[0], mlp_params())


def test_one_ranks_bad_disk_is_an_error_on_all(tmp_path):
    (tmp_path / "1").touch()

    def work(mesh):
        loss = cf.zero(mlp_loss, offload="disk", folder=tmp_path / str(cf.rank()))
        with pytest.raises(cf.Error, match="cannot get"):
            cf.train_step(loss, clipped(), mesh=mesh).init(mlp_params(), mlp_batch())

    simulate({"dp": 2}, work)


def large(layers=12):
    return gpt_params(layers, 8, 64, vocab=512, length=4, dtype=torch.float32, device="meta"), gpt_batch(0, 4, 4)


WEIGHTS = sum(x.nbytes for x in optree.tree_leaves(large()[0]))


@functools.cache
def program(**options):
    loss = cf.zero(functools.partial(gpt_loss, block=gpt_block), **options)
    return step_programs({}, cf.train_step(loss, clipped()), *large())[0]


def moved(program):
    return sum(each.args[0].bytes for each in program.instructions if isinstance(each.call, Move))


def test_the_host_holds_the_state_and_updates_it():
    found = program(offload="cpu")
    assert peak_bytes(program()) > 4 * WEIGHTS and peak_bytes(found) < 0.25 * WEIGHTS
    assert all(register.place for register in found.outputs if register.shape)
    steps = [each for each in found.instructions if each.call is adamw.STEP.kernel]
    assert steps and all(register.place for each in steps for register in registers(each.args))
    # Weights come twice, and gradients leave once. Moments never move.
    assert 2.8 * WEIGHTS < moved(found) < 3.01 * WEIGHTS


def test_muons_matmuls_stay_on_the_device():
    step = cf.train_step(cf.zero(lambda w, x: (x @ w).sum(), offload="cpu"), cf.optim.muon(0.1))
    found = step_programs({}, step, torch.ones(4, 4), torch.ones(2, 4))[0]
    (heavy,) = (each for each in found.instructions if "orthogonalize" in each.source)
    assert not heavy.results.place


def test_moves_work_in_inference_mode():
    params, batch = mlp_params(), mlp_batch()
    with torch.inference_mode():
        assert_close(cf.jit(cf.zero(mlp_loss, offload="cpu"))(params, batch), mlp_loss(params, batch))


def with_wide_leaves():
    """Each gradient that leaves is larger than the distance by which fetches run ahead."""
    params = gpt_params(6, 32, 128, vocab=512, length=4, dtype=torch.float32, device="meta")
    return gradient_programs({"dp": 4}, cf.zero(gpt_loss, offload="cpu"), params, gpt_batch(0, 4, 4), ranks=[0])[0]


@pytest.mark.parametrize("make", [functools.partial(program, offload="cpu"), with_wide_leaves], ids=["narrow", "wide"])
def test_weights_are_fetched_while_matmuls_run(make):
    instructions = make().instructions
    waits = {each.args[0]: index for index, each in enumerate(instructions) if isinstance(each.call, Wait)}
    fetches = [
        instructions[index : waits[each.results]]
        for index, each in enumerate(instructions)
        if each.call == Move(None) and len(each.args[0].shape) > 1
    ]
    covered = [any("mm" in getattr(each.call, "__name__", "") for each in between) for between in fetches]
    assert sum(covered) > 0.9 * len(covered)


def test_a_budget_is_filled_and_kept_and_more_of_it_moves_less():
    budgets = [int(share * WEIGHTS) for share in (0.5, 0.9, 2.5, 5)]
    programs = [program(offload="cpu", budget=budget) for budget in budgets]
    for budget, found in zip(budgets[:3], programs):
        assert 0.85 * budget < peak_bytes(found) < 1.01 * budget
    traffic = [moved(found) for found in (program(offload="cpu"), *programs)]
    assert traffic == sorted(set(traffic), reverse=True) and traffic[-1] == 0


def test_a_budget_that_is_too_small_is_refused_with_the_least():
    with pytest.raises(cf.Error, match="needs") as caught:
        program(offload="cpu", budget="1kB")
    least = int(re.search(r"needs (\d+) bytes", str(caught.value))[1])
    assert peak_bytes(program(offload="cpu", budget=least)) == pytest.approx(least, rel=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "gpu"}, "'cpu' or 'disk'"),
        ({"offload": "cpu", "folder": "x"}, "folder="),
        ({"budget": 1}, "needs a place"),
        ({"offload": "cpu", "budget": "2 gigs"}, "number of bytes"),
        ({"offload": "cpu", "budget": -1}, "number of bytes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cf.Error, match=message):
        cf.zero(mlp_loss, **options)
