"""Norms, counts and clipping. The partitioner counts each element once, whether split, tied or replicated."""

import functools
import math
from collections.abc import Sequence

import torch
from colofunc_kernels.common import wide_dtype

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.graph import ops, trace
from colofunc.optim.base import GradientTransformation, check_range, stateless

Tensor = torch.Tensor


def square_sum(x: Tensor) -> Tensor:
    """In fp32 at least."""
    dtype, tracer = wide_dtype(x), trace.active()
    if tracer and tracer.role == "update" and x.is_floating_point():
        return tracer.apply(ops.SQUARE_SUM, x, out=torch.empty((), dtype=dtype))
    return torch.linalg.vector_norm(x.to(dtype)).square()


def _known_zero(x: Tensor) -> bool:
    """As the gradient of a frozen leaf is, which then need not be written out."""
    tracer = trace.active()
    return tracer is not None and ops.is_zeros(tracer.value(x))


def _tensors(leaves: Tree) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(leaves) if isinstance(leaf, Tensor) and leaf.numel()]


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in scalars), torch.float32)
    return torch.stack([x.to(dtype) for x in scalars]) if scalars else torch.zeros(1)


def _check_norm(caller: str, norm_type: float) -> None:
    if norm_type not in (2, math.inf):
        raise Error(f"{caller}: norm_type must be 2 or math.inf, not {norm_type!r}.")


def global_norm(tensors: Tree, *, norm_type: float = 2) -> Tensor:
    """The norm of all the leaves as one vector: the 2-norm, or with `math.inf` the largest magnitude.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    _check_norm("global_norm()", norm_type)
    leaves = [leaf for leaf in _tensors(tensors) if not _known_zero(leaf)]
    if norm_type == 2:
        return _stacked([square_sum(leaf) for leaf in leaves]).sum().sqrt()
    return _stacked([leaf.abs().amax() for leaf in leaves]).amax()


def count_zeros(tensors: Tree) -> Tensor:
    """How many elements of all the leaves are zero. In fp16, a rise in the gradient's count shows underflow.

    >>> count_zeros({"a": torch.tensor([0.0, 1.0]), "b": torch.zeros(2)})
    tensor(3)
    """
    known = sum(leaf.numel() for leaf in _tensors(tensors) if _known_zero(leaf))
    counts = [(leaf == 0).sum() for leaf in _tensors(tensors) if not _known_zero(leaf)]
    return torch.stack(counts).sum() + known if counts else torch.tensor(known)


def clip_by_global_norm(max_norm: float, *, norm_type: float = 2) -> GradientTransformation:
    """Multiplies the updates by `min(1, max_norm / (norm + 1e-6))`, as `torch.nn.utils.clip_grad_norm_` does."""
    check_range("clip_by_global_norm()", max_norm=max_norm)
    _check_norm("clip_by_global_norm()", norm_type)

    def clipped(updates: Tree, params: Tree) -> Tree:
        scale = (max_norm / (global_norm(updates, norm_type=norm_type) + 1e-6)).clamp(max=1)
        return tree.tree_map(lambda x: (x * scale).to(x.dtype), updates)

    return stateless(clipped)


def clip(max_delta: float) -> GradientTransformation:
    """Clamps each element to `[-max_delta, max_delta]`, as `torch.nn.utils.clip_grad_value_` does."""
    check_range("clip()", max_delta=max_delta)
    return stateless(lambda updates, params: tree.tree_map(lambda x: x.clamp(-max_delta, max_delta), updates))
