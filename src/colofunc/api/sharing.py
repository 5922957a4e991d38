"""Under plain data parallelism, has each rank update only its share of a weight.

The gradient's all-reduce becomes its two halves with the update between them: the same traffic, and a fraction of the
optimizer's work and state.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from colofunc.api import terms
from colofunc.api.call import filled, values_of
from colofunc.compiler.planning import Planned
from colofunc.compiler.tracing import Traced, add_input, new_tracer, recording
from colofunc.core import tree
from colofunc.core.layout import REPLICATED, Layout
from colofunc.core.mesh import Mesh
from colofunc.core.tree import Tree
from colofunc.graph import adamw, ops
from colofunc.graph.ir import Graph, Node, Primitive, Value
from colofunc.graph.transform import Leaf, Transform

_LEAST_BYTES = 1 << 16  # of a leaf; for a smaller one, two collectives cost more than its update
_ELEMENTWISE = (adamw.ADAMW, ops.CAST, ops.FULL_LIKE, ops.PLACE)


class Sharing:
    """What one `train_step` has decided."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._elementwise: dict[tree.Structure, bool] = {}
        self._moments: dict[Hashable, Layout] = {}

    def plan(self, params: Tree, traced: Traced, planned: Planned, mesh: Mesh) -> None:
        """Decides for these params, which have a Value for each tensor."""
        structure = tree.flatten(params)[1]
        shared = _shared_moments(planned, planned.leaves[: len(values_of(params))], mesh)
        if shared and structure not in self._elementwise:
            trained = [bool(argument.gradient) for argument in traced.arguments]
            self._elementwise[structure] = _is_elementwise(self._optimizer, params, trained, mesh)
        if self._elementwise.get(structure):
            self._moments |= {(mesh, leaf.path, leaf.value.shape, leaf.moments): new for leaf, new in shared.items()}

    def apply(self, leaves: Sequence[Leaf], mesh: Mesh, given: Iterable[tuple[Value, Layout | None]] = ()) -> None:
        """Splits the leaves' moments, unless the optimizer's state is `given` with whole ones."""
        whole = {(value.shape, layout or REPLICATED) for value, layout in given}
        for leaf in leaves:
            if (leaf.value.shape, leaf.moments) not in whole:
                leaf.moments = self._moments.get((mesh, leaf.path, leaf.value.shape, leaf.moments), leaf.moments)


def _shared_moments(planned: Planned, params: Sequence[Leaf], mesh: Mesh) -> dict[Leaf, Layout]:
    """New layouts for the moments of the leaves that no transform has given a place of their own to."""
    if planned.offload or any(type(each).wire is not Transform.wire for each in planned.transforms):
        return {}  # each would move or round the gradient's all-reduce, and not the weights' gather
    batch = [leaf for leaf in planned.leaves if leaf.value in planned.problem.batch]
    axes = [axis for axis in mesh.shape if any(axis in leaf.stored.splits() for leaf in batch)]
    found: dict[Leaf, Layout] = {}
    for leaf in params:
        if leaf.value.bytes >= _LEAST_BYTES and leaf.moments == leaf.stored == leaf.used:
            for axis in (axis for axis in axes if leaf.stored[axis] is None):
                found[leaf] = found.get(leaf, leaf.moments).shared_out(leaf.value.shape, axis, mesh.shape)
    return found


def _is_elementwise(optimizer: Any, params: Tree, trained: Sequence[bool], mesh: Mesh) -> bool:
    """Whether each element's update reads no other. `params` has a Value for each tensor.

    Only then does a leaf's gather start during the backward pass, and hide there as the all-reduce did.
    """
    graph = Graph()
    with recording(tracer := new_tracer(graph, mesh.device), "update"):
        tracer.sizes, tracer.key = mesh.shape, tracer.tensor(add_input(graph, Value((), torch.int64)))
        tensors = [tracer.tensor(add_input(graph, x)) if on else None for x, on in zip(values_of(params), trained)]
        state = optimizer.init(shown := filled(params, tensors, statics=False))
        if terms.per_rank(state):
            return False
        optimizer.update(shown, state, shown)
    return all(_keeps_apart(node) for node in graph.nodes if any(x.shape for x in node.inputs))


def _keeps_apart(node: Node) -> bool:
    return node.op in _ELEMENTWISE if isinstance(node.op, Primitive) else torch.Tag.pointwise in node.op.tags
