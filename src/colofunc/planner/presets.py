"""Common GPUs and links. Peaks are their vendors' dense figures. The shares of them that are reached are assumed."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from colofunc.core.errors import Error, check_count
from colofunc.planner.hardware import Cluster, Device, Host, Link

Preset = TypeVar("Preset")

_MOST_HOSTS = 1 << 20
_OF_BANDWIDTH = 0.8  # of memory and of links


def _gpu(
    name: str, gigabytes: int, terabytes_s: float, efficiency: float, attention: float, **teraflops: float
) -> Device:
    """The driver and NCCL keep part of the memory: a card sold as 80 GB has about 85e9 bytes, and 80e9 count here."""
    flops = {dtype: rate * 1e12 for dtype, rate in teraflops.items()}
    bandwidth = terabytes_s * 1e12 * _OF_BANDWIDTH
    return Device(name, flops, bandwidth, gigabytes * 10**9, efficiency=efficiency, attention=attention)


def _link(microseconds: float, hop: float, gigabytes_s: float) -> Link:
    """From the peak in one direction. Hops, in microseconds too, are about those that NCCL's tuner assumes."""
    return Link(microseconds * 1e-6, 1 / (gigabytes_s * 1e9 * _OF_BANDWIDTH), hop * 1e-6)


# float32 is without TF32, as torch's matmuls are by default.
_AMPERE = {"float64": 19.5, "float32": 19.5, "float16": 312, "bfloat16": 312}
_HOPPER = {"float64": 67, "float32": 67, "float16": 989, "bfloat16": 989, "float8": 1979}
DEVICES = {
    device.name: device
    for device in (
        _gpu("t4", 16, 0.32, 0.5, 0.5, float64=0.25, float32=8.1, float16=65),
        _gpu("v100", 32, 0.9, 0.75, 0.5, float64=7.8, float32=15.7, float16=125),
        _gpu("a10", 24, 0.6, 0.6, 0.75, float64=1, float32=31.2, float16=125, bfloat16=125),
        _gpu("l4", 24, 0.3, 0.6, 0.75, float64=0.5, float32=30.3, float16=121, bfloat16=121, float8=242),
        _gpu("l40s", 48, 0.864, 0.6, 0.75, float64=1.4, float32=91.6, float16=362, bfloat16=362, float8=733),
        _gpu("a100-40gb", 40, 1.555, 0.8, 0.75, **_AMPERE),
        _gpu("a100", 80, 2.039, 0.8, 0.75, **_AMPERE),
        _gpu("h100", 80, 3.35, 0.75, 0.5, **_HOPPER),
        _gpu("h200", 141, 4.8, 0.75, 0.5, **_HOPPER),
        _gpu("b200", 180, 8.0, 0.7, 0.3, float64=37, float32=75, float16=2250, bfloat16=2250, float8=4500),
        _gpu("mi300x", 192, 5.3, 0.5, 0.5, float64=163, float32=163, float16=1307, bfloat16=1307, float8=2615),
        Device(
            "cpu", {"float64": 4e10, "float32": 8e10}, 1e10, 4 * 10**9, overhead=4e-6, attention=0.4, overlaps=False
        ),  # a core
    )
}

LINKS = {
    "nvlink2": _link(10, 2, 150),
    "nvlink3": _link(10, 2, 300),
    "nvlink4": _link(10, 2, 450),
    "nvlink5": _link(10, 2, 900),
    "infinity-fabric": _link(10, 2, 448),
    "pcie3": _link(20, 2.5, 16),
    "pcie4": _link(20, 2.5, 32),
    "pcie5": _link(20, 2.5, 64),
    "loopback": Link(2e-4, 1e-9),  # gloo, between the processes of one host
    **{f"ethernet-{gigabits}": _link(100, 14, gigabits / 8) for gigabits in (10, 25, 50, 100, 200, 400)},
    **{f"infiniband-{gigabits}": _link(30, 4, gigabits / 8) for gigabits in (100, 200, 400, 800, 1600, 3200)},
}

# The usual server for each: the links within it, between such hosts, and to the host's memory.
_SERVERS = {
    "t4": ("pcie3", "ethernet-50", "pcie3"),
    "v100": ("nvlink2", "infiniband-400", "pcie3"),
    **dict.fromkeys(("a10", "l4", "l40s"), ("pcie4", "ethernet-100", "pcie4")),
    **dict.fromkeys(("a100", "a100-40gb"), ("nvlink3", "infiniband-1600", "pcie4")),
    **dict.fromkeys(("h100", "h200"), ("nvlink4", "infiniband-3200", "pcie5")),
    "b200": ("nvlink5", "infiniband-3200", "pcie5"),
    "mi300x": ("infinity-fabric", "infiniband-3200", "pcie5"),
    "cpu": ("loopback", "ethernet-10", "pcie3"),
}


def named(caller: str, name: Any, presets: Mapping[str, Preset]) -> Preset:
    if not isinstance(name, str) or name.lower() not in presets:
        raise Error(f"{caller}: {name!r:.60} is no preset. Choose from {', '.join(presets)}.")
    return presets[name.lower()]


def preset_of(product: str) -> str | None:
    """
    >>> preset_of("NVIDIA A100-SXM4-40GB"), preset_of("NVIDIA H100 80GB HBM3"), preset_of("GeForce GTX 1080")
    ('a100-40gb', 'h100', None)
    """
    words = set(re.split(r"\W+", product.lower()))
    return next((name for name in DEVICES if words.issuperset(name.split("-"))), None)


def cluster(
    device: str | Device,
    *,
    hosts: int = 1,
    gpus: int = 8,
    within: str | Link | None = None,
    between: str | Link | None = None,
) -> Cluster:
    """Equal hosts with `gpus` devices each. The links default to those of the usual server for the device.

    >>> cluster("h100", hosts=4, between="ethernet-400")
    Cluster(4 x 8 h100)
    """
    check_count("cluster()", "hosts", hosts)
    check_count("cluster()", "gpus", gpus)
    if hosts > _MOST_HOSTS:
        raise Error(f"cluster(): a cluster has at most {_MOST_HOSTS} hosts, not {hosts}.")
    device = device if isinstance(device, Device) else named("cluster()", device, DEVICES)
    usual = _SERVERS.get(device.name, _SERVERS["l4"])
    chosen = (usual[index] if given is None else given for index, given in enumerate((within, between, None)))
    within, between, offload = (x if isinstance(x, Link) else named("cluster()", x, LINKS) for x in chosen)
    return Cluster((Host(device, gpus, within, between, offload=offload),) * hosts)


def is_device(given: Any) -> bool:
    """Whether `cluster=` names a device, and so has as many of them as the mesh needs."""
    return isinstance(given, str) and given.lower() in DEVICES


def cluster_for(caller: str, given: Cluster | str | os.PathLike[str], ranks: int) -> Cluster:
    """What `cluster=` means for a mesh of so many ranks: a value, a file, or a preset in hosts of eight."""
    if isinstance(given, str) and is_device(given):
        gpus = ranks if given.lower() == "cpu" else min(ranks, 8)
        return cluster(given, hosts=-(-ranks // gpus), gpus=gpus)
    if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.exists(given)):
        given = Cluster.load(given)
    if not isinstance(given, Cluster):
        raise Error(
            f"{caller}: cluster= takes a Cluster, a file from colofunc calibrate, or one of {', '.join(DEVICES)}. "
            f"{given!r:.200} is none of these."
        )
    if given.size < ranks:
        raise Error(f"{caller}: the mesh has {ranks} ranks, but {given} has only {given.size} devices.")
    return given
