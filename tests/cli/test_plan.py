import json

import pytest
import torch

import colofunc as cf
from colofunc.cli import main, shapes
from colofunc.core import tree
from colofunc.planner import finalists

CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 32, "n_positions": 16}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(shapes.PRESETS, "tiny", (cf.models.gpt.Config(vocabulary=32, layers=1, heads=2, width=8), 16))
    monkeypatch.setattr(finalists, "_COMPILED", 1)


@pytest.mark.parametrize(
    ("name", "count"), [("gpt2", 124_439_808), ("llama3-8b", 8_030_261_248), ("Llama3-70B", 70_553_706_496)]
)
def test_presets_have_the_published_sizes(name, count):
    assert sum(x.numel() for x in tree.leaves(shapes.shapes_of(name, None).params)) == count


def test_json_lists_plans_whose_code_runs(capsys):
    words = "plan --model tiny --hosts 2 --gpus 1 --device v100 --batch 8 --memory 1GiB --json"
    assert main(words.split()) == 0
    found = json.loads(capsys.readouterr().out)
    times = [plan["seconds"] for plan in found["plans"]]
    assert (found["ranks"], found["batch"], found["length"]) == (2, 8, 16)
    assert len(times) > 1 and times[1:] == sorted(times[1:]) and times[0] <= 1.02 * min(times)
    for plan in found["plans"]:
        exec(plan["code"], scope := {"cf": cf, "torch": torch, "loss": lambda params, batch: None})
        assert scope["mesh"].shape == plan["mesh"] and "float16, loss_scale='dynamic'" in plan["code"]


def test_a_config_file_on_a_cluster_file(tmp_path, capsys):
    (config := tmp_path / "model\x1b.json").write_text(json.dumps(CONFIG))
    cf.planner.cluster("cpu", gpus=1).save(tmp_path / "cluster.json")
    assert main(["plan", "--model", str(config), "--cluster", str(tmp_path / "cluster.json")]) == 0
    text = capsys.readouterr().out
    assert "1,272 params, 2 rows of 16 tokens" in text and "mesh = cf.Mesh(pp=1, dp=1, tp=1)" in text
    assert "\x1b" not in text and "precision" not in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model tiny --device h1000", "no preset"),
        ("--model tiny --cluster x.json --gpus 2", "leave --gpus out"),
        ("--model tiny --cluster missing.json", "Cannot read the cluster"),
        ("--model tiny --hosts 0", "from 1 to"),
        ("--model tiny --hosts 65536", "at most 65536 devices"),
        ("--model gpt2 --length 2048", "1024 positions"),
        ("--model tiny --memory much", "memory must be"),
        ("--model ./no/such/llama3-8b", "Did you mean llama3-8b"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    assert main(["plan", *words.split()]) == 2
    assert message in capsys.readouterr().err
