"""Plans without a cluster: what a step will do, how long it will take, and which transforms to choose."""

from colofunc.planner.hardware import Cluster, Device, Host, Link
from colofunc.planner.presets import DEVICES, LINKS, cluster

__all__ = [
    "DEVICES",
    "LINKS",
    "Cluster",
    "Device",
    "Host",
    "Link",
    "cluster",
]
