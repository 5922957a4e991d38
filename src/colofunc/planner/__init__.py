"""Plans without a cluster: what a step will do, how long it will take, and which transforms to choose."""

from colofunc.planner.calibration import calibrate
from colofunc.planner.explanation import Explanation
from colofunc.planner.hardware import Cluster, Device, Host, Link
from colofunc.planner.layers import Layer
from colofunc.planner.plan import Plan
from colofunc.planner.prediction import Prediction, predict
from colofunc.planner.presets import DEVICES, LINKS, cluster
from colofunc.planner.tensor import layouts

__all__ = [
    "DEVICES",
    "LINKS",
    "Cluster",
    "Device",
    "Explanation",
    "Host",
    "Layer",
    "Link",
    "Plan",
    "Prediction",
    "calibrate",
    "cluster",
    "layouts",
    "predict",
]
