import itertools
import multiprocessing
import os
import random
import signal
import threading
from collections import Counter

import optree
import pytest
import torch
from harness import assert_close, mlp_batch, mlp_loss, mlp_params, on_mesh, torch_train
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.data import Loader, ramp_up
from colofunc.data.order import shuffled

LENGTHS = [1 + number * 7 % 16 for number in range(203)]


class Ragged(torch.utils.data.Dataset):
    lengths = LENGTHS

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, number):
        return {"id": number, "tokens": [number + 1] * LENGTHS[number], "labels": [0] * LENGTHS[number], "xy": [0.5, 2]}


def noisy(sample, generator):
    return sample | {"noise": torch.rand((), generator=generator)}


def take(loader, count):
    return [optree.tree_map(torch.Tensor.tolist, cf.unshard(batch)) for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1001])
def test_each_epoch_is_a_new_permutation(size):
    epochs = torch.cat(list(Loader(range(size), 50, epochs=3))).view(3, size)
    assert all(sorted(epoch) == [*range(size)] for epoch in epochs.tolist())
    assert size < 7 or len(epochs.unique(dim=0)) == 3


def test_the_shuffle_is_even_needs_no_table_and_never_changes():
    counts = Counter(map(tuple, shuffled(range(10 * 9000), 10, 0).reshape(-1, 10)[:, :2].tolist()))
    assert (
        len(counts) == 90 and sum((count - 100) ** 2 / 100 for count in counts.values()) < 140
    )  # chi-square, 89 degrees
    assert len(next(Loader(range(10**15), 8)).unique()) == 8
    # Saved positions mean nothing if the order changes between releases.
    assert take(Loader(range(1000), 4, seed=1), 1) == [[988, 959, 195, 826]] != take(Loader(range(1000), 4, seed=2), 1)


@pytest.mark.parametrize(
    ("sizes", "spec"),
    [
        ({"dp": 3}, None),
        ({"dp": 2, "tp": 2}, None),
        ({"dp": 2, "cp": 3}, P("dp", "cp")),
        ({"a": 2, "b": 2}, P(("b", "a"))),
    ],
)
def test_any_mesh_goes_on_from_a_position(sizes, spec):
    options = {"batch_size": ramp_up(1, 7, steps=4, increment=3), "buckets": (8, 16), "transform": noisy, "seed": 3}
    first = Loader(Ragged(), **options)
    take(first, 1)
    position, expected = first.position, take(first, 4)
    found = simulate(sizes, lambda mesh: take(Loader(Ragged(), mesh=mesh, spec=spec, position=position, **options), 4))
    assert found == [expected] * len(found)


@pytest.mark.parametrize("last", ["short", "pad", "drop"])
@pytest.mark.parametrize("buckets", [(), (16,)])
def test_every_position_resumes_exactly(last, buckets):
    dataset = Ragged() if buckets else [{"id": number} for number in range(203)]
    options = {"batch_size": ramp_up(4, 12, steps=9), "epochs": 2, "last": last, "buckets": buckets, "prefetch": 0}
    options |= {} if buckets else {"padding": {"id": -100}}
    loader, positions, batches = Loader(dataset, **options), [], []
    while positions.append(loader.position) or (batch := take(loader, 1)):
        batches += batch
    for number, position in enumerate(positions):
        assert take(Loader(dataset, position=position, **options), 2) == batches[number : number + 2]


def test_a_rank_reads_only_its_rows_and_the_first_and_talks_to_nobody():
    def work(mesh):
        read = []
        loader = Loader(range(13), 5, mesh=mesh, shuffle=False, epochs=1, transform=lambda x, _: read.append(x) or x)
        return [cf.local(batch).tolist() for batch in itertools.islice(loader, 9 if cf.rank() else 0)], read

    idle, *found = simulate({"dp": 3}, work)
    assert idle == ([], [])
    assert found == [([[2, 3], [7, 8], [11]], [2, 3, 0, 7, 8, 11]), ([[4], [9], [12]], [4, 0, 9, 12])]


@pytest.mark.parametrize("batches", [1, 2])
def test_rows_that_differ_only_between_ranks_are_refused(batches):
    def work(mesh):
        loader = Loader([[1]] * (2 * batches - 1) + [[1, 2]], 2, mesh=mesh, shuffle=False, epochs=1)
        if cf.rank() == 0:
            return len(list(loader))
        with pytest.raises(cf.Error, match=rf"sample 0 is int64\[1\], but sample {2 * batches - 1} is int64\[2\]"):
            list(loader)

    assert simulate({"dp": 2}, work) == [batches, None]


@pytest.mark.parametrize("last", ["short", "pad"])
def test_evaluation_counts_each_sample_once(last):
    def work(mesh):
        total = cf.jit(lambda batch: torch.stack([batch["labels"].clamp(min=0).sum(), (batch["labels"] >= 0).sum()]))
        loader = Loader([{"labels": 2**n} for n in range(9)], 4, mesh=mesh, shuffle=False, epochs=1, last=last)
        return sum(cf.unshard(total(batch)) for batch in loader).tolist()

    assert simulate({"dp": 3}, work) == [[2**9 - 1, 9]] * 3


