"""A loss scale outside a runner: gradients are multiplied as they enter the function, and divided as they leave."""

from collections.abc import Callable
from typing import Any

import torch

from colofunc.core import compat, tree
from colofunc.core.errors import Error

Tensor = torch.Tensor


class _Border(torch.autograd.Function):
    """A copy, whose gradient is multiplied. That gradient crosses the other way, so second derivatives stay right."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, factor: float) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Border.apply(grad * ctx.factor, 1 / ctx.factor), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _Border.apply(tangents[0], ctx.factor)


def _crossed(tensors: tree.Tree, factor: float) -> tree.Tree:
    def cross(x: Tensor) -> Tensor:
        return _Border.apply(x, factor) if any(level.requires_grad for level in compat.levels(x)) else x

    return tree.map_tensors(cross, tensors)


def _nodes(tensors: tree.Tree) -> list[Any]:
    return [level.grad_fn for x in tree.leaves(tensors) if isinstance(x, Tensor) for level in compat.levels(x)]


def with_scaled_backward(fn: Callable[..., Any], scale: float, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    args, kwargs = _crossed((args, kwargs), 1 / scale)
    seen, start = {None, *_nodes((args, kwargs))}, compat.newest_autograd_step()
    result = fn(*args, **kwargs)
    stack = _nodes(result)
    while stack:
        if (node := stack.pop()) not in seen:
            if not start < compat.autograd_step(node) <= compat.newest_autograd_step():
                raise Error(
                    "precision(): the function uses a tensor that requires a gradient and is not among its arguments, "
                    "so the loss scale would stay in that gradient. Pass it as one (cf.from_module does), or detach it."
                )
            seen.add(node)
            stack += [edge for edge, _ in node.next_functions]
    return _crossed(result, scale)
