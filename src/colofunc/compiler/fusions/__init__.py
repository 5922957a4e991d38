"""Puts fused kernels in the place of the ops that they stand for, once partitioning has shown what moves between them.

What is fused depends on the graph, the type of the device and the switch, so all ranks fuse alike. A kernel that fails
its check on one rank runs its torch form there, in the same program.
"""

import colofunc_kernels
import torch

from colofunc.compiler.fusions import activations, attending, experts, norms, updates  # noqa: F401  (they register)
from colofunc.compiler.fusions.editor import Editor
from colofunc.compiler.fusions.entropy import fuse_entropy, implied_pick
from colofunc.compiler.fusions.fusion import fuse
from colofunc.compiler.fusions.loss import fuse_linear_loss
from colofunc.graph import adamw, ops
from colofunc.graph.ir import Graph


def fuse_kernels(graph: Graph, sizes: dict[str, int], device: torch.device) -> Graph:
    """Takes the graph over. It runs before recomputation, which then counts and copies the fused nodes."""
    editor = Editor(graph, sizes, device)
    for node in graph.nodes:
        if node.op in (ops.PICK, ops.PICK_BACKWARD, ops.LOGIT_GRADIENT) and node in editor:
            pick = node if node.op is ops.PICK else implied_pick(node)
            if not fuse_linear_loss(editor, pick):
                fuse_entropy(editor, pick)
    # Backward nodes come first, since they free the forward pass's intermediate values, and so do the larger patterns.
    for node in reversed(editor.nodes()) if colofunc_kernels.available(device) else ():
        if node in editor:
            fuse(editor, node)
    return editor.finish()


def fuse_steps(graph: Graph, sizes: dict[str, int], device: torch.device, offloads: bool) -> Graph:
    """For a graph whose optimizer steps are whole ops. One that offloads never has all gradients on the device."""
    if not colofunc_kernels.available(device):
        return graph
    editor = Editor(graph, sizes, device)
    for node in graph.nodes:
        if node.op is adamw.STEP:
            updates.unscale_in_step(editor, node)
    if not offloads:
        updates.check_together(editor)
    return editor.finish()
