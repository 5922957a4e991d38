"""Collects one rank's tasks."""

from collections.abc import Sequence
from typing import Any

import torch

from colofunc.compiler.task import Task
from colofunc.core.layout import At, Cut, Shape
from colofunc.core.mesh import coordinates, rank_at
from colofunc.core.program import Group, Instruction, Part, Register, Start
from colofunc.graph.ir import Value


def members(mesh: dict[str, int], at: At, indices: dict[str, Sequence[int]]) -> list[int]:
    """The ranks with these indices on some axes, the first outermost, and with those of `at` on the others."""
    places = [dict(at)]
    for axis, chosen in indices.items():
        places = [{**place, axis: index} for place in places for index in chosen]
    return [rank_at(mesh, place) for place in places]


class Emitter:
    def __init__(self, sizes: dict[str, int], mesh: dict[str, int], rank: int, device: torch.device) -> None:
        self.sizes, self.mesh, self.rank, self.device = sizes, mesh, rank, device  # `sizes` has microbatch axes too
        self.at = coordinates(mesh, rank)
        self.tasks: list[Task] = []
        self._shapes: dict[tuple[Any, ...], Shape] = {}

    def register(self, value: Value, at: At) -> Register:
        """For the piece of a value at `at`; with no indices, for the largest piece."""
        key = (value.shape, value.layout, *at.items())
        if key not in self._shapes:
            self._shapes[key] = value.layout.local_shape(value.shape, self.sizes, at)
        return Register(self._shapes[key], value.dtype)

    def emit(self, call: Any, args: tuple[Any, ...], result: Any, kwargs: Any = None, **known: Any) -> Any:
        """`known` has the other fields of the task."""
        self.tasks.append(Task(Instruction(call, args, result, kwargs or {}), **known))
        return result

    def line(self, *axes: str) -> list[int]:
        """The ranks that differ from this one only on these axes."""
        return members(self.mesh, self.at, {axis: range(self.mesh[axis]) for axis in axes})

    def deal(self, x: Register, group: Group, scatter: Cut, gather: Cut, shape: Shape) -> Register:
        """An all-to-all. Empty pieces cost nothing, so it is also any pattern of sends, with one task on every rank."""
        assert x.dtype is not None
        start = Start("all_to_all", group, (Part(x.dtype, shape, scatter, gather),))
        return self.emit(start, (x,), [Register(shape, x.dtype)])[0]

    def shift(
        self, x: Register, ranks: Sequence[int], target: int | None, source: int | None, shape: Shape
    ) -> Register:
        """Sends `x` to one of `ranks`, and gives the tensor of this shape from another. Either may be nobody."""

        def only(peer: int | None, shape: Shape) -> Cut:
            return Cut(1, tuple(torch.Size(shape).numel() * (rank == peer) for rank in sorted(ranks)), 1)

        if target is None:
            x = self.emit(torch.Tensor.new_empty, (x, (0,)), Register((0,), x.dtype))
        shape = (0,) if source is None else shape
        return self.deal(x, tuple(sorted(ranks)), only(target, x.shape), only(source, shape), shape)
