"""Functional transforms for distributed training on PyTorch."""

from colofunc import models, nn, optim, schedules
from colofunc.api import eager as _eager  # noqa: F401  (gives placed tensors their ops)
from colofunc.api.jit import grad, jit, value_and_grad
from colofunc.api.marks import constrain
from colofunc.api.module import from_module
from colofunc.api.placement import local, place, unshard
from colofunc.api.state import TrainState
from colofunc.api.train import train_step
from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh, rank, world_size
from colofunc.core.spec import P, parts
from colofunc.runtime.launch import launch
from colofunc.transforms.accumulate import accumulate
from colofunc.transforms.pipeline import pipeline, stage_boundary
from colofunc.transforms.remat import remat
from colofunc.transforms.shard import shard
from colofunc.transforms.zero import zero

__all__ = [
    "Error",
    "Mesh",
    "P",
    "TrainState",
    "accumulate",
    "constrain",
    "from_module",
    "grad",
    "jit",
    "launch",
    "local",
    "models",
    "nn",
    "optim",
    "parts",
    "pipeline",
    "place",
    "rank",
    "remat",
    "schedules",
    "shard",
    "stage_boundary",
    "train_step",
    "unshard",
    "value_and_grad",
    "world_size",
    "zero",
]
