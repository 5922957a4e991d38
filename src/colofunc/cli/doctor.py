"""`colofunc doctor`: says what is installed, and runs the checks on every rank, each with a time limit."""

import argparse
import contextlib
import faulthandler
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import colofunc_kernels
import torch

import colofunc as cf
from colofunc.cli import checks, options, ranks
from colofunc.cli.text import say
from colofunc.runtime import world

_PACKAGES = ("colofunc", "torch", "triton", "transformers", "fastapi")
_VARIABLES = ("COLOFUNC_", "NCCL_", "TORCH_NCCL_", "GLOO_", "TRITON_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_GRACE_SECONDS = 5  # in which a rank that only waits for another can say so


def add_parser(commands: Any) -> None:
    about = "Report the environment, and check each collective, transform and kernel against one device."
    parser = commands.add_parser("doctor", help=about, description=about)
    parser.set_defaults(run=_doctor)
    ranks.add_flags(parser, "1")
    add, seconds = parser.add_argument, options.number(float, 1, 86400)
    add("--only", metavar="TEXT", nargs="+", default=[""], help="run the checks whose names contain one of these")
    add("--timeout", metavar="SECONDS", type=seconds, default=120.0, help="for each check (default: 120)")


def _doctor(arguments: argparse.Namespace) -> None:
    os.environ["COLOFUNC_TIMEOUT"] = str(arguments.timeout)
    if not ranks.already_a_rank() and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        os.environ.update(_from_slurm() | dict(os.environ))
    mesh = ranks.from_flags(arguments, 1)
    ranks.run(mesh, examine, mesh, arguments.only, arguments.timeout)


def _from_slurm() -> dict[str, str]:
    """What torchrun would have set, for a task of a plain `srun`."""
    given = os.environ
    try:
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given["SLURM_STEP_TASKS_PER_NODE"])  # as in 8(x2),4
        local = [tasks for tasks, nodes in runs for _ in range(int(nodes or 1))][int(given["SLURM_NODEID"])]
        command = ["scontrol", "show", "hostnames", given["SLURM_STEP_NODELIST"]]
        own_gpu = "SLURM_GPUS_PER_TASK" in given  # a task then sees no other's
        return {
            "RANK": given["SLURM_PROCID"],
            "WORLD_SIZE": given["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": "0" if own_gpu else given["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": "1" if own_gpu else local,
            "MASTER_ADDR": given.get("MASTER_ADDR")
            or subprocess.check_output(command, text=True, timeout=30).split()[0],
            "MASTER_PORT": str(20000 + int(given["SLURM_JOB_ID"]) % 10000),
        }
    except (LookupError, ValueError, OSError, subprocess.SubprocessError) as error:
        raise cf.Error(f"Cannot find this task's place in Slurm's job: {error!r}. Let srun start torchrun.") from error


def examine(mesh: cf.Mesh, only: list[str], seconds: float) -> None:
    """Every rank runs it. It raises if a check fails on any."""
    device = mesh.device
    every = (*checks.collectives(device, mesh.size), *checks.kernels(device), *checks.transforms(device, mesh.size))
    if not (chosen := [check for check in every if any(text in check.name for text in only)]):
        raise cf.Error(f"--only: no check's name contains that. They are {'; '.join(check.name for check in every)}.")
    with _limited("meeting the other ranks", seconds):
        world.bind(mesh)
        passed, has_triton = [_environment(device)], all(world.from_all(colofunc_kernels.available(device)))
    if not has_triton and chosen != (chosen := [check for check in chosen if not check.name.startswith("kernel")]):
        say(f"skip  {'kernels':36}  they need a GPU and Triton on every rank, and COLOFUNC_KERNELS not 0")
    for check in chosen:
        with _limited(check.name, seconds):
            passed.append(_passes(check))
    if not all(passed):
        raise cf.Error(f"{passed.count(False)} of {len(passed)} checks failed.")
    say(f"All {len(passed)} checks passed on {mesh.size} rank{'s' * (mesh.size > 1)}, on {mesh.device.type}.")


@contextlib.contextmanager
def _limited(name: str, seconds: float) -> Iterator[None]:
    """Names what fails on this rank alone. Nothing can interrupt a call that hangs in a driver, so that ends it."""

    def fail(cause: str) -> None:
        print(f"FAIL  {name}: on rank {cf.rank()}, {cause}", flush=True)

    def give_up() -> None:
        fail(f"no answer in {seconds:g} seconds")
        faulthandler.dump_traceback(2)
        os._exit(1)

    timer = threading.Timer(seconds + min(seconds, _GRACE_SECONDS), give_up)
    timer.start()
    faulthandler.dump_traceback_later(seconds + 2 * _GRACE_SECONDS, exit=True, file=2)  # needs no Python lock
    try:
        yield
    except Exception as error:
        fail(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
        raise
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()


def _line(name: str, fault: str | None, detail: str) -> bool:
    say(f"{'FAIL' if fault else 'ok':4}  {name:36}  {fault or detail}")
    return not fault


def _passes(check: checks.Check) -> bool:
    began, found = time.monotonic(), None
    try:
        found, fault = check.error(), None
        if found is not None and not found <= check.tolerance:
            fault = f"the relative error is {found:.2g}, and at most {check.tolerance:g} is right"
    except Exception as error:
        if cf.world_size() > 1 and not isinstance(error, cf.Error):
            raise  # the ranks may now be in different calls
        fault = str(error) if isinstance(error, cf.Error) else f"{type(error).__name__}: {error}"
    errors, faults = zip(*world.from_all((found, fault)))
    failed = [rank for rank, own in enumerate(faults) if own]
    fault = f"on rank {', '.join(map(str, failed))}: {faults[failed[0]]}" if failed else None
    result = "agrees" if None in errors else f"error {max(errors):.1e}"
    return _line(check.name, fault, f"{result:13}  {time.monotonic() - began:4.1f} s")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _environment(device: torch.device) -> bool:
    software = {"Python": platform.python_version()} | {package: _version(package) for package in _PACKAGES}
    hardware, identity = f"{platform.machine()} CPU, {torch.get_num_threads()} threads, gloo", None
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{device}, {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
        software |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
        identity = str(gpu.uuid)
    places, versions, gpus = zip(*world.from_all((f"{platform.node()}, {hardware}", software, identity)))
    say(f"{', '.join(f'{name} {version}' for name, version in software.items())}, on {sys.platform}")
    shown = sorted(name for name in os.environ if name.startswith(_VARIABLES) and not name.endswith("_KEY"))
    say(" ".join(f"{name}={os.environ[name]}" for name in shown))
    say("".join(f"rank {rank}: {place}\n" for rank, place in enumerate(places)))
    faults = [
        f"rank {rank} has {name} {own.get(name)}, and rank 0 has {versions[0].get(name)}"
        for rank, own in enumerate(versions)
        for name in ("colofunc", "torch", "NCCL")
        if own.get(name) != versions[0].get(name)
    ]
    faults += [f"ranks {gpus.index(x)} and {n} share a GPU" for n, x in enumerate(gpus) if x and gpus.index(x) != n]
    return _line("environment", faults[0] if faults else None, "the ranks agree")
