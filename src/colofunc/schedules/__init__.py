"""Pipeline schedules as data: what each rank does, in order. Nothing here communicates."""

from colofunc.schedules.named import NAMED
from colofunc.schedules.schedule import Action, Schedule
from colofunc.schedules.timeline import timeline

__all__ = ["NAMED", "Action", "Schedule", "timeline"]
