"""`torch.cond` in a trace: both branches run, and `where` picks the results.

The branch that is not taken gets a gradient of zeros, which it may still turn into NaN (zero times the slope of
`log` at zero). So every gradient that leaves a branch is masked as well.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.core import compat, tree
from colofunc.core.errors import Error, describe, user_line
from colofunc.graph import trace

Tensor = torch.Tensor


def cond(pred: Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    pred = pred.reshape(()).bool()
    results = _branch(pred, true_fn, operands), _branch(~pred, false_fn, operands)
    first, second = (
        tree.tree_map(lambda x: describe(x.dtype, x.shape) if isinstance(x, Tensor) else x, each) for each in results
    )
    if first != second:
        raise Error(f"{user_line()}: the branches of torch.cond return {first} and {second}. Make them alike.")
    return tree.tree_map(lambda a, b: torch.where(pred, a, b) if isinstance(a, Tensor) else a, *results)


def _branch(taken: Tensor, fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    bare, start = compat.unwrapped(taken), compat.newest_autograd_step()
    if bare.dim():  # under vmap each sample has its own branch, and only the operands have a gradient for each
        operands = tree.map_tensors(lambda x: torch.where(taken, x, x.detach()), operands)
    with trace.current().without_effects():
        result = fn(*operands)
    if not bare.dim():
        _mask_exits(bare, [x for x in tree.leaves(result) if isinstance(x, Tensor)], start)
    return result


def _mask_exits(taken: Tensor, results: list[Tensor], start: int) -> None:
    """Hooks the edges of autograd's graph that leave a branch, whether for an operand or a closed-over tensor."""

    def inside(node: Any) -> bool:
        return node is not None and start < compat.autograd_step(node) <= compat.newest_autograd_step()

    def masked(exits: list[bool], grads: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(
            torch.where(taken, grad, 0) if out and grad is not None else grad for grad, out in zip(grads, exits)
        )

    stack: list[Any] = [level.grad_fn for x in results for level in compat.levels(x)]
    seen = set()
    while stack:
        if inside(node := stack.pop()) and node not in seen:
            seen.add(node)
            stack += (following := [edge for edge, _ in node.next_functions])
            if any(exits := [edge is not None and not inside(edge) for edge in following]):
                node.register_hook(functools.partial(masked, exits))
