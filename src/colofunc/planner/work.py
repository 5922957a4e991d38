"""What an op asks of a device, read from the graph."""

from typing import NamedTuple

import torch

from colofunc.core.layout import At, Sizes
from colofunc.graph.cost import flops
from colofunc.graph.ir import Node, Value, name_of, replace_values, viewed
from colofunc.partition.route import move_of
from colofunc.planner.hardware import Device

_LOOKUPS = ("index", "colofunc::take", "colofunc::pick")  # they read only what they give


class Work(NamedTuple):
    flops: float = 0  # in matmuls, convolutions and attention
    bytes: float = 0  # read and written
    dtype: torch.dtype = torch.float32  # of the arithmetic
    ops: int = 1  # kernels
    attention: float = 0  # for attention, the share of its FLOPs that a causal mask leaves

    def time(self, device: Device) -> float:
        arithmetic = self.flops * (self.attention / device.attention if self.attention else 1)
        return device.time(flops=arithmetic, bytes=self.bytes, dtype=self.dtype, ops=self.ops)


def _local(node: Node, sizes: Sizes, at: At) -> Node:
    """A node of a partitioned graph, on the pieces of the rank at `at`. An axis that `at` lacks counts as index 0."""

    def piece(value: Value) -> Value:
        return Value(value.layout.local_shape(value.shape, sizes, at), value.dtype)

    kwargs = {name: replace_values(item, piece) for name, item in node.kwargs.items()}
    return Node(node.op, replace_values(node.args, piece), kwargs, replace_values(node.result, piece), node.origin)


def work_of(node: Node, sizes: Sizes, at: At | None = None) -> Work:
    """Of one run of a partitioned graph's node, on one rank. Views are free, and `network` times what communicates."""
    if viewed(node.outputs[0]) is not node.outputs[0] or move_of(node) not in (None, "accumulate", "concatenate"):
        return Work(ops=0)
    own, name = _local(node, sizes, at or {}), name_of(node.op)
    read = own.outputs if name in _LOOKUPS else own.inputs
    touched = sum(value.bytes for value in (*read, *own.outputs))
    if not (count := flops(own)):
        return Work(0, touched)
    causal = any(item is True for item in node.args)
    return Work(count, touched, own.inputs[0].dtype, attention=("attention" in name) * (0.5 if causal else 1))
