"""Measures a job's machines, all ranks at once, since they share memory, power and links when they train.

The probes are compiled and run as any function is, and their work is counted as `explain` counts it.
"""

import dataclasses
import functools
import itertools
import os
import socket
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from colofunc.api.jit import grad
from colofunc.core.errors import check_count
from colofunc.core.layout import Cut
from colofunc.core.mesh import Mesh, rank
from colofunc.core.program import Group, Instruction, Kind, Move, Part, Program, Register, Start, Wait
from colofunc.core.stores import HOST
from colofunc.planner.forecast import Forecast
from colofunc.planner.hardware import Cluster, Device, Host, Link
from colofunc.planner.network import sent_share
from colofunc.planner.presets import DEVICES, cluster, preset_of
from colofunc.runtime import world
from colofunc.runtime.executor import Executable, connect

Tensor = torch.Tensor
Runs = dict[Hashable, Callable[[], Any]]

_KINDS: tuple[Kind, ...] = ("all_reduce", "all_gather", "reduce_scatter")
_WARM_UP = 2  # rounds
_SHORT = 1 << 8  # elements in a message that shows the latency,
_LONG = {"cpu": 1 << 20, "cuda": 1 << 25}  # and in one that shows the bandwidth
_LEAST_SHARE = 0.1  # of a probe's time, that is put down to what it probes, however noisy the others were


def _small_ops(x: Tensor) -> Tensor:
    y = x
    for _ in range(8):
        y = y + F.gelu(F.layer_norm(y, y.shape[-1:]).view(-1, len(x)) @ x.T)
    return y.sum()


def _stream(xs: list[Tensor]) -> Tensor:
    y = xs[0]
    for x in xs[1:]:
        y = y + F.gelu(F.layer_norm(y, y.shape[-1:])) * x
    return (y.log_softmax(-1) * xs[0]).sum()


def _products(xs: list[Tensor]) -> Tensor:
    return (xs[0] @ xs[1].T @ xs[2] @ xs[3].T * xs[0]).sum()


def _attention(xs: list[Tensor]) -> Tensor:
    return (F.scaled_dot_product_attention(xs[0], xs[1], xs[2], is_causal=True) * xs[3]).sum()


