"""Merges matmuls that share their input, as a block's q, k and v do, into one with their weights side by side."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from colofunc.compiler.task import Task, last_uses
from colofunc.core.program import Instruction, Register
from colofunc.graph import ops

Tensor = torch.Tensor

_NEAR = 32  # tasks, between the matmuls and between the last uses of their results, which are then freed together


def _side_by_side(*weights: Tensor) -> Tensor:
    """Along the last dim. Transposes are joined as they lie, which is a plain copy."""
    if all(x.dim() == 2 and x.stride(0) == 1 for x in weights):
        return torch.cat([x.T for x in weights]).T
    return torch.cat(weights, -1)


def merge_products(tasks: list[Task], outputs: list[Register | None]) -> list[Task]:
    """Nothing moves across communication, so each rank may decide for itself."""
    makers = {register: index for index, task in enumerate(tasks) for register in task.writes}
    until = last_uses(tasks, outputs)

    def source(x: Register) -> Hashable:
        """Equal for equal views of one register."""
        if x not in makers or not (task := tasks[makers[x]]).view:
            return x
        return source(task.reads[0]), task.instruction.call, repr(task.instruction.args[1:])

    def preparation(x: Register, before: int) -> list[int] | None:
        """The views and casts that must move up for `x` to exist at that task; None if anything else must."""
        if (index := makers.get(x, -1)) < before:
            return []
        if not tasks[index].view and tasks[index].instruction.call is not ops.CAST.kernel:
            return None
        earlier = preparation(tasks[index].reads[0], before)
        return None if earlier is None else [*earlier, index]

    groups: dict[int, list[int]] = {}
    moved: dict[int, list[int]] = defaultdict(list)
    firsts: dict[Hashable, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        if task.overwrites or not callable(task.instruction.call):
            firsts.clear()
        if not _is_linear(task.instruction):
            continue
        *bias, x, weight = task.instruction.args
        if (key := (source(x), len(bias))) not in firsts:  # a result made before another matmul would wait for it
            firsts.clear()
        candidates = firsts[key]
        for first in (first for first in candidates[-4:] if index - first <= _NEAR):
            needed = [preparation(each, first) for each in (weight, *bias)]
            if (
                None not in needed
                and abs(until.get(task.writes[0], index) - until.get(tasks[first].writes[0], first)) <= _NEAR
            ):
                groups[first].append(index)
                moved[first] += [each for steps in needed for each in steps or ()]
                break
        else:
            candidates.append(index)
            groups[index] = [index]

    out, done = [], set[int]()
    for index, task in enumerate(tasks):
        if index in groups and _pays(members := [tasks[each].instruction for each in groups[index]]):
            early = [each for each in dict.fromkeys(moved[index]) if each not in done]
            out += [*(tasks[each] for each in early), *_merged(members)]
            done.update(early, groups[index])
        elif index not in done:
            out.append(task)
    return out


def _is_linear(each: Instruction) -> bool:
    if each.call is not torch.mm and each.call is not torch.addmm:
        return False
    return each.args[-2].bytes > 0 and (each.call is torch.mm or each.args[0].shape == each.args[2].shape[1:])


def _pays(members: list[Instruction]) -> bool:
    """Whether the reads of the input that it saves outweigh reading and writing the weights once more."""
    return (len(members) - 1) * members[0].args[-2].bytes >= max(1, 2 * sum(each.args[-1].bytes for each in members))


def _merged(members: list[Instruction]) -> list[Task]:
    first, tasks = members[0], []

    def emit(call: Any, args: tuple[Any, ...], result: Register, **known: Any) -> Register:
        tasks.append(Task(Instruction(call, args, result, source=first.source), **known))
        return result

    x, widths = first.args[-2], [each.args[-1].shape[1] for each in members]

    def joined(position: int) -> Register:
        parts = tuple(each.args[position] for each in members)
        return emit(_side_by_side, parts, Register((*parts[0].shape[:-1], sum(widths)), parts[0].dtype))

    args = (*([joined(0)] if first.call is torch.addmm else []), x, joined(-1))
    whole = emit(first.call, args, Register((x.shape[0], sum(widths)), x.dtype))
    for number, each in enumerate(members):
        assert isinstance(each.results, Register)
        emit(torch.narrow, (whole, 1, sum(widths[:number]), widths[number]), each.results, view="plain")
    return tasks
