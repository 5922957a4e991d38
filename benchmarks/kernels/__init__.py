"""Checks and times every Triton kernel, and a training step, on a GPU. See docs/attention.md."""
