"""`auto`: the mesh and the transforms, chosen by the planner."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from colofunc import optim
from colofunc.api.function import Function, Transformed, opened
from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh, rank, world_size
from colofunc.core.stores import bytes_in
from colofunc.core.tree import Tree
from colofunc.optim.base import check_optimizers
from colofunc.planner import presets
from colofunc.planner.blueprint import filling
from colofunc.planner.finalists import Finalists
from colofunc.planner.hardware import Cluster
from colofunc.planner.plan import Plan
from colofunc.planner.prediction import Prediction
from colofunc.planner.search import Search, divisors
from colofunc.planner.subject import Subject
from colofunc.runtime import world
from colofunc.runtime.agreement import together

_WIDEST = 64  # of tensor parallelism
_USUAL = 8  # and of that which is tried first, unless a host has more devices


class Auto(Transformed):
    """What `auto` returns: the function under its plan's transforms. It prints as the code that applies them."""

    def __init__(self, fn: Function, predictions: Sequence[Prediction]) -> None:
        self.predictions = tuple(predictions)  # of the best plans, its own first
        self.plan = predictions[0].plan
        self.mesh = self.plan.mesh
        super().__init__(*opened("auto()", self.plan(fn)))

    def __str__(self) -> str:
        return str(self.predictions[0])


def auto(
    fn: Function | None = None,
    *,
    params: Tree | Callable[[], Tree],
    batch: Tree,
    rest: Sequence[Any] = (),
    optimizer: Any = None,
    has_aux: bool = False,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """The same function, under the transforms that train it fastest within a rank's memory. Run it on its `.mesh`.

    >>> import colofunc as cf
    >>> def loss(w, x):
    ...     return (x @ w).tanh().square().mean()
    >>> cluster = cf.planner.cluster("a100", gpus=4)
    >>> loss = auto(loss, params=torch.empty(64, 64), batch=torch.empty(1 << 20, 64, device="meta"), cluster=cluster)
    >>> loss.mesh
    Mesh(pp=1, dp=4, tp=1)

    `params`, `batch` and `rest` are as for `step.init`, and only their shapes are read. `optimizer` (AdamW unless
    given) and `has_aux` are as for `train_step`. Apply `precision` and `freeze` first, so the plan allows for them.

    `cluster` is a `cf.planner.Cluster`, a file from `colofunc calibrate`, or a device's name. It defaults to this job's
    devices. `memory` limits the bytes of a rank's tensors, and defaults to 90% of its device's. `mesh` fixes the sizes
    of "pp", "dp" and "tp". Every rank of a job calls it, and gets rank 0's plan.

    The result prints as code to paste. It also has `.plan`, and `.predictions` for the best plans.
    """
    if fn is None:
        options = {"optimizer": optimizer, "has_aux": has_aux, "cluster": cluster, "memory": memory, "mesh": mesh}
        return functools.partial(auto, params=params, batch=batch, rest=rest, **options)
    opened("auto()", fn)
    check_optimizers("auto()", optimizer := optim.adamw(1e-3) if optimizer is None else optimizer)
    if not isinstance(rest, list | tuple):
        raise Error(f"auto(): rest is a tuple of the function's arguments after the batch, not {rest!r:.80}.")
    if mesh is not None and not (isinstance(mesh, Mesh) and {"pp", "dp", "tp"}.issuperset(dict(mesh._sizes))):
        raise Error(f"auto(): mesh= takes a Mesh whose axes are among pp, dp and tp, not {mesh!r:.80}.")
    if mesh is not None and cluster is not None and not presets.is_device(cluster):
        mesh = filling("auto()", mesh, (cluster := presets.cluster_for("auto()", cluster, 1)).size)
    limit, ranks = _limit(memory), mesh.size if mesh else world_size()
    known = None if cluster is None else presets.cluster_for("auto()", cluster, ranks if mesh else _ranks(cluster))
    if shared := world_size() > 1 and (ranks if mesh or known is None else known.size) == world_size():
        world.bind(Mesh("cpu", dp=-1))
    found: list[Prediction] = []
    known = known or _cluster_at_hand(mesh or Mesh(dp=-1), shared)
    with together(shared), _uncollected():
        if rank() == 0 or not shared:
            found = _best(Subject(fn, (params, batch, *rest), optimizer, has_aux, known), limit, mesh)
    return Auto(fn, world.from_all(found)[0] if shared else found)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """The collector would walk the graphs again and again as they grow, which takes a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _limit(memory: Any) -> int | None:
    try:
        if (limit := bytes_in("auto()", memory)) is None or 0 < limit < 1 << 62:
            return limit
    except Error:
        pass
    raise Error(f"auto(): memory must be a positive number of bytes, or text such as '70GiB', not {memory!r:.80}.")


def _ranks(cluster: Any) -> int:
    """A device's name stands for as many as this job has ranks. A description has its own number."""
    return world_size() if presets.is_device(cluster) else 1


def _cluster_at_hand(mesh: Mesh, shared: bool) -> Cluster:
    """Presets, with each device's real memory. A GPU that has none counts as an H100, as for `explain`."""
    device = mesh.device
    usual = min(mesh.size, _USUAL) if device.type == "cuda" else mesh.size
    count = int(os.environ.get("LOCAL_WORLD_SIZE", usual)) if shared else usual
    if device.type == "cuda" and not torch.cuda.is_available():
        return presets.cluster_for("auto()", "h100", mesh.size)
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        name, memory = presets.preset_of(found.name) or "h100", found.total_memory
    else:
        name, memory = "cpu", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // count
    own = presets.cluster(dataclasses.replace(presets.DEVICES[name], memory=memory), gpus=count).hosts[0]
    hosts, reports = [], world.from_all(own) if shared else [own] * mesh.size
    while reports:
        hosts.append(reports[0])
        reports = reports[reports[0].count :]
    return Cluster(tuple(hosts))


def _best(subject: Subject, limit: int | None, mesh: Mesh | None) -> list[Prediction]:
    """Tensor parallelism over more than a host is a last resort."""
    finalists, cluster = Finalists(Search(subject, limit)), subject.cluster
    if mesh is not None:
        rounds = [[Plan(**mesh.shape, device=mesh._device and str(mesh._device))]]  # type: ignore[arg-type]
    else:
        device = "cpu" if torch.cuda.is_available() and not cluster.device(0).overlaps else None
        meshes = [
            Plan(pp=pp, dp=cluster.size // tp // pp, tp=tp, device=device)
            for tp in divisors(cluster.size)
            for pp in divisors(cluster.size // tp)
            if tp <= _WIDEST
        ]
        widest = max(_USUAL, *(host.count for host in cluster.hosts))
        rounds = [[plan for plan in meshes if (plan.tp > widest) == wide] for wide in (False, True)]
    return next(filter(None, map(finalists.among, rounds)), None) or finalists.smallest()
