"""A tensor with a global shape, of which this rank holds its piece."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from colofunc.core import compat
from colofunc.core.errors import Error, describe
from colofunc.core.layout import Layout, Shape
from colofunc.core.mesh import Mesh, coordinates, rank

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Form:
    """All that a program knows of a tensor. Equal forms are one object, so comparing them costs nothing."""

    shape: Shape
    dtype: torch.dtype
    layout: Layout | None = None  # None for a plain tensor
    mesh: Mesh | None = None

    def __repr__(self) -> str:
        return describe(self.dtype, self.shape) + ("" if self.layout is None else f" {{{self.layout}}}")


@functools.cache
def form_of(shape: Shape, dtype: torch.dtype, layout: Layout | None = None, mesh: Mesh | None = None, /) -> Form:
    return Form(tuple(shape), dtype, layout, mesh)


def place_on(mesh: Mesh) -> dict[str, int]:
    """This rank's index on each axis. A mesh of one rank is each process's own."""
    return coordinates(mesh.shape, rank() if mesh.size > 1 else 0)


class Cell:
    """Holds a piece, for all the placed tensors that share it."""

    __slots__ = ("base", "donated", "piece", "writes")

    def __init__(self, piece: Tensor | None) -> None:
        self.piece, self.donated, self.writes = piece, False, 0  # the piece is None on a rank that holds nothing
        # The result of a view op is a copy here. It notes what it is a view of, and that one's count of writes.
        self.base: tuple[Cell, int] | None = None

    def get(self) -> Tensor | None:
        if self.donated:
            raise Error(
                "This tensor was donated to a step, which has reused its memory. Use what the step returned, "
                "or pass donate=False."
            )
        if self.base and self.base[0].writes != self.base[1]:
            raise Error("This is a slice or a view of a placed tensor that has been written to since. Take it again.")
        return self.piece


class Placed(Tensor):
    form: Form
    cell: Cell
    run_op: ClassVar[Callable[..., Any]]  # set by `api.eager`, which needs the runners that need this class
    write: ClassVar[Callable[..., None]]  # likewise

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, form: Form, cell: Cell, device: torch.device) -> "Placed":
        placed = compat.make_wrapper(cls, form.shape, dtype=form.dtype, device=device)
        placed.form, placed.cell = form, cell
        return placed

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return Placed(args[0].form, args[0].cell, args[0].device)
        return cls.run_op(op, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placed({self.form} on {self.form.mesh}{', donated' if self.cell.donated else ''})"

    def __setitem__(self, index: Any, value: Any) -> None:
        self.write(index, value)  # torch's own would write to a view, which is a copy here

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's own would swap the wrapper's storage, which holds nothing."""
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise Error(f"The data of {self!r} cannot become {describe(value.dtype, value.shape)}. Place a new tensor.")
        self.detach().copy_(value.detach())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Error(f"{self!r} is one rank's piece. Take cf.unshard(x) for the whole tensor, or cf.local(x).")

    __reduce_ex__ = numpy = tolist = __array__ = _refuse
