"""`constrain`: a mark inside a function, which says how a value lies."""

from typing import Any

import torch

from colofunc.core import tree
from colofunc.core.errors import Error, user_line
from colofunc.core.spec import P, assign
from colofunc.core.tree import Tree
from colofunc.graph import ops, trace

Tensor = torch.Tensor


class _Constrain(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, spec: P) -> Tensor:
        return trace.current().apply(ops.CONSTRAIN, x, spec, out=torch.empty_like(x))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.spec = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Constrain.apply(grad, ctx.spec), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _Constrain.apply(tangents[0], ctx.spec)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, spec: P) -> tuple[Tensor, int]:
        return _Constrain.apply(x.movedim(in_dims[0], -1), spec), x.dim() - 1


def constrain(x: Tree, spec: P) -> Tree:
    """Returns `x`. In a runner, `x` and its gradient lie as `spec` says, and are replicated on the mesh's other axes.

    >>> constrain(torch.ones(2, 8), P("dp", "tp")).shape
    torch.Size([2, 8])

    Microbatches and pipeline stages are left as they are. For a tree, `spec` applies to each tensor.
    """
    if not isinstance(spec, P):
        raise Error(f"constrain(): the second argument is a P, such as P('dp', 'tp'), not {spec!r}.")
    if (tracer := trace.active()) is None:
        return x

    def mark(leaf: Tensor) -> Tensor:
        assign(f"constrain() at {user_line()}", spec, ["x"], [leaf], tracer.sizes)
        return _Constrain.apply(leaf, spec) if tracer.sizes and leaf.dim() else leaf

    return tree.map_tensors(mark, x)
