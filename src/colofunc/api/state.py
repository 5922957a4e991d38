"""The state of training, and the job that makes the first one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from colofunc.api.building import trace_hollow
from colofunc.api.call import Call, filled, values_of
from colofunc.api.job import Job
from colofunc.compiler import planning
from colofunc.compiler.tracing import Traced, add_input, as_values, new_tracer, recording
from colofunc.core import heap
from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout
from colofunc.core.mesh import Mesh
from colofunc.core.tree import Tree
from colofunc.graph.builder import Builder
from colofunc.graph.ir import Graph, Origin, Primitive, Value
from colofunc.graph.transform import Leaf


class TrainState(NamedTuple):
    """All that training carries from step to step. `step` and `seed` are 0-d tensors."""

    params: Tree
    opt_state: Tree
    step: Any
    seed: Any

    def replace(self, **changes: Any) -> "TrainState":
        """A state with those fields changed."""
        return self._replace(**changes)


def checked(state: Any) -> TrainState:
    if not isinstance(state, TrainState):
        raise Error(f"A step takes the state that step.init(params, batch) returns, not a {type(state).__name__}.")
    if type(state.step) is int or type(state.seed) is int:
        return state.replace(step=torch.as_tensor(state.step), seed=torch.as_tensor(state.seed))
    return state


def first_state(
    optimizer: Any, call: Call, builder: Traced | None, leaves: Sequence[Leaf], trained: Sequence[bool], mesh: Mesh
) -> Job:
    """Lays out the params, which are the builder's result or else the call's first argument, as `leaves` says.

    Of that argument, the leaves that stand for a module's on the meta device are made as a builder's are.
    """
    made = builder or trace_hollow(call.tensors[: len(leaves)], [leaf.path for leaf in leaves], mesh)
    graph = Graph([], dict(made.graph.constants), list(made.graph.nodes)) if made else Graph()
    inputs = [add_input(graph, form) for form in call.forms]
    seed, _ = keys = made.graph.inputs if made else [Value((), torch.int64), Value((), torch.int64)]
    graph.inputs += keys
    fixed = {value: layout or REPLICATED for value, layout in zip(inputs, call.layouts)}
    if builder:
        template, sources = builder.result, values_of(builder.result)
    else:
        template, traced = call.abstract()[0][0], made.result if made else {}
        sources = [traced.get(index, value) for index, value in enumerate(inputs)]
        # A plain tensor is cut before it moves to the device.
        fixed |= {value: leaf.stored for value, leaf in zip(inputs, leaves) if leaf.given is None}

    job = Job(planning.unscheduled(graph, mesh.shape, fixed))
    params = [_own_piece(job, value, leaf.stored) for value, leaf in zip(sources, leaves)]
    with recording(tracer := new_tracer(graph, mesh.device), "update"):
        tracer.sizes = mesh.shape
        shown = [
            tracer.tensor(job.lay(x, leaf.moments)) if on else None for x, leaf, on in zip(params, leaves, trained)
        ]
        opt_state = as_values(tracer, optimizer.init(filled(template, shown, statics=False)))
    job.result = TrainState(filled(template, params), opt_state, tracer.builder.full((), 0, torch.int64), seed)
    return job


def _keep(x: torch.Tensor) -> torch.Tensor:
    """A piece in memory of its own: as a view, it would keep alive a leaf that had to be made whole."""
    heap.trim(x.nbytes * x.is_cpu)
    return x.clone(memory_format=torch.contiguous_format)


KEEP = Primitive("keep", _keep)


def _own_piece(job: Job, value: Value, layout: Layout) -> Value:
    laid = job.lay(value, layout)
    if value.node is None:
        return laid
    builder = Builder(job.planned.problem.graph)
    builder.origin = Origin("update")
    return job.lay(builder.add(KEEP, (laid,), laid.shape, laid.dtype), layout)
