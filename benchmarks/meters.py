"""Time, traffic and memory on this rank. They look at a contender from outside, so all are measured alike."""

import gc
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colofunc.core import compat, tree

Result = TypeVar("Result")

_IO_COUNTERS = Path("/proc/self/io")


def timed(run: Callable[[], Result], device: torch.device) -> tuple[float, Result]:
    """The seconds that `run` takes when all ranks start together, and its result."""
    _barrier(device)
    start = time.perf_counter()
    result = run()
    _synchronize(device)
    return time.perf_counter() - start, result


def bytes_sent(run: Callable[[], Any], device: torch.device) -> int | None:
    """What this process writes during `run`, by Linux's count. NCCL's traffic does not pass through the kernel."""
    if device.type != "cpu" or not _IO_COUNTERS.exists():
        return None
    _barrier(device)
    before = _written()
    run()
    _barrier(device)  # a send may still be in flight until its receiver has finished
    return _written() - before or None


def peak_bytes(prepare: Callable[[], Callable[[], Any]], device: torch.device) -> int:
    """The most tensor memory alive during `prepare()()`, counting all that `prepare` made and kept."""
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        run = prepare()
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    with _LiveStorages() as live:
        run = prepare()
        gc.collect()
        live.peak = 0
        run()
    return live.peak


class _LiveStorages(compat.TorchDispatchMode):
    """Adds up, after each op, the CPU storages that ops have made and that are still alive.

    The profiler's memory events will not do: they miss the frees on gloo's threads, so their sum grows every step.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak: int | None = None  # set it to 0 to start adding up

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor comes back here with the plain tensors inside it
        result = func(*args, **(kwargs or {}))
        self.storages |= _storages(result) - _storages((args, kwargs))
        if self.peak is not None:  # sizes are read anew, because FSDP2 frees a storage by resizing it
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = [leaf for leaf in tree.leaves(values) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided}


def _written() -> int:
    return int(dict(line.split(": ") for line in _IO_COUNTERS.read_text().splitlines())["wchar"])


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _barrier(device: torch.device) -> None:
    _synchronize(device)
    if dist.is_initialized():
        dist.barrier()
