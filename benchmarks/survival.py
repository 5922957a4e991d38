"""Kills a run with dropout at seeded moments, and compares how it ends with a run that nobody disturbed.

    python -m benchmarks.survival [--kills 20] [--mesh dp=2] [--other-mesh pp=2,tp=2] [-- SETTINGS OF colofunc train]

It needs Linux, to find the ranks. The exit status is 0 if the bits are equal and the other mesh agrees to rounding.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import optree
import torch

import colofunc as cf
from colofunc import cli

SAVE_EVERY = 3
STEPS_A_KILL = 9
ROUNDING = 1e-4  # the most by which a loss or a weight may differ on another mesh


@dataclass(frozen=True)
class Kill:
    moment: str
    victim: str
    step: int  # the last that was logged
    torn: bool  # whether it left a checkpoint half written


@dataclass(frozen=True)
class Outcome:
    kills: list[Kill]
    tensors: int
    unequal: int  # tensors of the final state whose bits differ
    same_log: bool
    loss_gap: float  # on the other mesh
    weight_gap: float

    @property
    def passed(self) -> bool:
        return not self.unequal and self.same_log and max(self.loss_gap, self.weight_gap) < ROUNDING


def ranks_of(pid: int) -> list[int]:
    """Among the descendants of a process, those that lead a process group, as ranks do."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child] if os.getpgid(child) == child else ranks_of(child)
    return sorted(found)


def logged(out: Path) -> int:
    return log.read_bytes().count(b"\n") if (log := out / "metrics.jsonl").exists() else 0


def wait_until(happened: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    while not happened():
        if process.poll() is not None:
            raise RuntimeError(f"The run ended by itself, with status {process.returncode}: {process.args!r}")
        time.sleep(0.0005)


def kill_once(words: Sequence[str], out: Path, step: int, moment: str, luck: random.Random) -> Kill:
    """Starts the run, and kills it as it starts, or some way into `step`, or into the save that follows that step."""
    saved, delay, choice = out / "checkpoints" / f"step-{step}", luck.random(), luck.random()
    command = [sys.executable, "-m", "colofunc", *words]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            if moment == "start":
                wait_until(lambda: any(out.glob(".colofunc-tokens/*.idx")) and ranks_of(process.pid), process)
            else:
                wait_until(lambda: logged(out) >= step - 1, process)
            victims = {f"rank {number}": pid for number, pid in enumerate(ranks_of(process.pid))}
            victim, pid = [*victims.items(), ("launcher", process.pid)][int(choice * (len(victims) + 1))]
            if moment == "save":
                wait_until(saved.exists, process)
            time.sleep(delay * {"start": 0.5, "step": 0.03, "save": 0.01}[moment])
            os.kill(pid, signal.SIGKILL)
            process.wait(60)
        finally:
            process.kill()
    whole = cf.checkpoint.latest(out / "checkpoints")
    return Kill(moment, victim, logged(out), saved.exists() and whole != saved and logged(out) < step + SAVE_EVERY)


def finish(words: Sequence[str], out: Path) -> tuple[list[torch.Tensor], list[torch.Tensor], list[str]]:
    """The final params, all the final state, and the log."""
    with contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main([*words, "--out", str(out)]):
            raise RuntimeError(f"colofunc {' '.join(words)} ended with status {status}")
    state = cf.checkpoint.load(cf.checkpoint.latest(out / "checkpoints") or out)["state"]
    params, tensors = ([x for x in optree.tree_leaves(tree) if torch.is_tensor(x)] for tree in (state.params, state))
    return params, tensors, (out / "metrics.jsonl").read_text().splitlines()


def survive(
    folder: Path, moments: Sequence[str], mesh: str, other_mesh: str, settings: Sequence[str] = (), seed: int = 0
) -> Outcome:
    luck, out, steps = random.Random(seed), folder / "killed", STEPS_A_KILL * (len(moments) + 1)
    words = f"train --steps {steps} --save-every {SAVE_EVERY} --eval-every 5 --eval-rows 24 --dropout 0.1 --sample 0"
    run = [*words.split(), *settings, "--mesh"]
    kills = []
    for moment in moments:
        step = logged(out) + luck.randint(2, STEPS_A_KILL - SAVE_EVERY - 1)
        step += -step % SAVE_EVERY if moment == "save" else 0
        kills.append(kill_once([*run, mesh, "--out", str(out)], out, step, moment, luck))
    shutil.copytree(out, folder / "moved")

    weights, expected, log = finish([*run, mesh], folder / "undisturbed")
    _, found, found_log = finish([*run, mesh], out)
    moved, _, moved_log = finish([*run, other_mesh], folder / "moved")
    unequal = sum(x.numpy().tobytes() != y.numpy().tobytes() for x, y in zip(found, expected, strict=True))
    losses = [torch.tensor([json.loads(line)["loss"] for line in lines]) for lines in (moved_log, log)]
    gaps = [(x - y).abs().max().item() for x, y in (losses, *zip(moved, weights, strict=True))]
    return Outcome(kills, len(expected), unequal, found_log == log, gaps[0], max(gaps[1:]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the moments and the victims")
    parser.add_argument("--mesh", default="dp=2", help="of two ranks or more")
    parser.add_argument("--other-mesh", default="pp=2,tp=2")
    parser.add_argument("settings", nargs="*", help="for colofunc train, after --")
    options = parser.parse_args()
    moments = (["save", "step", "save", "step", "start"] * options.kills)[: options.kills]
    random.Random(options.seed).shuffle(moments)
    with tempfile.TemporaryDirectory() as folder:
        found = survive(Path(folder), moments, options.mesh, options.other_mesh, options.settings, options.seed)

    print(f"{'Moment':8}{'Killed':10}{'Logged':>6}  Left a checkpoint half written")
    for kill in found.kills:
        print(f"{kill.moment:8}{kill.victim:10}{kill.step:6}  {'yes' if kill.torn else 'no'}")
    print(f"On {options.mesh}: {found.unequal} of the final state's {found.tensors} tensors differ in any bit.")
    print(f"metrics.jsonl {'is the same to the byte' if found.same_log else 'differs'}.")
    print(f"Resumed on {options.other_mesh}: losses differ by {found.loss_gap:.1e}, weights by {found.weight_gap:.1e}.")
    return int(not found.passed)


if __name__ == "__main__":
    sys.exit(main())
