"""One thing to compute, the contenders that compute it, and how they are checked and timed."""

import contextlib
import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from colofunc_kernels.choice import Kernel
from torch import Tensor

from colofunc.core import tree

Json = dict[str, Any]
Function = Callable[..., Any]

# How far a result may be from the float32 reference, as a share of that tensor's largest entry.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Bench:
    """Where and how to measure."""

    device: torch.device
    dtype: torch.dtype
    tiny: bool
    rounds: int
    compile: bool

    def size(self, real: int, tiny: int) -> int:
        return tiny if self.tiny else real

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def compiled(self, fn: Function) -> Function:
        """The tiny mode only traces, since inductor takes many seconds a function on a CPU."""
        return torch.compile(fn, dynamic=False, backend="eager" if self.tiny else "inductor")

    @functools.cached_property
    def _ballast(self) -> Tensor:
        return torch.empty(1 << 28, dtype=torch.uint8, device=self.device)

    def seconds(self, run: Function) -> float:
        """The device's time, from a cold cache."""
        if self.device.type != "cuda":
            start = time.perf_counter()
            run()
            return time.perf_counter() - start
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(16):  # long enough for Python to queue the work meanwhile, so that its speed does not count
            self._ballast.zero_()
        began.record()
        run()
        ended.record()
        ended.synchronize()
        return began.elapsed_time(ended) / 1e3

    def medians(self, runs: Mapping[Any, Function]) -> dict[Any, float]:
        """They take turns, so that the card's clock and heat treat all alike."""
        rounds = [{name: self.seconds(run) for name, run in runs.items()} for _ in range(self.rounds)]
        return {name: statistics.median(each[name] for each in rounds) for name in runs}


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], list[Any]]  # the arguments: tensors and lists of them
    ours: Function
    eager: Function
    trained: int = 0  # how many of the first arguments get gradients
    peers: Mapping[str, Function] = field(default_factory=dict)
    liger: Function | None = None  # it takes `liger_kernel.transformers.functional` first
    vendor: str | None = None  # the contender that the compiler's table prefers to ours
    flops: tuple[float, float] = (0, 0)  # that the forward and the backward pass need
    traffic: int | None = None  # the bytes that must move, if that is not each argument and result once
    reference: Function | None = None  # if eager draws other random numbers, and so cannot be checked
    compared: Function = lambda results, args: results  # gives what to check, if that is not the results
    tolerance: float | None = None


def liger() -> Any:
    """Liger's functions, or None if it is not installed."""
    found = importlib.util.find_spec("liger_kernel")
    return found and importlib.import_module("liger_kernel.transformers.functional")


def failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextlib.contextmanager
def noting_kernels() -> Iterator[set[str]]:
    """The names of the kernels whose Triton form is chosen in the block."""
    names, chosen = set[str](), Kernel.chosen

    def noted(kernel: Kernel, *args: Any, **options: Any) -> bool:
        if found := chosen(kernel, *args, **options):
            names.add(kernel.__name__)
        return found

    with mock.patch.object(Kernel, "chosen", noted):
        yield names


def _tensors(item: Any) -> list[Tensor]:
    return [x for x in tree.leaves(item) if isinstance(x, Tensor)]


def _bytes(item: Any) -> int:
    return sum(x.nbytes for x in _tensors(item))


class _Runner:
    """A contender with inputs of its own, since some write over them. Seeds make them equal to the others'."""

    def __init__(self, case: Case, fn: Function, widen: bool = False) -> None:
        torch.manual_seed(0)
        self._case, self._fn = case, fn
        self.args = tree.map_tensors(lambda x: x.float() if widen and x.is_floating_point() else x, case.make())
        self.trained = [x.requires_grad_() for x in self.args[: case.trained]]
        results = _tensors(self.forward())
        self.found = [x.detach().clone() for x in _tensors(case.compared(results, self.args))]
        if self.trained:
            torch.manual_seed(1)
            draws = [torch.randn(x.shape, device=x.device).bfloat16() for x in results]  # exact in every dtype
            self._cotangents = [draw.to(x.dtype) for draw, x in zip(draws, results)]
            self.found += [x.clone() for x in torch.autograd.grad(results, self.trained, self._cotangents)]
        self.forward_bytes = case.traffic or _bytes((self.args, results))
        self.backward_bytes = _bytes((results, self.args, self.trained))

    def forward(self) -> Any:
        return self._fn(*self.args)

    def both(self) -> Any:
        return torch.autograd.grad(_tensors(self.forward()), self.trained, self._cotangents)


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest gap, as a share of its tensor's largest entry. Integers are right or wrong."""
    gaps = [0.0]
    for x, y in zip(found, expected, strict=True):
        if x.shape != y.shape or not y.is_floating_point():
            gaps.append(float(not torch.equal(x, y)))
        else:
            gaps.append(((x - y).abs().max() / y.abs().max().clamp(min=1e-30)).nan_to_num(1, 1).item())
    return max(gaps)


def measure(case: Case, bench: Bench) -> Json:
    contenders = {"ours": case.ours, "eager": case.eager, **case.peers}
    if bench.compile:
        torch.compiler.reset()
        contenders["compile"] = bench.compiled(case.eager)
    if case.liger and importlib.util.find_spec("liger_kernel"):
        contenders["liger"] = lambda *args: case.liger(liger(), *args)  # type: ignore[misc]
    expected = _Runner(case, case.reference or case.eager, widen=True).found
    rows: dict[str, Json] = {}
    runs, work, kernels = {}, {}, set[str]()
    for name, fn in contenders.items():
        try:
            with noting_kernels() if name == "ours" else contextlib.nullcontext(kernels) as kernels:
                runner = _Runner(case, fn)
        except Exception as error:  # one contender's failure must not cost the others their figures
            rows[name] = {"failure": failure(error), "right": False}
            continue
        gap = None if case.reference and name != "ours" else _error(runner.found, expected)
        rows[name] = {"error": gap, "right": gap is None or gap <= (case.tolerance or TOLERANCES[bench.dtype])}
        runs[name, "forward"], work["forward"] = runner.forward, (runner.forward_bytes, case.flops[0])
        if case.trained:
            runs[name, "both"], work["both"] = (
                runner.both,
                (runner.forward_bytes + runner.backward_bytes, sum(case.flops)),
            )
        runner.found = []
    if not kernels and "failure" not in rows["ours"]:
        rows["ours"] |= {"failure": "no Triton kernel ran", "right": False}
    for (name, part), seconds in bench.medians(runs).items():
        moved, flops = work[part]
        rows[name][part] = {
            "seconds": seconds,
            "bytes_per_second": moved / seconds,
            "flops_per_second": flops / seconds,
        }
    return {"kernels": sorted(kernels), "vendor": case.vendor, "contenders": rows}


def ceilings(bench: Bench) -> Json:
    """What the card does on a plain copy and on a large matmul."""
    source, side = bench.normal(bench.size(1 << 28, 1 << 16)), bench.size(8192, 64)
    target, left, right = torch.empty_like(source), bench.normal(side, side), bench.normal(side, side)
    runs = {"copy": lambda: target.copy_(source), "matmul": lambda: left @ right.T}
    for run in runs.values():
        run()
    seconds = bench.medians(runs)
    return {
        "bytes_per_second": 2 * source.nbytes / seconds["copy"],
        "flops_per_second": 2 * side**3 / seconds["matmul"],
    }
