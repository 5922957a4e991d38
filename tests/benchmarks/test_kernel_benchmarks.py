import dataclasses
import importlib
import json
import pkgutil
from unittest import mock

import colofunc_kernels
import pytest
import torch
from colofunc_kernels.choice import Kernel

from benchmarks import sparse_attention
from benchmarks.kernels import cli, row_cases


def all_kernels():
    names = [found.name for found in pkgutil.iter_modules(colofunc_kernels.__path__, "colofunc_kernels.")]
    return {x.__name__ for name in names for x in vars(importlib.import_module(name)).values() if isinstance(x, Kernel)}


def run(tmp_path, *options):
    status = cli.main(["--tiny", "--json", str(tmp_path / "results.json"), *options])
    return status, json.loads((tmp_path / "results.json").read_text())


def test_the_tiny_mode_checks_every_kernel(tmp_path, capsys):
    status, report = run(tmp_path, "--no-compile")
    cases = report["cases"]
    assert status == 0 and report["interpreted"] and "times mean nothing" in capsys.readouterr().out
    assert {name for case in cases.values() for name in case["kernels"]} == all_kernels()
    assert all(row["right"] for case in cases.values() for name, row in case["contenders"].items() if name != "liger")
    assert [name.split()[0] for name, case in cases.items() if case["verdict"]] == ["adamw", "attention"]


def test_a_wrong_gradient_a_failure_and_a_fallback_are_reported(tmp_path, capsys):
    def cases(bench):
        (case,) = (case for case in row_cases.layers(bench) if case.name == "swiglu")
        yield dataclasses.replace(case, name="wrong", ours=lambda a, b: case.ours(a, b) + a - a.detach())
        yield dataclasses.replace(case, name="broken", ours=lambda a, b: 1 / 0)
        yield dataclasses.replace(case, name="on torch", ours=case.eager)

    with mock.patch.object(cli, "GROUPS", [cases]):
        status, report = run(tmp_path, "--only", "wrong", "broken", "on torch")
    assert (status, report["wrong"]) == (1, ["wrong", "broken", "on torch"])
    assert report["cases"]["broken"]["contenders"]["compile"]["right"]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("WRONG", "ZeroDivisionError", "no Triton kernel ran"))


@pytest.mark.parametrize(("seconds", "right", "wins"), [(0.5, True, True), (0.99, True, False), (0.5, False, False)])
def test_ours_wins_only_if_it_is_right_and_clearly_faster(seconds, right, wins):
    rows = {"ours": {"both": {"seconds": seconds}, "right": right}, "flash": {"both": {"seconds": 1.0}}}
    assert cli.verdict({"vendor": "flash", "contenders": rows}) == {"speedup": 1 / seconds, "ours_wins": wins}


def test_with_no_gpu_nothing_is_measured(capsys):
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert cli.main([]) == 2
    printed = capsys.readouterr()
    assert "no CUDA GPU" in printed.err and not printed.out


def test_an_unknown_case_lists_the_known_ones(capsys):
    assert cli.main(["--tiny", "--only", "nothing"]) == 2
    assert "linear_cross_entropy" in capsys.readouterr().err


def test_sparse_attention_is_checked_and_timed(capsys):
    sparse_attention.main(["--length", "100", "--dim", "4", "--rounds", "1"])
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(sparse_attention.PATTERNS)
