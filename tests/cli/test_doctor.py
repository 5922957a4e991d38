import contextlib
import os
import socket
import time

import colofunc_kernels
import pytest
import torch
from colofunc_kernels.rotary import rope_backward, rope_forward
from simulator import simulate

import colofunc as cf
from colofunc.cli import checks, doctor, main
from colofunc.runtime.transport import Transport


@pytest.fixture(autouse=True)
def environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def no_limit_in_this_process(monkeypatch):
    """On a slow host it would end pytest. Launched ranks keep theirs."""
    monkeypatch.setattr(doctor, "_limited", lambda *_: contextlib.nullcontext())


def verdicts(text):
    return {line[6:42].strip(): line[:4].strip() for line in text.splitlines() if line.startswith(("ok  ", "FAIL  "))}


@pytest.fixture
def printed(tmp_path, monkeypatch):
    """The file to which launched ranks print. Theirs is otherwise the output of the first test that launched any."""
    launch, path = cf.launch, tmp_path / "printed"

    def redirected(fn, *args):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        return fn(*args)

    monkeypatch.setattr(cf, "launch", lambda fn, count, *args: launch(redirected, count, fn, *args))
    return path


def test_local_ranks_pass_and_the_environment_is_reported(printed):
    os.environ.update(NCCL_DEBUG="WARN", COLOFUNC_API_KEY="sesame")
    assert main(["doctor", "--ranks", "2", "--only", "collective", "together"]) == 0
    text = printed.read_text()
    assert list(verdicts(text).values()) == ["ok"] * 8 and "All 8 checks passed on 2 ranks" in text
    assert f"torch {torch.__version__}" in text and "NCCL_DEBUG=WARN" in text and "rank 1: " in text
    assert "sesame" not in text


def test_each_transform_passes_alone(capfd):
    """The forms that need several ranks, and the slowest, are left to `colofunc doctor --ranks 2`."""
    only = ["data", "experts", "disk", "1f1b", "accumulate", "remat, offload", "freeze", "fp8", "compress"]
    assert main(["doctor", "--only", *only]) == 0
    named = {name.split()[1].strip(",") for name in verdicts(capfd.readouterr().out) if " " in name}
    assert named >= {"shard", "zero", "pipeline", "accumulate", "remat", "freeze", "precision", "compress"}


class Lossy(Transport):
    """Rank 1's part of a scattered sum is one percent too large."""

    def reduce_scatter(self, pieces, op):
        wait = super().reduce_scatter(pieces, op)
        return lambda: [x * 1.01 if self.index else x for x in wait()]


def test_a_wrong_sum_on_one_rank_is_noticed(capfd):
    def work(mesh):
        with pytest.raises(cf.Error, match="2 of 4 checks failed"):
            doctor.examine(mesh, ["psum", "stage 2"], 60)

    simulate({"dp": 2}, work, transport=Lossy)
    text = capfd.readouterr().out
    assert [name for name, verdict in verdicts(text).items() if verdict == "FAIL"] == [
        "collective psum_scatter",
        "transform zero, stage 2",
    ]
    assert "on rank 1: the relative error is 0.01," in text


def test_a_kernel_that_disagrees_with_torch_is_noticed(monkeypatch, capfd):
    monkeypatch.setenv("COLOFUNC_KERNELS", "0")
    assert main(["doctor", "--only", "kernel"]) == 0 and "skip  kernels" in capfd.readouterr().out
    monkeypatch.setattr(colofunc_kernels, "available", lambda device: True)
    for kernel, factor in ((rope_forward, 1), (rope_backward, 1.1)):
        monkeypatch.setitem(vars(kernel), "triton", lambda *x, k=kernel, f=factor: k.torch(*x) * f)
        monkeypatch.setattr(kernel, "_passed", {})
    assert main(["doctor", "--only", "rope"]) == 2
    assert list(verdicts(text := capfd.readouterr().out).values()) == ["ok", "ok", "FAIL"]
    assert "rope_backward disagrees with torch for torch.float32" in text


@pytest.mark.parametrize("error", [lambda: float("nan"), lambda: 1 / 0])
def test_a_nan_or_an_exception_fails_the_command(error, monkeypatch, capfd):
    monkeypatch.setattr(checks, "collectives", lambda *_: [checks.Check("collective odd", error, 1)])
    assert main(["doctor", "--only", "odd"]) == 2
    assert verdicts(capfd.readouterr().out) == {"environment": "ok", "collective odd": "FAIL"}


def test_a_hang_ends_in_a_timeout(printed):
    def work():
        checks.collectives = lambda *_: [checks.Check("collective stuck", lambda: time.sleep(100 * cf.rank()) or 0, 1)]
        cf.unshard(cf.place(torch.ones(2), cf.P("dp"), mesh=cf.Mesh("cpu", dp=2)))  # so that both are ready
        doctor.examine(cf.Mesh("cpu", dp=2), ["stuck"], 1)

    with pytest.raises(cf.Error, match="died with exit code 1"):
        cf.launch(work, 2)
    assert "FAIL  collective stuck: on rank" in (text := printed.read_text()) and "no answer in 1 seconds" in text


def test_tasks_of_a_plain_srun_find_each_other(tmp_path, printed):
    (scontrol := tmp_path / "scontrol").write_text(
        '#!/bin/sh\n[ "$3" = "node[1-2]" ] && echo 127.0.0.1 && echo other\n'
    )
    scontrol.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def task():
        rank = str(cf.rank())
        cf.runtime.world.stop()
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        slurm = {"STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "1(x2)", "STEP_NODELIST": "node[1-2]", "JOB_ID": "7"}
        slurm |= {"PROCID": rank, "NODEID": rank, "LOCALID": "0"}
        os.environ.update({f"SLURM_{name}": value for name, value in slurm.items()})
        os.environ.update(MASTER_PORT=port, PATH=f"{tmp_path}:{os.environ['PATH']}")
        return main(["doctor", "--only", "ppermute"])

    assert cf.launch(task, 2) == [0, 0]
    assert "All 2 checks passed on 2 ranks" in printed.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks 0", "--ranks: expected an integer from 1"),
        ("--timeout nan", "--timeout: expected a number"),
        ("--only nothing", "They are collective psum;"),
        ("--device cuda --ranks 255", "has 255 ranks for"),
    ],
)
def test_mistakes(words, message, capfd):
    assert main(["doctor", *words.split()]) == 2 and message in capfd.readouterr().err
