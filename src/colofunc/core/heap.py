"""Gives freed memory back to the system.

glibc holds on to freed tensors that lie between lasting ones, and seldom reuses one for another of its size. That can
double a rank's resident memory.
"""

import ctypes
import mmap
import sys

_WORTH_BYTES = 1 << 18
_SLACK = 1.02
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim(freed: int) -> None:
    """Call it after freeing about this many bytes of host memory."""
    if _trim and freed >= _WORTH_BYTES:
        _trim(0)


def _resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * mmap.PAGESIZE


class Ceiling:
    """Each call trims if the process has outgrown the most that it ever needed. Pages given back cost a fault each."""

    def __init__(self) -> None:
        self._needed = 0

    def __call__(self) -> None:
        if _trim and _resident() > _SLACK * self._needed:
            _trim(0)
            self._needed = max(self._needed, _resident())
