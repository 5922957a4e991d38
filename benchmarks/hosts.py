"""Trains under torchrun on two network namespaces joined by a slow link. It needs Linux, root and iproute2.

It checks that the results equal those of one host, times a step with and without overlap, and then cuts the link.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import colofunc as cf
from benchmarks import comparisons, meters, workload
from benchmarks.peers import Step
from colofunc.runtime import collectives, world

ADDRESSES, LINK = ("10.0.0.1", "10.0.0.2"), "link0"  # which exist only inside the two namespaces
PLANS = ("dp", "zero3")
STEPS = 3  # whose losses are compared


def _blocking(start: Callable[..., collectives.Handle], *args: Any) -> collectives.Handle:
    results = start(*args)()
    return lambda: results


def _step(name: str, plan: str, overlap: bool) -> tuple[Step, list[float]]:
    """With no overlap, the same program waits for each collective as soon as it has started it."""
    start = collectives.start if overlap else partial(_blocking, collectives.start)
    with mock.patch.object(collectives, "start", start):
        step = comparisons.COMPARISONS[plan][comparisons.OURS](workload.load(name), world.bind(cf.Mesh("cpu", dp=2)))
        return step, [float(step(index) or 0) for index in range(STEPS)]


def _losses(name: str) -> dict[str, list[float]]:
    return {plan: _step(name, plan, True)[1] for plan in PLANS}


def _work(options: argparse.Namespace) -> None:
    """One host's rank. After its report it trains on, until the link is cut."""
    world.take_cores(cf.rank(), 2)  # each namespace takes itself for a whole host
    report = {}
    for plan in PLANS:
        (on, losses), (off, _) = (_step(options.workload, plan, overlap) for overlap in (True, False))
        rounds = [
            [meters.timed(partial(step, 0), torch.device("cpu"))[0] for step in (on, off)]
            for _ in range(options.rounds)
        ]
        seconds = [statistics.median(each) for each in zip(*rounds)]
        report[plan] = {"losses": losses, "seconds": seconds, "ratio": statistics.median(b / a for a, b in rounds)}
    if cf.rank() == 0:
        options.report.with_suffix(".part").write_text(json.dumps(report))
        options.report.with_suffix(".part").rename(options.report)
    while True:
        on(0)


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def _hosts(rate: str) -> Iterator[list[str]]:
    names = [f"colofunc-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("link", "add", LINK, "netns", names[0], "type", "veth", "peer", "name", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for device in ("lo", LINK):
                _ip("-n", name, "link", "set", device, "up")
            shaper = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "100ms"]
            _ip("netns", "exec", name, "tc", "qdisc", "add", "dev", LINK, *shaper)
        yield names


@contextlib.contextmanager
def _torchrun(host: str, index: int, options: argparse.Namespace, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command += [f"--node-rank={index}", f"--master-addr={ADDRESSES[0]}", f"--local-addr={ADDRESSES[index]}"]
    command += ["-m", "benchmarks.hosts", f"--workload={options.workload}", f"--rounds={options.rounds}"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": LINK, "COLOFUNC_TIMEOUT": str(options.timeout)}
    with (folder / f"{index}.log").open("wb") as log:
        process = subprocess.Popen([*command, f"--report={folder / 'report'}"], env=variables, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()  # its rank follows by itself
        process.wait()


def _measure(options: argparse.Namespace) -> bool:
    expected = cf.launch(_losses, 2, options.workload)[0]
    with contextlib.ExitStack() as stack:
        folder, hosts = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(_hosts(options.rate)),
        )
        jobs = [stack.enter_context(_torchrun(host, index, options, folder)) for index, host in enumerate(hosts)]
        while not (folder / "report").exists():
            if any(job.poll() is not None for job in jobs):
                sys.exit("\n".join(["The job failed:", *(log.read_text() for log in folder.glob("*.log"))]))
            time.sleep(0.2)
        report = json.loads((folder / "report").read_text())
        for plan, found in report.items():
            (on, off), verdict = found["seconds"], "equal" if found["losses"] == expected[plan] else "DIFFER from"
            print(
                f"{plan} at {options.rate}: the losses {verdict} one host's. "
                f"A step takes {on:.2f} s with overlap and {off:.2f} s without: {found['ratio']:.2f} times."
            )

        _ip("-n", hosts[1], "link", "set", LINK, "down")
        cut, ended = time.monotonic(), dict[int, float]()
        while len(ended) < 2 and (waited := time.monotonic() - cut) < 4 * options.timeout:
            ended = {index: waited for index, job in enumerate(jobs) if job.poll()} | ended
            time.sleep(0.1)
        for index in range(2):
            fate = f"failed after {ended[index]:.1f} s" if index in ended else "HAS NOT FAILED"
            print(f"With the link cut and a timeout of {options.timeout:g} s, host {index} {fate}.")
        return len(ended) == 2 and all(found["losses"] == expected[plan] for plan, found in report.items())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    parser.add_argument("--workload", default="medium", help="as for python -m benchmarks (default: medium)")
    parser.add_argument("--rate", default="2gbit", help="of the link each way, in tc's units (default: 2gbit)")
    parser.add_argument("--rounds", type=int, default=15, help="timed steps with and without overlap (default: 15)")
    parser.add_argument("--timeout", type=float, default=20, help="COLOFUNC_TIMEOUT, in seconds (default: 20)")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report:
        _work(options)
    if sys.platform != "linux" or os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        parser.error("network namespaces need Linux, root, and iproute2's ip and tc")
    return 0 if _measure(options) else 1


if __name__ == "__main__":
    raise SystemExit(main())
