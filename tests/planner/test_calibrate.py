import os

import pytest

import colofunc as cf
from benchmarks import predictions
from colofunc.cli import main
from colofunc.planner import LINKS, Cluster


def test_bytes_and_memory_are_as_predicted_on_real_ranks():
    def work():
        models = predictions.models(scale=2)
        for name in ("ZeRO-3", "1F1B", "ring attention"):
            trial = predictions.Trial(case := predictions.CASES[name], models[case.model])
            trial.time()
            yield trial.result(cf.planner.cluster("cpu", gpus=2))

    for result in cf.launch(lambda: list(work()), 2)[0]:
        assert result.sent[0] == result.sent[1] > 0
        assert result.memory[0] == pytest.approx(result.memory[1], rel=0.1)


def test_the_command_measures_unequal_hosts_under_a_launcher(tmp_path):
    def work():
        os.environ["GROUP_RANK"] = str(cf.rank() // 2)
        return main(["calibrate", "--device", "cpu", "--rounds", "1", "--out", str(tmp_path / "cluster.json")])

    assert cf.launch(work, 3) == [0, 0, 0]
    pair, single = Cluster.load(tmp_path / "cluster.json").hosts
    assert (pair.count, single.count, pair.device.overlaps) == (2, 1, False)
    assert pair.within != single.within == LINKS["loopback"] and LINKS["ethernet-10"] not in (
        pair.between,
        single.between,
    )
    assert 1e7 < pair.device.peak("float32") < 1e14 and 1e6 < pair.device.bandwidth < 1e13


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks 0", "from 1 to 256"),
        ("--rounds 0", "from 1 to 1000"),
        ("--device cuda --ranks 200", "has 200 ranks for"),
        ("--out absent/cluster.json", "a folder that exists"),
        ("--out .", "must be a file"),
        ("--out notes.txt", "is not a cluster file"),
    ],
)
def test_mistakes_are_refused_before_any_rank_starts(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["calibrate", *words.split()]) == 2
    assert message in capsys.readouterr().err and (tmp_path / "notes.txt").read_text() == "mine"
