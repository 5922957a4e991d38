"""Checkpoints of any pytree, saved on one mesh and loaded on any other. See docs/checkpoints.md."""

from colofunc.checkpoint.exporting import export
from colofunc.checkpoint.loading import load
from colofunc.checkpoint.saving import latest, save, wait

__all__ = ["export", "latest", "load", "save", "wait"]
