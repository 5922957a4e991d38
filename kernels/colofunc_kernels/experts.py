"""Moves tokens to the slots of experts, and back.

Leading dims are groups, and an index counts within its group. One that is out of range, such as -1, picks zeros.
The Triton forms use no atomics, so their gradients have the same bits on every run.
"""

from typing import Any

import torch
from torch import Tensor

from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.common import check_floats, check_indices, check_shapes, describe, differentiable, wide


def _places(indices: Tensor, count: int, width: int) -> Tensor:
    """For gather and scatter. Indices that are out of range become `count`, a spare row."""
    return indices.where((indices >= 0) & (indices < count), count).long()[..., None].expand(*indices.shape, width)


def _all_filled(*args: Any, **named: Any) -> bool:
    return all(x.numel() if isinstance(x, Tensor) else x for x in (*args, *named.values()))


def _indices(make: Maker, *shape: int) -> Tensor:
    return make.integers(6, 2, *shape) - 1


@kernel("experts", lambda run, make: run(make(2, 5, 130), _indices(make, 7)), _all_filled)
def dispatch_forward(x: Tensor, sources: Tensor) -> Tensor:
    padded = torch.cat([x, x.new_zeros(*x.shape[:-2], 1, x.shape[-1])], -2)
    return padded.gather(-2, _places(sources, *x.shape[-2:]))


@kernel("experts", lambda run, make: run(make(2, 7, 130), _indices(make, 7), 5), _all_filled)
def dispatch_backward(grad: Tensor, sources: Tensor, tokens: int) -> Tensor:
    """The gradient of `x`, which has `tokens` rows a group."""
    values, width = wide(grad), grad.shape[-1]
    found = values.new_zeros(*grad.shape[:-2], tokens + 1, width).scatter_add_(
        -2, _places(sources, tokens, width), values
    )
    return found[..., :tokens, :].to(grad.dtype).contiguous()


def _chosen(outputs: Tensor, slots: Tensor) -> Tensor:
    return dispatch_forward.torch(wide(outputs), slots.flatten(-2)).unflatten(-2, slots.shape[-2:])


@kernel("experts", lambda run, make: run(make(2, 5, 130), _indices(make, 3, 2), make(2, 3, 2)), _all_filled)
def combine_forward(outputs: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """In the dtype of `outputs`."""
    return (_chosen(outputs, slots) * weights[..., None]).sum(-2).to(outputs.dtype)


@kernel(
    "experts", lambda run, make: run(make(2, 3, 130), make(2, 5, 130), _indices(make, 3, 2), make(2, 3, 2)), _all_filled
)
def combine_backward(grad: Tensor, outputs: Tensor, slots: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `outputs` and `weights`."""
    grad = wide(grad)[..., None, :]
    spread = dispatch_backward.torch((grad * weights[..., None]).flatten(-3, -2), slots.flatten(-2), outputs.shape[-2])
    return spread.to(outputs.dtype), (grad * _chosen(outputs, slots)).sum(-1).to(weights.dtype)


def _check(caller: str, x: Tensor, name: str, indices: Tensor, dims: int) -> None:
    check_floats(caller, "the first argument", x, 2)
    check_indices(caller, name, indices)
    if indices.dim() != x.dim() - 2 + dims or indices.shape[:-dims] != x.shape[:-2]:
        raise ValueError(
            f"{caller}(): {name} must have the groups of {describe(x)}, {list(x.shape[:-2])}, and then {dims} more "
            f"dim{'s' * (dims > 1)}, but it is {describe(indices)}."
        )


def dispatch(x: Tensor, sources: Tensor) -> Tensor:
    """For each slot, the row of `x: [..., tokens, width]` that `sources: [..., slots]` names, or zeros for -1.

    >>> dispatch(torch.tensor([[1.0], [2.0]]), torch.tensor([1, -1, 0, 1])).T
    tensor([[2., 0., 1., 2.]])
    """
    _check("dispatch", x, "sources", sources, 1)
    if not dispatch_forward.chosen(x, sources):
        return dispatch_forward.torch(x, sources)
    tokens = x.shape[-2]
    return differentiable(
        lambda x: (dispatch_forward.triton(x, sources), [sources]),
        lambda grad, sources: [dispatch_backward(grad, sources, tokens)],
        x,
    )


def combine(outputs: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """For each token, the weighted sum of the rows of `outputs: [..., slots, width]` that it names.

    >>> combine(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 1], [1, -1]]), torch.full((2, 2), 0.5)).T
    tensor([[1.5000, 1.0000]])

    `slots` and `weights` are `[..., tokens, k]`. A choice that was dropped has the slot -1.
    """
    _check("combine", outputs, "slots", slots, 2)
    check_floats("combine", "weights", weights)
    check_shapes("combine", slots.shape, weights=weights)
    if not combine_forward.chosen(outputs, slots, weights):
        return combine_forward.torch(outputs, slots, weights)
    return differentiable(
        lambda outputs, weights: (combine_forward.triton(outputs, slots, weights), (outputs, slots, weights)),
        combine_backward,
        outputs,
        weights,
    )
