"""`colofunc calibrate`."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

import colofunc as cf
from colofunc.cli import ranks
from colofunc.cli.text import printable
from colofunc.planner import Cluster, Link

_MOST_RANKS = 256  # started here
_CPU_RANKS = 8  # by default, at most


def add_parser(commands: Any) -> None:
    about = (
        "Measure these machines, for cf.explain, cf.auto and colofunc plan. For several hosts, run it under torchrun."
    )
    parser = commands.add_parser("calibrate", help=about, description=about)
    parser.set_defaults(run=_calibrate)
    add = parser.add_argument
    add("--out", "-o", metavar="FILE", default="cluster.json", help="the cluster file (default: cluster.json)")
    add("--ranks", type=int, help=f"to start on this host (default: one a GPU, else one a core up to {_CPU_RANKS})")
    add("--device", choices=("cpu", "cuda"), help="(default: cuda if there is a GPU)")
    add("--rounds", type=int, default=9, help="of measurements, of which the median counts (default: 9)")
    add("--json", action="store_true", help="print the file, in the place of a summary")


def _mesh(options: argparse.Namespace) -> cf.Mesh:
    gpus = torch.cuda.device_count()
    device = options.device or ("cuda" if gpus else "cpu")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if ranks.already_a_rank():
        count, here = cf.world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if options.ranks not in (None, count):
            raise cf.Error(f"--ranks is {options.ranks}, but the launcher started {count}. Leave it out.")
    else:
        usual = max(gpus, 1) if device == "cuda" else min(cores, _CPU_RANKS)
        count = here = usual if options.ranks is None else options.ranks
        if not 1 <= count <= _MOST_RANKS:
            raise cf.Error(f"--ranks must be from 1 to {_MOST_RANKS}, not {count}.")
    if device == "cuda" and here > gpus:
        raise cf.Error(f"This host has {gpus} GPUs for {here} ranks. Start one rank a GPU, or pass --device cpu.")
    return cf.Mesh(device, ranks=count)


def _check_target(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise cf.Error(f"--out {path} must be a file, in a folder that exists.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise cf.Error(f"--out {path} cannot be written. Choose another.")
    if path.is_file() and path.stat().st_size:
        try:
            Cluster.load(path)
        except cf.Error:
            raise cf.Error(f"--out {path} exists and is not a cluster file. Choose another, or remove it.") from None


def _summary(found: Cluster) -> str:
    def link(name: str, link: Link, measured: bool) -> str:
        return f"  {name:9} {1e-9 / link.beta:.3g} GB/s, {link.alpha * 1e6:.0f} us{'' if measured else ' (assumed)'}"

    lines = []
    for index, host in enumerate(found.hosts):
        device = host.device
        rates = ", ".join(f"{dtype} {rate * device.efficiency / 1e12:.3g}" for dtype, rate in device.flops.items())
        lines += [
            f"Host {index}: {host.count} x {device.name}, {device.memory / 2**30:.1f} GiB each",
            f"  TFLOP/s   {rates}",
            f"  memory    {device.bandwidth / 1e9:.0f} GB/s, {device.overhead * 1e6:.1f} us an op",
            link("within", host.within, host.count > 1),
            link("between", host.between, len(found.hosts) > 1),
            link("offload", host.offload, True),
        ]
    return "\n".join(lines)


def _measure(mesh: cf.Mesh, rounds: int) -> Cluster:
    return cf.planner.calibrate(mesh, rounds=rounds)


def _calibrate(options: argparse.Namespace) -> None:
    if not 1 <= options.rounds <= 1000:
        raise cf.Error(f"--rounds must be from 1 to 1000, not {options.rounds}.")
    mesh, path = _mesh(options), Path(options.out)
    ranks.on_rank_0(mesh, lambda: _check_target(path))
    found = ranks.run(mesh, _measure, mesh, options.rounds)
    if cf.rank() == 0:  # first, so that a full disk loses nothing
        print(found.to_json() if options.json else printable(_summary(found)))
    ranks.on_rank_0(mesh, lambda: found.save(path))
    if cf.rank() == 0 and not options.json:
        print(printable(f"Wrote {path}."))
