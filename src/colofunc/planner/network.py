"""The time of a collective on a cluster, under NCCL's rings and trees."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from colofunc.compiler.emitter import members
from colofunc.core.program import Group, Kind
from colofunc.planner.hardware import Cluster, Link


def sent_share(kind: Kind, count: int) -> float:
    """The share of a collective's bytes that each of its `count` ranks sends."""
    return 1.0 if kind == "exchange" else (count - 1) / count * (2 if kind == "all_reduce" else 1)


def slowest_link(cluster: Cluster, kind: Kind, groups: Sequence[Group]) -> Link:
    """The alpha and beta of the slowest of groups that run a collective at once, and so share their hosts' links.

    They are for the bytes of the whole tensor: a gather's result, a rank's input to a reduction or an all-to-all, or
    the message of an exchange, whose group is its two ends.

    >>> from colofunc.planner import cluster
    >>> pair = cluster("a100", hosts=2, gpus=2, within=Link(0, 1), between=Link(0, 10))
    >>> [slowest_link(pair, "all_reduce", groups).time(8) for groups in ([(0, 1), (2, 3)], [(0, 2), (1, 3)])]
    [8.0, 160.0]
    """
    cluster.host(max(map(max, groups)))
    spans = [tuple(cluster.homes[rank] for rank in group) for group in groups]
    crossing = Counter(home for homes in map(set, spans) if len(homes) > 1 for home in homes)
    links = [_link(cluster, kind, Counter(homes), crossing) for homes in set(spans)]
    return Link(max(link.alpha for link in links), max(link.beta for link in links))


def _link(cluster: Cluster, kind: Kind, here: Counter[int], crossing: Counter[int]) -> Link:
    """For each host, `here` has the group's ranks, and `crossing` the number of groups that leave it."""
    count = here.total()
    alpha, beta, share = 0.0, 0.0, sent_share(kind, count)
    for home, own in here.items():
        host = cluster.hosts[home]
        if own > 1:
            inside = (own - 1) / count if kind == "all_to_all" else share
            alpha, beta = max(alpha, host.within.alpha), max(beta, host.within.beta * inside)
        if own < count:  # a ring leaves a host once, but in an all-to-all each rank's pieces do
            leaving = own * (count - own) / count if kind == "all_to_all" else share
            alpha, beta = max(alpha, host.between.alpha), max(beta, host.between.beta * leaving * crossing[home])
    return Link(alpha + _further_hops(cluster, kind, here), beta)


def _further_hops(cluster: Cluster, kind: Kind, here: Counter[int]) -> float:
    """A ring's steps follow one another. An all-reduce goes up and down a tree of hosts, each of which is a chain."""
    if kind in ("exchange", "all_to_all") or here.total() == 1:  # all their messages leave at once
        return 0.0
    hosts = [(cluster.hosts[home], own) for home, own in here.items()]
    chains = [(own - 1) * host.within.hop for host, own in hosts]
    first = max(host.between.hop if len(hosts) > 1 else host.within.hop for host, _ in hosts)  # is part of alpha
    if kind == "all_reduce":
        return 2 * (max(chains) + math.ceil(math.log2(len(hosts))) * first) - first
    return sum(chains) + (len(hosts) - 1) * first - first


def groups_along(sizes: Mapping[str, int], axes: Sequence[str]) -> list[Group]:
    """The groups of ranks that differ only on these axes of a mesh.

    >>> groups_along({"dp": 2, "tp": 2}, ["dp"])
    [(0, 2), (1, 3)]
    """
    mesh, origin = dict(sizes), dict.fromkeys(sizes, 0)
    firsts = members(mesh, origin, {axis: range(size) for axis, size in mesh.items() if axis not in axes})
    offsets = sorted(members(mesh, origin, {axis: range(mesh[axis]) for axis in axes}))
    return [tuple(first + offset for offset in offsets) for first in firsts]
