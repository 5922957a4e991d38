"""Gives freed memory back to the system."""

import ctypes
import sys

_WORTH_BYTES = 1 << 18
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim(freed: int) -> None:
    """Call it after freeing about this many bytes of host memory.

    glibc holds on to freed temporaries that lie between lasting objects. While params are made, that can triple a
    rank's resident memory.
    """
    if _trim and freed >= _WORTH_BYTES:
        _trim(0)
