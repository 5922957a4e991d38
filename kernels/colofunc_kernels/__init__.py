"""Fused Triton kernels with autograd, each with a plain torch form. This package imports nothing from colofunc."""

from colofunc_kernels.choice import FallbackWarning, available, is_enabled, set_enabled

__all__ = [
    "FallbackWarning",
    "available",
    "is_enabled",
    "set_enabled",
]
