"""colofunc's contenders, and the peers that each is compared with."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import colofunc as cf
from benchmarks import outside_peers, peers
from benchmarks.peers import Contender, Step
from benchmarks.workload import Loss, Workload

LIMIT, OURS, JAX, COMPILED = "limit", "colofunc", "JAX", ", compiled"


def data_parallel(workload: Workload, loss: Loss) -> Loss:
    return cf.shard(loss, batch=cf.P("dp"))


def zero(workload: Workload, loss: Loss, *, stage: int) -> Loss:
    return cf.zero(loss, axis="dp", stage=stage)


def tensor_parallel(workload: Workload, loss: Loss, *, vocabulary: bool = False) -> Loss:
    return cf.shard(loss, params=workload.specs(vocabulary))


def pipeline(workload: Workload, loss: Loss, *, schedule: str = "1f1b") -> Loss:
    return cf.pipeline(loss, axis="pp", microbatches=workload.microbatches, schedule=schedule)


BY_AXIS: dict[str, Callable[[Workload, Loss], Loss]] = {"dp": data_parallel, "tp": tensor_parallel, "pp": pipeline}


def on_axis(axis: str, transform: Callable[[Workload, Loss], Loss]) -> Contender:
    """One transform, with all the ranks on its axis."""
    return lambda workload, mesh: _train(
        transform(workload, workload.loss), workload, cf.Mesh(mesh.device, **{axis: mesh.size})
    )


def on_mesh(workload: Workload, mesh: cf.Mesh) -> Step:
    """The workload's own stack, or else the usual transform for each of the mesh's axes."""
    if workload.transform:
        return _train(workload.transform(workload.loss), workload, mesh)
    loss = workload.loss
    for axis in mesh.shape:
        loss = BY_AXIS[axis](workload, loss)
    return _train(loss, workload, mesh)


def _train(loss: Loss, workload: Workload, mesh: cf.Mesh) -> Step:
    train_step = cf.train_step(loss, cf.optim.adamw(workload.learning_rate), mesh=mesh, compile=workload.compile)
    state = train_step.init(workload.params, workload.batches[0])

    def step(index: int) -> Tensor:
        nonlocal state
        state, metrics = train_step(state, workload.batches[index])
        return metrics["loss"]

    return step


_ZERO_PEERS = {"DDP": peers.ddp, "DDP+ZeroRedundancy": peers.ddp_zero}

COMPARISONS: dict[str, dict[str, Contender]] = {
    "dp": {"DDP": peers.ddp, OURS: on_axis("dp", data_parallel)},
    "zero1": {**_ZERO_PEERS, OURS: on_axis("dp", partial(zero, stage=1))},
    "zero2": {**_ZERO_PEERS, OURS: on_axis("dp", partial(zero, stage=2))},
    "zero3": {"FSDP2": peers.fsdp2, OURS: on_axis("dp", partial(zero, stage=3))},
    "tp": {"DTensor": peers.dtensor, "DTensor, plain plan": peers.plain_dtensor, OURS: on_axis("tp", tensor_parallel)},
    "vocabulary": {
        "DTensor": peers.dtensor_with_vocabulary,
        OURS: on_axis("tp", partial(tensor_parallel, vocabulary=True)),
    },
    "pp": {"Schedule1F1B": peers.one_f_one_b, OURS: on_axis("pp", pipeline)},
    "zb": {
        "Schedule1F1B": peers.one_f_one_b,
        "ScheduleZBV": peers.zero_bubble_v,
        OURS: on_axis("pp", partial(pipeline, schedule="zb-v")),
    },
    "mesh": {"DDP": peers.ddp, "FSDP2": peers.fsdp2, OURS: on_mesh},
}


OUTSIDE: dict[str, dict[str, Contender]] = {
    "dp": {JAX: outside_peers.jax_dp},
    "zero1": {"DeepSpeed": partial(outside_peers.deepspeed, stage=1)},
    "zero2": {"DeepSpeed": partial(outside_peers.deepspeed, stage=2)},
    "zero3": {"DeepSpeed": partial(outside_peers.deepspeed, stage=3), JAX: outside_peers.jax_fsdp},
    "tp": {JAX: outside_peers.jax_tp},
    "vocabulary": {JAX: outside_peers.jax_tp_vocabulary},
}


def contenders(comparison: str, *, outside: bool = False, compile: bool = False) -> dict[str, Contender]:
    own = COMPARISONS[comparison]
    compiled = {name + COMPILED: partial(_compiled, each) for name, each in own.items() if compile}
    # The limit goes first, so that no other contender's first step pays for torch's own start-up.
    return {LIMIT: peers.limit, **own, **compiled, **(OUTSIDE.get(comparison, {}) if outside else {})}


def _compiled(contender: Contender, workload: Workload, mesh: cf.Mesh) -> Step:
    return contender(dataclasses.replace(workload, compile=True), mesh)


def is_metered(name: str, device: torch.device) -> bool:
    """Whether the count of tensor memory sees all that the contender holds."""
    return name != JAX and not (device.type == "cpu" and name.endswith(COMPILED))
