"""Moves each leaf's update into the backward pass, if nothing waits for all the gradients, as clipping does.

Its gradient is then freed at once, so a rank never holds all of them, and the gather of its new weights hides behind
the rest of that pass. The order shapes the buckets, so it rests only on what is the same for all ranks of a group.
"""

from colofunc.compiler.task import Task, bases_of
from colofunc.core.program import Register
from colofunc.graph import adamw


def hoist_updates(tasks: list[Task]) -> list[Task]:
    makers = {register: task for task in tasks for register in task.writes}
    steps = {task for task in tasks if task.instruction.call is adamw.STEP.kernel or task.refills}
    movable = set(steps)  # with the light work that leads to them: a rate, a slice
    for task in reversed(tasks):
        if task in movable:
            movable.update(maker for x in task.reads if (maker := makers.get(x)) and maker.light)

    bases = bases_of(task for task in tasks if task.renames and task.reads)
    last_read: dict[Register, int] = {}
    after: dict[Task, int] = {}  # the index of the task that each stands behind
    for index, task in enumerate(tasks):
        if task not in movable:
            last_read.update((bases.get(register, register), index) for register in task.reads)
    for index, task in enumerate(tasks):
        after[task] = index
        if task in movable:
            ready = [after[makers[x]] for x in task.reads if x in makers]
            taken = [*(x for x, _ in task.overwrites), *task.into.values()]
            free = [last_read.get(bases.get(x, x), -1) for x in taken]
            after[task] = min(index, max([-1, *ready, *free]))
            # Messages that stand side by side must stay so, to progress together.
            while after[task] < index and tasks[after[task]].pace == "in order" == tasks[after[task] + 1].pace:
                after[task] += 1

    needed: dict[Task, int] = {}  # the light work runs no sooner than its first reader
    for index, task in reversed(list(enumerate(tasks))):
        if task in movable and task not in steps:
            after[task] = min(index, needed.get(task, index))
        for maker in (makers[x] for x in task.reads if x in makers):
            needed[maker] = min(needed.get(maker, len(tasks)), after[task])
    return sorted(tasks, key=after.__getitem__)
