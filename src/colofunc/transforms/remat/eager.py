"""`remat` outside a runner."""

from typing import Any

from colofunc.api.function import Function


def recomputed(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)
