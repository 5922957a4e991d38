"""The one axis of the mesh that is being laid out, and what work and traffic cost on it."""

from dataclasses import dataclass
from typing import NamedTuple

from colofunc.core.layout import Layout, Partial, Placement, Split
from colofunc.graph.ir import Graph
from colofunc.graph.microbatch import TRANSPOSES
from colofunc.partition.propagate import Choice
from colofunc.partition.route import LOCAL, Move, Space, route


class Transfer(NamedTuple):
    kind: Move  # "all_reduce", "all_gather", "reduce_scatter" or "all_to_all"
    bytes: int  # of the whole value


@dataclass(frozen=True)
class Rates:
    """The speeds that a layout is chosen for. The defaults are roughly what H100s on NVLink achieve."""

    flops: float = 6e14  # a second, in matmuls
    memory: float = 2.5e12  # bytes a second
    bandwidth: float = 3e11  # bytes a second that a rank sends
    latency: float = 1e-5  # seconds a collective


@dataclass(frozen=True)
class Line:
    axis: str
    size: int
    rates: Rates
    space: Space

    @staticmethod
    def of(graph: Graph, axis: str, size: int, rates: Rates) -> "Line":
        """The partitioner must also know the axes of the function's own `shard_map`s, though not their sizes."""
        others = {node.args[-1]: 2 for node in graph.nodes if node.op in TRANSPOSES}
        return Line(axis, size, rates, Space(tuple({**others, axis: size}.items())))

    def layout(self, placement: Placement) -> Layout:
        return Layout.of({self.axis: placement})

    def held(self, layout: Layout) -> float:
        """The largest piece, as a part of the whole."""
        split = layout[self.axis]
        return -(-split.size // self.size) / split.size if isinstance(split, Split) else 1.0

    def share(self, choice: Choice) -> float:
        """The part of a node's work that the busiest rank does."""
        return min(map(self.held, choice.layouts))

    def move(self, have: Placement, want: Placement) -> Move | None:
        """The collective between two placements, if they need one."""
        if have == want or not isinstance(have, Split | Partial):
            return None
        steps = route(self.layout(have), self.layout(want), self.space)
        return next((step.move for step in steps if step.move not in LOCAL), None)

    def seconds(self, transfer: Transfer) -> float:
        passes = {"all_reduce": 2, "all_to_all": 1 / self.size}.get(transfer.kind, 1)
        return self.rates.latency + passes * transfer.bytes * (1 - 1 / self.size) / self.rates.bandwidth
