"""A state that is offloaded to the disk is saved and loaded a piece at a time, and never through its mapping."""

import re
import tempfile
import threading
import weakref
from pathlib import Path

import pytest
import torch
from harness import mlp_batch, mlp_loss, mlp_params
from simulator import simulate

import colofunc as cf
from colofunc.checkpoint import files, load, memory, save
from colofunc.core import tree
from colofunc.runtime import disk


def resident(folder):
    """Kilobytes of the folder's mapped files that count as this process's memory."""
    found = re.findall(rf"{re.escape(str(folder))}.*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)
    assert found
    return sum(map(int, found))


@pytest.fixture
def most_in_memory(monkeypatch):
    """How many pieces that were read from a file were alive, at each read."""
    alive, counts, empty = [], [], memory.empty

    def counted(shape, dtype):
        x = empty(shape, dtype)
        alive.extend([weakref.ref(x)] if shape else [])
        counts.append(sum(each() is not None for each in alive))
        return x

    monkeypatch.setattr(memory, "empty", counted)
    return counts


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@pytest.mark.parametrize("ranks", [1, 2])
def test_no_call_holds_the_state_in_memory(tmp_path, most_in_memory, ranks):
    save(tmp_path / "params", mlp_params())

    def work(mesh):
        loss, batch = cf.zero(mlp_loss, offload="disk", folder=tmp_path / "offload"), mlp_batch()
        step = cf.train_step(loss, cf.optim.adamw(0.1), mesh=mesh)
        state, _ = step(step.init(load(tmp_path / "params", lazy=True), batch), batch)
        save(tmp_path / "now", state)
        save(tmp_path / "later", state, background=True)
        cf.checkpoint.wait()
        unread = load(tmp_path / "now", like=state, lazy=True)
        states = [load(tmp_path / "later", like=unread), load(tmp_path / "now", like=state), unread, state]
        states[0] = load(tmp_path / "later", like=states[0], donate=True)
        assert all(disk.holds(x) for x in tree.leaves(cf.local(states)) if x.dim() and x.numel())
        return [step(each, batch)[1]["loss"].item() for each in (load(tmp_path / "now", lazy=True), *states)]

    for losses in simulate({"dp": ranks}, work, alike=True):
        assert len(set(losses)) == 1
    assert max(most_in_memory) <= 2 * ranks and resident(tmp_path / "offload") == 0


def test_a_background_save_copies_on_the_offload_disk(tmp_path, monkeypatch):
    x, go, write = disk.empty(str(tmp_path), (3, 5), torch.bfloat16).fill_(1), threading.Event(), files.write
    monkeypatch.setattr(files, "write", lambda *args, **options: go.wait() and write(*args, **options))
    monkeypatch.setattr(memory, "_spare", [])
    save(tmp_path / "saved", x, background=True)
    x.zero_()
    go.set()
    cf.checkpoint.wait()
    assert torch.equal(load(tmp_path / "saved"), x + 1) and len(memory._spare[0]) < x.nbytes

    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(cf.Error, match=r"No space left.*without background=True"):
        save(tmp_path / "saved", x, background=True)
