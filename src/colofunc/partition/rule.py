"""What the partitioner knows of an op: which dims of its operands correspond, as in an einsum."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from colofunc.core.layout import At, Partial, Placement, Shape, Sizes, Split
from colofunc.graph.ir import Node, Value, named_arguments, values_in


class Part(NamedTuple):
    """A dim whose steps are `stride` steps of its label: one of the dims in a reshape, or grouped key heads."""

    label: Hashable
    stride: int


Dims = Sequence[Hashable]  # for each dim a label, a `Part` of one, or None if the op needs the dim whole
Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Factor(NamedTuple):
    """A `Split` of a label, and so of every dim that has the label."""

    label: Hashable
    size: int
    inner: int
    within: tuple[str, ...]


@dataclass(frozen=True)
class Piece:
    """One rank's share of the values in a partitioned graph."""

    sizes: Sizes
    at: At

    def shape(self, value: Value) -> Shape:
        return value.layout.local_shape(value.shape, self.sizes, self.at)

    def positions(self, value: Value, dim: int) -> torch.Tensor | None:
        """The global index of each local one, or None if the dim is whole."""
        return value.layout.positions(value.shape, dim, self.sizes, self.at) if value.layout.splits(dim) else None

    def table(self, value: Value, dim: int) -> torch.Tensor | None:
        """The local index of each global one and -1 for those held elsewhere, or None if the dim is whole."""
        if (positions := self.positions(value, dim)) is None:
            return None
        table = positions.new_full((value.shape[dim],), -1)
        return table.index_put_((positions,), torch.arange(len(positions), device=table.device))


@dataclass(frozen=True)
class Rule:
    """`Rule(["mk", "kn"], ["mn"])` is a matmul. Splitting a label that an output lacks leaves it a pending `op`."""

    inputs: Sequence[Dims]  # one for each of `node.inputs`
    outputs: Sequence[Dims]  # one for each result, also those that are None
    op: str = "sum"
    # Sets of inputs in which the op is linear, so that their pending sums may stay pending.
    linear: Sequence[Sequence[int]] = ()
    # Labels on which a split must repeat with this period, as under a slice that starts there.
    periods: dict[Hashable, int] = field(default_factory=dict)
    # Gives the call for one rank's pieces, where that is not the op with the node's own arguments.
    local: Callable[[Node, Piece], Call | None] | None = None
    # The op in terms of others, for when an input is split on a dim that the op needs whole.
    expand: Callable[..., Any] | None = None
    # Axes on which the placements are given: those of the inputs, then those of the outputs.
    given: dict[str, Sequence[Placement]] = field(default_factory=dict)
    # The input whose layout all operands take on the other axes, if there is no choice.
    like: int | None = None

    def operands(self, node: Node) -> list[tuple[Value, Dims]]:
        outputs = [(value, dims) for value, dims in zip(node.results, self.outputs) if value is not None]
        return [*zip(node.inputs, self.inputs, strict=True), *outputs]

    def factor(self, dims: Dims, split: Split) -> Factor | None:
        if dims[split.dim] is None:
            return None
        label, stride = _part(dims[split.dim])
        return Factor(label, split.size, split.inner * stride, split.within)

    def placements(self, node: Node, factor: Factor) -> list[Placement] | None:
        """How the inputs and outputs lie when the op runs split on `factor`; None if it cannot."""
        if self.periods.get(factor.label, 0) % (factor.size * factor.inner):
            return None
        found: list[Placement] = []
        for value, dims in self.operands(node):
            parts = [(dim, part.stride) for dim, part in enumerate(map(_part, dims)) if part.label == factor.label]
            # A factor within one step of a dim is not in it: the ranks that share a key head each need all of it.
            parts = [(dim, stride) for dim, stride in parts if stride % (factor.size * factor.inner)]
            splits = [
                Split(dim, factor.size, factor.inner // stride, factor.within)
                for dim, stride in parts
                if factor.inner % stride == 0 and value.shape[dim] % (factor.size * factor.inner // stride) == 0
            ]
            if (parts and not splits) or not value.numel:
                return None
            found.append(splits[0] if splits else None if len(found) < len(node.inputs) else Partial(self.op))
        return found


def _part(entry: Hashable) -> Part:
    return entry if isinstance(entry, Part) else Part(entry, 1)


RuleMaker = Callable[[Node], Rule | None]
makers: dict[str, RuleMaker] = {}


def rule_of(names: str) -> Callable[[RuleMaker], RuleMaker]:
    """Registers a function from a node to its rule, for the ops with these names."""

    def register(maker: RuleMaker) -> RuleMaker:
        makers.update(dict.fromkeys(names.split(), maker))
        return maker

    return register


def dims_of(value: Value, whole: Sequence[int] = ()) -> list[Hashable]:
    """Each dim labelled with its number, but for those that must be whole."""
    rank = len(value.shape)
    skipped = {dim % rank for dim in whole} if rank else ()
    return [None if dim in skipped else dim for dim in range(rank)]


def broadcast(value: Value, shape: Shape, dims: Dims) -> list[Hashable]:
    """The labels of a value that is broadcast to a result of this shape with these labels."""
    lead = len(shape) - len(value.shape)
    return [dims[lead + dim] if length == shape[lead + dim] else None for dim, length in enumerate(value.shape)]


def by_name(node: Node, **dims: Dims) -> list[Dims]:
    """The labels of an ATen op's inputs, by argument name. A tensor that is not named is needed whole."""
    named = named_arguments(node.op, node.args, node.kwargs)
    return [dims.get(name, [None] * len(value.shape)) for name, item in named.items() for value in values_in(item)]


def flat_parts(value: Value) -> list[Hashable]:
    return [Part("flat", math.prod(value.shape[dim + 1 :]) or 1) for dim in range(len(value.shape))]


def with_args(node: Node, changes: dict[int, Any]) -> Call:
    """The node's own call with some positional arguments changed."""
    kernel: Any = getattr(node.op, "kernel", node.op)
    return kernel, tuple(changes.get(index, arg) for index, arg in enumerate(node.args))
