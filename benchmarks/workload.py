"""What is trained, and how the command line names it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import colofunc as cf
from colofunc.core import tree
from colofunc.core.tree import Tree

Loss = Callable[[Tree, Tree], Tensor]

BUILT_IN = {"small": "benchmarks.gpt:small", "medium": "benchmarks.gpt:medium"}


class NotApplicable(Exception):
    """Why a contender cannot run a workload. It is reported, and the others still run."""


@dataclass(frozen=True)
class Stages:
    """The model cut by hand, as `torch.distributed.pipelining` needs it."""

    module: Callable[[int, int], nn.Module]  # (index, count) -> that stage, with a copy of its weights
    split: Callable[[Tree], tuple[Tensor, Tensor]]  # batch -> (the first stage's input, the target)
    loss: Callable[[Tensor, Tensor], Tensor]  # (the last stage's output, the target) -> loss


@dataclass(frozen=True)
class Workload:
    """`loss(params, batch)`, trained with AdamW on `batches` in turn. The first three fields are enough."""

    params: Tree
    loss: Loss
    batches: Sequence[Tree]  # whole batches, with examples along each leaf's first dim
    learning_rate: float = 1e-3
    microbatches: int = 4

    # For colofunc
    transform: Callable[[Loss], Loss] | None = None  # your own stack, run on the mesh that you give
    tp_specs: Mapping[str, cf.P] | None = None  # globs for `shard(params=)`, over the axis "tp"

    vocabulary_specs: Mapping[str, cf.P] | None = None  # more of them, for the embedding and the head
    compile: bool = False  # whether colofunc and torch's wrappers go through Inductor; the harness sets it

    # For the peers
    module: Callable[[], nn.Module] | None = None  # builds a module with a copy of params: module(batch) is the loss
    blocks: Callable[[Any], Sequence[nn.Module]] | None = None  # that module -> FSDP2's units, in order of use
    tp_plan: Callable[[int], dict[str, Any]] | None = None  # ranks -> its plan for `parallelize_module`
    vocabulary_plan: Callable[[], dict[str, Any]] | None = None  # more of it, for the embedding and the head
    stages: Stages | None = None
    jax_loss: Callable[[Tree, Tree], Any] | None = None  # the same loss, on JAX's arrays

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise cf.Error(f"Workload: loss must be a function (params, batch), not a {type(self.loss).__name__}.")
        if not any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree.leaves(self.params)):
            raise cf.Error("Workload: params holds no floating-point tensor. Pass a pytree of tensors, not a module.")
        if not isinstance(self.batches, list | tuple) or not self.batches:
            raise cf.Error("Workload: batches must be a list of one or more batches.")
        if self.module is None and (self.blocks or self.tp_plan):
            raise cf.Error("Workload: blocks and tp_plan describe a module. Pass module too.")

    def specs(self, vocabulary: bool) -> dict[str, cf.P]:
        """For tensor parallelism of the blocks, and maybe of the vocabulary too."""
        if self.tp_specs is None or (vocabulary and self.vocabulary_specs is None):
            raise NotApplicable(f"it needs the workload's tp_specs{' and vocabulary_specs' * vocabulary}")
        return {**self.tp_specs, **(self.vocabulary_specs or {} if vocabulary else {})}

    def check_divisible(self, count: int, parts: str) -> None:
        """The peers average the losses of equal parts of a batch."""
        for leaf in tree.leaves(self.batches):
            if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) % count:
                raise NotApplicable(f"a batch of {len(leaf)} does not divide into {count} {parts}")


def load(name: str) -> Workload:
    """A built-in workload, or what `path/to/file.py:function` or `module:function` returns."""
    source, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    if not source or not attribute:
        raise cf.Error(f"no workload {name!r}. Name one of {list(BUILT_IN)}, file.py:function or module:function.")
    function = getattr(_import(source), attribute, None)
    if not callable(function):
        raise cf.Error(f"workload {name!r}: {source} has no function {attribute!r}.")
    torch.manual_seed(0)  # each rank loads its own copy, and all must draw the same weights and batches
    workload = function()
    if not isinstance(workload, Workload):
        raise cf.Error(f"workload {name!r} must return a benchmarks.Workload, not a {type(workload).__name__}.")
    return workload


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        try:
            return importlib.import_module(source)
        except (ModuleNotFoundError, TypeError) as error:
            raise cf.Error(f"cannot import the workload's module {source!r}: {error}.") from error
    path = Path(source).resolve()
    spec = importlib.util.spec_from_file_location(f"workload_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise cf.Error(f"the workload's file {source} does not exist.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script can
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
