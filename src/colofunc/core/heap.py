"""Decides what freed memory goes back to the system.

glibc holds on to freed tensors that lie between lasting ones, and seldom reuses one for another of its size. That can
double a rank's resident memory. Yet it gives back the top of its heap after each step, and the next pays for each page.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator

_WORTH_BYTES = 1 << 18
_SLACK = 1.02
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim = getattr(_libc, "malloc_trim", None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_KEPT_BYTES, _MAPPED_BYTES = 1 << 29, 1 << 25
_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def reuse() -> None:
    """From now on, what a step frees stays for the next one, as on a GPU. The user's own settings come first."""
    if _libc and _trim and os.environ.keys().isdisjoint(_SETTINGS):
        _libc.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        _libc.mallopt(_MMAP_THRESHOLD, _MAPPED_BYTES)


def trim(freed: int) -> None:
    """Call it after freeing about this many bytes of host memory."""
    if _trim and freed >= _WORTH_BYTES:
        _trim(0)


def resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * mmap.PAGESIZE


class Ceiling:
    """Each call trims if the process has outgrown the most that it ever needed. Pages given back cost a fault each."""

    def __init__(self) -> None:
        self._needed = 0

    def __call__(self) -> None:
        if _trim and resident() > _SLACK * self._needed:
            _trim(0)
            self._needed = max(self._needed, resident())


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pauses Python's search for cycles. A graph is many small objects that all last, so it would only cost time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
