"""The job's processes: the default process group, the groups made from it, and agreement among ranks."""

import atexit
import contextlib
import faulthandler
import math
import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh, rank, world_size
from colofunc.core.program import Group
from colofunc.runtime.watch import Stall, Watch

_groups: dict[tuple[Any, Group, str], Any] = {}


def timeout() -> timedelta:
    """How long a rank waits for another before it ends the job."""
    text = os.environ.get("COLOFUNC_TIMEOUT", "600")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise Error(f"COLOFUNC_TIMEOUT must be a positive number of seconds, not {text!r}.")
    return timedelta(seconds=seconds)


def take_cores(index: int, count: int) -> None:
    """Gives one of `count` CPU ranks on this host its own cores."""
    pinnable = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if pinnable else list(range(os.cpu_count() or 1))
    each = len(cores) // count
    if pinnable and each:
        os.sched_setaffinity(0, cores[index * each : (index + 1) * each])
        # gloo's I/O thread spins while the main thread holds a socket's lock. If waking it may preempt that thread,
        # they share a core for a whole time slice: 4 ms for a message that takes 0.1. Batch threads never preempt.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(each, 1))


def start(store: dist.Store | None = None, report: Callable[[Stall], None] | None = None) -> None:
    """Starts the default process group from the variables that `torchrun` and `launch` set."""
    index, count = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if torch.cuda.is_available() and count <= torch.cuda.device_count():
        torch.cuda.set_device(index)
    else:
        take_cores(index, count)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    if store is None and "MASTER_ADDR" in os.environ:
        store = _own_keys(next(dist.rendezvous("env://", rank(), world_size(), timeout=timeout()))[0])
    dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=timeout())
    atexit.register(stop)
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)  # a crash in C then shows where Python was
    if store is not None and world_size() > 1:
        atexit.register(Watch(cast(Any, store).clone(), lambda: timeout().total_seconds(), report).end)


def _own_keys(store: dist.Store) -> dist.Store:
    """The store under a new prefix. torchrun keeps it over restarts, and ranks would dial the addresses of dead ones.

    No variable counts restarts alike on all hosts. So each rank takes a new ticket, and rank 0 answers every ticket.
    """
    if rank():
        name = store.get(f"colofunc/ticket {store.add('colofunc/tickets', 1)}").decode()
        store.add(f"{name}/arrived", 1)
        return dist.PrefixStore(name, store)
    name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout().total_seconds()
    while (arrived := 1 + store.add(f"{name}/arrived", 0)) < world_size():
        if time.monotonic() > deadline:
            raise Error(f"Only {arrived} of the job's {world_size()} ranks started within COLOFUNC_TIMEOUT.")
        for ticket in range(answered, answered := store.add("colofunc/tickets", 0)):
            store.set(f"colofunc/ticket {ticket + 1}", name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


def stop() -> None:
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def bind(mesh: Mesh) -> Mesh:
    """The mesh with its sizes and device settled, and the process group running if it needs one."""
    if not isinstance(mesh, Mesh):
        raise Error(f"mesh= takes a Mesh, such as cf.Mesh(dp=2), not {mesh!r}.")
    if mesh.size not in (1, world_size()):
        raise Error(
            f"{mesh} has {mesh.size} ranks, but this job has {world_size()}. "
            f"Start it with cf.launch(fn, {mesh.size}) or torchrun, or change the mesh."
        )
    device = mesh.device
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise Error(
            f"{mesh} puts rank {rank()} on {device}, but this host has {torch.cuda.device_count()} GPUs. "
            "Start one rank a GPU, or pass device='cpu' to the mesh."
        )
    if mesh.size > 1 and not dist.is_initialized():
        start()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return Mesh(device, **mesh.shape)


def process_group(ranks: Group, device_type: str) -> Any:
    """The group of these ranks. Every rank of the job must first ask for it at the same point."""
    key = (dist.group.WORLD, ranks, device_type)
    if key not in _groups:
        backend = dist.Backend.default_device_backend_map[device_type]
        _groups[key] = group = dist.new_group(list(ranks), timeout=timeout(), backend=backend)
        if device_type != "cpu" and rank() in ranks:
            # NCCL connects in a group's first call, which every member must join. Later sends need only two.
            dist.all_reduce(torch.zeros(1, device=device_type), group=group)
    return _groups[key]


def from_all(item: Any) -> list[Any]:
    """Every rank's item. It travels on the default group, so it can never be mistaken for a program's data."""
    items = [item] * world_size()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items