def test_buckets_waste_little_and_lose_nothing():
    batches = take(Loader(Ragged(), 4, buckets=(4, 8, 12, 16), epochs=1, padding={"tokens": -1}), 99)
    rows = [row for batch in batches for row in zip(*(batch[key] for key in ("id", "tokens", "labels", "xy")))]
    assert sorted(row[0] for row in rows) == [*range(203)]
    for number, tokens, labels, fixed in rows:
        extra = len(tokens) - LENGTHS[number]
        assert tokens == [number + 1] * LENGTHS[number] + [-1] * extra and labels.count(-100) == extra
        assert len(tokens) % 4 == 0 and fixed == [0.5, 2]
    widths = [len(batch["tokens"][0]) for batch in batches]
    assert sum(len(row[1]) for row in rows) < 1.25 * sum(LENGTHS) and widths[:32] != sorted(widths[:32])


def test_it_reads_ahead_in_a_thread_that_ends_with_it():
    reached, readers = threading.Event(), set()

    def watch(sample, _):
        readers.add(threading.current_thread())
        return reached.set() or sample if sample == 5 else sample

    loader = Loader(range(99), 2, shuffle=False, transform=watch)
    next(loader)
    assert reached.wait(10) and loader.position["samples"] == 2
    del loader
    (thread,) = readers
    thread.join(10)
    assert not thread.is_alive()


def test_workers_seed_the_global_generators_by_sample():
    def draws(workers, position=None):
        return Loader(
            range(9),
            2,
            workers=workers,
            position=position,
            transform=lambda *_: [random.random(), torch.rand(()).item()],
        )

    first = draws(1)
    take(first, 1)
    position, expected = first.position, take(first, 3)
    assert take(draws(2, position), 3) == expected and expected[0] != expected[1]


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs to know who sent a signal")
def test_only_its_rank_ends_a_worker():
    def signalled(sample, _):
        os.kill(os.getpid(), signal.SIGTERM)
        return sample

    before = set(multiprocessing.active_children())
    loader = Loader(range(99), 2, shuffle=False, workers=1, transform=signalled)
    assert take(loader, 2) == [[0, 1], [2, 3]]
    (worker,) = set(multiprocessing.active_children()) - before
    loader.close()
    assert not worker.is_alive()


def test_a_failed_read_skips_nothing():
    failures = [OSError("flaky")]

    def flaky(sample, _):
        if sample == 2 and failures:
            raise failures.pop()
        return sample

    loader = Loader(range(6), 2, shuffle=False, transform=flaky)
    with pytest.raises(OSError, match="flaky"):
        take(loader, 2)
    assert take(loader, 2) == [[2, 3], [4, 5]]


def test_real_ranks_train_on_it_as_torch_does():
    dataset = torch.utils.data.TensorDataset(*mlp_batch(rows=11).values())

    def loss(params, batch):
        return mlp_loss(params, dict(zip("xy", batch)))

    def work(mesh):
        step = cf.train_step(cf.accumulate(cf.zero(loss), microbatches=2), cf.optim.adamw(1e-2), mesh=mesh)
        state = step.init(mlp_params(), next(Loader(dataset, 5, mesh=mesh)))
        for batch in Loader(dataset, 5, mesh=mesh, epochs=1):
            state, _ = step(state, batch)
        return cf.unshard(state.params)

    assert_close(on_mesh({"dp": 2}, work)[1], torch_train(loss, mlp_params(), Loader(dataset, 5, epochs=1))[1])


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "is empty"),
        (iter([1]), {}, "needs len and"),
        ([1], {"batch_size": 0}, "batch_size must be a positive"),
        (
            [1],
            {"position": {"seed": 1, "size": 2, "order": 0, "batches": 0, "samples": 0}},
            "seed 1, now 0; size 2, now 1",
        ),
        ([1], {"position": {"step": 1}}, "what loader.position gave"),
        ([1], {"mesh": cf.Mesh(dp=1), "spec": P("db")}, "no axis 'db'"),
        ([1], {"padding": {"tokns": 1}}, "match nothing"),
        ([[1], [1, 2]], {}, r"sample 0 is int64\[1\], but sample 1 is int64\[2\]"),
        ([[1], [1, 2]], {"buckets": [2]}, "need lengths"),
        ([[1], [1, 2]], {"buckets": [1], "lengths": [1, 2]}, "sample 1 has length 2"),
        ([{"text": "a"}], {}, "sample 0 holds a str"),
    ],
)
def test_mistakes_are_named(dataset, options, message):
    with pytest.raises(cf.Error, match=message):
        next(Loader(dataset, **{"batch_size": 2, "shuffle": False} | options))


@pytest.mark.parametrize("change", [{"batch_size": 8}, {"shuffle": False}, {"buckets": ()}])
def test_a_position_in_another_order_is_refused(change):
    options = {"batch_size": 4, "buckets": [8, 16]}
    take(loader := Loader(Ragged(), **options), 5)
    with pytest.raises(cf.Error, match="repeated and others skipped"):
        Loader(Ragged(), position=loader.position, **options | change)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([(1.0, 2)], {"last": "pad"}, "padding={'1': -100}"),
        ([{"label": torch.tensor(1, dtype=torch.uint8)}], {"last": "pad"}, "cannot be padded"),
        ([[1], [1, 2], [1] * 9], {"buckets": [4], "lengths": [1, 2, 4]}, "more than lengths= says"),
        ([1], {"last": "drop"}, "leaves no batch"),
    ],
)
def test_what_would_miscount_or_cut_samples_is_refused(samples, options, message):
    with pytest.raises(cf.Error, match=message):
        list(Loader(samples, 4, epochs=1, **options))


def test_a_second_pass_is_refused_and_not_empty():
    loader = Loader([1, 2, 3], 2, epochs=1)
    assert len(list(loader)) == 2
    with pytest.raises(cf.Error, match="Make a new one"):
        list(loader)
