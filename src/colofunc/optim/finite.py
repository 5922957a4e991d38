"""Skipping a step. The choice is made on the device, so the host never waits for it."""

from typing import Any, NamedTuple

import torch

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.graph import adamw, trace
from colofunc.graph.ir import Node, Primitive
from colofunc.optim.base import GradientTransformation, check_optimizers, check_range, new_count
from colofunc.partition.rule import Rule, dims_of, rule_of

Tensor = torch.Tensor


def _taint(x: Tensor) -> Tensor:
    """0 if all of `x` is finite, else NaN. It reads `x` once, cannot overflow, and is the sum of its pieces' taints."""
    return torch.stack(torch.aminmax(x)).mul(0).sum(dtype=torch.float32)


_TAINT = Primitive("taint", _taint)


@rule_of("colofunc::taint")
def _taint_rule(node: Node) -> Rule:
    return Rule([dims_of(node.inputs[0])], [()])


def all_finite(tensors: Tree) -> Tensor:
    """Whether no leaf has an infinity or a NaN, as a 0-d bool that is the same on all ranks.

    >>> all_finite([torch.ones(2), torch.tensor([1.0, torch.inf])])
    tensor(False)
    """
    leaves = [x for x in tree.leaves(tensors) if isinstance(x, Tensor) and x.numel()]
    leaves = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves]
    tracer = trace.active()
    taints = [
        tracer.apply(_TAINT, x, out=torch.empty((), dtype=torch.float32)) if tracer else _taint(x)
        for x in leaves
        if x.is_floating_point()
    ]
    return torch.stack(taints).sum() == 0 if taints else torch.ones((), dtype=torch.bool)


def update_if(
    condition: Tensor, optimizer: GradientTransformation, updates: Tree, state: Tree, params: Tree = None
) -> tuple[Tree, Tree]:
    """`optimizer.update(updates, state, params)` if the 0-d bool is true, else updates of zero and the same state.

    An AdamW at any depth of `optimizer` takes the condition into its own kernel, and so stays fused and in place.
    """
    tracer, fallen = trace.active(), {}
    before = tracer and (tracer.value(condition), len(tracer.graph.nodes))
    updates, new = optimizer.update(updates, state, params)
    if tracer and before:
        fallen = adamw.make_conditional(tracer.graph.nodes[before[1] :], before[0])

    def chosen(x: Any, old: Any = None) -> Any:
        if x is old or (not isinstance(x, Tensor) and x == old):
            return x
        if not isinstance(x, Tensor):
            raise Error(
                f"A step cannot be skipped while the optimizer's state has a Python value that changes ({old!r} to "
                f"{x!r}). Keep it in a tensor."
            )
        if tracer and fallen.get(tracer.value(x), ...) is (tracer.value(old) if isinstance(old, Tensor) else old):
            return x
        return torch.where(condition, x, 0 if old is None else old)

    return tree.tree_map(chosen, updates), tree.tree_map(chosen, new, state)


class ApplyIfFiniteState(NamedTuple):
    notfinite_count: Tensor  # of steps in a row
    last_finite: Tensor
    total_notfinite: Tensor
    inner_state: Tree


def apply_if_finite(inner: GradientTransformation, max_consecutive_errors: int | None = None) -> GradientTransformation:
    """`inner`, but a step whose gradient has an infinity or a NaN on any rank changes neither params nor its state.

    >>> from colofunc.optim import sgd
    >>> optimizer, params = apply_if_finite(sgd(0.1)), torch.ones(2)
    >>> updates, state = optimizer.update(torch.tensor([1.0, torch.nan]), optimizer.init(params), params)
    >>> updates, state.total_notfinite
    (tensor([0., 0.]), tensor(1))

    After `max_consecutive_errors` such steps in a row it gives up and applies them, so that the failure shows.
    """
    check_optimizers("apply_if_finite()", inner)
    if max_consecutive_errors is not None:
        check_range("apply_if_finite()", max_consecutive_errors=max_consecutive_errors)

    def init(params: Tree) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(new_count(params), new_count(params) == 0, new_count(params), inner.init(params))

    def update(updates: Tree, state: ApplyIfFiniteState, params: Tree = None) -> tuple[Tree, ApplyIfFiniteState]:
        finite = all_finite(updates)
        in_a_row = torch.where(finite, 0, state.notfinite_count + 1)
        applied = finite if max_consecutive_errors is None else finite | (in_a_row > max_consecutive_errors)
        updates, inner_state = update_if(applied, inner, updates, state.inner_state, params)
        return updates, ApplyIfFiniteState(in_a_row, finite, state.total_notfinite + ~finite, inner_state)

    return GradientTransformation(init, update)
