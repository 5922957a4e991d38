"""A definition takes the op's fake result, then the op's arguments by their names in its schema.

The tracer casts and broadcasts what it gives to that result. It may decline, by giving NotImplemented.
"""

from collections.abc import Callable
from typing import Any

Definition = Callable[..., Any]

definitions: dict[str, Definition] = {}


def defines(names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        definitions.update(dict.fromkeys(names.split(), definition))
        return definition

    return register


def either(named: dict[str, Any], first: str, second: str) -> Any:
    """An argument that two ops name differently."""
    return named[first] if first in named else named[second]
