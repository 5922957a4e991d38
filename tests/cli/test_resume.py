"""Runs that are stopped, killed and moved."""

import os
import signal
import socket
import subprocess
import sys
import threading
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import survival
from colofunc.cli import main, train

linux = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")


def steps_of(records):
    return [record["step"] for record in records]


@pytest.mark.filterwarnings("ignore:latest.. passes over")
def test_a_run_goes_back_to_its_last_checkpoint_and_logs_each_step_once(trainer, capsys):
    expected = trainer("--steps 7 --save-every 2 --keep 3 --eval-every 3 --dropout 0.5")
    saved = trainer.out / "checkpoints"
    assert sorted(os.listdir(saved)) == ["step-4", "step-6", "step-7"]
    assert [record["step"] for record in expected if "val_loss" in record] == [3, 6, 7]
    for path in (*(saved / "step-7").glob("*.safetensors"), *(saved / "step-6").glob("*.json")):
        path.unlink()
    with (trainer.out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    assert trainer() == expected and "step-4" in capsys.readouterr().out
    events = EventAccumulator(str(trainer.out / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == steps_of(expected)
    assert trainer() == expected and "has made 7 steps" in capsys.readouterr().out
    assert main(["train", "--out", str(saved)]) == 2 and "Name the run's folder" in capsys.readouterr().err

    with mock.patch.object(train, "run"):  # a start that dies before it saves
        trainer("--steps 8")
    assert steps_of(trainer()) == [*range(1, 9)]

    for path in saved.glob("*/*.safetensors"):
        path.unlink()
    assert main(trainer.words()) == 2 and "is whole" in capsys.readouterr().err and len(trainer.records()) == 8


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_all_ranks_with_a_save(number, trainer):
    def send():
        while not done.wait(0.01):
            if survival.logged(trainer.out):
                return os.kill(os.getpid(), number)

    done = threading.Event()
    threading.Thread(target=send, daemon=True).start()
    try:
        records = trainer(f"--steps 100000 --mesh dp={1 + (number == signal.SIGTERM)} --save-every 0")
    finally:
        done.set()
    assert len(records) < 100000 and os.listdir(trainer.out / "checkpoints") == [f"step-{len(records)}"]


def test_a_run_that_diverges_stops_unsaved_and_the_flag_finds_the_op(trainer, capsys):
    words = trainer.words("--steps 9 --optimizer sgd --lr 1e30 --clip 0 --save-every 1")
    assert main(words) == 2 and "--debug-nans" in capsys.readouterr().err
    *good, last = trainer.records()
    assert None in last.values() and max(os.listdir(trainer.out / "checkpoints")) == f"step-{len(good)}"
    with mock.patch.dict(os.environ):
        assert main([*words, "--debug-nans"]) == 2
    assert "gpt.py:" in capsys.readouterr().err


@linux
def test_a_run_that_is_killed_ends_with_the_same_bits(trainer, tmp_path):
    found = survival.survive(tmp_path, ["save", "step"], "dp=2", "dp=1", trainer.words()[5:], seed=1)
    assert found.passed and found.tensors > 30, found


@linux
def test_torchrun_takes_a_run_over_and_restarts_it(trainer, tmp_path):
    settings = "--steps 60 --save-every 5 --dropout 0.1"
    expected = trainer.at(tmp_path / "alone")(settings)
    assert steps_of(trainer(f"{settings} --time-limit 0")) == [1]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node=2 --max-restarts=1 --master-addr=127.0.0.1 --master-port={port}"
    )
    command = [sys.executable, *torchrun.split(), "-m", "colofunc", "train", "--out", str(trainer.out), "--sample", "9"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as process:
        try:
            survival.wait_until(lambda: survival.logged(trainer.out) > 12, process)
            os.kill(survival.ranks_of(process.pid)[1], signal.SIGKILL)
            printed = process.communicate(timeout=120)[0].decode()
        finally:
            process.terminate()
    assert process.returncode == 0 and "dp=2" in printed
    assert printed.count("Resuming from") == 2 and printed.count("A sample:") == 1
    assert trainer.records() == [pytest.approx(record, abs=1e-4) for record in expected]
