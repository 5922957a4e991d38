"""Compression."""

from typing import Any


def compress(*args: Any, **options: Any) -> Any:
    raise NotImplementedError
