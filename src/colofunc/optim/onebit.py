"""1-bit Adam (Tang et al., 2021), in plain torch on the stack of all ranks' gradients.

Each `_dealt` that moves signs is one collective, and the runtime sends bools as bits.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from colofunc_kernels.common import wide

from colofunc.api.terms import PerRank
from colofunc.core import tree
from colofunc.core.errors import Error, check_count
from colofunc.core.tree import Tree
from colofunc.graph import ops, trace
from colofunc.graph.adamw import corrections
from colofunc.graph.ir import Value, name_of
from colofunc.optim.base import (
    GradientTransformation,
    PerLeaf,
    check_params,
    check_range,
    map_several,
    mask_of,
    new_count,
)
from colofunc.optim.optimizers import adamw
from colofunc.optim.parts import AdamState, check_adam
from colofunc.optim.rates import Rate, check_rates, rate_at

Tensor = torch.Tensor

_CALLER = "onebit_adam()"


class OneBitState(NamedTuple):
    adam: AdamState  # its count and `nu` stop with the warm-up
    workers: PerRank  # its state is what each rank's signs have left out so far
    server_errors: Tree  # and this is what the signs of their mean have


def _dealt(x: Tensor, axis: str, dims: Iterable[int] = ()) -> Tensor:
    """`x`, which in a step is split over `axis` on one of `dims`, or with none is whole on all its ranks."""
    tracer = trace.active()
    return tracer.apply(ops.DEAL, x, axis, tuple(dims), out=torch.empty_like(x)) if tracer else x


def _compressed(x: Tensor, lead: int) -> tuple[Tensor, Tensor, Tensor]:
    """The signs, the root mean square of each entry of the `lead` first dims, and what those two leave out."""
    squares = wide(x).square()
    total = squares.sum_to_size((*x.shape[:lead], *[1] * (x.dim() - lead)))
    signs, size = x >= 0, (total / max(math.prod(x.shape[lead:]), 1)).sqrt().to(x.dtype)
    return signs, size, x - torch.where(signs, size, -size)


def _mean_in_one_bit(own: Tensor, server_error: Tensor, axis: str) -> tuple[Tensor, Tensor, Tensor]:
    """Nearly `own.mean(0)`, and the two errors. Each rank serves a piece: an all-to-all, then an all-gather."""
    signs, sizes, worker_error = _compressed(own, 1)
    signs, sizes = _dealt(signs, axis, range(1, own.dim())), _dealt(sizes, axis)
    signs, size, server_error = _compressed(torch.where(signs, sizes, -sizes).mean(0) + server_error, 0)
    return torch.where(_dealt(signs, axis), size, -size), worker_error, server_error


def _is_multiple_of_gradient(value: Value) -> bool:
    while (node := value.node) and name_of(node.op) in ("mul", "div", "colofunc::cast", "colofunc::expand"):
        value, *factors = sorted(node.inputs, key=lambda x: -len(x.shape))
        if any(factor.shape for factor in factors):
            return False
    return node is None or node.op in (ops.PLACE, ops.TERMS, ops.FULL_LIKE)


def _check_only_scaled(grads: Tree) -> None:
    """Whatever else came first would be applied to each term, once the warm-up is long past."""
    tracer = trace.current()
    if tracer.role != "update":
        raise Error(f"{_CALLER} cannot run inside a traced function. Give it to cf.train_step.")
    if not all(_is_multiple_of_gradient(tracer.value(grad)) for grad in tree.leaves(grads) if grad.dim()):
        raise Error(
            f"{_CALLER} reads each rank's own gradient, so only scaling and clip_by_global_norm may come before it in "
            "a chain. Move the other parts behind it, and for weight decay use its own weight_decay=."
        )


def onebit_adam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    warmup_steps: int,
    axis: str = "dp",
    weight_decay: Rate = 0.0,
    mask: PerLeaf = None,
    max_step: float | None = 3.0,
) -> GradientTransformation:
    """`adamw` for `warmup_steps` updates. Then the second moment is frozen, and ranks exchange one bit for each weight.

    >>> optimizer = onebit_adam(1e-3, warmup_steps=100, axis="dp")

    Each rank along `axis` adds its own gradient to the momentum, and sends the signs and their root mean square.
    What that leaves out is added to the next step's. A weight then moves by at most `max_step` times the rate, since
    one that the warm-up hardly saw has a second moment near zero. None leaves it unbounded, as the paper does.
    """
    check_rates(_CALLER, learning_rate=learning_rate, weight_decay=weight_decay)
    check_adam(_CALLER, b1, b2, eps)
    check_count(_CALLER, "warmup_steps", warmup_steps)
    check_range(_CALLER, max_step=0 if max_step is None else max_step)
    if not isinstance(axis, str):
        raise Error(f"{_CALLER}: axis must be one axis's name, not {axis!r}.")
    warm = adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)

    def init(params: Tree) -> OneBitState:
        ranks = tracer.sizes.get(axis, 1) if (tracer := trace.active()) else 1
        workers = tree.tree_map(lambda x: _dealt(torch.zeros_like(x).expand(ranks, *x.shape), axis, [0]), params)
        servers = tree.tree_map(lambda x: _dealt(torch.zeros_like(x), axis, range(x.dim())), params)
        return OneBitState(warm.init(params), PerRank(axis, warmup_steps, new_count(params), workers), servers)

    def update(grads: Tree, state: OneBitState, params: Tree = None) -> tuple[Tree, OneBitState]:
        adam, workers, _ = state
        if trace.active():
            _check_only_scaled(grads)
        elif workers.count >= workers.start:
            grads = tree.tree_map(lambda grad, error: (grad / len(error)).expand_as(error), grads, workers.state)
        if any(grad.dim() > mu.dim() for grad, mu in zip(tree.leaves(grads), tree.leaves(adam.mu))):
            return compressed_update(grads, state, params)
        updates, adam = warm.update(grads, adam, params)
        return updates, state._replace(adam=adam, workers=workers._replace(count=workers.count + 1))

    def compressed_update(terms: Tree, state: OneBitState, params: Tree) -> tuple[Tree, OneBitState]:
        adam, workers, server_errors = state
        if weight_decay:
            check_params(_CALLER, terms, params)
        params, count = adam.mu if params is None else params, workers.count + 1
        rate, decay = rate_at(learning_rate, workers.count), rate_at(weight_decay, workers.count)
        reached = corrections(count, b1, b2)[0], corrections(adam.count, b1, b2)[1]

        def leaf(
            param: Tensor, terms: Tensor, mu: Tensor, nu: Tensor, worker: Tensor, server: Tensor, decays: bool
        ) -> tuple[Tensor, ...]:
            own = torch.add(worker + b1 * mu, terms, alpha=(1 - b1) * len(terms))
            mu, worker, server = _mean_in_one_bit(own, server, workers.axis)
            step = (mu / reached[0]) / ((nu / reached[1]).sqrt() + eps)
            step = step if max_step is None else step.clamp(-max_step, max_step)
            step = step + decay * param if decays and weight_decay else step
            return (-rate * step).to(param.dtype), mu, worker, server

        decays = mask_of(_CALLER, mask, params)
        updates, mu, errors, server_errors = map_several(
            4, leaf, params, terms, adam.mu, adam.nu, workers.state, server_errors, decays
        )
        return updates, OneBitState(adam._replace(mu=mu), workers._replace(count=count, state=errors), server_errors)

    return GradientTransformation(init, update)
