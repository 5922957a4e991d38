"""A rough time for each node, in the floating-point operations that a matmul would do in that time."""

import math

from colofunc.graph.ir import Node, Primitive, name_of

PER_BYTE_TOUCHED = 4
PER_BYTE_SENT = 20


def flops(node: Node) -> int:
    """Of the ops that do far more arithmetic than they touch memory; 0 for the others."""
    name, out = name_of(node.op), node.outputs[0]
    if isinstance(node.op, Primitive) and node.op.flops:
        return node.op.flops(node)
    if name in ("mm", "bmm", "colofunc::routed_mm", "colofunc::scaled_mm"):
        return 2 * out.numel * node.inputs[0].shape[-1]
    if name == "colofunc::routed_outer":
        return 2 * node.inputs[0].numel * out.shape[-1]
    if name == "convolution_backward":
        positions = node.arg("input" if node.arg("transposed") else "grad_output")
        return 2 * positions.numel * math.prod(node.arg("weight").shape[1:]) * sum(node.arg("output_mask")[:2])
    if name == "colofunc::attention_backward":
        return 10 * node.inputs[0].numel * node.args[4].shape[2]
    if name == "convolution":
        positions = node.inputs[0] if node.arg("transposed") else out
        return 2 * positions.numel * math.prod(node.inputs[1].shape[1:])
    if name == "colofunc::attention":
        return 4 * out.numel * node.inputs[1].shape[2]
    if name in ("colofunc::sparse_attention", "colofunc::sparse_attention_backward"):
        q, causal = node.args[-6], node.args[-2]
        seen = q.shape[2] * node.kwargs["pattern"].density(q.shape[2], causal=causal)
        return round((10 if name.endswith("backward") else 4) * q.numel * seen)
    return 0


def cost(node: Node) -> int:
    if isinstance(node.op, Primitive) and node.op.view:
        return 0
    read = node.outputs if name_of(node.op) in ("index", "colofunc::take", "colofunc::pick") else node.inputs
    return flops(node) or PER_BYTE_TOUCHED * sum(value.bytes for value in (*read, *node.outputs))
