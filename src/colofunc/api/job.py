"""What a runner asks of the compiler: a planned graph, and what becomes of its inputs and outputs."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from colofunc.compiler.build import Built, build
from colofunc.compiler.planning import Planned
from colofunc.core import tree
from colofunc.core.layout import Layout
from colofunc.graph.builder import Builder
from colofunc.graph.ir import Origin, Value
from colofunc.graph.transform import Offload


@dataclass
class Job:
    """A graph to run. Its inputs are the call's tensors, then any that the runner adds."""

    planned: Planned
    result: tree.Tree = None  # with a Value for each tensor
    donated: dict[Value, Value | None] = field(default_factory=dict)  # with the output that succeeds each
    written: dict[Value, Value] = field(default_factory=dict)  # inputs whose tensors get a new value
    zeros: dict[Value, Layout] = field(default_factory=dict)  # results that are zero, and take no memory
    state: list[tuple[Value | None, Value | None]] | None = None  # what may be offloaded, before and after; the params
    plain: bool = False  # whether the results are whole, plain tensors

    def lay(self, value: Value, layout: Layout) -> Value:
        """The value in the given layout."""
        builder = Builder(self.planned.problem.graph)
        builder.origin = Origin("update")
        self.planned.problem.fixed[placed := builder.place(value)] = layout
        return placed

    def offload(self, offload: Offload | None, state: Iterable[tuple[Value | None, Value | None]]) -> None:
        """Says which inputs and outputs are state: each tensor's old and new value, if it has both."""
        self.planned, self.state = dataclasses.replace(self.planned, offload=offload), list(state)

    def build(self, sizes: dict[str, int], rank: int, device: torch.device, like: Built | None = None) -> Built:
        problem = self.planned.problem
        outputs = [leaf for leaf in tree.leaves(self.result) if isinstance(leaf, Value) and leaf not in self.zeros]
        problem.graph = problem.graph.pruned(list(dict.fromkeys([*self.written.values(), *outputs])))
        state = [(value, None) for value in self.planned.params] if self.state is None else self.state
        return build(self.planned, sizes, rank, device, self.donated, state, like)
