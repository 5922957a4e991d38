"""Indexing by a rank's own number, as in `x[axis_index("tp")]`.

torch reads a 0-d index as a Python int, which all ranks would share. These pass it on as a tensor.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch

Tensor = torch.Tensor
Varies = Callable[[Tensor], Any]


def _is_number(item: Any, varies: Varies) -> TypeGuard[Tensor]:
    return isinstance(item, Tensor) and not item.dim() and item.dtype != torch.bool and bool(varies(item))


def _dims_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.dim()
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _separated(x: Tensor, index: Any, varies: Varies) -> tuple[list[Tensor | None], tuple[Any, ...]]:
    """The varying number, if any, on each dim of `x`, and the index for the dims that remain."""
    index = index if isinstance(index, tuple) else (index,)
    numbers: list[Tensor | None] = []
    for item in index:
        taken = x.dim() - sum(map(_dims_taken, index)) if item is ... else _dims_taken(item)
        numbers += [item] if _is_number(item, varies) else [None] * taken
    return numbers, tuple(item for item in index if not _is_number(item, varies))


def _rows(x: Tensor, numbers: list[Tensor | None]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A view of `x`, and an index into it that picks one row."""
    dims = [dim for dim, number in enumerate(numbers) if number is not None]
    return x.movedim(dims, list(range(len(dims)))), tuple(number[None] for number in numbers if number is not None)


def by_rank(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], varies: Varies) -> Any:
    """The result of the torch call with this name, or NotImplemented if it has no index that is a varying number."""
    if name in ("narrow", "select"):
        names = ("input", "dim", "start" if name == "narrow" else "index", "length")
        x, dim, start, length = map((dict(zip(names, args)) | kwargs).get, names)
        if not (isinstance(x, Tensor) and isinstance(dim, int) and _is_number(start, varies)):
            return NotImplemented
        positions = start + torch.arange(1 if length is None else length, device=x.device)
        found = x[(slice(None),) * (dim % x.dim()) + (positions,)]
        return found.squeeze(dim) if name == "select" else found
    if name not in ("__getitem__", "__setitem__"):
        return NotImplemented
    numbers, rest = _separated(args[0], args[1], varies)
    if all(number is None for number in numbers):
        return NotImplemented
    moved, picked = _rows(args[0], numbers)
    if name == "__getitem__":
        return moved[picked][0][rest]
    row = moved[picked]
    row[0][rest] = args[2]
    moved[picked] = row
    return None
