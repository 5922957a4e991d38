"""What a runner asks of the compiler: a planned graph, and what becomes of its inputs and outputs."""

from dataclasses import dataclass, field

import torch

from colofunc.compiler.build import Built, build
from colofunc.compiler.planning import Planned
from colofunc.core import tree
from colofunc.core.layout import Layout
from colofunc.graph.builder import Builder
from colofunc.graph.ir import Origin, Value


@dataclass
class Job:
    """A graph to run. Its inputs are the call's tensors, then any that the runner adds."""

    planned: Planned
    result: tree.Tree = None  # with a Value for each tensor
    donated: dict[Value, Value | None] = field(default_factory=dict)  # with the output that succeeds each
    written: dict[Value, Value] = field(default_factory=dict)  # inputs whose tensors get a new value
    zeros: dict[Value, Layout] = field(default_factory=dict)  # results that are zero, and take no memory
    plain: bool = False  # whether the results are whole, plain tensors

    def lay(self, value: Value, layout: Layout) -> Value:
        """The value in the given layout."""
        builder = Builder(self.planned.problem.graph)
        builder.origin = Origin("update")
        self.planned.problem.fixed[placed := builder.place(value)] = layout
        return placed

    def build(self, sizes: dict[str, int], rank: int, device: torch.device) -> Built:
        problem = self.planned.problem
        outputs = [leaf for leaf in tree.leaves(self.result) if isinstance(leaf, Value) and leaf not in self.zeros]
        problem.graph = problem.graph.pruned(list(dict.fromkeys([*self.written.values(), *outputs])))
        return build(self.planned, sizes, rank, device, self.donated)
