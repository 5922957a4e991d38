"""`colofunc calibrate`."""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

import colofunc as cf
from colofunc.cli import ranks
from colofunc.cli.options import number
from colofunc.cli.text import say
from colofunc.planner import Cluster, Link

_CPU_RANKS = 8  # by default, at most


def add_parser(commands: Any) -> None:
    about = (
        "Measure these machines, for cf.explain, cf.auto and colofunc plan. For several hosts, run it under torchrun."
    )
    parser = commands.add_parser("calibrate", help=about, description=about)
    parser.set_defaults(run=_calibrate)
    add, rounds = parser.add_argument, number(int, 1, 1000)
    add("--out", "-o", metavar="FILE", default="cluster.json", help="the cluster file (default: cluster.json)")
    ranks.add_flags(parser, f"one for each core, up to {_CPU_RANKS}")
    add("--rounds", metavar="N", type=rounds, default=9, help="of timings, of which the median counts (default: 9)")
    add("--json", action="store_true", help="print the file, in the place of a summary")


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


def _calibrate(options: argparse.Namespace) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    mesh, path = ranks.from_flags(options, min(cores, _CPU_RANKS)), Path(options.out)
    ranks.on_rank_0(mesh, lambda: _check_target(path))
    found = ranks.run(mesh, functools.partial(cf.planner.calibrate, mesh, rounds=options.rounds))
    say(found.to_json() if options.json else _summary(found))  # first, so that a full disk loses nothing
    ranks.on_rank_0(mesh, lambda: found.save(path))
    if not options.json:
        say(f"Wrote {path}.")
