"""Optimizers as pairs of pure functions, with optax's protocol and names and torch's defaults.

An optimizer sees leaves at their global shapes, and None in the place of a leaf that is not trained.
"""

from colofunc.optim.average import averaged_params, track_average
from colofunc.optim.base import GradientTransformation, apply_updates, chain, masked, partition
from colofunc.optim.clipping import clip, clip_by_global_norm, count_zeros, global_norm
from colofunc.optim.finite import apply_if_finite
from colofunc.optim.onebit import onebit_adam
from colofunc.optim.optimizers import adam, adamw, lamb, lars, sgd
from colofunc.optim.orthogonal import muon, scale_by_muon
from colofunc.optim.parts import (
    add_decayed_weights,
    scale,
    scale_by_adam,
    scale_by_learning_rate,
    scale_by_trust_ratio,
    set_to_zero,
    trace,
)
from colofunc.optim.rates import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    polynomial_schedule,
    range_test_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_inverse_sqrt_schedule,
    warmup_stable_decay_schedule,
)

__all__ = [
    "GradientTransformation",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_if_finite",
    "apply_updates",
    "averaged_params",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "count_zeros",
    "global_norm",
    "join_schedules",
    "lamb",
    "lars",
    "linear_onecycle_schedule",
    "linear_schedule",
    "masked",
    "muon",
    "onebit_adam",
    "partition",
    "polynomial_schedule",
    "range_test_schedule",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_muon",
    "scale_by_trust_ratio",
    "set_to_zero",
    "sgd",
    "trace",
    "track_average",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_inverse_sqrt_schedule",
    "warmup_stable_decay_schedule",
]
