"""From what a user gives as a schedule (a name, a function or a `Schedule`) to a checked one."""

import inspect
from collections.abc import Callable
from typing import Any

from colofunc.core.errors import Error, check_count
from colofunc.schedules import presets
from colofunc.schedules.checker import check
from colofunc.schedules.costs import Costs, check_costs
from colofunc.schedules.schedule import Schedule
from colofunc.schedules.search import search

ScheduleLike = str | Schedule | Callable[..., Schedule]

NAMED: dict[str, Callable[..., Schedule]] = {
    "gpipe": presets.gpipe,
    "1f1b": presets.one_f_one_b,
    "interleaved": presets.interleaved,
    "zb-h1": presets.zb_h1,
    "zb-h2": presets.zb_h2,
    "zb-v": presets.zb_v,
    "dualpipe-v": presets.dualpipe_v,
    "forward-only": presets.forward_only,
    "search": search,
}


def build(
    schedule: ScheduleLike, *, ranks: int, microbatches: int, chunks: int | None = None, costs: Costs | None = None
) -> Schedule:
    """The checked `Schedule` that a name or a function stands for, as `pipeline` would run it.

    A function is called as `schedule(ranks, microbatches)`, and is also given `chunks` and `costs` if it has
    parameters of those names. Of the named schedules only "search" reads `costs`.

    >>> print(build("zb-h1", ranks=2, microbatches=3))
    rank 0  F0 F1 .  B0 W0 F2 B1 W1 B2 W2
    rank 1  .  F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    return resolve(schedule, ranks, microbatches, chunks, costs)


def validate(schedule: Any) -> None:
    """Refuses what is wrong whatever the counts."""
    if isinstance(schedule, Schedule):
        check(schedule)
    elif not (schedule in NAMED if isinstance(schedule, str) else callable(schedule)):
        raise Error(
            f"There is no schedule {schedule!r}. Choose one of {list(NAMED)}, "
            "or give a Schedule or a function of (ranks, microbatches) that builds one."
        )


def resolve(
    schedule: ScheduleLike, ranks: int, microbatches: int, chunks: int | None = None, costs: Costs | None = None
) -> Schedule:
    """A checked schedule that fits the counts. Its placement does not depend on `costs`."""
    validate(schedule)
    name = _name(schedule)
    for what, count in (("ranks", ranks), ("microbatches", microbatches), ("chunks", 1 if chunks is None else chunks)):
        check_count(name, what, count)
    check_costs(name, costs)
    found = schedule if isinstance(schedule, Schedule) else _call(schedule, ranks, microbatches, chunks, costs)

    if (len(found.rows), found.microbatches) != (ranks, microbatches):
        raise Error(
            f"{name} is for {len(found.rows)} ranks and {found.microbatches} microbatches, but there are {ranks} and "
            f"{microbatches}. Build it for those counts, in a function of (ranks, microbatches)."
        )
    if chunks is not None and len(found.placement) != ranks * chunks:
        raise Error(
            f"{name} has {len(found.placement)} stages on {ranks} ranks, which is not chunks={chunks} a rank. "
            "Leave chunks out, or choose a schedule that takes any number, such as 'interleaved' or 'search'."
        )
    return found


def _call(
    schedule: str | Callable[..., Schedule], ranks: int, microbatches: int, chunks: int | None, costs: Costs | None
) -> Schedule:
    name, builder = _name(schedule), NAMED[schedule] if isinstance(schedule, str) else schedule
    signature = inspect.signature(builder)
    given = {"chunks": chunks, "costs": costs}
    options = {key: value for key, value in given.items() if value is not None and key in signature.parameters}
    try:
        signature.bind(ranks, microbatches, **options)
    except TypeError as error:
        raise Error(f"{name} must take (ranks, microbatches), with defaults for all else: {error}.") from None
    found = builder(ranks, microbatches, **options)
    if not isinstance(found, Schedule):
        raise Error(f"{name} returned {type(found).__name__}. Return a cf.schedules.Schedule.")
    check(found)
    # The function is cut into stages before their costs can be known.
    foreign = "costs" in options and builder is not search
    if foreign and found.placement != _call(schedule, ranks, microbatches, chunks, None).placement:
        raise Error(f"{name} places its stages by their costs. Let the costs decide only the order of actions.")
    return found


def _name(schedule: ScheduleLike) -> str:
    label = schedule if isinstance(schedule, str) else getattr(schedule, "__name__", None)
    return f"The schedule {label!r}" if label else "The schedule"
