"""Functional transforms for distributed training on PyTorch."""

from colofunc import checkpoint, data, inference, models, nn, optim, planner, schedules
from colofunc.api import eager as _eager  # noqa: F401  (gives placed tensors their ops)
from colofunc.api.custom import register_rule
from colofunc.api.dtensor import from_dtensor, to_dtensor
from colofunc.api.jit import grad, jit, value_and_grad
from colofunc.api.marks import constrain
from colofunc.api.module import from_module
from colofunc.api.placement import local, place, unshard
from colofunc.api.state import TrainState
from colofunc.api.train import train_step
from colofunc.api.transform import Transform
from colofunc.collectives import (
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
    shard_map,
)
from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh, rank, world_size
from colofunc.core.spec import P, parts
from colofunc.planner.automatic import auto
from colofunc.planner.explaining import explain
from colofunc.planner.profiling import profile
from colofunc.runtime.launch import launch
from colofunc.runtime.stopping import stop_signal
from colofunc.transforms.accumulate import accumulate
from colofunc.transforms.compress import compress
from colofunc.transforms.freeze import freeze
from colofunc.transforms.pipeline import pipeline, stage_boundary
from colofunc.transforms.precision import DynamicScale, precision
from colofunc.transforms.remat import named, remat
from colofunc.transforms.shard import shard
from colofunc.transforms.zero import zero

__all__ = [
    "DynamicScale",
    "Error",
    "Mesh",
    "P",
    "TrainState",
    "Transform",
    "accumulate",
    "all_gather",
    "all_to_all",
    "auto",
    "axis_index",
    "axis_size",
    "checkpoint",
    "compress",
    "constrain",
    "data",
    "explain",
    "freeze",
    "from_dtensor",
    "from_module",
    "grad",
    "inference",
    "jit",
    "launch",
    "local",
    "models",
    "named",
    "nn",
    "optim",
    "parts",
    "pipeline",
    "place",
    "planner",
    "pmax",
    "pmean",
    "ppermute",
    "precision",
    "profile",
    "psum",
    "psum_scatter",
    "pvary",
    "rank",
    "register_rule",
    "remat",
    "schedules",
    "shard",
    "shard_map",
    "stage_boundary",
    "stop_signal",
    "to_dtensor",
    "train_step",
    "unshard",
    "value_and_grad",
    "world_size",
    "zero",
]
