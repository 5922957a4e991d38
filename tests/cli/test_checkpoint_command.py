import argparse
import dataclasses

import pytest
import torch
import transformers

import colofunc as cf
from colofunc.cli import checkpoint
from colofunc.models import bert, gpt

TOKENS = torch.arange(6).view(2, 3)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    checkpoint.add_parser(parser.add_subparsers())

    def run(*arguments):
        options = parser.parse_args(["checkpoint", *arguments])
        options.run(options)
        return capsys.readouterr().out

    return run


def as_the_trainer_does(params, model, config):
    state = cf.TrainState(params, (), torch.tensor(5), torch.tensor(0))
    cf.checkpoint.save("run", {"state": state, "data": {"epoch": 1}, "run": {"model": model, "config": config}})


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits


def test_inspect_lists_the_leaves(run):
    as_the_trainer_does({"w\x1b": torch.ones(20, 30)}, "größe", None)
    text = run("inspect", "run")
    assert "format version 1" in text and "3 tensors, 602 elements, 2.4 kB" in text
    lines = {tuple(line.split(maxsplit=1)) for line in text.splitlines()}
    assert {(r"state/params/w\x1b", "float32[20, 30]"), ("state/step", "int64[] = 5"), ("run/model", "'größe'")} < lines


def test_verify_names_the_damaged_file_and_leaf(run, tmp_path):
    cf.checkpoint.save("run", {"a": torch.zeros(2), "b": torch.ones(300_000)})
    assert run("verify", "run") == f"{tmp_path / 'run'} is whole: all 1.2 MB match their checksums.\n"
    with (file := next(tmp_path.rglob("*.safetensors"))).open("r+b") as opened:
        opened.seek(1_100_000)
        opened.write(b"oops")
    with pytest.raises(cf.Error, match=f"{file.name} is damaged: a block of b "):
        run("verify", "run")


def test_export_knows_the_trainers_own_model(run):
    config = gpt.Config(vocabulary=7, length=4, layers=1, heads=2, width=8, bias=False)
    as_the_trainer_does(params := gpt.init(config), "gpt", dataclasses.asdict(config))
    run("export", "run", "out")
    torch.testing.assert_close(logits("out"), gpt.apply(params, TOKENS, config))
    run("export", "run", "half", "--dtype", "bfloat16")
    assert logits("half").dtype == torch.bfloat16


def test_export_takes_a_hugging_face_model_from_the_run_or_from_a_flag(run, tmp_path):
    config = transformers.GPT2Config(vocab_size=7, n_layer=1, n_head=2, n_embd=8, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    config.save_pretrained("base")
    (tmp_path / "base" / "vocab.json").write_text("{}")
    as_the_trainer_does(params := cf.from_module(model)[0], "base", config.to_dict())
    cf.checkpoint.save("mine", {"average": [params]})
    run("export", "run", "first")
    run("export", "mine", "second", "--config", "base", "--params", "average/0")
    for folder in ("first", "second"):
        assert torch.equal(logits(folder), model(TOKENS).logits) and (tmp_path / folder / "vocab.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export run out", "only gpt and llama"),
        ("export run out --params state/none", "no dict at state/none"),
        ("export bare out", "Give --config"),
        ("export bare out --config run", "no config.json in run"),
        ("verify ./absent", "no such folder"),
    ],
)
def test_a_mistake_is_explained(run, tmp_path, arguments, message):
    as_the_trainer_does({}, "bert", dataclasses.asdict(bert.Config()))
    cf.checkpoint.save("bare", {"weight": torch.ones(1)})
    with pytest.raises(cf.Error, match=message):
        run(*arguments.split())
    assert not (tmp_path / "out").exists()
