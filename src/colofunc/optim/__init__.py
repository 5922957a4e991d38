"""Optimizers as pairs of pure functions, with optax's protocol and names and torch's defaults.

An optimizer sees leaves at their global shapes, and None in the place of a leaf that is not trained.
"""

from colofunc.optim.base import GradientTransformation, apply_updates, chain
from colofunc.optim.clipping import clip_by_global_norm, global_norm
from colofunc.optim.onebit import onebit_adam
from colofunc.optim.optimizers import adamw, sgd
from colofunc.optim.rates import warmup_cosine_decay_schedule

__all__ = [
    "GradientTransformation",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "global_norm",
    "onebit_adam",
    "sgd",
    "warmup_cosine_decay_schedule",
]
