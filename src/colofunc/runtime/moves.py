"""Carries out a program's `Move` instructions, on a thread and a stream of their own, so that compute goes on."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from colofunc.core.program import Move, Program, Wait, registers
from colofunc.core.stores import Store
from colofunc.runtime import disk

Tensor = torch.Tensor


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "colofunc-offload")


@functools.cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _empty(like: Tensor, place: Store | None, device: torch.device) -> Tensor:
    if place is None or device.type == "meta":
        return torch.empty(like.shape, dtype=like.dtype, device=device)
    if place.disk:
        return disk.empty(place.path, tuple(like.shape), like.dtype)
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=device.type == "cuda")


def _copy(target: Tensor, source: Tensor) -> None:
    if disk.holds(source):
        direct = target.is_cpu and not disk.holds(target)
        staged = target if direct else torch.empty_like(source, pin_memory=target.is_cuda)
        disk.read(source, staged)
        source = staged
    if disk.holds(target):
        disk.write(target, source.cpu())
    elif source is not target:
        target.copy_(source)


def start(call: Move, device: torch.device, x: Tensor) -> Callable[[], Sequence[Tensor]]:
    """`x` may be anywhere. The handle keeps it, since its memory belongs to the compute stream."""
    pair = [_empty(x, call.to, device), x]
    ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    @torch.inference_mode(pair[0].is_inference())  # which, like the current device, is each thread's own
    def work() -> None:
        if ready is None:
            return _copy(*pair)
        with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
            ready.wait()
            _copy(*pair)
            _stream(device).synchronize()

    # A scalar is not worth waking a thread for.
    future = _worker().submit(work) if x.dim() else None

    def wait() -> Sequence[Tensor]:
        future.result() if future else work()
        result, pair[:] = pair[0], []  # the worker may hold on to `work` for a while
        return [result]

    return wait


def reserve_disk(program: Program) -> None:
    """A full disk shows now, while the caller still has its state, and not in the middle of a step."""
    live: Counter[tuple[str, int]] = Counter()
    most: Counter[tuple[str, int]] = Counter()
    results = {each.args[0]: registers(each.results) for each in program.instructions if isinstance(each.call, Wait)}
    kept = set(program.inputs) - program.donated
    for each in program.instructions:
        made = results[registers(each.results)[0]] if isinstance(each.call, Move) else []
        for register, change in (*((x, 1) for x in made), *((x, -1) for x in each.frees if x not in kept)):
            if register.place and register.place.disk:
                live[key := (register.place.path, register.bytes)] += change
                most[key] = max(most[key], live[key])
    for folder in {folder for folder, _ in most}:
        disk.reserve(folder, {size: count for (own, size), count in most.items() if own == folder})
