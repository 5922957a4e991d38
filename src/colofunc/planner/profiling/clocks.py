"""Marks in time that hold nothing up, and one clock for all ranks."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.runtime import world

_ROUNDS = 8


class HostClock:
    """For a device whose ops are done when their calls return."""

    mark: Callable[[], Any] = staticmethod(time.perf_counter)

    def read(self, runs: Sequence[Sequence[Any]]) -> list[list[float]]:
        """The marks of each run, in the host's `perf_counter` seconds."""
        return [list(marks) for marks in runs]


class CudaClock:
    """A mark is an event on the stream, so it falls where the GPU is and not where the host has run ahead to."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def read(self, runs: Sequence[Sequence[Any]]) -> list[list[float]]:
        """The only wait for the GPU. CUDA gives a span in float32, so each is taken from a mark nearby."""
        torch.cuda.synchronize(self._device)
        (later := self.mark()).synchronize()
        now, found = time.perf_counter(), []
        for first, *others in reversed(runs):
            now, later = now - first.elapsed_time(later) / 1e3, first
            found.append([now, *(now + first.elapsed_time(mark) / 1e3 for mark in others)])
        return found[::-1]


def clock_for(device: torch.device) -> HostClock | CudaClock:
    return CudaClock(device) if device.type == "cuda" else HostClock()


def shift_to_first_rank() -> float:
    """What to add to this rank's `perf_counter` to get rank 0's. All ranks call it.

    No rank leaves a gather before every rank has entered it, which bounds the shift from both sides. The bounds include
    0 for the ranks of one host, which share the clock.
    """
    spans = []
    for _ in range(_ROUNDS):
        before = time.perf_counter()
        world.from_all(None)
        spans.append((before, time.perf_counter()))
    pairs = list(zip(world.from_all(spans)[0], spans))
    least, most = max(first[0] - own[1] for first, own in pairs), min(first[1] - own[0] for first, own in pairs)
    return 0.0 if least <= 0 <= most else (least + most) / 2
