"""The phases after planning, in order. No other process is needed to build any rank's program."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from colofunc.compiler.emitter import members
from colofunc.compiler.fuse import fuse_sums, fuse_updates
from colofunc.compiler.fusions import fuse_kernels, fuse_steps
from colofunc.compiler.hoist import hoist_updates
from colofunc.compiler.lower import Lowered, Lowering
from colofunc.compiler.memory import Memory
from colofunc.compiler.merge import merge_products
from colofunc.compiler.overlap import bucket_bytes, overlap
from colofunc.compiler.planning import Planned
from colofunc.compiler.products import choose_products
from colofunc.compiler.recompute import recompute
from colofunc.compiler.regions import fuse_regions
from colofunc.compiler.residency import Residency, gradients, stowed
from colofunc.compiler.traffic import participants
from colofunc.compiler.unroll import unroll
from colofunc.core import heap
from colofunc.core.mesh import coordinates
from colofunc.core.program import Group, Program, registers
from colofunc.core.stores import Store
from colofunc.graph import ops
from colofunc.graph.cost import flops
from colofunc.graph.ir import Graph, Node, Value, replace_values
from colofunc.partition.partition import partition


@dataclass(frozen=True)
class Built:
    program: Program
    graph: Graph  # partitioned, so its inputs and outputs have their layouts
    fallbacks: list[Node]
    undivided: Node | None  # the first heavy node, if most of the work runs on all microbatches at once
    offloads: bool  # on any rank
    runs: list[Lowered]


@heap.uncollected()
def build(
    planned: Planned,
    mesh: dict[str, int],
    rank: int,
    device: torch.device,
    donated: Mapping[Value, Value | None],
    state: Sequence[tuple[Value | None, Value | None]],
    like: Built | None = None,
) -> Built:
    """`donated` has the inputs whose memory the program may take, each with the output that succeeds it, if any.

    `state` has the input and the output of each tensor that offloading applies to. `like` is another rank's build
    of the same plan, whose graph serves this one too.
    """
    source, space = planned.problem.graph, planned.problem.space
    graph, fallbacks = (like.graph, like.fallbacks) if like else _shared_graph(planned, device)
    inputs = dict(zip(source.inputs, graph.inputs))
    outputs = dict(zip(source.outputs, graph.outputs))
    into = {
        outputs[new]: inputs[old] for old, new in donated.items() if new and outputs[new].layout == inputs[old].layout
    }
    lowering = Lowering(graph, space, mesh, rank, device, into)
    results = unroll(graph, planned, lowering)

    held = [value for value in graph.inputs if value.layout.holds(lowering.at)]
    state_bytes = sum(math.prod(v.layout.local_shape(v.shape, space.sizes, {})) * v.dtype.itemsize for v in held)
    tasks = lowering.tasks if planned.offload else hoist_updates(lowering.tasks)  # the host's would hold up the device
    tasks = fuse_sums(overlap(tasks, bucket_bytes(state_bytes)), results)
    tasks = merge_products(tasks, results)
    choose_products(tasks, device)
    given = [lowering.given(value) for value in graph.inputs]
    taken = {register for value in donated if (register := lowering.given(inputs[value]))}
    saved, grads = stowed(graph, lowering), gradients(graph, lowering) if planned.offload else []
    if planned.inductor:
        tasks = fuse_regions(tasks, [*results, *saved, *registers(grads)])
    if saved or planned.offload:
        position = {value: index for index, value in enumerate(source.outputs)}
        pairs = [(old and lowering.given(inputs[old]), results[position[new]] if new else None) for old, new in state]
        groups = [[x for x in pair if x and x.shape] for pair in pairs] + grads
        stored = {position[new] for _, new in state if new}
        residency = Residency(tasks, {*filter(None, given)}, taken, results, saved, [*filter(None, groups)], stored)
        offloaded, memory = residency.planned(planned.offload)
        given = [register and offloaded.inputs.get(register, register) for register in given]
        taken = {offloaded.inputs.get(register, register) for register in taken}
    else:
        memory = Memory(tasks, results, taken)

    read = {register for each in memory.instructions for register in registers((each.args, each.kwargs))}
    read.update(filter(None, memory.outputs))
    program = Program(
        inputs=tuple(register if register in read else None for register in given),
        constants={register: tensor for register, tensor in lowering.constants.items() if register in read},
        instructions=tuple(memory.instructions),
        outputs=tuple(memory.outputs),
        groups=like.program.groups if like else _groups(graph, mesh),
        digest=like.program.digest if like else _digest(graph, planned, mesh),
        donated=frozenset(taken),
        whole_bytes=sum(value.bytes for value in graph.inputs),
    )
    offloads = bool(planned.offload) or any(node.op is ops.STOW for node in graph.nodes)
    return Built(program, graph, fallbacks, _undivided(graph, planned), offloads, lowering.runs)


def _shared_graph(planned: Planned, device: torch.device) -> tuple[Graph, list[Node]]:
    """The phases that are the same for all ranks. Gives the graph, and the ops that took the fallback."""
    source, space = planned.problem.graph, planned.problem.space
    partitioned = partition(planned.problem)
    graph = recompute(fuse_kernels(partitioned.graph, space.sizes, device), planned)
    inputs = dict(zip(source.inputs, graph.inputs))
    for transform in planned.transforms:
        graph = transform.wire(graph, space.sizes, {inputs[value] for value in planned.params})
    return fuse_steps(fuse_updates(graph), space.sizes, device, bool(planned.offload)), partitioned.fallbacks


def _undivided(graph: Graph, planned: Planned) -> Node | None:
    problem = planned.problem
    time = [axis for axis in problem.space.time if any(problem.fixed[value][axis] for value in problem.batch)]
    heavy = [node for node in graph.nodes if node.stage is not None and node.origin.role == "forward" and flops(node)]
    whole = [node for node in heavy if not all(node.outputs[0].layout[axis] for axis in time)]
    return whole[0] if 2 * sum(map(flops, whole)) > sum(map(flops, heavy)) else None


def _groups(graph: Graph, mesh: dict[str, int]) -> tuple[Group, ...]:
    kinds = {
        tuple((axis, tuple(indices)) for axis, indices in participants(node, mesh).items()) for node in graph.nodes
    }
    places = [coordinates(mesh, rank) for rank in range(math.prod(mesh.values()))]
    groups = {
        tuple(sorted(members(mesh, at, dict(kind))))
        for kind in kinds - {()}
        for at in places
        if not any(at[axis] for axis, _ in kind)
    }
    return tuple(sorted(groups))


def _digest(graph: Graph, planned: Planned, mesh: dict[str, int]) -> str:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return names.setdefault(value, f"%{len(names)}")

    lines = [str(mesh), repr((planned.schedule, planned.costs, sorted(planned.gathered_once), planned.inductor))]
    lines += [f"{name(value)} {value} {value.layout}" for value in (*graph.inputs, *graph.constants)]
    for node in graph.nodes:
        arguments = replace_values((node.args, tuple(node.kwargs.items())), name)
        lines.append(f"{node.op} {_text(arguments)} {node.stage} {[(name(v), v, str(v.layout)) for v in node.outputs]}")
    lines.append(str([name(value) for value in graph.outputs]))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _text(item: object) -> str:
    if isinstance(item, Store):  # each host may have a folder of its own
        return ""
    return f"({', '.join(map(_text, item))})" if isinstance(item, tuple) else str(item)
