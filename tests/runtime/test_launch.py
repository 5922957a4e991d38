import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
import torch.distributed as dist

import colofunc as cf
from colofunc.runtime import ending


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_closures_run_on_every_rank_under_the_callers_settings(monkeypatch):
    def work(offset):
        dist.all_reduce(total := torch.tensor(cf.rank() * scale + offset))
        return cf.rank(), cf.world_size(), total.item(), total.dtype, os.environ["COLOFUNC_TEST"], os.getpid()

    scale = 10
    monkeypatch.setenv("COLOFUNC_TEST", "set")
    torch.set_default_dtype(torch.float64)
    try:
        results = cf.launch(work, 3, 0.5)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [result[:5] for result in results] == [(rank, 3, 31.5, torch.float64, "set") for rank in range(3)]
    assert not any(alive(result[5]) for result in results)
    assert (cf.rank(), cf.world_size(), dist.is_initialized()) == (0, 1, False)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="cores cannot be pinned here")
def test_ranks_get_their_own_cores():
    cores = os.sched_getaffinity(0)
    count = 1 if torch.cuda.is_available() else min(2, len(cores))
    owned = [core for own in cf.launch(os.sched_getaffinity, count, 0) for core in own]
    assert len(set(owned)) == len(owned) and set(owned) <= cores


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def _raise(error, *args):
    raise error(*args)


FAILURES = {
    "exception": (lambda: _raise(KeyError, "bad shard"), KeyError, "bad shard"),
    "odd exception": (lambda: _raise(Unpicklable, "this", "that"), RuntimeError, "this and that"),
    "exit": (lambda: os._exit(3), cf.Error, "rank 1 died with exit code 3"),
    "signal": (lambda: os.kill(os.getpid(), signal.SIGKILL), cf.Error, "rank 1 died with signal SIGKILL"),
    "launch": (lambda: cf.launch(print, 1), cf.Error, "already a rank"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_one_failing_rank_ends_them_all(name, tmp_path):
    fail, kind, message = FAILURES[name]

    def work():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if cf.rank() == 1:
            fail()
        dist.barrier() if cf.rank() == 0 else threading.Event().wait()

    with pytest.raises(kind, match=message) as caught:
        cf.launch(work, 3)
    assert [alive(int(path.name)) for path in tmp_path.iterdir()] == [False] * 3
    if name == "exception":
        assert "in rank 1" in str(caught.value.__cause__) and "    fail()" in str(caught.value.__cause__)


def test_a_rank_sees_its_background_work_through(tmp_path):
    def work(fails):
        cf.checkpoint.save(tmp_path / "last", {"x": torch.ones(3)}, background=True)
        ending.waits.append(lambda: fails and _raise(cf.Error, "disk full"))

    with pytest.raises(cf.Error, match="disk full"):
        cf.launch(work, 1, True)
    cf.launch(work, 2, False)
    assert cf.checkpoint.load(tmp_path / "last")["x"].tolist() == [1, 1, 1]


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(cf.Error, match="positive integer"):
        cf.launch(print, 0)
    with pytest.raises(cf.Error, match="cannot send"):
        cf.launch(print, 1, threading.Lock())
    monkeypatch.setenv("COLOFUNC_TIMEOUT", "soon")
    with pytest.raises(cf.Error, match="COLOFUNC_TIMEOUT"):
        cf.launch(print, 1)


def run_script(tmp_path, text, *launcher):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    (script := tmp_path / "script.py").write_text(textwrap.dedent(text))
    done = subprocess.run(
        [sys.executable, *launcher, script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_script_needs_no_guard_and_importing_starts_nothing(tmp_path):
    text = """
        import dataclasses, unittest.mock, torch

        def refuse(*args):
            raise AssertionError("importing colofunc touched CUDA")

        with unittest.mock.patch.multiple(torch.cuda, _lazy_init=refuse, current_device=refuse):
            import colofunc as cf
            mesh = cf.Mesh(dp=2)
        print("started", torch.cuda.is_initialized(), torch.distributed.is_initialized())

        @dataclasses.dataclass
        class Report:
            message: str

        def work():
            try:
                cf.jit(lambda x: x if x > 0 else -x, mesh=cf.Mesh("cpu", dp=2))(torch.ones(()))
            except cf.Error as error:
                return Report(str(error))

        print([type(report) is Report and "script.py:" in report.message for report in cf.launch(work, 2)])
    """
    assert run_script(tmp_path, text).splitlines() == ["started False False", "[True, True]"]


def test_a_script_runs_under_torchrun_with_no_launch_and_after_a_restart(tmp_path):
    text = """
        import os, pathlib, torch, colofunc as cf

        before = cf.rank(), cf.world_size()
        loss = cf.zero(lambda w, x: (x @ w).mean())
        step = cf.train_step(loss, cf.optim.sgd(1.0), mesh=cf.Mesh("cpu", dp=-1))
        batch = torch.arange(6.0).view(3, 2)
        state, _ = step(step.init(torch.zeros(2), batch), batch)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and cf.rank() == 1:
            os._exit(1)
        found = before, cf.local(state.params).tolist(), cf.unshard(state.params).tolist()
        pathlib.Path(__file__).with_name(f"rank {cf.rank()}").write_text(str(found))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_script(tmp_path, text, "-m", "torch.distributed.run", *options)
    for rank in range(2):
        assert (tmp_path / f"rank {rank}").read_text() == str(((rank, 2), [-2.0 - rank], [-2.0, -3.0]))
