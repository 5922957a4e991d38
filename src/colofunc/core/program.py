"""One rank's program: all that the compiler hands to the runtime."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from colofunc.core.layout import Cut, Shape
from colofunc.core.stores import Store

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "exchange"]
Group = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Register:
    """A local tensor, written once. With no dtype, the handle of communication in flight."""

    shape: Shape = ()
    dtype: torch.dtype | None = None
    place: Store | None = None  # if it is not on the device

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0


@dataclass(frozen=True)
class Part:
    """One tensor's passage through a collective."""

    dtype: torch.dtype
    shape: Shape  # of the result, or of the message in an exchange
    scatter: Cut | None = None  # how the input is dealt to the group
    gather: Cut | None = None  # how the result is joined from the group
    to: int | None = None  # in an exchange, the index in the group that this is sent to,
    source: int | None = None  # or that it comes from
    wire: torch.dtype | None = None  # a narrower dtype to send it in


@dataclass(frozen=True)
class Start:
    """Begins a collective on a bucket of tensors. They must stay untouched until its `Wait`."""

    kind: Kind
    group: Group
    parts: tuple[Part, ...]
    op: str = "sum"


@dataclass(frozen=True)
class Move:
    """Begins to copy a tensor to a store, or to the device. It must stay untouched until the `Wait`."""

    to: Store | None


@dataclass(frozen=True)
class Wait:
    """Ends a collective or a move, and gives its results."""


@dataclass(eq=False, slots=True)
class Instruction:
    call: Callable[..., Any] | Start | Move | Wait
    args: tuple[Any, ...]  # registers, constants and lists of them
    results: Register | list[Register | None]
    kwargs: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # the user's line
    frees: tuple[Register, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """Straight-line code. An input or output is None where this rank holds no part of it."""

    inputs: tuple[Register | None, ...]
    constants: dict[Register, torch.Tensor]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Register | None, ...]
    groups: tuple[Group, ...]  # of all ranks' programs, since all ranks make each group together
    digest: str  # equal on ranks that run the same plan
    donated: frozenset[Register] = frozenset()
    whole_bytes: int = 0  # of the inputs at their global shapes, and so equal on all ranks


def registers(item: Any) -> list[Register]:
    """The registers in an instruction's arguments or results."""
    if type(item) is Register:
        return [item]
    found: list[Register] = []
    for inner in item.values() if type(item) is dict else item if isinstance(item, (tuple, list)) else ():
        if type(inner) is Register:
            found.append(inner)
        elif isinstance(inner, (tuple, list, dict)) and inner:
            found += registers(inner)
    return found
