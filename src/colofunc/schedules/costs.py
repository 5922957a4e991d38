"""What actions take in time and in memory."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from colofunc.core.errors import Error
from colofunc.schedules.schedule import Kind, Schedule

ByStage = float | Sequence[float]


@dataclass(frozen=True)
class Costs:
    """The times of F, B, W and a message, in any one unit, and the memory that a schedule may use.

    A number is one rank's time for one microbatch, which its chunks share equally. A sequence has each stage's own
    time; for `link`, that of the messages between it and the next stage. `memory` caps the microbatches that a rank
    holds, and `kept_for_weight_grad` is the share of one that stays held between B and W.

    >>> Costs(forward=[2, 2, 2, 3], link=0.1, memory=6).forward
    (2.0, 2.0, 2.0, 3.0)
    """

    forward: ByStage = 1.0
    input_grad: ByStage = 1.0
    weight_grad: ByStage = 1.0
    link: ByStage = 0.0
    memory: float | None = None
    kept_for_weight_grad: ByStage = 1.0

    def __post_init__(self) -> None:
        for name in ("forward", "input_grad", "weight_grad", "link", "kept_for_weight_grad"):
            given, share = getattr(self, name), name == "kept_for_weight_grad"
            several = isinstance(given, Iterable) and getattr(given, "shape", None) != ()
            values = list(given) if several else [given]
            if not all(_is_number(value) and 0 <= value < math.inf and not (share and value > 1) for value in values):
                wanted = "a share from 0 to 1" if share else "a finite time of 0 or more"
                raise Error(f"{name} must be {wanted}, or one for each stage, not {given!r}.")
            object.__setattr__(self, name, tuple(map(float, values)) if several else float(given))
        if self.memory is not None and not (_is_number(self.memory) and self.memory >= 1):
            raise Error(
                f"memory counts the microbatches that a rank may hold, so it is 1 or more, not {self.memory!r}."
            )


@dataclass(frozen=True)
class StageCosts:
    """`Costs` spelled out for each kind of action on each stage."""

    placement: tuple[int, ...]
    time: dict[Kind, list[float]]
    growth: dict[Kind, list[float]]  # of the microbatches held: F takes its share, and B and W give it back
    link: list[float]  # between each stage and the next


def by_stage(costs: Costs, placement: Sequence[int], kinds: str) -> StageCosts:
    stages = len(placement)
    share = (1 + max(placement)) / stages

    def each(name: str, scale: float = 1, lengths: tuple[int, ...] = (stages,)) -> list[float]:
        given = getattr(costs, name)
        if isinstance(given, tuple) and len(given) not in lengths:
            raise Error(f"{name} has {len(given)} entries for {stages} stages. Give one number, or one for each stage.")
        return list(given) if isinstance(given, tuple) else [given * scale] * stages

    forward, input_grad, weight_grad = (each(name, share) for name in ("forward", "input_grad", "weight_grad"))
    kept = each("kept_for_weight_grad")
    if "W" not in kinds:
        input_grad, kept = [b + w for b, w in zip(input_grad, weight_grad)], [0.0] * stages
    links = zip(each("link", lengths=(stages - 1, stages)), placement, placement[1:])
    return StageCosts(
        tuple(placement),
        {"F": forward, "B": input_grad, "W": weight_grad},
        {"F": [share] * stages, "B": [(k - 1) * share for k in kept], "W": [-k * share for k in kept]},
        [link if here != there else 0.0 for link, here, there in links],
    )


def unit_costs(schedule: Schedule) -> Costs:
    """F, B and W take 1 on every stage, so that all times are whole numbers."""
    ones = [1.0] * len(schedule.placement)
    return Costs(ones, ones, ones)


def peaks(schedule: Schedule, costs: StageCosts) -> tuple[float, ...]:
    """The most microbatches that each rank holds at once. With no backward pass, F keeps nothing past its end."""
    found, kept = [], "B" in schedule.kinds
    for row in schedule.rows:
        held = peak = 0.0
        for kind, stage, _ in row:
            held = held * kept + costs.growth[kind][stage]
            peak = max(peak, held)
        found.append(round(peak, 9))  # sums of shares drift
    return tuple(found)


def check_costs(caller: str, costs: Any) -> None:
    if costs is not None and not isinstance(costs, Costs):
        raise Error(f"{caller}: costs must be a cf.schedules.Costs, not {costs!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
