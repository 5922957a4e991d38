"""For `compile=True`: joins the light ops between collectives and matmuls into regions, each of which is one call.

Inductor would leave a matmul or an attention to the same library, so regions end there. Repeated layers and
microbatches then have equal regions, which compile once, and the plan for memory and overlap stays as it is.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from colofunc.compiler.inductor import Fused
from colofunc.compiler.task import Task
from colofunc.core.program import Instruction, Register
from colofunc.graph import adamw, ops
from colofunc.graph.ir import Node, Primitive, name_of

_MOST_OPS = 64
_MOST_PASSED = 1  # other tasks that may run before a region's earlier ops, as `up` does before SwiGLU's activation

_PRIMITIVES = {ops.CAST, ops.FULL, ops.FULL_LIKE, ops.TAKE, ops.PICK, ops.PICK_BACKWARD, ops.SQUARE_SUM, adamw.ADAMW}
_PRIMITIVES |= {ops.LOGIT_GRADIENT, ops.WRITE_SLICE}
_NAMES = {
    *("sum", "mean", "amax", "amin", "any", "all", "var", "var_mean", "linalg_vector_norm", "logsumexp"),
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("cat", "constant_pad_nd", "flip", "tril", "triu", "gather", "masked_fill"),
}


def is_fusible(node: Node) -> bool:
    """Whether the op is bound by memory. Scalars stay out, since one would tie every leaf's update together."""
    values = (*node.inputs, *node.outputs)
    if not any(x.shape for x in values) or any(x.dtype.is_complex or _is_fp8(x.dtype) for x in values):
        return False
    if isinstance(node.op, Primitive):
        return node.op in _PRIMITIVES
    return node.op.namespace == "aten" and (torch.Tag.pointwise in node.op.tags or name_of(node.op) in _NAMES)


def _is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@dataclass(eq=False)
class _Region:
    members: list[int] = field(default_factory=list)  # indices of tasks. It runs at the last.
    passed: int = 0


def fuse_regions(tasks: list[Task], kept: Iterable[Register | None]) -> list[Task]:
    """`kept` must exist afterwards. Other results that only their own region reads do not."""
    views = {task.writes[0]: task for task in tasks if task.view}
    regions = {region.members[-1]: region.members for region in _regions(tasks, views)}
    inside = {index: last for last, members in regions.items() for index in members}
    homes = {register: last for index, last in inside.items() for register in tasks[index].writes}
    wanted = set(filter(None, kept))
    leaving = {_base(register, views) for register in wanted}
    for index, task in enumerate(tasks):
        if not task.view:
            leaving.update(base for x in task.reads if homes.get(base := _base(x, views)) != inside.get(index))

    due: dict[Register, list[Register]] = defaultdict(list)  # the kept views of each region's results
    for view in views:
        if view in wanted:
            due[_base(view, views)].append(view)

    out: list[Task] = []
    taken: set[Register] = set()
    known: dict[Hashable, Fused] = {}
    for index, task in enumerate(tasks):
        if index in regions:
            task = _joined([tasks[member] for member in regions[index]], views, leaving, known)
            after = [view for base in task.writes for view in due[base]]
            out += [*_views_for(task.reads, views, taken), task, *_views_for(after, views, taken)]
        elif task.view:  # the others are taken when they are first read
            if task.writes[0] in wanted and _base(task.writes[0], views) not in homes:
                out += _views_for(task.writes, views, taken)
        elif index not in inside:
            out += [*_views_for(task.reads, views, taken), task]
    return out


def _base(register: Register, views: dict[Register, Task]) -> Register:
    while register in views:
        register = views[register].reads[0]
    return register


def _views_for(registers: Iterable[Register], views: dict[Register, Task], taken: set[Register]) -> list[Task]:
    """The views that are still to be taken before these can be read."""
    found = []
    for register in registers:
        if register in views and register not in taken:
            taken.add(register)
            found += [*_views_for(views[register].reads, views, taken), views[register]]
    return found


def _regions(tasks: list[Task], views: dict[Register, Task]) -> list[_Region]:
    """A region is open until anything outside it reads a result, so its ops can all wait for its last."""
    regions: dict[_Region, None] = {}
    opened: dict[_Region, None] = {}
    makers: dict[Register, _Region] = {}
    for index, task in enumerate(tasks):
        if task.view:
            continue
        bases = [_base(register, views) for register in task.reads]
        sources = [*dict.fromkeys(makers[base] for base in bases if makers.get(base) in opened)]
        awaited = {makers[base] for base in bases if not base.shape and base in makers}
        # A write to part of a buffer from elsewhere, such as a cache, is cheap only in place.
        fusible = task.fusible and (task.in_place is not ops.write_slice or makers.get(bases[0]) in opened)
        joined = [region for region in sources if fusible and region not in awaited]
        if sum(len(region.members) for region in joined) >= _MOST_OPS:
            joined = []
        for region in sources:
            del opened[region]
        if fusible:
            region = _Region([*sorted(member for each in joined for member in each.members), index])
            for each in joined:
                del regions[each]
            regions[region] = opened[region] = None
            makers.update((register, region) for member in region.members for register in tasks[member].writes)
        elif task.overwrites or task.in_place is ops.write_slice or not callable(task.instruction.call):
            opened.clear()
        elif any(register.shape for register in task.writes):
            for region in list(opened):
                region.passed += 1
                if region.passed > _MOST_PASSED:
                    del opened[region]
    return [region for region in regions if len(region.members) > 1]


def _joined(
    members: list[Task], views: dict[Register, Task], leaving: set[Register], known: dict[Hashable, Fused]
) -> Task:
    """A region takes its own views, which then cost no copy, and its results are whole buffers."""
    own = {register for task in members for register in task.writes}
    taken: set[Register] = set()  # slices of its arguments, or it would differ for each microbatch
    for register in (x for task in members for x in task.reads if _base(x, views) not in own):
        while register in views and register.bytes >= views[register].reads[0].bytes:
            register = views[register].reads[0]
        taken.add(register)
    body = [each for task in members for each in (*_views_for(task.reads, views, taken), task)]
    made = [register for task in body for register in task.writes]
    inputs = [*dict.fromkeys(register for task in body for register in task.reads if register not in made)]
    outputs = [register for register in made if register in leaving]
    numbers = {register: number for number, register in enumerate([*inputs, *made])}

    def described(item: Any) -> Hashable:
        if isinstance(item, Register):
            return numbers[item], item.shape, item.dtype
        return tuple(map(described, item)) if type(item) in (tuple, list) else repr(item)

    instructions = [task.instruction for task in body]
    key = (
        described(outputs),
        *((each.call, described((each.args, [*each.kwargs.items()], each.results))) for each in instructions),
    )
    call = known.setdefault(key, Fused(instructions, inputs, outputs))
    instruction = Instruction(call, tuple(inputs), [*outputs], source=members[0].instruction.source)
    return Task(instruction, anywhere=all(task.anywhere for task in members))
