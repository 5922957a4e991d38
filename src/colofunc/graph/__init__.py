"""The functional graph: tracing to it, its own ops, and what a transform may do with it."""
