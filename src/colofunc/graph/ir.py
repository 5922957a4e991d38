"""One functional graph at global shapes: forward, backward and update."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from colofunc.core import compat
from colofunc.core.errors import describe
from colofunc.core.layout import REPLICATED, Layout, Shape
from colofunc.core.stores import Store

Role = Literal["forward", "backward", "update"]


@dataclass(frozen=True, eq=False)
class Primitive:
    """An op of our own. Its kernel, in plain torch, is its definition."""

    name: str
    kernel: Callable[..., Any]
    view: bool = False  # the result may share the first argument's memory
    per_rank: bool = False  # it moves values between ranks or microbatches, which its kernel alone does not show
    in_place: Callable[..., Any] | None = None  # the kernel, writing its result over the first argument
    flops: Callable[["Node"], int] | None = None  # of the matmuls inside it, at global shapes
    scratch: Callable[["Node", dict[str, int]], int] | None = None  # the bytes that a rank needs, given the axes' sizes

    def __str__(self) -> str:
        return self.name


Op = Any  # a Primitive, or one of torch's OpOverloads


Keeps = Callable[[Sequence["Node"]], Iterable["Node"]]


@dataclass(frozen=True, eq=False)
class Scope:
    """One call of a function whose intermediate values are computed again for the backward pass."""

    keeps: Keeps | None = None  # chooses the nodes that are not
    budget: int | None = None  # or the compiler does, to fit this many bytes
    store: Store | None = None  # where what is kept waits


@dataclass(frozen=True)
class Origin:
    """Where a node comes from. A backward node has the origin of the forward op that it differentiates."""

    role: Role = "forward"
    step: int = -1  # autograd's sequence number, which ties the two together
    scopes: tuple[Scope, ...] = ()
    boundaries: int = 0  # the stage boundaries passed so far
    source: str = ""  # the user's line
    names: tuple[str, ...] = ()  # that the user gave to the result
    again: bool = False  # whether it repeats a forward op for the backward pass


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: torch.dtype
    layout: Layout = REPLICATED  # set in a partitioned graph
    node: "Node | None" = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def made_by(self, op: Op) -> "Node | None":
        return self.node if self.node is not None and self.node.op is op else None

    def __repr__(self) -> str:
        return describe(self.dtype, self.shape)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: Op
    args: tuple[Any, ...]  # values, constants and tuples of them
    kwargs: dict[str, Any]
    result: Value | tuple[Value | None, ...]
    origin: Origin
    stage: int | None = None  # in a partitioned graph: set if a schedule runs the node,
    local: Callable[..., Any] | None = None  # and if its call depends on the rank
    inputs: list[Value] = field(init=False)
    outputs: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = values_in((self.args, tuple(self.kwargs.values())))
        self.outputs = values_in(self.result)
        for value in self.outputs:
            value.node = self

    @property
    def results(self) -> tuple[Value | None, ...]:
        """`outputs`, with a None in the place of each result that the op does not give."""
        return self.result if isinstance(self.result, tuple) else (self.result,)

    def arg(self, name: str, default: Any = None) -> Any:
        """An argument of an ATen op, by its name in the schema."""
        return named_arguments(self.op, self.args, self.kwargs).get(name, default)

    def rewired(self, values: Iterable[Value], layouts: Iterable[Layout] | None = None) -> "Node":
        """A copy that reads `values` in the place of `inputs`, and has outputs of its own."""
        given, laid = iter(values), iter(layouts or [value.layout for value in self.outputs])
        args = replace_values(self.args, lambda _: next(given))
        kwargs = {name: replace_values(item, lambda _: next(given)) for name, item in self.kwargs.items()}
        result = replace_values(self.result, lambda value: Value(value.shape, value.dtype, next(laid)))
        return Node(self.op, args, kwargs, result, self.origin, self.stage, self.local)

    def __repr__(self) -> str:
        return f"{self.result} = {self.op}{self.args}{self.kwargs or ''}"


@dataclass(eq=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def pruned(self, outputs: Sequence[Value]) -> "Graph":
        """With these outputs, and only the nodes and constants that they need."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        constants = {value: tensor for value, tensor in self.constants.items() if value in needed}
        return Graph(list(self.inputs), constants, kept[::-1], list(outputs))

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """The sources, and every value computed from one."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found


def viewed(value: Value) -> Value:
    """The value whose memory this one shares."""
    while (node := value.node) and (node.op.view if isinstance(node.op, Primitive) else node.op.is_view):
        value = node.inputs[0]
    return value


def values_in(item: Any) -> list[Value]:
    if isinstance(item, tuple):
        return [value for inner in item for value in values_in(inner)]
    return [item] if isinstance(item, Value) else []


def replace_values(item: Any, replace: Callable[[Value], Any]) -> Any:
    if isinstance(item, tuple):
        return tuple([replace_values(inner, replace) for inner in item])
    return replace(item) if isinstance(item, Value) else item


@functools.cache
def _signature(op: compat.OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in compat.schema(op).arguments}


def named_arguments(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    signature = _signature(op)
    return {**signature, **dict(zip(signature, args)), **kwargs}


@functools.cache
def name_of(op: Op) -> str:
    """The name that an op's overloads share: `mm` for ATen's, `library::name` for any other."""
    return f"colofunc::{op.name}" if isinstance(op, Primitive) else compat.schema(op).name.removeprefix("aten::")
