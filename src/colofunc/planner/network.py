"""The time of a collective on a cluster, under ring algorithms."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from colofunc.compiler.emitter import members
from colofunc.core.program import Group, Kind
from colofunc.planner.hardware import Cluster, Link


def sent_share(kind: Kind, count: int) -> float:
    """The share of a collective's bytes that each of its `count` ranks sends."""
    return 1.0 if kind == "exchange" else (count - 1) / count * (2 if kind == "all_reduce" else 1)


def collective_link(cluster: Cluster, kind: Kind, group: Sequence[int], among: Iterable[Group] | None = None) -> Link:
    """The alpha and beta of a collective on these ranks, for the bytes of the whole tensor.

    That is a gather's result, a rank's input to a reduction or an all-to-all, or the message of an exchange, whose
    group is its two ends. The groups `among`, of which this is one, run at once and share the hosts' links. By default
    the other devices of the hosts are as busy as the group's own.
    """
    cluster.host(max(group))
    return _link(cluster, kind, group, None if among is None else _crossing(cluster, among))


def _crossing(cluster: Cluster, groups: Iterable[Group]) -> Counter[int]:
    """For each host, the number of groups that leave it."""
    spans = ({cluster.homes[rank] for rank in group} for group in groups)
    return Counter(home for homes in spans if len(homes) > 1 for home in homes)


def _link(cluster: Cluster, kind: Kind, group: Sequence[int], crossing: Counter[int] | None) -> Link:
    count, here = len(group), Counter(cluster.homes[rank] for rank in group)
    alpha, beta, share = 0.0, 0.0, sent_share(kind, count)
    for home, own in here.items():
        host = cluster.hosts[home]
        if own > 1:
            inside = (own - 1) / count if kind == "all_to_all" else share
            alpha, beta = max(alpha, host.within.alpha), max(beta, host.within.beta * inside)
        if own < count:  # a ring leaves a host once, but in an all-to-all each rank's pieces do
            leaving = own * (count - own) / count if kind == "all_to_all" else share
            users = host.count / own if crossing is None else max(crossing[home], 1)
            alpha, beta = max(alpha, host.between.alpha), max(beta, host.between.beta * leaving * users)
    return Link(alpha, beta)


def collective_time(
    cluster: Cluster, kind: Kind, group: Sequence[int], bytes: float, among: Iterable[Group] | None = None
) -> float:
    """
    >>> from colofunc.planner import cluster
    >>> pair = cluster("a100", hosts=2, gpus=2, within=Link(0, 1), between=Link(0, 10))
    >>> collective_time(pair, "all_reduce", (0, 1), 8), collective_time(pair, "all_reduce", (0, 2), 8)
    (8.0, 160.0)
    """
    return collective_link(cluster, kind, group, among).time(bytes)


def groups_along(sizes: Mapping[str, int], axes: Sequence[str]) -> list[Group]:
    """The groups of ranks that differ only on these axes of a mesh.

    >>> groups_along({"dp": 2, "tp": 2}, ["dp"])
    [(0, 2), (1, 3)]
    """
    mesh, origin = dict(sizes), dict.fromkeys(sizes, 0)
    firsts = members(mesh, origin, {axis: range(size) for axis, size in mesh.items() if axis not in axes})
    offsets = sorted(members(mesh, origin, {axis: range(mesh[axis]) for axis in axes}))
    return [tuple(first + offset for offset in offsets) for first in firsts]


def axis_link(cluster: Cluster, kind: Kind, sizes: Mapping[str, int], axes: Sequence[str]) -> Link:
    """The `collective_link` of the slowest group along these axes, while all of them run."""
    return _axis_link(cluster, kind, tuple(sizes.items()), tuple(axes))


@functools.lru_cache(4096)
def _axis_link(cluster: Cluster, kind: Kind, sizes: tuple[tuple[str, int], ...], axes: tuple[str, ...]) -> Link:
    return slowest_link(cluster, kind, groups_along(dict(sizes), axes))


def slowest_link(cluster: Cluster, kind: Kind, groups: Sequence[Group]) -> Link:
    """The worst `collective_link` among groups that run at once."""
    cluster.host(max(map(max, groups)))
    crossing = _crossing(cluster, groups)
    by_homes = {tuple(cluster.homes[rank] for rank in group): group for group in groups}
    links = [_link(cluster, kind, group, crossing) for group in by_homes.values()]
    return Link(max(link.alpha for link in links), max(link.beta for link in links))
