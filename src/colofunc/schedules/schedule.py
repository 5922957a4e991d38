"""Actions, and a sequence of them for each rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple


class Action(NamedTuple):
    """The forward or backward pass of one stage on one microbatch."""

    kind: Literal["F", "B"]
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch} of stage {self.stage}"


@dataclass(frozen=True)
class Schedule:
    rows: tuple[tuple[Action, ...], ...]  # one for each rank

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The rank of each stage."""
        found = {action.stage: rank for rank, row in enumerate(self.rows) for action in row}
        return tuple(found[stage] for stage in sorted(found))

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for row in self.rows for action in row)

    def repeated(self, times: int) -> "Schedule":
        """Run to its end several times, each on new microbatches."""
        offsets = range(0, times * self.microbatches, self.microbatches)
        return Schedule(
            tuple(
                tuple(action._replace(microbatch=action.microbatch + offset) for offset in offsets for action in row)
                for row in self.rows
            )
        )

    def __str__(self) -> str:
        return "\n".join(" ".join(f"{action.kind}{action.microbatch}" for action in row) for row in self.rows)
