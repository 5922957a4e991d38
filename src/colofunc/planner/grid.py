"""A mesh of `pp`, `dp` and `tp` laid on a cluster: the devices and links of each rank along `pp`."""

import numpy

from colofunc.core.program import Group, Kind
from colofunc.planner.hardware import Cluster, Link
from colofunc.planner.network import groups_along, slowest_link


class Grid:
    """The devices at one index of `pp` move in step, so each figure is that of the slowest of them."""

    def __init__(self, cluster: Cluster, pp: int, dp: int, tp: int) -> None:
        self._cluster, self._width, self._between = cluster, dp * tp, dict[tuple[str, int, int], Link]()
        homes = [dict.fromkeys(cluster.homes[index * dp * tp : (index + 1) * dp * tp]) for index in range(pp)]
        self.devices = [tuple(dict.fromkeys(cluster.hosts[home].device for home in own)) for own in homes]
        self.bandwidth = numpy.array([min(device.bandwidth for device in own) for own in self.devices])
        self.memory = numpy.array([min(device.memory for device in own) for own in self.devices])
        self.overlaps = all(device.overlaps for own in self.devices for device in own)
        # Alphas and betas: of an all-reduce on each axis, and of a gather or a reduce-scatter on `dp`.
        groups = {axis: groups_along({"pp": pp, "dp": dp, "tp": tp}, [axis]) for axis in ("dp", "tp")}
        self.dp, self.tp = (self._along("all_reduce", each, pp) for each in groups.values())
        self.pieces = self._along("all_gather", groups["dp"], pp)
        self.kinds: dict[int, list[int]] = {}  # the ranks on which a layer takes the same time, under the first of them
        keys = list(zip(self.devices, *self.tp))
        for rank, key in enumerate(keys):
            self.kinds.setdefault(keys.index(key), []).append(rank)

    def _along(self, kind: Kind, groups: list[Group], pp: int) -> numpy.ndarray:
        count = len(groups) // pp
        links = [slowest_link(self._cluster, kind, groups[at : at + count]) for at in range(0, len(groups), count)]
        return numpy.array([[link.alpha for link in links], [link.beta for link in links]])

    def between(self, first: int, second: int, kind: Kind = "exchange") -> Link:
        """Of each device at one index of `pp` with its counterpart at another, all at once."""
        if first == second:
            return Link(0, 0)
        if (key := (kind, min(first, second), max(first, second))) not in self._between:
            pairs = [(first * self._width + at, second * self._width + at) for at in range(self._width)]
            self._between[key] = slowest_link(self._cluster, kind, pairs)
        return self._between[key]