def _probes(device: torch.device, dtypes: Sequence[torch.dtype]) -> dict[Any, tuple[Any, Any]]:
    """Each function with its argument, in the order in which they can be solved."""
    generator, gpu = torch.Generator(device).manual_seed(0), device.type == "cuda"

    def drawn(*shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        draw = functools.partial(torch.randn, shape, generator=generator, device=device, dtype=torch.float32)
        return [(draw() / shape[-1] ** 0.5).to(dtype) for _ in range(4)]

    def square(dtype: torch.dtype) -> list[Tensor]:
        width = (4096 if dtype.itemsize == 2 else 2048) if gpu else (512 if dtype == torch.float32 else 256)
        return drawn(width, width, dtype=dtype)

    return {
        "overhead": (_small_ops, drawn(16, 16)[0]),
        "bandwidth": (_stream, drawn(8192, 4096) if gpu else drawn(1024, 1024)),
        **{dtype: (_products, square(dtype)) for dtype in dtypes},
        "attention": (_attention, drawn(1, 32, 4096, 128, dtype=torch.float16) if gpu else drawn(2, 8, 256, 64)),
    }


class _Job:
    def __init__(self, mesh: Mesh, rounds: int) -> None:
        self.device, self._rounds, self._size = mesh.device, rounds, mesh.size
        self.rank = rank() if mesh.size > 1 else 0
        names = self.from_all((socket.gethostname(), os.environ.get("GROUP_RANK")))
        self.hosts = [tuple(ranks) for _, ranks in itertools.groupby(range(mesh.size), names.__getitem__)]
        self.own = next(ranks for ranks in self.hosts if self.rank in ranks)

    def from_all(self, item: Any) -> list[Any]:
        return world.from_all(item) if self._size > 1 else [item]

    def timed(self, runs: Runs) -> dict[Hashable, float]:
        """The median of each round's slowest rank on this host, for which the others would wait.

        Runs take turns, so that each finds the caches as cold as an op in a step does.
        """
        seconds: dict[Hashable, list[float]] = {name: [] for name in runs}
        for _, (name, run) in itertools.product(range(_WARM_UP + self._rounds), runs.items()):
            self.from_all(None)
            count, start = 1 + 3 * (self.device.type == "cuda"), time.perf_counter()
            for _ in range(count):
                run()
            self._synchronize()
            seconds[name].append((time.perf_counter() - start) / count)
        found = self.from_all(seconds)
        rounds = {name: zip(*(found[index][name][_WARM_UP:] for index in self.own)) for name in runs}
        return {name: statistics.median(map(max, each)) for name, each in rounds.items()}

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measured_device(self, device: torch.device, dtypes: Sequence[torch.dtype]) -> Device:
        """Starts from a device on which nothing takes time, and lets each probe account for what is left of its own."""
        probes, gpu = _probes(device, dtypes), device.type == "cuda"
        steps = {name: grad(fn, mesh=Mesh(device)) for name, (fn, _) in probes.items()}
        seconds = self.timed({name: functools.partial(steps[name], x) for name, (_, x) in probes.items()})
        product, instant = torch.cuda.get_device_name(device) if gpu else "cpu", 1e30
        found = Device(
            product, dict.fromkeys(map(str, dtypes), instant), instant, self._memory(device), overhead=0, overlaps=gpu
        )
        found = dataclasses.replace(found, attention=instant)
        for name, (_, x) in probes.items():
            ledger = Forecast(steps[name], (x,), cluster=cluster(found, gpus=1)).lanes[0].ledger

            def given(cost: float, name: Any = name, found: Device = found) -> Device:
                if isinstance(name, torch.dtype):
                    return dataclasses.replace(found, flops={**found.flops, str(name): 1 / cost})
                change: dict[str, Any] = {name: cost if name == "overhead" else 1 / cost}
                return dataclasses.replace(found, **change)

            known, unit = (sum(ledger.seconds(cluster(each, gpus=1).hosts[0])) for each in (found, given(1.0)))
            found = given(max(seconds[name] - known, _LEAST_SHARE * seconds[name]) / (unit - known))
        return _with_peaks(found) if gpu else found

    def _memory(self, device: torch.device) -> int:
        if device.type == "cuda":  # without what the driver, NCCL and other processes hold
            return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(self.own)

    def _started(self, call: Start | Move | None, given: int, made: int, groups: Sequence[Group]) -> Callable[[], Any]:
        """A program of one collective or move, or with no call one that only makes the groups."""
        x, handle = Register((given,), torch.float32), Register()
        result = Register((made,), torch.float32, call.to if isinstance(call, Move) else None)
        args = (x,) if isinstance(call, Move) else ((x,),)
        instructions = (Instruction(call, args, handle), Instruction(Wait(), (handle,), [result])) if call else ()
        program = Program((x,), {}, instructions, (), tuple(groups), "", frozenset([x]))
        run = Executable(program, connect(program, self.rank, self.device), self.device)
        tensor = torch.zeros(given, dtype=torch.float32, device=self.device)
        return lambda: run([tensor])

    def _collective(self, kind: Kind, elements: int) -> Callable[[], Any]:
        count = len(self.own)
        piece = elements // count or 1
        cut, whole = Cut(1, (piece,) * count, 1), piece * count
        given, made = (piece if kind == each else whole for each in ("all_gather", "reduce_scatter"))
        part = Part(torch.float32, (made,), cut if made < whole else None, cut if given < whole else None)
        call = Start(kind, self.own, (part,)) if count > 1 else None
        return self._started(call, given, made, [ranks for ranks in self.hosts if len(ranks) > 1])

    def within(self) -> Link | None:
        long = _LONG[self.device.type]
        seconds = self.timed({(kind, x): self._collective(kind, x) for kind in _KINDS for x in (_SHORT, long)})
        if len(self.own) == 1:
            return None
        sent = statistics.fmean(4 * long * sent_share(kind, len(self.own)) for kind in _KINDS)
        short, slow = (statistics.fmean(seconds[kind, x] for kind in _KINDS) for x in (_SHORT, long))
        return _fitted(short, slow, sent)

    def between(self) -> Link | None:
        """Hosts trade with both their neighbours. The better result counts: the other end may be the slow one."""
        links, everyone, long = [], tuple(range(self._size)), _LONG[self.device.type]
        for first in range(min(len(self.hosts) - 1, 2)):
            pairs = list(zip(self.hosts[first::2], self.hosts[first + 1 :: 2]))
            peers = {a: b for pair in pairs for ends in (pair, pair[::-1]) for a, b in zip(*ends)}
            runs: Runs = {}
            for size in (_SHORT, long):
                peer, message = peers.get(self.rank), functools.partial(Part, torch.float32, (size,))
                call = None if peer is None else Start("exchange", everyone, (message(to=peer), message(source=peer)))
                runs[size] = self._started(call, size, size, [everyone])
            seconds = self.timed(runs)
            if busy := sum(index in peers for index in self.own):
                links.append(_fitted(seconds[_SHORT], seconds[long], 4 * long * busy))
        return min(links, key=lambda link: link.beta, default=None)

    def offload(self) -> Link:
        long = _LONG[self.device.type]
        seconds = self.timed({size: self._started(Move(HOST), size, size, ()) for size in (_SHORT, long)})
        return _fitted(seconds[_SHORT], seconds[long], 4 * long)


def _fitted(short: float, long: float, sent: float) -> Link:
    return Link(short, max(long - short, _LEAST_SHARE * long) / sent)


def _with_peaks(device: Device) -> Device:
    """A known GPU keeps its vendor's peak, against which utilisation is reported, and the speeds that were measured."""
    if (name := preset_of(device.name)) is None:
        return device
    peaks = DEVICES[name].flops
    efficiency = min(device.peak("float16") / peaks["float16"], 1.0)
    flops = {**peaks, **{dtype: rate / efficiency for dtype, rate in device.flops.items()}}
    return dataclasses.replace(device, name=name, flops=flops, efficiency=efficiency)


def calibrate(mesh: Mesh | None = None, *, rounds: int = 9) -> Cluster:
    """The job's machines, as measured. Every rank calls it, and gets the same. By default the mesh is the whole job.

    A link that the job does not have, and the disk, keep the figures of the device's usual server.
    """
    check_count("calibrate()", "rounds", rounds)
    job = _Job(world.bind(Mesh(ranks=-1) if mesh is None else mesh), rounds)
    gpu = job.device.type == "cuda"
    links = {"within": job.within(), "between": job.between(), "offload": job.offload()}
    dtypes = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
    if gpu and not all(job.from_all(torch.cuda.is_bf16_supported(including_emulation=False))):
        dtypes.pop()
    device = job.measured_device(job.device, dtypes)
    host: Host = cluster(device, gpus=len(job.own)).hosts[0]
    processor = job.measured_device(torch.device("cpu"), [torch.float32]) if gpu else device
    measured: dict[str, Any] = {name: link for name, link in links.items() if link}
    for name, further in (("within", len(job.own) - 2), ("between", 0)):
        if gpu and (link := links[name]):  # a hop is too short to measure, so it stays the usual server's
            hop = min(getattr(host, name).hop, link.alpha / (further + 2))
            measured[name] = Link(link.alpha - further * hop, link.beta, hop)
    hosts = job.from_all(dataclasses.replace(host, processor=processor, **measured))
    return Cluster(tuple(hosts[ranks[0]] for ranks in job.hosts))
