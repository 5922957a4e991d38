"""Mixed precision."""

from typing import Any


def precision(*args: Any, **options: Any) -> Any:
    raise NotImplementedError
