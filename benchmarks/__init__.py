"""Times colofunc against PyTorch's own wrappers, on the built-in models or on yours. See docs/benchmarks.md."""

from benchmarks.workload import NotApplicable, Stages, Workload

__all__ = ["NotApplicable", "Stages", "Workload"]
