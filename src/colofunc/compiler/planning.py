"""Runs the transforms' passes, and settles where each leaf lies and which stage runs each node."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from colofunc.compiler.tracing import Traced
from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout, Owned, Shape, Sizes, owned
from colofunc.core.spec import layout_of
from colofunc.graph.ir import Graph, Node, Primitive, Value, name_of
from colofunc.graph.microbatch import ENTER, TRANSPOSES
from colofunc.graph.transform import Leaf, Offload, Plan, Transform
from colofunc.partition.propagate import Problem
from colofunc.partition.route import Space
from colofunc.schedules import Costs, Schedule, place


@dataclass(frozen=True)
class Planned:
    """A problem for the partitioner, and the order in which its stages run."""

    problem: Problem
    schedule: Schedule
    axis: str | None  # over which the schedule's ranks lie
    leaves: list[Leaf]  # one for each traced argument
    costs: Costs | None = None
    gathered_once: frozenset[str] = frozenset()
    transforms: Sequence[Transform] = ()
    offload: Offload | None = None
    params: Sequence[Value] = ()  # among the graph's inputs
    batch: frozenset[Value] = frozenset()  # likewise
    inductor: bool = False  # whether light ops are compiled together


def space_of(sizes: dict[str, int], plan: Plan | None = None) -> Space:
    time = {axis.name: axis.size for axis in plan.time if axis.size > 1} if plan else {}
    axes = tuple((axis, size) for axis, size in {**sizes, **time}.items() if size > 1)
    return Space(axes, tuple(time), frozenset(plan.scattered_early if plan and time else ()))


def unscheduled(graph: Graph, sizes: dict[str, int], fixed: dict[Value, Layout]) -> Planned:
    """For a graph with no forward or backward pass."""
    return Planned(Problem(graph, space_of(sizes), fixed), place([0], 1), None, [])


def lay_out(plan: Plan, transforms: Sequence[Transform]) -> None:
    """The layout and storage phases."""
    for transform in transforms:
        transform.layout(plan)
    for leaf in (*plan.params, *plan.rest):
        leaf.used = leaf.stored = leaf.gradient = leaf.moments = _asked(leaf, plan)
    plan.phase = "storage"
    for transform in transforms:
        transform.storage(plan)
    plan.phase = "cut"
    sizes = space_of(plan.sizes, plan).sizes
    fed = plan.graph.downstream(leaf.value for leaf in plan.batch)
    regions = {node.args[-1] for node in plan.graph.nodes if node.op is ENTER and node.inputs[0] in fed}
    for leaf in plan.batch:
        leaf.used = leaf.stored = _asked(leaf, plan)
        if leaf.value.shape and any(axis.chunked for axis in plan.time):
            inner = leaf.axes or {axis: split.dim for axis, split in leaf.stored.splits().items()}
            leaf.used = layout_of({axis.name: 0 for axis in plan.time if axis.chunked} | inner, leaf.value.shape, sizes)
        if leaf.value.shape and (time := [axis.name for axis in plan.time if not axis.chunked and axis.size > 1]):
            later = [axis for axis in plan.sizes if axis in regions and not leaf.used[axis]]
            leaf.used = _in_microbatches(leaf.used, leaf.value.shape, later, time, sizes)


def _in_microbatches(layout: Layout, shape: Shape, later: list[str], time: list[str], sizes: Sizes) -> Layout:
    """A rank's microbatches are slices of its own rows, also over the axes on which a `shard_map` splits `later`."""
    share, extra = divmod(shape[0], math.prod(sizes[axis] for axis in (*layout.splits(0), *later)))
    if extra or share < math.prod(sizes[axis] for axis in time):
        later = []
    for axis in (*later, *time):
        layout = layout.divided(shape, 0, axis, sizes)
    return Layout.of({axis: layout[axis] for axis in layout if axis not in later})


def _asked(leaf: Leaf, plan: Plan) -> Layout:
    if leaf.axes is None:
        return Layout.of((leaf.given or REPLICATED).splits())
    return layout_of(leaf.axes, leaf.value.shape, plan.sizes)


