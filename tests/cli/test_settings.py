"""What the trainer makes of its flags, its TOML file and its data, before any rank starts."""

import re
from pathlib import Path

import pytest
import torch

import colofunc as cf
from colofunc.cli import folder, main, options, train


@pytest.fixture
def jobs(monkeypatch, tmp_path, data):
    """What the command would have started, in a working folder with a few files."""
    found = []

    def run(job, deadline):
        found.append(job)
        (job.out / "metrics.jsonl").write_text('{"step": 1}\n')

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "run", run)
    monkeypatch.setattr(cf, "launch", lambda fn, nprocs, *args: [run(*args)])
    Path("a.txt").write_bytes(data.read_bytes())
    Path("short.txt").write_text("a" * 648 + "\n")
    Path("empty.txt").touch()
    Path("old").mkdir()
    Path("old/metrics.jsonl").write_text('{"step": 1}\n')
    cf.data.write_indexed("raw", [[7] * 900, [300]], vocabulary=999)
    cf.data.prepare("a.txt", "bytes")
    return found


def refusal(words, capsys):
    assert main(["train", *words.split()]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data missing.txt", "missing.txt: there is no such file"),
        ("--data .", "it is a folder"),
        ("--data \x1b[2J", r"\x1b[2J: there is no such file"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data short.txt", "short.txt is too short: it has 649 tokens, and needs 650"),
        ("--data raw --tokenizer bytes", "token 300 at position 900, which is outside the model's vocabulary of 256"),
        ("--data raw a.txt", "raw does not say what its tokens mean"),
        ("--data bytes --tokenizer characters", "bytes was prepared with the tokenizer bytes"),
        ("--weights 1 2", "--weights has 2 numbers, and --data 1"),
        ("--val-data a.txt --held-out 0.2", "takes the place of --held-out"),
        ("--mesh dp", "'dp' is not an axis with a positive size"),
        ("--mesh dp=0", "'dp=0' is not"),
        ("--mesh dp=2;tp=2", "'dp=2;tp=2' is not"),
        ("--mesh db=2", "no axis 'db'"),
        ("--mesh dp=2,dp=2", "'dp' is given twice"),
        ("--mesh dp=-1,tp=-1", "only one size may be -1"),
        ("--mesh dp=1000", "the 12 rows"),
        ("--mesh tp=8", "the 4 heads"),
        ("--mesh pp=5", "the 4 layers"),
        ("--mesh ep=2", "the 0 experts"),
        ("--mesh pp=2 --schedule 2f2b", "no schedule '2f2b'"),
        ("--steps 0", "--steps must be at least 1"),
        ("--steps many", "--steps: invalid int"),
        ("--seed -1", "--seed must be"),
        ("--lr nan", "--lr must be a number"),
        ("--dropout 1", "at least 0 and below 1"),
        ("--warmup 5000", "less than --decay-steps"),
        ("--min-lr 0.1", "must not exceed --lr 0.001"),
        ("--remat-budget lots", "'lots'"),
        ("--time-limit soon", "'soon' is not a time"),
        ("--epochs 3", "unrecognized arguments: --epochs"),
        ("--batch-size 3", "Did you mean --batch?"),
        ("--heads 3", "--heads 3 must divide --width 128"),
        ("--model vit", "vit takes images"),
        ("--model ./old", "cannot load"),
        ("--model-config hiden=3", "Did you mean hidden?"),
        ("--model-config bias=3", "bias cannot be 3"),
        ("--offload-budget 1GiB", "needs --offload"),
        ("--out a.txt", "cannot write in a.txt: it is not a folder"),
        ("--out a.txt/run", "cannot write in a.txt"),
        ("--out old", "old already has a run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(words, message, jobs, tmp_path, capsys):
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    (line,) = refusal(words if "--data" in words else f"--data a.txt {words}", capsys).splitlines()
    assert line.startswith("colofunc: error: ") and message in line
    assert not jobs and {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_toml_file_gives_what_flags_do_and_flags_win(encoding, jobs):
    text = (
        'data = "a.txt"\nsteps = 1e3\nsave-every = 7\nlr = 1\nseed = 1\nmesh = {tp = 2}\n[model_config]\nbias = true\n'
    )
    Path("run.toml").write_text(text, encoding, newline="\r\n")
    assert main(["train", "--config", "run.toml", "--seed", "2", "--model-config", "eps=0.1"]) == 0
    words = "--data a.txt --steps 1000 --save-every 7 --lr 1 --seed 2 --mesh tp=2 --model-config bias=true eps=0.1"
    assert main(["train", *words.split()]) == 0
    assert jobs[0].settings == jobs[1].settings and jobs[0].model.config["bias"] is True
    assert [job.out for job in jobs] == [Path("runs/1"), Path("runs/2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("save_evry = 3", "unknown key 'save_evry'. Did you mean save_every?"),
        ("[training]\nsteps = 3", "Settings are in no table"),
        ("steps = 2.5", "steps must be an integer, not 2.5"),
        ("steps = true", "steps must be an integer, not True"),
        ("zero = 4", "zero must be one of 0, 1, 2, 3"),
        ("\nsteps: 3", "line 2"),
    ],
)
def test_a_mistake_in_the_toml_file_is_named(text, message, jobs, capsys):
    Path("run.toml").write_text(text)
    assert re.search(f"run.toml.*{re.escape(message)}", refusal("--config run.toml", capsys))


def test_a_run_remembers_its_meaning_and_refuses_another(jobs, capsys):
    assert main(["train", *["--data", "a.txt", "--out", "run", "--steps", "50", "--lr", "0.5", "--mesh", "dp=2"]]) == 0
    message = refusal("--out run --lr 0.25 --batch 6 --seed 0", capsys)
    assert "--lr  was 0.5, and is now 0.25" in message and "--batch  was 12" in message and "--seed" not in message
    Path("b.txt").write_bytes(Path("a.txt").read_bytes().replace(b"the", b"eht", 1))
    assert "run on other tokens, which came from" in refusal("--out run --data b.txt", capsys)

    Path("a.txt").rename("moved.txt")
    assert main(["train", *["--out", "run", "--data", "moved.txt", "--steps", "90"]]) == 0
    settings = jobs[-1].settings
    assert (settings.lr, settings.steps, settings.decay_steps, settings.warmup, jobs[-1].mesh.size) == (
        0.5,
        90,
        50,
        5,
        1,
    )


def test_prepared_data_and_the_rows_that_it_gives(jobs):
    assert main(["train", "--data", "raw.idx", "--steps", "1"]) == 0
    assert main(["train", *["--data", "bytes", "--val-data", "a.txt", "--eval-rows", "5"]]) == 0
    raw, prepared = jobs
    assert (raw.model.vocabulary, raw.corpus.tokenizer, raw.settings.stride) == (301, None, 64)
    rows, held_out = prepared.corpus.rows(prepared.settings, 256)
    tokens = cf.data.IndexedDataset("bytes").tokens
    assert len(rows) == len(tokens) - 64 and len(held_out) == 5
    assert held_out[4]["tokens"].tolist() == tokens[64 * 40 : 64 * 41].tolist()


def test_two_runs_cannot_share_a_folder(jobs, monkeypatch, capsys):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    with folder.claimed("run"):
        assert "another run is using run" in refusal("--out run", capsys)


def test_under_a_launcher(jobs, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "has 2 ranks, but the launcher started 4" in refusal("--mesh dp=2", capsys)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    assert "give --out" in refusal("--mesh dp=-1,tp=2", capsys)


def test_too_few_gpus_mean_the_cpu(jobs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert main(["train"]) == main(["train", "--mesh", "dp=2"]) == 0
    assert [job.mesh.device.type for job in jobs] == ["cuda", "cpu"] and jobs[0].corpus.size(jobs[0].settings) > 10**5


def test_the_manual_and_the_help_have_every_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    for text in (capsys.readouterr().out, (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8")):
        assert set(map(options.flag, options.FIELDS)) <= set(re.findall(r"--[\w-]+", text))
