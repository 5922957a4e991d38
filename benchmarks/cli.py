"""Times colofunc against its peers. It starts local ranks itself, or runs under torchrun."""

import argparse
import json
import math
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import colofunc as cf
from benchmarks import comparisons, report
from benchmarks.race import race
from benchmarks.workload import BUILT_IN, load
from colofunc.runtime import world


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        _run(options)
    except cf.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", default=list(BUILT_IN), help="small, medium, file.py:function or module:function")
    add("--compare", nargs="+", choices=list(comparisons.COMPARISONS), help="default: all that suit the mesh")
    add("--mesh", help="such as dp=2,tp=2 (default: dp=2, or all of torchrun's ranks)")
    add("--rounds", type=int, default=20, help="timed steps of each contender (default: 20)")
    add("--tolerance", type=float, default=1e-4, help="relative gap allowed between losses (default: 1e-4)")
    add("--peers", action="store_true", help="add DeepSpeed and JAX, from the extra of that name")
    add("--compile", action="store_true", help="add colofunc and torch's wrappers through Inductor")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    return parser.parse_args(argv)


def _run(options: argparse.Namespace) -> None:
    if options.rounds < 1:
        raise cf.Error(f"--rounds must be at least 1, not {options.rounds}.")
    if not 0 <= options.tolerance < math.inf:
        raise cf.Error(f"--tolerance must be a finite number, 0 or more, not {options.tolerance}.")
    path = options.json if cf.rank() == 0 else None
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise cf.Error(f"--json: cannot write {path}. Name a file in a writable folder that exists.")
    in_job = "RANK" in os.environ
    mesh = _mesh(f"dp={cf.world_size() if in_job else 2}" if options.mesh is None else options.mesh)
    plan = [(name, comparison) for name in options.workload for comparison in _choose(name, mesh, options.compare)]

    results = []
    for name, comparison in plan:
        job = (name, comparison, mesh, options)
        result = _measure(*job) if in_job else cf.launch(_measure, mesh.size, *job)[0]
        results.append(result)
        if cf.rank() == 0:
            title = "{workload}, {comparison}: {ranks} ranks, {device}, threads a rank: {threads}".format(**result)
            print(report.table(title, result["contenders"]), flush=True)
        if path:  # after each comparison, so that a failure loses none of the earlier ones
            setting = {"torch": torch.__version__, "mesh": mesh.shape, "rounds": options.rounds}
            path.write_text(json.dumps({**setting, "results": results}, indent=2) + "\n")


def _mesh(text: str) -> cf.Mesh:
    axes = [re.fullmatch(r"\s*([A-Za-z_]\w*)=(-?\d+)\s*", part) for part in text.split(",")]
    sizes = {axis[1]: int(axis[2]) for axis in axes if axis and axis[1] != "device"}
    if len(sizes) < len(axes):
        raise cf.Error(f"--mesh takes distinct axes with their sizes, such as dp=2,tp=2, not {text!r}.")
    mesh = cf.Mesh(None, **sizes)
    if mesh.size < 2:
        raise cf.Error(f"--mesh {text} has one rank, but the comparisons need 2 or more.")
    return mesh


def _choose(name: str, mesh: cf.Mesh, asked: list[str] | None) -> list[str]:
    """The comparisons to run. Loading the workload here finds its mistakes before any rank starts."""
    has_stack = load(name).transform is not None
    chosen = asked or [
        comparison
        for comparison in comparisons.COMPARISONS
        if comparison != "mesh" or has_stack or [*mesh.shape] != ["dp"]
    ]
    if "mesh" in chosen and not has_stack and (odd := [axis for axis in mesh.shape if axis not in comparisons.BY_AXIS]):
        raise cf.Error(
            f"--mesh has the axis {odd[0]!r}, but workload {name!r} has no transform to use it. "
            f"Give it one, or use the axes {list(comparisons.BY_AXIS)}."
        )
    return chosen


def _measure(name: str, comparison: str, mesh: cf.Mesh, options: argparse.Namespace) -> report.Json:
    mesh = world.bind(mesh)
    contenders = comparisons.contenders(comparison, outside=options.peers, compile=options.compile)
    records = race(contenders, load(name), mesh, rounds=options.rounds, tolerance=options.tolerance)
    return {
        "workload": name,
        "comparison": comparison,
        "ranks": mesh.size,
        "device": torch.cuda.get_device_name() if mesh.device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "contenders": report.summarize(records),
    }
