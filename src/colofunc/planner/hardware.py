"""Devices, links and clusters, as the cost model sees them. Units are seconds, bytes and floating-point operations."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from colofunc.core.errors import Error, check_count
from colofunc.planner.output import write_text

_MOST_DEVICES = 1 << 20
_MOST_FILE_BYTES = 1 << 24
_VERSION = 1


def _check(owner: object, name: str, value: Any, zero: bool = False, most: float = 1e30) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not (0 < value <= most or (zero and not value)):
        wanted = f"{'at least' if zero else 'above'} 0 and at most {most:g}"
        raise Error(f"{type(owner).__name__}(): {name} must be a number {wanted}, not {value!r:.60}.")


def _check_type(owner: object, name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise Error(f"{type(owner).__name__}(): {name} must be a {kind.__name__}, not {value!r:.60}.")


def _family(dtype: torch.dtype | str) -> str:
    """The name under which a device lists a dtype's speed. All fp8 formats share one."""
    name = str(dtype).removeprefix("torch.")
    return "float8" if name.startswith("float8") else name


@dataclass(frozen=True)
class Device:
    """What one rank computes on. An op takes `overhead`, and its FLOPs and bytes at the speeds given here.

    >>> Device("toy", {"float32": 1e12}, bandwidth=1e11, memory=2**30, overhead=0).time(flops=1e12, bytes=1e11)
    2.0
    """

    name: str
    flops: Mapping[str, float] = field(hash=False)  # peak FLOP/s of a matmul, by dtype: "bfloat16", "float8"
    bandwidth: float  # bytes/s that an op reads and writes
    memory: int
    _: dataclasses.KW_ONLY
    overhead: float = 5e-6  # of each op that runs a kernel
    efficiency: float = 1.0  # the share of the peak that a large matmul reaches
    attention: float = 1.0  # the share of a matmul's speed that fused attention reaches
    overlaps: bool = True  # whether it computes while it communicates. A CPU rank's cores do both.

    def __post_init__(self) -> None:
        _check_type(self, "name", self.name, str)
        _check_type(self, "overlaps", self.overlaps, bool)
        if not isinstance(self.flops, Mapping) or not self.flops:
            raise Error(f"Device(): flops maps dtypes to FLOP/s, as in {{'bfloat16': 1e14}}. Got {self.flops!r:.60}.")
        object.__setattr__(self, "flops", {_family(dtype): rate for dtype, rate in self.flops.items()})
        for name, rate in self.flops.items():
            if name != "float8" and not isinstance(vars(torch).get(name), torch.dtype):
                raise Error(f"Device(): {name!r:.60} in flops is no dtype. Use names such as 'float32' or 'float8'.")
            _check(self, f"flops[{name!r}]", rate)
        for name in ("bandwidth", "memory", "attention"):
            _check(self, name, getattr(self, name))
        _check(self, "overhead", self.overhead, zero=True)
        _check(self, "efficiency", self.efficiency, most=1)
        object.__setattr__(self, "memory", int(self.memory))

    def peak(self, dtype: torch.dtype | str) -> float:
        """FLOP/s. A dtype that is not listed runs as the next wider one that is, else as the slowest."""
        name = _family(dtype)
        wider = {"float8": ("bfloat16", "float16", "float32"), "float16": ("float32",), "bfloat16": ("float32",)}
        known = (self.flops[each] for each in (name, *wider.get(name, ())) if each in self.flops)
        return next(known, None) or min(self.flops.values())

    def time(
        self, *, flops: float = 0, bytes: float = 0, dtype: torch.dtype | str = "float32", ops: float = 1
    ) -> float:
        """Of `ops` ops that together do this much arithmetic in matmuls, and read and write this many bytes."""
        arithmetic = flops and flops / (self.peak(dtype) * self.efficiency)
        return ops * self.overhead + arithmetic + bytes / self.bandwidth


@dataclass(frozen=True)
class Link:
    """A message of x bytes takes `alpha + beta * x` seconds. Both directions can be busy at once.

    >>> Link(alpha=1.0, beta=1 / 50e9).time(100e9)
    3.0
    """

    alpha: float
    beta: float
    hop: float = 0.0  # what each further step of a collective's ring or tree adds to `alpha`

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "hop"):
            _check(self, name, getattr(self, name), zero=True)

    def time(self, bytes: float) -> float:
        return self.alpha + self.beta * bytes


@dataclass(frozen=True)
class Host:
    """A machine with `count` devices of one kind."""

    device: Device
    count: int
    within: Link  # of each device, to the others of this host
    between: Link  # of the whole host, to other hosts: its devices share it
    _: dataclasses.KW_ONLY
    offload: Link = Link(2e-5, 1 / 20e9)  # of each device, to the host's memory
    disk: Link = Link(1e-4, 1 / 3e9)  # of the whole host
    processor: Device = Device("host", {"float32": 5e11}, 2e10, 2**37)  # a GPU rank's share, for offloaded updates

    def __post_init__(self) -> None:
        for name in ("device", "processor"):
            _check_type(self, name, getattr(self, name), Device)
        check_count("Host()", "count", self.count)
        for name in ("within", "between", "offload", "disk"):
            _check_type(self, name, getattr(self, name), Link)


