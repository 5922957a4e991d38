"""Times checkpoints against `torch.distributed.checkpoint` on 2 ranks: `python -m benchmarks.checkpoint`."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import colofunc as cf
from colofunc import P
from colofunc.runtime.world import from_all

RANKS, WIDTH = 2, 1024
LAYER = {"qkv": (3 * WIDTH, WIDTH), "out": (WIDTH, WIDTH), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
LAYER_BYTES = 3 * 12 * WIDTH**2 * 4
PARTS = ["rows", "columns", "undonated", "pause"]
# torch always overwrites the old state. We do so unless "undonated", which fills new memory.
LOADS = [
    ("rows", "rows", False),
    ("rows", "rows", True),
    ("columns", "columns", True),
    ("undonated", "rows", False),
    ("undonated", "rows", True),
]

State = dict[str, torch.Tensor]


def _state(layers: int, mesh: cf.Mesh) -> State:
    """A transformer's fp32 weights and Adam's two moments, split by rows as ZeRO-3 splits them."""
    torch.manual_seed(cf.rank())
    shapes = {**LAYER, "gain": (WIDTH,), "bias": (4 * WIDTH,)}
    pieces = {
        f"{kind}.{layer}.{name}": torch.rand(rows // RANKS, *rest)
        for kind in ("params", "mu", "nu")
        for layer in range(layers)
        for name, (rows, *rest) in shapes.items()
    }
    return cf.place(pieces, P("dp"), mesh=mesh, local=True)


def _cache(folder: Path, warm: bool) -> None:
    """Puts a folder's files in the system's cache, or drops them from it."""
    for path in sorted(folder.iterdir())[cf.rank() :: RANKS]:
        with path.open("rb", buffering=0) as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.read(1 << 20):
                pass


def _race(root: Path, layers: int, rounds: int, only: list[str]) -> dict[tuple[str, str], list[float]]:
    state, seconds = _state(layers, cf.Mesh("cpu", dp=RANKS)), defaultdict(list)
    likes = {"rows": state}
    if "columns" in only:
        likes["columns"] = cf.place(state, lambda _, x: P(*[None] * (x.dim() - 1), "dp"))
    targets = {name: cf.to_dtensor({key: x.clone() for key, x in like.items()}) for name, like in likes.items()}
    used = {name: {key: x.clone() for key, x in like.items()} for name, like in likes.items()}
    pieces, dtensors = list(cf.local(state).values()), cf.to_dtensor(state)
    copies = [x.clone() for x in pieces if "pause" in only]

    def timed(task: str, who: str, work: Callable[[], Any]) -> Any:
        dist.barrier()
        started = time.perf_counter()
        result = work()
        seconds[task, who].append(max(from_all(time.perf_counter() - started)))
        return result

    def save(who: str) -> None:
        if who == "colofunc":
            return cf.checkpoint.save(root / who, state)
        dcp.save(dtensors, storage_writer=dcp.FileSystemWriter(root / who, sync_files=True))

    def load(who: str, layout: str, donate: bool) -> State:
        if who == "colofunc" and donate:
            used[layout] = cf.checkpoint.load(root / who, like=used[layout], donate=True)
            return cf.local(used[layout])
        if who == "colofunc":
            return cf.local(cf.checkpoint.load(root / who, like=likes[layout]))
        dcp.load(targets[layout], checkpoint_id=root / who)
        return {name: x.to_local() for name, x in targets[layout].items()}

    for number in range(1 + rounds):
        order = ["colofunc", "torch"][:: 1 if number % 2 else -1]
        for who in order:
            timed("save", who, partial(save, who))
        for part, layout, warm in LOADS:
            for who in order if part in only else ():
                _cache(root / who, warm)
                for x in cf.local(used[layout]).values() if who == "colofunc" else targets[layout].values():
                    (x if who == "colofunc" else x.to_local()).zero_()
                task = f"load {part}, {'cached' if warm else 'from disk'}"
                found = timed(task, who, partial(load, who, layout, donate=part != "undonated"))
                if not all(torch.equal(found.pop(name), x) for name, x in cf.local(likes[layout]).items()):
                    raise cf.Error(f"{who} loaded other values than it saved.")
        if "pause" in only:
            timed("pause", "a copy into new memory", lambda: [x.clone() for x in pieces])
            timed("pause", "a copy into used memory", lambda: [copy.copy_(x) for copy, x in zip(copies, pieces)])
            timed("pause", "colofunc", partial(cf.checkpoint.save, root / "background", state, background=True))
            cf.checkpoint.wait()
        if cf.rank() == 0:
            for folder in root.iterdir():
                shutil.rmtree(folder)
            os.sync()
    return dict(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=7, help=f"of {LAYER_BYTES / 1e6:.0f} MB each (default: 7)")
    parser.add_argument("--rounds", type=int, default=5, help="timed, after one that is not (default: 5)")
    parser.add_argument("--folder", default=".", help="on the disk to measure (default: this one)")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="what to time after each save")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        seconds = cf.launch(_race, RANKS, Path(root).resolve(), options.layers, options.rounds, options.only)[0]
    print(
        f"{options.layers * LAYER_BYTES / 1e9:.2f} GB on {RANKS} ranks. Medians of {options.rounds} rounds, in seconds."
    )
    for (task, who), theirs in seconds.items():
        if who != "colofunc":
            ours = seconds[task, "colofunc"]
            ratios = sorted(mine / other for mine, other in zip(ours[1:], theirs[1:]))
            print(
                f"{task}: colofunc {statistics.median(ours[1:]):.3f}, {who} {statistics.median(theirs[1:]):.3f}, "
                f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
    if "pause" in options.only:
        print(f"pause of the first background save: {seconds['pause', 'colofunc'][0]:.3f}")


if __name__ == "__main__":
    main()
