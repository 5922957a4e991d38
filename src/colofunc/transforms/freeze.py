"""Freezing."""

from typing import Any


def freeze(*args: Any, **options: Any) -> Any:
    raise NotImplementedError
