import dataclasses
import json
import math
import os
import socket
import subprocess
import sys
from pydoc_data.topics import topics

import optree
import pytest
import torch

import colofunc as cf
from colofunc.cli import main, text, train
from colofunc.models import gpt

STEPS = 3


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Escape characters are common enough in it to turn up in any sample."""
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(topics["specialnames"][:3000].replace(" ", "\x1b"), "utf-8")
    return path


def arguments(data, out, *more):
    return ["train", "--data", str(data), "--out", str(out), "--steps", str(STEPS), *more]


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def expected(data):
    """The recipe as a plain torch loop, from the same first weights and batches."""
    corpus = text.load(data, 64)
    config = dataclasses.replace(train.MODEL, vocabulary=len(corpus.alphabet))
    tokens, generator = corpus.train.long(), torch.Generator().manual_seed(0)

    def batch(rows):
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}

    starts = [torch.randint(len(tokens) - 64, (12,), generator=generator) for _ in range(STEPS)]
    batches = [batch(tokens.unfold(0, 65, 1)[each]) for each in starts]
    step = cf.train_step(gpt.loss, cf.optim.sgd(0.0), mesh=cf.Mesh("cpu"))
    params = cf.unshard(step.init(lambda: gpt.init(config), batches[0], config).params)
    leaves = [leaf.requires_grad_() for leaf in optree.tree_leaves(params)]
    groups = [{"params": [x for x in leaves if x.dim() == dims], "weight_decay": 0.1 * (dims - 1)} for dims in (1, 2)]
    optimizer, found = torch.optim.AdamW(groups, betas=(0.9, 0.99)), []
    for number, each in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = 1e-4 + 9e-4 * (1 + math.cos(math.pi * number / STEPS)) / 2
        optimizer.zero_grad()
        (loss := gpt.loss(params, each, config)).backward()
        torch.nn.utils.clip_grad_norm_(leaves, 1.0)
        optimizer.step()
        found.append({"step": number + 1, "loss": loss.item()})
    found[-1]["val_loss"] = gpt.loss(params, batch(corpus.held_out.long().unfold(0, 65, 64)), config).item()
    return [pytest.approx(record, abs=1e-4) for record in found]


def test_one_process_follows_the_recipe_and_prints_a_harmless_sample(data, expected, tmp_path, capsys):
    assert main(arguments(data, tmp_path / "new" / "run")) == 0
    assert records(tmp_path / "new" / "run") == expected
    out, bar = capsys.readouterr()
    assert "loss=" in bar and "tokens/s=" in bar
    assert "\x1b" not in out and r"\x1b" in out.partition("A sample:")[2]


def test_eight_ranks_have_the_same_losses(data, expected, tmp_path):
    assert main(arguments(data, tmp_path, "--mesh", "pp=2,dp=2,tp=2")) == 0
    assert records(tmp_path) == expected


def test_under_torchrun_its_ranks_share_the_batch(data, expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *torchrun, "-m", "colofunc", *arguments(data, tmp_path)]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "dp=2" in done.stdout and done.stdout.count("A sample:") == 1
    assert records(tmp_path) == expected


def test_validation_weighs_every_window_alike_and_is_bounded():
    def mean_target(batch):
        return batch["targets"][batch["targets"] != -100].double().mean()

    tokens = torch.arange(64 * 50 + 1)  # a full batch and a short one
    assert train.validate(mean_target, tokens) == pytest.approx(tokens[1:].double().mean().item())
    tokens, seen = torch.arange(64 * 10_000), []
    spread = train.validate(lambda batch: seen.append(len(batch["tokens"])) or mean_target(batch), tokens)
    assert sum(seen) <= 2048 and spread == pytest.approx(len(tokens) / 2, rel=1e-3)


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """What the command would have started, in an empty working folder."""
    found = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "run", lambda *args: found.append(args))
    monkeypatch.setattr(cf, "launch", lambda fn, nprocs, *args: found.append(args))
    return found


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data missing.txt", "cannot read missing.txt"),
        ("--data .", "cannot read ."),
        ("--data \x1b[2J", r"cannot read \x1b[2J"),
        ("--mesh dp", "'dp' is not an axis with a positive size"),
        ("--mesh dp=0", "'dp=0' is not"),
        ("--mesh dp=two", "'dp=two' is not"),
        ("--mesh dp=2;tp=2", "'dp=2;tp=2' is not"),
        ("--mesh db=2", "no axis 'db'"),
        ("--mesh dp=2,dp=2", "'dp' is given twice"),
        ("--mesh dp=-1,tp=-1", "only one size may be -1"),
        ("--mesh dp=1000", "the 12 rows"),
        ("--mesh tp=8", "the 4 heads"),
        ("--mesh pp=5", "the 4 layers"),
        ("--steps 0", "--steps must be at least 1"),
        ("--steps many", "--steps: invalid int"),
        ("--seed -1", "--seed must be"),
        ("--epochs 3", "unrecognized arguments: --epochs"),
        ("--out file", "cannot write in file: it is not a folder"),
        ("--out file/run", "cannot write in file"),
        ("--out old", "old already has a run"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(words, message, calls, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "metrics.jsonl").write_text('{"step": 1}\n')
    assert main(["train", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("colofunc: error: ") and message in line
    assert not calls and not (tmp_path / "runs").exists()
    assert records(tmp_path / "old") == [{"step": 1}]


def test_the_mesh_must_have_the_launchers_ranks(calls, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert main(["train", "--mesh", "dp=2"]) == 2
    assert "has 2 ranks, but the launcher started 4" in capsys.readouterr().err
    assert main(["train", "--mesh", "dp=-1, tp=2"]) == 0
    assert calls[0][1].shape == {"dp": 2, "tp": 2}


def test_each_run_with_no_out_takes_a_new_folder(calls):
    assert main(["train"]) == main(["train"]) == 0
    assert [log.parts for *_, log in calls] == [("runs", number, "metrics.jsonl") for number in "12"]


def test_too_few_gpus_mean_the_cpu(calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert main(["train"]) == main(["train", "--mesh", "dp=2"]) == 0
    assert [mesh.device.type for _, mesh, *_ in calls] == ["cuda", "cpu"]
