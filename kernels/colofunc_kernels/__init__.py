"""Fused Triton kernels with autograd, each with a plain torch form. This package imports nothing from colofunc."""
