"""Actions, and a sequence of them for each rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, NamedTuple

from colofunc.core.errors import Error, check_count, listing

Kind = Literal["F", "B", "W"]
KINDS: tuple[Kind, ...] = ("F", "B", "W")


class Action(NamedTuple):
    """One stage's work on one microbatch: its forward pass (F), its input's gradient (B) or its weights' (W).

    In a schedule with no W, B is the whole backward pass.
    """

    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch} of stage {self.stage}"


@dataclass(frozen=True, init=False)
class Schedule:
    """What each rank does, in order. It prints as a timeline, and a notebook draws it.

    >>> print(Schedule([[("F", 0, 0), ("B", 0, 0)], [("F", 1, 0), ("B", 1, 0)]]))
    rank 0  F0 .  .  .  B0---
    rank 1  .  F0 B0---
    """

    rows: tuple[tuple[Action, ...], ...]  # one for each rank

    def __init__(self, rows: Iterable[Iterable[Action | tuple[str, int, int]]]) -> None:
        try:
            object.__setattr__(self, "rows", tuple(tuple(map(_action, row)) for row in rows))
        except TypeError as error:
            raise Error(f"Schedule() takes a sequence of actions for each rank, but {error}.") from error

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage."""
        stages = [{action.stage for action in row} for row in self.rows]
        if not stages or not all(stages):
            raise Error(
                f"The schedule has no actions for rank {stages.index(set()) if stages else 0}. Give each rank a stage."
            )
        owners = [[rank for rank, own in enumerate(stages) if s in own] for s in range(1 + max(map(max, stages)))]
        places = [f"ranks {ranks}" if ranks else "no rank" for ranks in owners]
        if odd := [f"stage {s} is on {places[s]}" for s, ranks in enumerate(owners) if len(ranks) != 1]:
            raise Error(f"In the schedule,{listing(odd)}Number the stages from 0, and keep each on one rank.")
        return tuple(ranks[0] for ranks in owners)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max((action.microbatch for row in self.rows for action in row), default=-1)

    @cached_property
    def kinds(self) -> str:
        """The kinds of action that it has: "F", "FB" or "FBW"."""
        found = {action.kind for row in self.rows for action in row}
        return "".join(kind for kind in KINDS if kind in found)

    def only(self, kinds: Iterable[str]) -> "Schedule":
        """The same order with other actions dropped: "F" leaves evaluation, and "FB" a backward pass in one piece."""
        kept = set(kinds)
        if kept not in ({"F"}, {"F", "B"}, {"F", "B", "W"}):
            raise Error(f"Schedule.only() takes 'F', 'FB' or 'FBW', not {kinds!r}: each kind needs those before it.")
        if kept.issuperset(self.kinds):
            return self
        return Schedule([action for action in row if action.kind in kept] for row in self.rows)

    def repeated(self, times: int) -> "Schedule":
        """Run to its end several times, each on new microbatches."""
        check_count("Schedule.repeated()", "times", times)
        offsets = [turn * self.microbatches for turn in range(times)]
        return Schedule(
            [Action(kind, stage, microbatch + offset) for offset in offsets for kind, stage, microbatch in row]
            for row in self.rows
        )

    def __str__(self) -> str:
        from colofunc.schedules import drawing  # which is built on this module

        return drawing.text(self)

    def _repr_svg_(self) -> str:
        from colofunc.schedules import drawing

        return drawing.svg(self)


def check_schedule(caller: str, schedule: Any) -> None:
    if not isinstance(schedule, Schedule):
        raise Error(f"{caller} takes a Schedule, not {schedule!r}. Make one with cf.schedules.build() or place().")


def is_index(value: Any) -> bool:
    """Whether it is a whole number, 0 or more. NumPy's count too."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _action(given: Any) -> Action:
    if type(given) is Action and type(given.stage) is type(given.microbatch) is int:  # the bulk, so it goes quickly
        if given.kind in KINDS and given.stage >= 0 and given.microbatch >= 0:
            return given
    elif isinstance(given, tuple | list) and len(given) == 3 and given[0] in KINDS and all(map(is_index, given[1:])):
        return Action(given[0], int(given[1]), int(given[2]))
    raise Error(f"Schedule(): an action is ('F', 'B' or 'W', stage, microbatch), counted from 0, not {given!r}.")
