"""PyTorch's own ways to train on many ranks, each at its fastest settings that keep the math."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as autograd_config
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleZBVZeroBubble
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import colofunc as cf
from benchmarks.workload import NotApplicable, Workload
from colofunc.core import tree
from colofunc.core.tree import Tree

# Trains on the batch with this index. The job's loss is the mean of what its ranks return, leaving out None.
Step = Callable[[int], Tensor | None]
Contender = Callable[[Workload, cf.Mesh], Step]


class LossModule(nn.Module):
    """A pure loss as a module that owns a copy of its params."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.loss = workload.loss
        leaves, self.structure = tree.flatten(workload.params)
        self.names = [f"leaf{index}" for index in range(len(leaves))]
        for name, leaf in zip(self.names, leaves):
            if not isinstance(leaf, Tensor):
                setattr(self, name, leaf)
            elif leaf.is_floating_point():
                self.register_parameter(name, nn.Parameter(leaf.detach().clone()))
            else:
                self.register_buffer(name, leaf.clone())

    def forward(self, batch: Tree) -> Tensor:
        loss = self.loss(self.structure.unflatten(getattr(self, name) for name in self.names), batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise cf.Error(
                f"the workload's loss must return a scalar tensor, not {getattr(loss, 'shape', type(loss))}."
            )
        return loss


def limit(workload: Workload, mesh: cf.Mesh) -> Step:
    """Eager torch on this rank's share of the batch, with no communication. Its ranks' weights drift apart."""
    batches, module = shares(workload), own_module(workload, mesh)
    return _train(module, adamw(module, workload), batches)


def ddp(workload: Workload, mesh: cf.Mesh) -> Step:
    batches, module = shares(workload), _replicated(workload, mesh)
    return _train(module, adamw(module, workload), batches)


def ddp_zero(workload: Workload, mesh: cf.Mesh) -> Step:
    batches, module = shares(workload), _replicated(workload, mesh)
    optimizer = ZeroRedundancyOptimizer(
        module.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=workload.learning_rate, fused=True
    )
    return _train(module, optimizer, batches)


def fsdp2(workload: Workload, mesh: cf.Mesh) -> Step:
    batches, module = shares(workload), own_module(workload, mesh)
    if any(param.ndim == 0 for param in module.parameters()):
        raise NotApplicable("FSDP2 cannot shard a 0-d parameter")
    ranks = init_device_mesh(mesh.device.type, (mesh.size,))
    units: list[Any] = [module, *(workload.blocks(module) if workload.blocks else ())]
    for block in units[1:]:
        fully_shard(block, mesh=ranks, reshard_after_forward=True)
    fully_shard(module, mesh=ranks, reshard_after_forward=False)  # backward needs the root's weights at once
    for unit, following in pairwise(units):  # backward prefetches by default
        unit.set_modules_to_forward_prefetch([following])
    return _train(module, adamw(module, workload), batches)


def dtensor(
    workload: Workload, mesh: cf.Mesh, *, styles: tuple[type, ...] = (object,), more: dict[str, Any] | None = None
) -> Step:
    """`styles` are the kinds of entry in the workload's plan that are used."""
    if workload.tp_plan is None:
        raise NotApplicable("it needs the workload's module and tp_plan")
    plan = {name: style for name, style in workload.tp_plan(mesh.size).items() if issubclass(type(style), styles)}
    module = own_module(workload, mesh)
    # Every rank already holds the same weights, so none need be sent.
    parallelize_module(
        module, init_device_mesh(mesh.device.type, (mesh.size,)), plan | (more or {}), src_data_rank=None
    )
    return _train(module, adamw(module, workload), list(workload.batches))


def dtensor_with_vocabulary(workload: Workload, mesh: cf.Mesh) -> Step:
    """The logits stay split, and the loss is computed on their slices."""
    if workload.vocabulary_plan is None:
        raise NotApplicable("it needs the workload's vocabulary_plan")
    run = dtensor(workload, mesh, more=workload.vocabulary_plan())

    def step(index: int) -> Tensor:
        with loss_parallel():
            loss: Any = run(index)
        return loss.to_local()

    return step


def plain_dtensor(workload: Workload, mesh: cf.Mesh) -> Step:
    """Column-wise and row-wise layers alone, as plans are usually written."""
    return dtensor(workload, mesh, styles=(ColwiseParallel, RowwiseParallel))


def one_f_one_b(workload: Workload, mesh: cf.Mesh) -> Step:
    if workload.microbatches < mesh.size:
        raise NotApplicable(f"Schedule1F1B needs at least {mesh.size} microbatches for {mesh.size} stages")
    return _pipelined(workload, mesh, [cf.rank()], lambda stages, **rest: Schedule1F1B(stages[0], **rest))


def zero_bubble_v(workload: Workload, mesh: cf.Mesh) -> Step:
    run = _pipelined(workload, mesh, [cf.rank(), 2 * mesh.size - 1 - cf.rank()], ScheduleZBVZeroBubble)
    # It goes back through a stage twice, so a compiled stage must not write over what it has saved.
    return autograd_config.patch(donated_buffer=False)(run) if workload.compile else run


def _pipelined(workload: Workload, mesh: cf.Mesh, own: list[int], kind: Callable[..., Any]) -> Step:
    if workload.stages is None:
        raise NotApplicable("it needs the workload's stages")
    workload.check_divisible(workload.microbatches, "microbatches")
    count = len(own) * mesh.size
    modules = nn.ModuleList(workload.stages.module(index, count) for index in own).to(mesh.device)
    for module in modules if workload.compile else ():
        module.compile(dynamic=False)
    stages = [PipelineStage(module, index, count, mesh.device) for module, index in zip(modules, own)]
    schedule = kind(stages, n_microbatches=workload.microbatches, loss_fn=workload.stages.loss)
    optimizer = adamw(modules, workload)
    batches = [workload.stages.split(batch) for batch in workload.batches]

    def step(index: int) -> Tensor | None:
        inputs, target = batches[index]
        losses: list[Tensor] = []
        last: dict[str, Any] = {"target": target, "losses": losses} if stages[-1].is_last else {}
        schedule.step(*([inputs] if stages[0].is_first else []), **last, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return step


def own_module(workload: Workload, mesh: cf.Mesh) -> nn.Module:
    module = (workload.module() if workload.module else LossModule(workload)).to(mesh.device)
    if workload.compile:  # block by block, as torchtitan does: the wrappers' hooks run between blocks
        for part in workload.blocks(module) if workload.blocks else [module]:
            part.compile(dynamic=False)
    return module


def _replicated(workload: Workload, mesh: cf.Mesh) -> nn.Module:
    return DistributedDataParallel(
        own_module(workload, mesh), gradient_as_bucket_view=True, static_graph=True, init_sync=False
    )


def shares(workload: Workload) -> list[Tree]:
    ranks = cf.world_size()
    workload.check_divisible(ranks, "ranks")
    return tree.map_tensors(lambda leaf: leaf.chunk(ranks)[cf.rank()] if leaf.ndim else leaf, list(workload.batches))


def adamw(module: nn.Module, workload: Workload) -> torch.optim.Optimizer:
    groups: dict[type, list[Tensor]] = {}  # one fused call cannot take both DTensors and plain tensors
    for param in module.parameters():
        groups.setdefault(type(param), []).append(param)
    return torch.optim.AdamW([{"params": group} for group in groups.values()], workload.learning_rate, fused=True)


def _train(module: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Tree]) -> Step:
    def step(index: int) -> Tensor:
        loss = module(batches[index])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