@dataclass(frozen=True, repr=False)
class Cluster:
    """Hosts, which may differ in everything. Ranks fill them in order, as under torchrun.

    >>> from colofunc.planner import cluster
    >>> mixed = Cluster(cluster("h100", hosts=2).hosts + cluster("a100", gpus=4).hosts)
    >>> mixed, mixed.size, mixed.device(17).name
    (Cluster(2 x 8 h100 + 1 x 4 a100), 20, 'a100')
    """

    hosts: tuple[Host, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.hosts, tuple | list) or not self.hosts:
            raise Error(f"Cluster(): hosts must be a list of at least one Host, not {self.hosts!r:.60}.")
        object.__setattr__(self, "hosts", tuple(self.hosts))
        for host in self.hosts:
            _check_type(self, "each of hosts", host, Host)
        if self.size > _MOST_DEVICES:
            raise Error(f"Cluster(): a cluster has at most {_MOST_DEVICES} devices, not {self.size}.")

    @functools.cached_property
    def size(self) -> int:
        """The number of devices."""
        return sum(host.count for host in self.hosts)

    @functools.cached_property
    def homes(self) -> tuple[int, ...]:
        """For each rank, the index of its host."""
        return tuple(index for index, host in enumerate(self.hosts) for _ in range(host.count))

    def host(self, rank: int) -> Host:
        if not 0 <= rank < self.size:
            raise Error(f"{self} has {self.size} devices, so it has no rank {rank}. Describe a larger cluster.")
        return self.hosts[self.homes[rank]]

    def device(self, rank: int) -> Device:
        return self.host(rank).device

    def _runs(self) -> list[tuple[Host, int]]:
        return [(host, len([*alike])) for host, alike in itertools.groupby(self.hosts)]

    def __repr__(self) -> str:
        return f"Cluster({' + '.join(f'{count} x {host.count} {host.device.name}' for host, count in self._runs())})"

    def to_json(self) -> str:
        """The text of a cluster's file."""
        hosts = [{"repeat": count, **dataclasses.asdict(host)} for host, count in self._runs()]
        return json.dumps({"version": _VERSION, "hosts": hosts}, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> "Cluster":
        """The inverse of `to_json`. A device or a link may also be the name of a preset."""
        try:
            found = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise Error(f"a cluster's description must be JSON: {error}") from None
        if not isinstance(found, dict) or not isinstance(found.get("hosts"), list):
            raise Error('a cluster\'s description is an object with a list of "hosts", as colofunc calibrate writes.')
        if (version := found.get("version", _VERSION)) != _VERSION:
            raise Error(f"this cluster's description has version {version!r:.20}, not {_VERSION}. Upgrade colofunc.")
        hosts: list[Host] = []
        for index, entry in enumerate(found["hosts"]):
            repeat = entry.pop("repeat", 1) if isinstance(entry, dict) else 1
            check_count(f"hosts[{index}]", "repeat", repeat)
            if len(hosts) + repeat > _MOST_DEVICES:
                raise Error(f"hosts[{index}]: a cluster has at most {_MOST_DEVICES} devices.")
            hosts += [_read(Host, entry, f"hosts[{index}]")] * repeat
        return Cluster(tuple(hosts))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_json()` to a file."""
        write_text(path, self.to_json() + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Cluster":
        """The cluster that a file describes."""
        try:
            with open(path, "rb") as file:
                text = file.read(_MOST_FILE_BYTES + 1)
            if len(text) > _MOST_FILE_BYTES:
                raise Error(f"a cluster's description has at most {_MOST_FILE_BYTES >> 20} MiB.")
            return Cluster.from_json(text)
        except OSError as error:
            raise Error(
                f"Cannot read the cluster in {path}: {error.strerror}. colofunc calibrate writes one."
            ) from None
        except Error as error:
            raise Error(f"{path}: {error}") from None


def _read(kind: Any, entry: Any, where: str) -> Any:
    from colofunc.planner import presets  # which is made of this module's values

    if isinstance(entry, str) and kind is not Host:
        return presets.named(where, entry, presets.DEVICES if kind is Device else presets.LINKS)
    fields = {each.name: each for each in dataclasses.fields(kind)}
    needed = [name for name, each in fields.items() if each.default is dataclasses.MISSING]
    if not isinstance(entry, dict):
        raise Error(f"{where} must be an object with {needed}, not {entry!r:.60}.")
    if unknown := [name for name in entry if name not in fields]:
        raise Error(f"{where} has the unknown field {unknown[0]!r:.60}. Its fields are {list(fields)}.")
    if missing := [name for name in needed if name not in entry]:
        raise Error(f"{where} lacks {missing}.")
    inner = {name: fields[name].type for name in entry if fields[name].type in (Device, Link)}
    given = entry | {name: _read(own, entry[name], f"{where}.{name}") for name, own in inner.items()}
    try:
        return kind(**given)
    except Error as error:
        raise Error(f"{where}: {error}") from None
