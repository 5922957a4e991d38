"""What `explain` gives: plain values, which print, and become JSON or a page."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from colofunc.planner import page, text
from colofunc.planner.output import write_text
from colofunc.schedules import Schedule


class Leaf(NamedTuple):
    """A tensor among the arguments. Its layouts are written as a `P` is, with the stages that hold it."""

    argument: str  # "params", "batch" or "rest"
    path: str
    shape: tuple[int, ...]
    dtype: str
    used: str
    stored: str
    gradient: str | None  # None if it is not trained
    moments: str | None
    bytes: int  # of this rank's stored piece


class Collective(NamedTuple):
    """All the passages of one tensor in a step: one for each microbatch, say. Several tensors may share a bucket."""

    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, send or receive
    axes: tuple[str, ...]
    phase: str  # forward, recompute, backward or update
    part: str  # of the model
    source: str  # the user's line
    count: int  # type: ignore[assignment]
    bytes: int  # of the whole tensor as it travels, over all passages
    sent: int  # by this rank


class Flops(NamedTuple):
    """Of matmuls, convolutions and attention in one part of the model, for the whole batch."""

    part: str
    model: int  # the forward and backward pass, each once
    recomputed: int
    optimizer: int
    on_rank: int  # this rank's share of all three, with whatever it repeats of other ranks' work


class Span(NamedTuple):
    """A bar of the timeline."""

    rank: int
    track: str  # compute, waits or transfers
    kind: str
    label: str
    start: float
    end: float


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank."""

    by_kind: dict[str, int]  # on the device, at its peak
    at: str  # where in the step that is
    limit: int  # the device's memory
    host: int  # the most that is offloaded there
    disk: int
    curve: tuple[tuple[float, ...], ...]  # rows of a time, and then the bytes of each kind


@dataclass(frozen=True, repr=False)
class Explanation:
    """One rank's part in a step. It prints as a summary, and a notebook shows the page."""

    title: str
    mesh: dict[str, int]
    rank: int
    cluster: str
    seconds: float  # of the whole step, until the last rank ends
    time: dict[str, float]  # how this rank spends them
    utilisation: float  # model FLOP/s, as a share of all devices' peak
    peak_bytes: int
    memory: Memory
    bytes_sent: int
    collectives: tuple[Collective, ...]
    model_flops: int
    flops: tuple[Flops, ...]
    leaves: tuple[Leaf, ...]
    fallbacks: tuple[str, ...]  # ops with no rule, which run whole on every rank
    warnings: tuple[str, ...]
    schedule: Schedule
    timeline: tuple[Span, ...]

    def __repr__(self) -> str:
        return text.summary(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as dicts, lists, strings and numbers."""
        return _plain(self)

    def to_json(self) -> str:
        """`to_dict()`, as text."""
        return json.dumps(self.to_dict())

    def to_html(self) -> str:
        """One page, which loads nothing."""
        return page.render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON to a name that ends in .json, the summary to one in .txt, and else the page."""
        forms = {".json": self.to_json, ".txt": lambda: f"{self}\n"}
        write_text(path, forms.get(os.path.splitext(path)[1].lower(), self.to_html)())

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())


def _plain(item: Any) -> Any:
    if isinstance(item, Schedule):
        return _plain(item.rows)
    if dataclasses.is_dataclass(item):
        item = vars(item)
    elif hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, dict):
        return {name: _plain(inner) for name, inner in item.items()}
    return list(map(_plain, item)) if isinstance(item, tuple) else item
