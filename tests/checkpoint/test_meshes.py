"""Saved on one mesh and loaded on another, with each rank touching only its own bytes."""

import itertools
import os
import random
from collections import Counter

import pytest
import torch
from harness import (
    MEGATRON,
    assert_close,
    gpt_batch,
    gpt_loss,
    gpt_params,
    mlp_batch,
    mlp_loss,
    mlp_params,
    on_mesh,
    stack,
    torch_train,
)
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.checkpoint import files, load, save, slices

BATCHES = [gpt_batch(seed, rows=8) for seed in range(3)]
MESHES = [{"a": 2, "b": 2}, {"a": 3, "b": 2}, {"a": 1, "b": 5}, {"a": 2, "b": 3}]


def random_spec(generator, shape):
    dims = [[] for _ in shape]
    for axis in generator.sample("ab", generator.choice([0, 1, 2, 2])):
        generator.choice(dims).append(axis)
    fused = [length % 3 == 0 and generator.random() < 0.5 for length in shape]
    return P(*(None if not axes else cf.parts(3, tuple(axes)) if on else tuple(axes) for axes, on in zip(dims, fused)))


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_loads_into_any_other(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(slices, "SLAB_BYTES", [5000, 700, 1 << 20, 8192][seed])  # rows longer than a slab, and shorter
    generator, tree = random.Random(seed), {}
    for number in range(40):
        shape = [generator.choice([1, 2, 3, 7, 12, 18]) for _ in range(generator.randint(1, 3))]
        shape[generator.randrange(len(shape))] *= generator.choice([0, 1, 1, 1, 1, 1, 50, 101])
        tree[str(number)] = (torch.randn(shape) * 50).to(generator.choice([torch.int8, torch.float64, torch.cdouble]))
    before, after = ({name: random_spec(generator, x.shape) for name, x in tree.items()} for _ in range(2))
    simulate(MESHES[seed], lambda mesh: save(tmp_path, cf.place(tree, before, mesh=mesh)))

    def check(mesh):
        expected = cf.place(tree, after, mesh=mesh)
        for found in (load(tmp_path, like=expected), cf.place(load(tmp_path, lazy=True), after, mesh=mesh)):
            torch.testing.assert_close(cf.local(found), cf.local(expected), rtol=0, atol=0)

    simulate(MESHES[seed - 1], check)
    monkeypatch.setattr(files, "_LEAST_SHARE", 1000)  # several threads read one piece
    torch.testing.assert_close(load(tmp_path), tree, rtol=0, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
def test_training_goes_on_under_other_stacks(tmp_path, lazy):
    stages = [
        ({"pp": 2, "dp": 2}, [cf.pipeline(microbatches=2), cf.zero(stage=1)]),
        ({"dp": 3, "tp": 2}, [cf.shard(params=MEGATRON), cf.zero(stage=3)]),
        ({"pp": 2}, [cf.pipeline(microbatches=2)]),
    ]

    def one_step(mesh, number):
        step = cf.train_step(stack(gpt_loss, *stages[number][1]), cf.optim.adamw(1e-2), mesh=mesh)
        state = step.init(gpt_params(layers=2), BATCHES[0], seed=number)
        state = load(tmp_path, like=state, lazy=lazy) if number else state
        save(tmp_path, step(state, BATCHES[number])[0], background=lazy)
        cf.checkpoint.wait()

    for number, (sizes, _) in enumerate(stages):
        simulate(sizes, one_step, number, alike=True)
    found = load(tmp_path)
    assert (found.step, found.seed) == (3, 0)
    assert_close(found.params, torch_train(gpt_loss, gpt_params(layers=2), BATCHES)[1])


def test_frozen_leaves_loss_scales_and_each_ranks_own_errors_resume_to_the_bit(tmp_path):
    loss = stack(mlp_loss, cf.shard(batch=P("dp")), cf.freeze(params=["bias"]))
    loss = cf.precision(loss, compute=torch.float16, loss_scale="dynamic")
    params, batch = cf.core.tree.map_tensors(torch.Tensor.float, (mlp_params(), mlp_batch(rows=4)))

    def work(mesh):
        first, second = (cf.train_step(loss, cf.optim.onebit_adam(0.01, warmup_steps=2), mesh=mesh) for _ in range(2))
        state = first.init(params, batch)
        for _ in range(9):
            state, _ = first(state, batch)
        save(tmp_path, state)
        resumed = load(tmp_path, like=second.init(params, batch), lazy=True)
        assert not torch.equal(cf.unshard(state.params["up"]), params["up"])
        found, expected = map(cf.core.tree.leaves, cf.unshard([second(resumed, batch), first(state, batch)]))
        assert all(torch.equal(x, y) if torch.is_tensor(x) else x == y for x, y in zip(found, expected, strict=True))

    simulate({"dp": 2}, work, alike=True)


def test_averages_and_partitioned_optimizers_resume_to_the_bit_with_no_like(tmp_path):
    parts = cf.optim.partition({"m": cf.optim.muon(0.02), "a": cf.optim.adamw(0.01)}, {"up": "m", "*": "a"})
    optimizer, batch = cf.optim.chain(parts, cf.optim.track_average(0.9)), mlp_batch()

    def work(mesh):
        loss = stack(mlp_loss, cf.zero(stage=3), cf.freeze(params=["bias"]))
        first, second = (cf.train_step(loss, optimizer, mesh=mesh) for _ in range(2))
        save(tmp_path, state := first(first.init(mlp_params(), batch), batch)[0])
        found, expected = cf.unshard([second(load(tmp_path, lazy=True), batch), first(state, batch)])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    simulate({"dp": 2}, work, alike=True)


def test_replicas_are_written_once_and_the_work_is_shared(tmp_path):
    tree = {name: torch.randn(256, 256) for name in "abcdefgh"}
    simulate({"dp": 2, "tp": 2}, lambda mesh: save(tmp_path, cf.place(tree, {"[a-d]": P("tp")}, mesh=mesh)))
    sizes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    assert sizes == pytest.approx([2 * tree["a"].nbytes] * 4, rel=0.02)


@pytest.mark.parametrize("spec", [P("tp"), P(None, "tp"), P(None, cf.parts(2, "tp"))], ids=repr)
def test_a_rank_reads_only_its_slices(tmp_path, monkeypatch, spec):
    weight, batch, read, preadv = torch.randn(16, 8192), torch.ones(2, 16), Counter(), os.preadv
    save(tmp_path, {"weight": weight})

    def counted(*args):
        read[cf.rank()] += (count := preadv(*args))
        return count

    def work(mesh):
        lazy, loss = load(tmp_path, lazy=True), cf.shard(lambda p, x: (x @ p["weight"]).sum(), params={"*": spec})
        torch.testing.assert_close(cf.jit(loss, mesh=mesh)(lazy, batch), (batch @ weight).sum(), rtol=1e-4, atol=1e-2)
        params = cf.train_step(loss, cf.optim.sgd(0.1), mesh=mesh).init(lazy, batch).params
        for found in (params, cf.place(lazy, spec, mesh=mesh), load(tmp_path, like=params)):
            assert torch.equal(cf.unshard(found)["weight"], weight)

    monkeypatch.setattr(os, "preadv", counted)
    simulate({"tp": 4}, work, alike=True)
    assert read == dict.fromkeys(range(4), 4 * weight.nbytes // 4)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
@pytest.mark.parametrize(
    ("spec", "cold", "dropped"), [(P("dp"), True, 2), (P("dp"), False, 0), (P(), True, 0), (P(None, "dp"), True, 0)]
)
def test_only_what_no_other_rank_needs_leaves_the_cache(tmp_path, monkeypatch, spec, cold, dropped):
    x, lengths = torch.ones(4, 4), []
    simulate({"dp": 2}, lambda mesh: save(tmp_path, cf.place(x, P("dp"), mesh=mesh)))
    monkeypatch.setattr(files, "_disk_reads", itertools.count(0, cold).__next__)
    monkeypatch.setattr(os, "posix_fadvise", lambda file, start, length, advice: lengths.append(length))
    simulate({"dp": 2}, lambda mesh: load(tmp_path, like=cf.place(x, spec, mesh=mesh)) is None)
    assert lengths == [x.nbytes // 2] * dropped


def test_a_stage_reads_only_its_layers(tmp_path, monkeypatch):
    params, read, preadv = {name: torch.randn(32, 32) for name in "ab"}, Counter(), os.preadv
    save(tmp_path, params)
    monkeypatch.setattr(os, "preadv", lambda *args: read.update([cf.rank()]) or preadv(*args))
    loss = cf.pipeline(lambda p, x: (cf.stage_boundary(x @ p["a"]) @ p["b"]).tanh().sum(), microbatches=2)

    def work(mesh):
        state = cf.train_step(loss, cf.optim.sgd(0.1), mesh=mesh).init(load(tmp_path, lazy=True), torch.ones(2, 32))
        torch.testing.assert_close(cf.unshard(load(tmp_path, like=state.params)), params)

    simulate({"pp": 2}, work)
    assert read == {0: 2, 1: 2}


def test_a_donated_like_gives_its_memory_unless_it_does_not_fit_or_is_shared(tmp_path):
    save(tmp_path, tree := {name: torch.randn(5, 3) for name in ("own", "wider", "one", "other")})

    def work(mesh):
        zeros = {name: torch.zeros(5, 3, dtype=torch.float64 if name == "wider" else None) for name in tree}
        like = cf.place(zeros, P("dp"), mesh=mesh)
        like["other"], address = like["one"], cf.local(like["own"]).data_ptr()
        with pytest.raises(cf.Error, match="does not fit"):
            load(tmp_path, like=like | {"new": 1}, donate=True)
        found = load(tmp_path, like=like, donate=True)
        torch.testing.assert_close(cf.unshard(found), tree, rtol=0, atol=0, check_dtype=False)
        assert cf.local(found["own"]).data_ptr() == address and not cf.local(like["one"]).any()
        with pytest.raises(cf.Error, match="donated"):
            cf.local(like["wider"])

    simulate({"dp": 2}, work)


def test_a_piece_lands_on_the_device_of_the_likes_piece(tmp_path):
    save(tmp_path, torch.ones(4))
    like = cf.place(torch.zeros(4), P())
    like.cell.piece = like.cell.piece.to("meta")
    assert cf.local(load(tmp_path, like=like)).is_meta


@pytest.mark.parametrize(
    ("differing", "name"),
    [
        (lambda: ("run", {"position": cf.rank()}), "position"),
        (lambda: ("run", {"noise": torch.full((2,), cf.rank())}), "noise"),
        (lambda: ("run", {"x": [1] * (1 + cf.rank())}), "x/1"),
        (lambda: (f"run {cf.rank()}", {}), "the folder"),
        (lambda: ("run", {"odd": len if cf.rank() else 1}), "odd"),
    ],
)
def test_ranks_that_disagree_all_raise_and_write_nothing(tmp_path, differing, name):
    def work(mesh):
        with pytest.raises(cf.Error, match=name):
            save(tmp_path / differing()[0], differing()[1])

    simulate({"dp": 2}, work)
    assert not list(tmp_path.iterdir())


def test_damage_that_one_rank_reads_stops_all_of_them(tmp_path):
    simulate({"dp": 2}, lambda mesh: save(tmp_path, cf.place(torch.ones(4, 4), P("dp"), mesh=mesh)))
    file = max(tmp_path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes().replace(torch.ones(8).numpy().tobytes(), bytes(32)))

    def work(mesh):
        like, lazy = cf.place(torch.zeros(4, 4), P("dp"), mesh=mesh), load(tmp_path, lazy=True)
        total = cf.jit(cf.shard(torch.sum, params=P("dp")), mesh=mesh)
        for read in (
            lambda: load(tmp_path, like=like),
            lambda: cf.place(lazy, P("dp"), mesh=mesh),
            lambda: total(lazy),
        ):
            with pytest.raises(cf.Error, match=file.name):
                read()

    simulate({"dp": 2}, work)


def test_real_ranks_train_while_they_save_and_one_runs_out_of_space(tmp_path):
    def work(mesh):
        import resource

        step = cf.train_step(cf.zero(gpt_loss), cf.optim.adamw(1e-2), mesh=mesh)
        state = step.init(gpt_params(layers=1), BATCHES[0])
        for number, batch in enumerate(BATCHES):
            save(tmp_path / f"step-{number}", state, background=True, keep=2)
            state, _ = step(state, batch)
        assert cf.checkpoint.latest(tmp_path) == tmp_path / "step-2"
        if cf.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
        save(tmp_path / "step-2", state, background=True)
        with pytest.raises(cf.Error, match="File too large"):
            save(tmp_path / "step-3", state)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    on_mesh({"dp": 2}, work)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2"] and len(os.listdir(tmp_path / "step-2")) == 3
    assert_close(load(tmp_path / "step-2").params, torch_train(gpt_loss, gpt_params(layers=1), BATCHES[:2])[1])
