import dataclasses
import json
import math
import sys
import threading
from pathlib import Path

import pytest
import torch

import colofunc as cf
from benchmarks import gpt, meters, peers, report
from benchmarks.cli import main
from benchmarks.race import WARM_UP, Record, check_losses, race
from benchmarks.workload import load

WORKLOADS = Path(__file__).with_name("workloads.py")


def raced(name, contenders):
    def run():
        return race(contenders, load(f"{WORKLOADS}:{name}"), cf.Mesh("cpu", dp=2), rounds=1, tolerance=1e-4)

    return cf.launch(run, 2)[0]


def benchmarked(tmp_path, name, *flags):
    path = tmp_path / "results.json"
    assert main(["--workload", f"{WORKLOADS}:{name}", "--rounds", "2", "--json", str(path), *flags]) == 0
    return {result["comparison"]: result["contenders"] for result in json.loads(path.read_text())["results"]}


def one_device_losses(name, steps):
    workload = load(f"{WORKLOADS}:{name}")
    module = peers.LossModule(workload)
    optimizer = torch.optim.AdamW(module.parameters(), workload.learning_rate)
    losses = []
    for step in range(steps):
        loss = module(workload.batches[step % len(workload.batches)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return pytest.approx(losses, rel=1e-5)


def test_peers_train_as_the_pure_loss_does_on_one_device():
    names = ("ddp", "ddp_zero", "fsdp2", "dtensor", "one_f_one_b")
    records = raced("tiny_gpt", {name: getattr(peers, name) for name in names})
    expected = one_device_losses("tiny_gpt", WARM_UP + 1)
    assert {name: record.losses for name, record in records.items()} == dict.fromkeys(names, expected)


def test_zero_bubble_trains_with_compiled_stages():
    def compiled(workload, mesh):
        torch.compiler.set_stance(force_backend="aot_eager")  # the same backward pass as Inductor's, with no C++
        return peers.zero_bubble_v(dataclasses.replace(workload, compile=True), mesh)

    assert raced("tiny_gpt", {"zbv": compiled})["zbv"].losses == one_device_losses("tiny_gpt", WARM_UP + 1)


def test_peers_are_derived_from_a_pure_loss_or_say_what_they_need():
    records = raced("mlp", {name: getattr(peers, name) for name in ("ddp", "fsdp2", "dtensor", "one_f_one_b")})
    assert records["ddp"].losses == one_device_losses("mlp", WARM_UP + 1)
    assert records["fsdp2"].losses == one_device_losses("mlp", WARM_UP + 1)
    assert "tp_plan" in records["dtensor"].not_applicable
    assert "one_f_one_b: not applicable: it needs the workload's stages" in report.table("", report.summarize(records))


def test_a_wrong_update_is_caught():
    def hasty(workload, mesh):
        return peers.ddp(dataclasses.replace(workload, learning_rate=2 * workload.learning_rate), mesh)

    with pytest.raises(cf.Error, match=r"losses disagree at step 2: ddp \S+, hasty"):
        raced("mlp", {"ddp": peers.ddp, "hasty": hasty})


def test_a_loss_that_is_not_finite_is_caught():
    with pytest.raises(cf.Error, match="not finite at step 2"):
        check_losses({"a": [1.0, 1.0], "b": [1.0, math.nan]}, 1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="the counter is Linux's")
def test_traffic_is_that_of_a_ring_all_reduce():
    def run():
        return meters.bytes_sent(lambda: torch.distributed.all_reduce(torch.zeros(10**6)), torch.device("cpu"))

    assert cf.launch(run, 2) == pytest.approx([4e6, 4e6], rel=0.01)


def test_peak_memory_counts_what_a_contender_holds_and_sees_frees_on_other_threads():
    weights = torch.zeros(1000)

    def prepare():
        torch.zeros(10**6)  # gone before the step
        held = [weights.view(10, 100), weights.clone(), torch.zeros(500), torch.zeros(500)]
        held[2].untyped_storage().resize_(0)
        thread = threading.Thread(target=held.__delitem__, args=(3,))
        thread.start()
        thread.join()
        return lambda: held[0] + 1

    assert meters.peak_bytes(prepare, torch.device("cpu")) == 2 * weights.nbytes


def test_ratios_are_taken_round_by_round():
    summary = report.summarize({"peer": Record(seconds=[2, 4, 30]), "colofunc": Record(seconds=[1, 4, 10])})
    assert summary["peer"]["over_colofunc"] == {"q1": 1.5, "median": 2, "q3": 2.5}


def test_stages_are_balanced_with_the_head_counted():
    medium = gpt.Config(layers=6, width=384, heads=6, length=128, vocabulary=8192)
    assert gpt.balance(medium, 2) == [[0, 1, 2, 3], [4, 5]]
    assert gpt.balance(medium, 4) == [[0, 1], [2, 3], [4, 5], []]


@pytest.mark.parametrize("comparison", ["dp", "zero1", "zero2", "zero3", "tp", "pp", "zb"])
def test_colofunc_agrees_with_its_peers_and_every_figure_is_reported(comparison, tmp_path, capsys):
    contenders = benchmarked(tmp_path, "tiny_gpt", "--compare", comparison)[comparison]
    assert contenders["colofunc"]["losses"] == one_device_losses("tiny_gpt", WARM_UP + 2)
    table = capsys.readouterr().out
    for name, row in contenders.items():
        assert f"\n  {name} " in table
        assert len(row["seconds"]) == 2 and row["peak_bytes"] > 0 and row["first_step_seconds"] > 0
        assert "bytes_sent" in row and row["not_applicable"] is None
        for spread in ("step_ms", "over_colofunc", "over_limit"):
            assert row[spread]["q1"] <= row[spread]["median"] <= row[spread]["q3"]


def test_a_users_stack_runs_on_their_mesh(tmp_path):
    results = benchmarked(tmp_path, "stacked_mlp", "--mesh", "data=2", "--compare", "mesh", "tp")
    assert list(results["mesh"]) == ["limit", "DDP", "FSDP2", "colofunc"]
    assert results["mesh"]["colofunc"]["losses"] == one_device_losses("mlp", WARM_UP + 2)
    assert "tp_specs" in results["tp"]["colofunc"]["not_applicable"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--workload", "large"], "no workload 'large'"),
        (["--workload", "missing.py:make"], "missing.py does not exist"),
        (["--workload", "missing.module:make"], "cannot import the workload's module 'missing.module'"),
        (["--workload", f"{WORKLOADS}:missing"], "has no function 'missing'"),
        (["--workload", f"{WORKLOADS}:not_a_workload"], "must return a benchmarks.Workload, not a dict"),
        (["--workload", f"{WORKLOADS}:without_batches"], "batches must be a list"),
        (["--workload", f"{WORKLOADS}:with_a_module_for_params"], "not a module"),
        (["--workload", f"{WORKLOADS}:with_a_loss_for_each_example"], "must return a scalar"),
        (["--mesh", "dp:2"], "such as dp=2,tp=2, not 'dp:2'"),
        (["--mesh", "dp=2,dp=2"], "distinct axes"),
        (["--mesh", "dp=0"], "positive integer"),
        (["--mesh", "dp=1"], "2 or more"),
        (["--mesh", "data=2"], "axis 'data', but workload 'small' has no transform"),
        (["--rounds", "0"], "--rounds must be at least 1"),
        (["--tolerance", "nan"], "--tolerance must be"),
        (["--json", "missing/results.json"], "cannot write missing/results.json"),
    ],
)
def test_bad_input_is_refused_with_its_cause(flags, cause, capsys):
    assert main(flags) == 1
    assert cause in capsys.readouterr().err
