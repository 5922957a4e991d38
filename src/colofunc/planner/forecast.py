"""The time and the peak memory of a step, from its programs."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh
from colofunc.planner.anatomy import Anatomy, prefixes
from colofunc.planner.blueprint import blueprint, mesh_of
from colofunc.planner.hardware import Cluster
from colofunc.planner.ledger import Ledger
from colofunc.planner.presets import cluster_for, is_device, preset_of
from colofunc.planner.simulation import Lane, Topology, play

ClusterLike = Cluster | str | os.PathLike[str]
Times = Mapping[str, float | tuple[float, float]]

_MOST_RANKS = 1 << 20


class Forecast:
    """The call `step(*args, **kwargs)`, built and played for each of its distinct ranks. Options are `explain`'s.

    >>> import colofunc as cf
    >>> step = cf.train_step(cf.zero(lambda w, x: (x @ w).sum()), cf.optim.adamw(1e-3), mesh=cf.Mesh(dp=64))
    >>> found = Forecast(step, (lambda: torch.randn(4096, 4096), torch.ones(512, 4096)), cluster="h100")
    >>> found.by_kind["optimizer"] >> 20, found.seconds < 0.01
    (2, True)
    """

    def __init__(
        self,
        step: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        *,
        cluster: ClusterLike | None = None,
        mesh: Mesh | None = None,
        times: Times | None = None,
        rank: int = 0,
        caller: str = "explain()",
    ) -> None:
        if cluster is not None and not is_device(cluster):
            cluster = cluster_for(caller, cluster, 1)
        self.mesh = mesh = mesh_of(caller, step, args, mesh, cluster.size if isinstance(cluster, Cluster) else None)
        if mesh.size > _MOST_RANKS:
            raise Error(f"{caller}: a mesh has at most {_MOST_RANKS} ranks, but {mesh} has {mesh.size}.")
        if isinstance(rank, bool) or not isinstance(rank, int) or not 0 <= rank < mesh.size:
            raise Error(f"{caller}: rank must be one of {mesh}'s, from 0 to {mesh.size - 1}, not {rank!r}.")
        self._caller, self._times = caller, _checked(caller, times)
        self.cluster = cluster_for(caller, _usual(mesh) if cluster is None else cluster, mesh.size)
        device = torch.device("cuda", 0) if self.cluster.device(0).overlaps else torch.device("cpu")
        self.plan = blueprint(caller, step, args, kwargs or {}, mesh, device)
        self.first = self.plan.built(0)
        graph, sizes = self.first.graph, self.plan.sizes
        self.anatomy = Anatomy(self.plan, graph)
        self._layers = self._measured_layers()

        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        owning = {axis for value in values for axis, place in value.layout.items if getattr(place, "ranks", None)}
        self._apart = [axis for axis in sizes if axis in owning]
        self.topology = Topology(self.cluster, sizes, self._apart)
        self.lanes = {leader: self._lane(leader) for leader in self.topology.alike}
        play(list(self.lanes.values()), self.topology)
        self.seconds = max(lane.now for lane in self.lanes.values())

    def lane_of(self, rank: int) -> Lane:
        """The rank's own program, played in its leader's place."""
        if rank in self.lanes:
            return self.lanes[rank]
        lanes = {first: Lane(lane.ledger, lane.host, lane.seconds) for first, lane in self.lanes.items()}
        lanes[self.topology.leader[rank]] = lane = self._lane(rank)
        play(list(lanes.values()), self.topology)
        return lane

    def seconds_on(self, cluster: Cluster) -> float:
        """Of the same programs on other machines of the same kind."""
        lanes = [self._timed(lane.ledger, cluster) for lane in self.lanes.values()]
        play(lanes, Topology(cluster, self.plan.sizes, self._apart))
        return max(lane.now for lane in lanes)

    @property
    def peaks(self) -> dict[int, int]:
        """Bytes on the device, by the first rank of each pipeline stage, which has its largest pieces."""
        return {leader: lane.ledger.peak for leader, lane in self.lanes.items()}

    @property
    def peak_bytes(self) -> int:
        """On the fullest device."""
        return max(self.peaks.values())

    @property
    def by_kind(self) -> dict[str, int]:
        """Of that peak."""
        return max((lane.ledger for lane in self.lanes.values()), key=lambda ledger: ledger.peak).at_peak

    def _lane(self, rank: int) -> Lane:
        ledger = Ledger(self.plan, self.plan.built(rank) if rank else self.first, self.anatomy, rank)
        return self._timed(ledger, self.cluster)

    def _timed(self, ledger: Ledger, cluster: Cluster) -> Lane:
        hosts = dict.fromkeys(map(cluster.host, self.topology.alike[self.topology.leader[ledger.rank]]))
        host, seconds = max(((host, ledger.seconds(host)) for host in hosts), key=lambda pair: sum(pair[1]))
        return Lane(ledger, host, self._rescaled(ledger, seconds) if self._times else seconds)

    def _measured_layers(self) -> dict[str, tuple[str, str]]:
        """For each path that `times` covers: its layer, which is its shortest prefix that a glob matches, and that."""
        paths = {prefix for path in self.anatomy.paths.values() for prefix in prefixes(path)} if self._times else ()
        globs = dict(zip(names := sorted(paths), tree.first_matches(f"{self._caller}: times", self._times, names)))
        layers = {path: next(filter(globs.get, prefixes(path)), None) for path in names}
        return {path: (layer, globs[layer] or "") for path, layer in layers.items() if layer is not None}

    def _rescaled(self, ledger: Ledger, seconds: list[float]) -> list[float]:
        """The ops of a measured layer share its time as they share its estimate, which is for rank 0's device."""
        keys: list[tuple[str, str, str] | None] = []
        estimates: dict[tuple[str, str, str], float] = defaultdict(float)
        for index, (run, time) in enumerate(zip(ledger.runs, ledger.seconds(self.cluster.host(0)))):
            part = self.anatomy.parts.get(run.node) if run else None
            layer = self._layers.get(part.path) if part else None
            keys.append(key := (*layer, ledger.phase(index)) if layer else None)
            if key:
                estimates[key] += time

        def factor(layer: str, glob: str, phase: str) -> float:
            measured = self._times[glob]
            which = int(phase == "backward" and len(measured) == 2)
            estimate = estimates.get((layer, glob, ("forward", "backward")[which]))
            if phase == "update" or not estimate:
                return 1.0
            return measured[which] * self.plan.job.planned.schedule.microbatches / estimate

        factors = {key: factor(*key) for key in estimates}
        return [time * factors[key] if key else time for key, time in zip(keys, seconds)]


def _usual(mesh: Mesh) -> str:
    if mesh.device.type == "cpu":
        return "cpu"
    return (torch.cuda.is_available() and preset_of(torch.cuda.get_device_name())) or "h100"


def _checked(caller: str, times: Any) -> dict[str, Sequence[float]]:
    if times is not None and not isinstance(times, Mapping):
        raise Error(f"{caller}: times= maps globs to seconds, as in {{'layers/*': 0.004}}. Got {times!r:.80}.")
    given = times or {}
    found = {glob: tuple(x) if isinstance(x, tuple | list) else (x,) for glob, x in given.items()}
    for glob, pair in found.items():
        if len(pair) not in (1, 2) or not all(
            type(x) is not bool and isinstance(x, int | float) and 0 <= x < math.inf for x in pair
        ):
            raise Error(
                f"{caller}: times[{glob!r}] must be the seconds of a layer's forward pass, or a pair with those of "
                f"its backward pass too, not {given[glob]!r:.80}."
            )
    return {**found}
