"""Generation from the weights where they lie: sampling, scoring and beam search for the decoders in `cf.models`."""

from colofunc.inference.engine import Engine, Stats
from colofunc.inference.results import Completion, Request, Update
from colofunc.inference.settings import Settings

__all__ = ["Completion", "Engine", "Request", "Settings", "Stats", "Update"]
