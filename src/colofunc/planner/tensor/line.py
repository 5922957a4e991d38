"""The one axis of the mesh that is being laid out, and what work and traffic cost on it."""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch

from colofunc.core.layout import Layout, Partial, Placement, Split
from colofunc.core.program import Kind
from colofunc.graph.ir import Graph
from colofunc.graph.microbatch import TRANSPOSES
from colofunc.partition.propagate import Choice
from colofunc.partition.route import LOCAL, Space, route
from colofunc.planner.hardware import Cluster
from colofunc.planner.network import sent_share, slowest_link


class Transfer(NamedTuple):
    kind: Kind
    bytes: int  # of the whole value


@dataclass(frozen=True)
class Rates:
    """The speeds that a layout is chosen for."""

    flops: float  # a second, in matmuls
    memory: float  # bytes a second
    bandwidth: float  # bytes a second that a rank sends
    latency: float  # seconds a collective
    thrift: float = 1  # how many times over the bytes of a rank's weights count, for when memory is short

    @staticmethod
    def of(cluster: Cluster, size: int, dtype: torch.dtype | str) -> "Rates":
        """Of a cluster's first `size` ranks, with matmuls in `dtype`."""
        device, link = cluster.device(0), slowest_link(cluster, "all_gather", [tuple(range(size))])
        bandwidth = (1 - 1 / size) / link.beta if link.beta else math.inf
        return Rates(device.peak(dtype) * device.efficiency, device.bandwidth, bandwidth, link.alpha)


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

    def ways(self, choice: Choice) -> int:
        """How many ranks have a part of a node's work."""
        splits = [layout[self.axis] for layout in choice.layouts]
        return max(min(split.size, self.size) if isinstance(split, Split) else 1 for split in splits)

    def move(self, have: Placement, want: Placement) -> Kind | None:
        """The collective between two placements, if they need one."""
        if have == want or not isinstance(have, Split | Partial):
            return None
        steps = route(self.layout(have), self.layout(want), self.space)
        return next((cast(Kind, step.move) for step in steps if step.move not in LOCAL), None)

    def seconds(self, transfer: Transfer) -> float:
        """Never 0, since the program's costs are counted in collectives."""
        given = transfer.bytes / (self.size if transfer.kind == "all_to_all" else 1)
        return max(self.rates.latency, 1e-9) + given * sent_share(transfer.kind, self.size) / self.rates.bandwidth
