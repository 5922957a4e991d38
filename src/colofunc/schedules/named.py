"""The schedules that `pipeline` knows by name, each a function of the numbers of ranks and microbatches."""

from collections.abc import Callable

from colofunc.schedules.schedule import Action, Schedule


def _alternate(stage: int, microbatches: int, warmup: int) -> tuple[Action, ...]:
    """`warmup` forwards, then a forward and a backward in turn, then the backwards that are left."""
    forwards, backwards = ([Action(kind, stage, index) for index in range(microbatches)] for kind in ("F", "B"))
    steady = [action for pair in zip(forwards[warmup:], backwards) for action in pair]
    return (*forwards[:warmup], *steady, *backwards[len(steady) // 2 :])


def gpipe(ranks: int, microbatches: int) -> Schedule:
    return Schedule(tuple(_alternate(rank, microbatches, microbatches) for rank in range(ranks)))


def one_forward_one_backward(ranks: int, microbatches: int) -> Schedule:
    return Schedule(tuple(_alternate(rank, microbatches, ranks - 1 - rank) for rank in range(ranks)))


NAMED: dict[str, Callable[[int, int], Schedule]] = {"gpipe": gpipe, "1f1b": one_forward_one_backward}
