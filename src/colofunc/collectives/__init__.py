"""`shard_map`, a region of per-rank code, and the collectives that work inside it. All have JAX's meanings."""

from colofunc.collectives.operations import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    ppermute,
    psum,
    psum_scatter,
    pvary,
)
from colofunc.collectives.shard_map import shard_map

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pmax",
    "pmean",
    "ppermute",
    "psum",
    "psum_scatter",
    "pvary",
    "shard_map",
]
