"""Moves a cast in front of the gather that feeds it, so that weights travel in the dtype in which they are used."""

from collections import defaultdict

import torch

from colofunc.graph import microbatch, ops
from colofunc.graph.ir import Graph, Node, Value
from colofunc.partition.route import RESHARD, move_of

# These only move the elements of their first argument, so a cast commutes with them.
_MOVES = (RESHARD, ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.EXPAND, ops.TAKE, microbatch.VARY, microbatch.ENTER)


def narrow_gathers(graph: Graph) -> Graph:
    """A gather whose result is only ever read in one narrower dtype gets that dtype, and casts what it sends."""
    wanted = _dtypes_read(graph)
    gathered = [node.outputs[0] for node in graph.nodes if move_of(node) == "all_gather"]
    if not (starts := {value for value in gathered if _narrower(wanted[value], value.dtype)}):
        return graph
    nodes: list[Node] = []
    narrowed: dict[Value, Value] = {}
    for node in graph.nodes:
        out, follows = node.outputs[0], any(narrowed.get(x, x).dtype != x.dtype for x in node.inputs)
        if follows and node.op is ops.CAST:
            narrowed[out] = narrowed[node.inputs[0]]
            continue
        copy = node.rewired(narrowed.get(value, value) for value in node.inputs)
        if follows or out in starts:
            (copy.outputs[0].dtype,) = wanted[out]
        narrowed.update(zip(node.outputs, copy.outputs))
        nodes.append(copy)
    return Graph(graph.inputs, graph.constants, nodes, [narrowed.get(value, value) for value in graph.outputs])


def _narrower(dtypes: set[torch.dtype], dtype: torch.dtype) -> bool:
    return len(dtypes) == 1 and all(each.is_floating_point and each.itemsize < dtype.itemsize for each in dtypes)


def _dtypes_read(graph: Graph) -> dict[Value, set[torch.dtype]]:
    wanted: dict[Value, set[torch.dtype]] = defaultdict(set, {value: {value.dtype} for value in graph.outputs})
    for node in reversed(graph.nodes):
        for position, value in enumerate(node.inputs):
            if node.op is ops.CAST:
                wanted[value].add(node.outputs[0].dtype)
            else:
                wanted[value] |= wanted[node.outputs[0]] if node.op in _MOVES and not position else {value.dtype}
    return wanted
