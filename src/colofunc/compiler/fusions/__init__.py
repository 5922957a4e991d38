"""Puts fused kernels in the place of the ops that they stand for, once partitioning has shown what moves between them.

What is fused depends on the graph, the type of the device and the switch, so all ranks fuse alike. A kernel that fails
its check on one rank runs its torch form there, in the same program.
"""

import torch

from colofunc.compiler.fusions.editor import Editor
from colofunc.compiler.fusions.loss import fuse_linear_loss
from colofunc.graph import ops
from colofunc.graph.ir import Graph


def fuse_kernels(graph: Graph, sizes: dict[str, int], device: torch.device) -> Graph:
    """Takes the graph over: its nodes and values are changed."""
    editor = Editor(graph, sizes, device)
    for node in graph.nodes:
        if node.op in (ops.PICK, ops.PICK_BACKWARD, ops.LOGIT_GRADIENT) and node in editor:
            fuse_linear_loss(editor, node)
    return editor.finish()
