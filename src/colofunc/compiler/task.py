"""An instruction, with what the compiler's last passes must know of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from colofunc.core.program import Instruction, Register, registers

# When a task may run, once its place in the list is reached.
Pace = Literal[
    "now",  # the schedule waits for it
    "spare",  # a weight's gradient, which is kept back to fill the next wait
    "later",  # it may wait, for a fuller bucket or for communication in flight
    "ahead",  # a gather of weights, which starts before its place
    "in order",  # traffic between stages, whose order all ranks share
]


@dataclass(eq=False, slots=True)
class Task:
    instruction: Instruction
    pace: Pace = "now"
    weight: int = 0  # bytes towards a bucket, counted alike on all ranks
    view: Literal["plain", "overlapping"] | None = None  # whether the result is a view of the first argument
    light: bool = False  # whether it is a light part of the update,
    anywhere: bool = False  # and the host can run it as well
    fusible: bool = False  # whether `compile=True` may join it with its neighbours
    renames: bool = False  # whether it is a view on the ranks that have anything to view
    in_place: Callable[..., Any] | None = None  # the same call, writing its result over the first argument
    overwrites: list[tuple[Register, Register]] = field(default_factory=list)  # arguments, and what each becomes
    into: dict[Register, Register] = field(default_factory=dict)  # for a result, a donated buffer that could take it

    @property
    def refills(self) -> bool:
        """Whether it gathers a leaf's new value over the old one, which takes no memory and which nothing awaits."""
        return bool(self.into) and self.pace == "later"

    @property
    def reads(self) -> list[Register]:
        return registers((self.instruction.args, self.instruction.kwargs))

    @property
    def writes(self) -> list[Register]:
        return registers(self.instruction.results)


def bases_of(views: Iterable[Task]) -> dict[Register, Register]:
    """For the result of each of these tasks, taken in their order, the register whose memory it shares."""
    bases: dict[Register, Register] = {}
    for task in views:
        bases[task.writes[0]] = bases.get(task.reads[0], task.reads[0])
    return bases


def last_uses(tasks: list[Task], outputs: Iterable[Register | None]) -> dict[Register, int]:
    """The index of the last task that reads each register, or a view of it. An output outlasts them all."""
    until = dict.fromkeys(filter(None, outputs), len(tasks))
    for index in reversed(range(len(tasks))):
        task = tasks[index]
        for register in task.reads:
            until.setdefault(register, index)
        if task.view:
            base = task.reads[0]
            until[base] = max(until[base], until.get(task.writes[0], index))
    return until
