"""Clipping. It has no code for layouts: the partitioner counts each element once, whether split, tied or replicated."""

import functools

import torch

from colofunc.core import tree
from colofunc.core.tree import Tree
from colofunc.graph import ops, trace
from colofunc.optim.base import GradientTransformation, check_range


def _square_sum(x: torch.Tensor) -> torch.Tensor:
    dtype, tracer = torch.promote_types(x.dtype, torch.float32), trace.active()
    if tracer and tracer.role == "update" and x.is_floating_point():
        return tracer.apply(ops.SQUARE_SUM, x, out=torch.empty((), dtype=dtype))
    return torch.linalg.vector_norm(x.to(dtype)).square()


def global_norm(tensors: Tree) -> torch.Tensor:
    """The 2-norm of all the leaves as one vector.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    sums = [_square_sum(leaf) for leaf in tree.leaves(tensors) if isinstance(leaf, torch.Tensor)]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in sums), torch.float32)
    return torch.stack([x.to(dtype) for x in sums]).sum().sqrt() if sums else torch.zeros(())


def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Multiplies the updates by `min(1, max_norm / (norm + 1e-6))`, as `torch.nn.utils.clip_grad_norm_` does."""
    check_range("clip_by_global_norm()", max_norm=max_norm)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        scale = (max_norm / (global_norm(updates) + 1e-6)).clamp(max=1)
        return tree.tree_map(lambda x: (x * scale).to(x.dtype), updates), state

    return GradientTransformation(lambda params: (), update)
