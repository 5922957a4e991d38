"""DeepSpeed and JAX, in the same processes as the others. `pip install ".[peers]"` brings them."""

import functools
import importlib
import os
import socket
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import colofunc as cf
from benchmarks import peers
from benchmarks.peers import Step
from benchmarks.workload import NotApplicable, Workload
from colofunc.core import tree
from colofunc.core.spec import axes_of
from colofunc.runtime.world import from_all

Spec = tuple[str | None, ...]
RANKS = "ranks"  # the one axis of JAX's mesh


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise NotApplicable(f'{error.name} is missing; pip install ".[peers]" brings it') from None


def deepspeed(workload: Workload, mesh: cf.Mesh, *, stage: int) -> Step:
    os.environ.setdefault("DS_ACCELERATOR", mesh.device.type)
    for name, number in (("RANK", cf.rank()), ("LOCAL_RANK", cf.rank()), ("WORLD_SIZE", mesh.size)):
        os.environ.setdefault(name, str(number))
    library = _imported("deepspeed")
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    library.logger.setLevel("ERROR")
    batches, module = peers.shares(workload), peers.own_module(workload, mesh)
    config = {
        "train_micro_batch_size_per_gpu": 1,  # only its reports read this
        "gradient_clipping": 0.0,
        "steps_per_print": 1 << 30,
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": mesh.device.type != "cpu",
            # Its default takes 2 GB, whatever the model.
            "reduce_bucket_size": min(sum(x.numel() for x in module.parameters()), 500_000_000),
        },
    }
    engine, *_ = library.initialize(model=module, optimizer=peers.adamw(module, workload), config=config)

    def step(index: int) -> Tensor:
        engine.backward(loss := engine(batches[index]))
        engine.step()
        return loss.detach()

    return step


@functools.cache
def _started_jax(device: torch.device) -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the others need the GPU's memory too
    jax = _imported("jax")
    jax.config.update("jax_platforms", device.type)
    jax.config.update("jax_default_matmul_precision", "highest")
    host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    with socket.socket() as probe:
        probe.bind((host if cf.rank() == 0 else "127.0.0.1", 0))
        address = f"{host}:{from_all(probe.getsockname()[1])[0]}"
    own = None if device.type == "cpu" else [device.index]
    jax.distributed.initialize(address, cf.world_size(), cf.rank(), own, coordinator_bind_address=address)
    return jax


def jax_with(
    spec_of: Callable[[Workload, str, Tensor], Spec], split_batch: bool, workload: Workload, mesh: cf.Mesh
) -> Step:
    """One jitted step with donated state, in which XLA places the collectives. `spec_of` lays out each leaf."""
    if workload.jax_loss is None:
        raise NotApplicable("it needs the workload's jax_loss")
    optax, jax, loss = _imported("optax"), _started_jax(mesh.device), workload.jax_loss
    devices = jax.sharding.Mesh(jax.devices(), (RANKS,))

    def placed(x: Tensor, spec: Spec) -> Any:
        sharding = jax.sharding.NamedSharding(devices, jax.sharding.PartitionSpec(*spec))
        whole = x.cpu().numpy().astype("int32") if x.dtype == torch.int64 else x.cpu().numpy()
        return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index].copy())

    leaves, structure = tree.flatten(workload.params)
    specs = [spec_of(workload, path, x) for path, x in zip(tree.paths(structure), leaves)]
    params = structure.unflatten(map(placed, leaves, specs))
    batches = tree.map_tensors(lambda x: placed(x, (RANKS,) * (split_batch and x.ndim > 0)), list(workload.batches))
    optimizer = optax.adamw(workload.learning_rate, weight_decay=0.01)
    first = optimizer.init(params)
    state = params, jax.tree.map(lambda x: x if x.ndim else placed(torch.tensor(x.item()), ()), first)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(jax.tree.map(lambda x: x.sharding, state), None))
    def train(state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    def step(index: int) -> Tensor:
        nonlocal state
        state, value = jax.block_until_ready(train(state, batches[index]))
        return torch.tensor(float(value))

    return step


def _by_rows(workload: Workload, path: str, x: Tensor) -> Spec:
    return (RANKS,) if x.ndim and len(x) % cf.world_size() == 0 else ()


def _by_specs(workload: Workload, path: str, x: Tensor, *, vocabulary: bool) -> Spec:
    specs = workload.specs(vocabulary)
    axes = axes_of(next((spec for glob, spec in specs.items() if tree.matches(glob, path)), cf.P()))
    return tuple(RANKS if axes.get("tp") == dim else None for dim in range(x.ndim))


jax_dp = functools.partial(jax_with, lambda *_: (), True)
jax_fsdp = functools.partial(jax_with, _by_rows, True)
jax_tp = functools.partial(jax_with, functools.partial(_by_specs, vocabulary=False), False)
jax_tp_vocabulary = functools.partial(jax_with, functools.partial(_by_specs, vocabulary=True), False)
