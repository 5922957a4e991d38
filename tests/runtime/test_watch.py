import ctypes
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import colofunc as cf
from colofunc.runtime.watch import Post, diagnose


def gone(pid):
    """An orphan stays a zombie until the system's first process collects it."""
    for _ in range(100):
        try:
            os.kill(pid, 0)
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z":
                return True
        except (ProcessLookupError, FileNotFoundError):
            return True
        time.sleep(0.05)
    return False


def slow_loader():
    time.sleep(60)


def holds_the_lock():
    ctypes.PyDLL(None).sleep(60)


@pytest.mark.parametrize("stall", [slow_loader, holds_the_lock])
def test_a_stalled_rank_is_named_with_its_traceback(stall, tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        x = cf.place(torch.ones(3), cf.P("dp"), mesh=cf.Mesh("cpu", dp=3))
        cf.jit(lambda x: x + 1)(x)
        os.environ["COLOFUNC_TIMEOUT"] = "4"  # for the group that the sum makes, and not for the slow start
        x.sum()
        stall() if cf.rank() == 1 else x.sum()

    with pytest.raises(cf.Error, match=rf"(?s)rank 1 stalled.*Traceback of rank 1:.* in {stall.__name__}"):
        cf.launch(work, 3)
    assert [gone(int(path.name)) for path in tmp_path.iterdir()] == [True] * 3


def test_a_crash_has_a_traceback_and_leaves_no_child_behind(tmp_path):
    def bad_kernel():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    def work():
        if not (forked := os.fork()):  # as a DataLoader does
            time.sleep(60)
            os._exit(0)
        for pid in (forked, subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid):
            (tmp_path / str(pid)).touch()
        dist.barrier()
        bad_kernel() if cf.rank() else dist.barrier()

    with pytest.raises(cf.Error, match=r"(?s)rank 1 died with signal SIGABRT.*in bad_kernel"):
        cf.launch(work, 2)
    assert [gone(int(path.name)) for path in tmp_path.iterdir()] == [True] * 4


def posts(*ranks):
    return [Post(1.0, programs, communicating, f"line {programs}") for programs, communicating in ranks]


def test_on_gpus_the_rank_that_is_behind_is_the_stalled_one():
    found = posts((8, False), (7, False), (9, False))
    assert diagnose(found, 0, 0, True).text.startswith("rank 1 stalled")
    assert diagnose(found, 1, 0, True) is None and diagnose(found, 0, 0, False) is None


def test_ranks_that_are_all_busy_are_no_fault_and_ranks_that_all_wait_are():
    assert diagnose(posts((7, False), (7, False)), 0, 0, True) is None
    text = diagnose(posts((7, True), (7, True), (8, True)), 0, 0, False).text
    assert "same order" in text and [f"of rank {rank}" in text for rank in range(3)] == [True, False, True]
