"""The checkpoint command."""

from typing import Any


def add_parser(*args: Any, **options: Any) -> Any:
    raise NotImplementedError
