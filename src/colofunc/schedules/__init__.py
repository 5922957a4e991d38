"""Pipeline schedules as data: what each rank does, in order. Nothing here communicates."""

from colofunc.schedules.checker import check
from colofunc.schedules.combinators import alternate, fill_gaps, in_rounds, place, split_backward
from colofunc.schedules.costs import Costs
from colofunc.schedules.interpreter import interpret
from colofunc.schedules.named import build
from colofunc.schedules.schedule import Action, Schedule
from colofunc.schedules.simulation import Simulation, simulate

__all__ = [
    "Action",
    "Costs",
    "Schedule",
    "Simulation",
    "alternate",
    "build",
    "check",
    "fill_gaps",
    "in_rounds",
    "interpret",
    "place",
    "simulate",
    "split_backward",
]
