"""1-bit Adam."""

from typing import Any


def onebit_adam(*args: Any, **options: Any) -> Any:
    raise NotImplementedError