def make_plan(
    traced: Traced, given: Sequence[Layout | None], transforms: Sequence[Transform], sizes: dict[str, int]
) -> Planned:
    """`given` has the layout of each tensor argument that is placed."""
    leaves = [Leaf(argument.path, argument.used, layout) for argument, layout in zip(traced.arguments, given)]
    plan = Plan(traced.graph, sizes, [], [], [])
    for argument, leaf in zip(traced.arguments, leaves):
        (plan.params if argument.position == 0 else plan.batch if argument.position == 1 else plan.rest).append(leaf)
    lay_out(plan, transforms)
    for transform in transforms:
        transform.cut(plan)

    space, stages, owners = space_of(sizes, plan), {}, [REPLICATED]
    schedule = plan.stages.schedule if plan.stages else place([0], 1)
    if transforms or any(argument.gradient for argument in traced.arguments):
        stages = _all_stages(plan)
    else:  # with nothing to schedule, each op can run where its operands already are
        for leaf in leaves:
            leaf.used = leaf.stored = leaf.given or REPLICATED
    axis, costs = (plan.stages.axis, plan.stages.costs) if plan.stages else (None, None)
    if axis:
        owners = [Layout.of({axis: owned([rank], sizes.get(axis, 1))}) for rank in schedule.placement]
        if taken := [node for node in plan.graph.nodes if node.op in TRANSPOSES and node.args[-1] == axis]:
            raise Error(f"shard_map() at {taken[0].origin.source} uses {axis!r}, which the pipeline's stages need.")
        _give_owners(plan, axis, {node: schedule.placement[stage] for node, stage in stages.items()})

    fixed = {leaf.value: leaf.used for leaf in leaves}
    for argument, leaf in zip(traced.arguments, leaves):
        fixed[argument.stored] = leaf.stored if leaf.given is None else leaf.given
    graph = Graph(list(traced.graph.inputs), dict(traced.graph.constants), list(traced.graph.nodes))
    problem = Problem(graph, space, fixed, {leaf.value for leaf in plan.batch}, stages, owners, plan.attention)
    total = math.prod(axis.size for axis in plan.time)
    schedule = schedule.repeated(total // schedule.microbatches)
    if not any(argument.gradient for argument in traced.arguments):
        schedule = schedule.only("F")
    elif "B" not in schedule.kinds:
        raise Error("pipeline(): this schedule has no backward pass, so it serves jit alone. Choose another to train.")
    params, batch = ([x.stored for x in traced.arguments if x.position == position] for position in (0, 1))
    once = frozenset(plan.gathered_once)
    return Planned(problem, schedule, axis, leaves, costs, once, transforms, plan.offload, params, frozenset(batch))


def _all_stages(plan: Plan) -> dict[Node, int]:
    """A backward node runs where its forward op did. What only sums up a leaf's gradient is left free."""
    stages = dict(plan.stages.of) if plan.stages else dict.fromkeys(plan.work(), 0)
    steps: dict[int, int] = {}
    # An op's first nodes may be views of its operands, which a cut can leave in the stage before.
    for node in sorted(stages, key=lambda node: isinstance(node.op, Primitive) and node.op.view):
        steps.setdefault(node.origin.step, stages[node])

    needed: set[Value] = set()
    scheduled = []
    for node in reversed(plan.work("backward")):
        sums = name_of(node.op) == "add" or (isinstance(node.op, Primitive) and node.op.view)
        if not needed.isdisjoint(node.outputs) or (node.origin.step in steps and not sums):
            needed.update(node.inputs)
            scheduled.append(node)
    for node in reversed(scheduled):
        sources = [value.node for value in node.inputs if value.node and value.node in stages]
        own = steps.get(node.origin.step, max((stages[source] for source in sources), default=0))
        stages[node] = min([own, *(stages[source] for source in sources if source.origin.role == "backward")])
    return stages


def _give_owners(plan: Plan, axis: str, ranks: dict[Node, int]) -> None:
    """A leaf belongs to the ranks whose stages read it, or a tensor made from it. A scalar made from it can travel."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for node in reversed(plan.graph.nodes):
        found = {ranks[node]} if node in ranks else {rank for out in node.outputs if out.shape for rank in readers[out]}
        for value in node.inputs:
            readers[value] |= found
    for leaf in plan.params:
        owner = leaf.given[axis] if leaf.given else None
        if not isinstance(owner, Owned):
            owner = owned(readers[leaf.value], plan.sizes.get(axis, 1)) if readers[leaf.value] else None
        if owner and leaf.value.shape:
            leaf.used, leaf.stored, leaf.gradient, leaf.moments = (
                layout.set(axis, owner) for layout in (leaf.used, leaf.stored, leaf.gradient, leaf.moments)
            )
