import dataclasses
import json
import pickle

import pytest
import torch

import colofunc as cf
from colofunc.planner import DEVICES, Cluster, Device, Host, Link, cluster
from colofunc.planner.network import groups_along, slowest_link

TOY = Device("toy", {torch.float32: 10, "bfloat16": 100}, bandwidth=5, memory=1000, overhead=1, efficiency=0.5)
MIXED = Cluster([Host(TOY, 3, Link(1, 2), Link(3, 4)), *cluster("h100", hosts=2).hosts])


def collective_time(hosts, kind, group, size):
    return slowest_link(hosts, kind, [tuple(group)]).time(size)


def axis_link(hosts, kind, sizes, axes):
    return slowest_link(hosts, kind, groups_along(sizes, axes))


def test_an_op_takes_its_overhead_its_flops_and_its_bytes():
    assert TOY.time(flops=100, bytes=10, dtype=torch.bfloat16) == 1 + 2 + 2
    assert [TOY.peak(dtype) for dtype in (torch.float8_e5m2, torch.float16, torch.float64)] == [100, 10, 10]


@pytest.mark.parametrize("hosts", [1, 8])
def test_collectives_take_the_time_of_a_ring(hosts):
    alike = cluster(TOY, hosts=hosts, gpus=8 // hosts, within=Link(3, 2), between=Link(3, 2))
    found = [collective_time(alike, kind, range(8), 800) for kind in ("all_gather", "reduce_scatter", "all_reduce")]
    assert found == [3 + 2 * 700, 3 + 2 * 700, 3 + 4 * 700]
    assert collective_time(alike, "exchange", (0, 7), 800) == 3 + 2 * 800
    assert collective_time(alike, "all_reduce", (5,), 800) == 0


def test_the_groups_that_leave_a_host_share_its_link():
    hosts = cluster(TOY, hosts=2, gpus=4, within=Link(0, 1), between=Link(0, 10))
    assert axis_link(hosts, "all_gather", {"dp": 2, "tp": 4}, ["tp"]).beta == 3 / 4
    assert axis_link(hosts, "all_gather", {"dp": 2, "tp": 4}, ["dp"]).beta == 4 * 10 / 2
    assert axis_link(hosts, "all_gather", {"dp": 8}, ["dp"]).beta == 10 * 7 / 8
    assert axis_link(hosts, "all_to_all", {"dp": 8}, ["dp"]).beta == 4 * 10 / 2
    assert slowest_link(hosts, "exchange", [(1, 2), (3, 4)]).beta == 10


def test_latency_grows_with_a_rings_ranks_and_with_a_trees_depth():
    hosts = cluster(TOY, hosts=16, gpus=4, within=Link(100, 0, hop=1), between=Link(1000, 0, hop=10))
    found = {
        kind: [collective_time(hosts, kind, range(count), 0) for count in (2, 4, 64)]
        for kind in ("all_gather", "all_reduce", "all_to_all")
    }
    assert found["all_gather"] == [100, 100 + 2, 1000 + 16 * 3 + 14 * 10]
    assert found["all_reduce"] == [100 + 1, 100 + 5, 1000 + 2 * 3 + 7 * 10]
    assert found["all_to_all"] == [100, 100, 1000]


def test_the_slowest_host_sets_the_pace():
    assert collective_time(MIXED, "all_gather", range(19), 19) == pytest.approx(3 + 4 * 18)
    assert collective_time(MIXED, "all_gather", range(3, 19), 19) < 1e-4


def test_a_cluster_is_a_value_that_survives_a_file(tmp_path):
    MIXED.save(path := tmp_path / "cluster.json")
    assert {Cluster.load(path), pickle.loads(pickle.dumps(MIXED))} == {MIXED}
    assert len(json.loads(path.read_text())["hosts"]) == 2
    path.write_text(MIXED.to_json(), "utf-16")
    assert Cluster.load(path) == MIXED
    with pytest.raises(dataclasses.FrozenInstanceError):
        TOY.memory = 1


def test_a_file_may_name_presets():
    entry = {"repeat": 2, "device": "H100", "count": 8, "within": "nvlink4", "between": "ethernet-100"}
    host = Cluster.from_json(json.dumps({"hosts": [entry]})).hosts[1]
    assert (host.device, host.between.beta) == (DEVICES["h100"], pytest.approx(1 / (0.8 * 12.5e9)))


GOOD = {"device": "h100", "count": 8, "within": "nvlink4", "between": "ethernet-100"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must be JSON"),
        ("[" * 100_000, "must be JSON"),
        ([], 'list of "hosts"'),
        ({"hosts": []}, "at least one Host"),
        ({"hosts": [GOOD], "version": 2}, "version 2"),
        ({"hosts": [3]}, r"hosts\[0\] must be an object"),
        ({"hosts": [GOOD, GOOD | {"gpus": 8}]}, r"hosts\[1\] has the unknown field 'gpus'"),
        ({"hosts": [GOOD | {"device": "h101"}]}, "'h101' is no preset"),
        ({"hosts": [GOOD | {"within": {"alpha": 0}}]}, r"within lacks \['beta'\]"),
        ({"hosts": [GOOD | {"within": {"alpha": float("nan"), "beta": 1}}]}, "alpha must be a number"),
        ({"hosts": [GOOD | {"count": "8"}]}, "count must be a positive integer"),
        ({"hosts": [GOOD | {"count": 10**12}]}, "at most"),
        ({"hosts": [GOOD | {"repeat": 10**12}]}, "at most"),
        ({"hosts": [GOOD | {"device": dataclasses.asdict(TOY) | {"flops": {"bf16": 1}}}]}, "'bf16' in flops"),
    ],
    ids=lambda item: str(item)[:20],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    (path := tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(cf.Error, match=f"bad.json: .*{message}"):
        Cluster.load(path)
