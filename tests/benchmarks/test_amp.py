import json

import pytest

from benchmarks import amp

FAST = 1e15  # gigabits
PROFILE = {"1": [0, 0, 5.0, 5.0, 0, 0, 1e-9, 1e-9], "2": [0.5, 0, 4.0, 4.0, 0, 0, 1e-9, 1e-9]}


def trials(*hosts):
    runs = [(2, 1, 1, 2, [0, 8]), (2, 1, 1, 1, [0, 8]), (1, 2, 1, 4, [0, 8]), (1, 1, 2, 1, [0, 3, 8])]
    return {
        "model": {"layers": 2, "width": 8, "sequence": 4, "vocabulary": 16, "global_batch": 4},
        "hosts": [{"gpus": 1, "between_hosts_gbit": FAST, "within_host_gbit": FAST, **host} for host in hosts],
        "forward_s_per_sample_by_tp": PROFILE,
        "trials": [
            dict(zip(("dp", "tp", "pp", "microbatch_size", "stage_starts"), run), measured_s=time)
            for run, time in zip(runs, (1.0, 2.0, None, 3.0))
        ],
    }


def test_the_profile_is_split_into_work_launching_and_traffic():
    """A block is 4 of work and 1 of launching, and an all-reduce takes 0.5."""
    expected = [2 * 3 * (2 * 4 + 1), 2 * 3 * 2 * 5, 2 * 3 * (4 * 2 + 1) + 10 * 4 * 0.5, 5 * 3 * 5]
    assert amp.predictions(trials({}, {})) == pytest.approx(expected)


def test_a_host_may_have_a_profile_of_its_own():
    slow = {"forward_s_per_sample_by_tp": {tp: [2 * time for time in times] for tp, times in PROFILE.items()}}
    assert amp.predictions(trials({}, slow))[0] == pytest.approx(2 * amp.predictions(trials({}, {}))[0])


def test_the_command_scores_the_trials_that_ran(tmp_path, capsys):
    (path := tmp_path / "trials.json").write_text(json.dumps(trials({}, {})))
    assert amp.main([str(path)]) == 0
    assert capsys.readouterr().out.split()[-4:-1] == ["colofunc", "1.000", "1"]
    path.write_text('{"trials": [{}]}')
    assert amp.main([str(path)]) == 2 and "lacks 'measured_s'" in capsys.readouterr().err
