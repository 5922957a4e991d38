import contextlib
import math

import pytest
import served
import torch
from served import END, LENGTH, greedy
from simulator import simulate

import colofunc as cf
from colofunc.checkpoint.files import File
from colofunc.cli import _parse, main, source
from colofunc.cli.text import printable
from colofunc.core import tree


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(capsys):
    def generate(model, words="--temperature 0 --max-tokens 8", prompt="To be", status=0):
        capsys.readouterr()
        assert main(["generate", "--model", str(model), "--prompt", prompt, *words.split()]) == status
        return capsys.readouterr()[bool(status)]

    return generate


def shown(text):
    return printable(f"To be{text}\n")


def test_flags(folder, generate):
    plain = greedy("To be", 8)
    for words in ("--temperature 0", "--top-k 1", "--top-p 1e-6"):
        assert generate(folder, f"{words} --max-tokens 8") == shown(plain)
    assert generate(folder, "--top-k 1 --max-length 9") == shown(plain[:4])
    assert generate(folder, f"--top-k 1 --stop never --stop={plain[3]}") == shown(plain[: plain.index(plain[3])])
    assert generate(folder, "--beam-width 3 --max-tokens 4") == shown(greedy("To be", 4, num_beams=3))
    drawn = [generate(folder, f"--max-tokens 8 {seed}") for seed in ("--seed 1", "--seed 1", "", "")]
    assert drawn[0] == drawn[1] and len(set(drawn)) == 3


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_llamas_begin_with_their_own_token(kind, tmp_path, generate):
    assert generate(served.save(tmp_path, kind)) == shown(greedy([END, *b"To be"], 8, kind=kind))


@pytest.mark.parametrize(("kind", "sizes"), [("gpt2", {"tp": 2}), ("llama", {"pp": 2, "tp": 2})])
def test_each_rank_reads_only_its_slices(kind, sizes, tmp_path, monkeypatch):
    model, _ = source.from_flags(_parse(["serve", "--model", str(served.save(tmp_path, kind)), "--dtype", "bfloat16"]))
    read, sizes_read = File.read, []
    monkeypatch.setattr(File, "read", lambda *args: sizes_read.append(args[-1].numel()) or read(*args))

    def work(mesh):
        params = model.engine(mesh).params
        return sum(x.numel() for x in tree.leaves(cf.local(params))), cf.unshard(params)

    held, whole = zip(*simulate(sizes, work, alike=True))
    expected = cf.models.from_huggingface(served.tiny(kind))[1]
    torch.testing.assert_close(whole[0], tree.map_tensors(torch.Tensor.bfloat16, expected), rtol=0, atol=0)
    assert sum(sizes_read) == sum(held) < 0.7 * math.prod(sizes.values()) * served.tiny(kind).num_parameters()


def test_local_ranks(folder, tmp_path, monkeypatch):
    def work(*args, stream=cf.cli.generate._stream, path=tmp_path / "printed"):
        with path.open("a") as file, contextlib.redirect_stdout(file):
            stream(*args)

    monkeypatch.setattr(cf.cli.generate, "_stream", work)
    words = "--mesh pp=2 --top-k 1 --max-tokens 8"
    assert main(["generate", "--model", str(folder), "--prompt", "To be", *words.split()]) == 0
    assert (tmp_path / "printed").read_text() == shown(greedy("To be", 8))


def test_a_run_gives_its_newest_weights(trainer, generate, monkeypatch):
    trainer("--steps 4 --save-every 2 --lr 0.1")
    saved = cf.checkpoint.load(trainer.out / "checkpoints/step-4")
    tokenizer, config = cf.data.Tokenizer(**saved["run"]["tokenizer"]), cf.models.gpt.Config(**saved["run"]["config"])
    tokens = torch.from_numpy(tokenizer.encode("the"))
    while len(tokens) < 8:  # all that fit
        logits = cf.models.gpt.apply(saved["state"].params, tokens[None], config)
        tokens = torch.cat([tokens, logits[:, -1].argmax(-1)])

    read, names = File.read, set()
    monkeypatch.setattr(
        File, "read", lambda file, name, *args: names.add((file.path.parent.name, name)) or read(file, name, *args)
    )
    for model in (trainer.out, trainer.out / "checkpoints", trainer.out / "checkpoints/step-4"):
        assert generate(model, "--temperature 0", "the") == printable(tokenizer.decode(tokens)) + "\n"
    assert {step for step, _ in names} == {"step-4"} and not [name for _, name in names if "/mu/" in name]
    assert "--prompt cannot be encoded: The alphabet lacks" in generate(trainer.out, "", "☃", status=2)


def test_a_run_that_tuned_a_hugging_face_model(folder, data, tmp_path, generate):
    words = f"--model {folder} --data {data} --out {tmp_path} --steps 1 --lr 0 --length 8 --batch 2 --held-out 0"
    assert main(["train", *words.split(), "--sample", "0"]) == 0
    assert generate(tmp_path) == shown(greedy("To be", 8))


def test_mistakes(folder, tmp_path, generate):
    for words, message in {
        "--temperature nan": "--temperature must be a number",
        "--beam-width 2 --top-k 5": "--top-k is for sampling, and --beam-width asks",
        f"--max-tokens {LENGTH}": f"--max-tokens is {LENGTH}, but a prompt of 5 tokens leaves room for {LENGTH - 5}",
        "--max-length 1000": f"more than the model's {LENGTH} positions",
        "--mesh xp=2": "no axis 'xp'",
        f"--tokenizer {tmp_path / 'none.json'}": "--tokenizer: Cannot load",
    }.items():
        assert message in generate(folder, words, status=2)
    assert "--prompt must be text" in generate(folder, prompt="", status=2)
    assert "is not a folder with a run" in generate(tmp_path, status=2)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "of the type bert" in generate(tmp_path, status=2)
    (tmp_path / "run.json").write_text("{}")
    assert "no whole checkpoint yet" in generate(tmp_path, status=2)
    cf.checkpoint.save(tmp_path / "other", {"weight": torch.ones(2)})
    assert "not saved by `colofunc train`" in generate(tmp_path / "other", status=2)
