"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal as a whole matrix."""

import math
from collections.abc import Callable, Sequence

import torch

from colofunc.core import compat, tree
from colofunc.core.errors import Error, check_count, describe, listing
from colofunc.core.tree import Tree
from colofunc.graph.ir import Node
from colofunc.optim.base import GradientTransformation, PerLeaf, chain, check_range, map_several, new_count, zeros_like
from colofunc.optim.parts import TraceState, add_decayed_weights, scale_by_learning_rate
from colofunc.optim.rates import Rate, check_rates
from colofunc.partition.rule import Rule, rule_of

Tensor = torch.Tensor
Coefficients = tuple[float, float, float]

_QUINTIC = (3.4445, -4.7750, 2.0315)
_GAINS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _newton_schulz(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Drives the singular values towards 1, and keeps the singular vectors."""
    (a, b, c), tall = coefficients, matrix.shape[0] > matrix.shape[1]
    x = matrix.contiguous().T if tall else matrix.contiguous()
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T.contiguous() if tall else x


# One op that needs its matrix whole. That takes one gather where split products would take a sum in each iteration,
# and it rounds alike on every layout, which matters in bf16.
_as_one_op = torch.library.custom_op("colofunc::orthogonalize", _newton_schulz, mutates_args=())
_as_one_op.register_fake(lambda matrix, *_: matrix.new_empty(matrix.shape))


@rule_of("colofunc::orthogonalize")
def _whole(node: Node) -> Rule:
    return Rule([[None, None]], [[None, None]])


def orthogonalize(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    differentiated = matrix.requires_grad or compat.under_torch_func()  # as an inner loop's step is
    return (_newton_schulz if differentiated else _as_one_op)(matrix, coefficients, steps, eps)


def scale_by_muon(
    ns_coeffs: Coefficients = _QUINTIC,
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-7,
    *,
    nesterov: bool = True,
    adjust_lr_fn: str = "original",
    dtype: torch.dtype = torch.bfloat16,
) -> GradientTransformation:
    """Muon's direction: the momentum after `ns_steps` Newton-Schulz iterations in `dtype`, times its shape's gain."""
    check_count("muon()", "ns_steps", ns_steps)
    check_range("muon()", 1, beta=beta)
    check_range("muon()", eps=eps)
    if not isinstance(ns_coeffs, tuple | list) or [isinstance(x, int | float) for x in ns_coeffs] != [True] * 3:
        raise Error(f"muon(): ns_coeffs must be three numbers, not {ns_coeffs!r}. Pass other options by name.")
    if adjust_lr_fn not in list(_GAINS):
        raise Error(f"muon(): adjust_lr_fn must be one of {list(_GAINS)}, not {adjust_lr_fn!r}.")
    if dtype not in (torch.bfloat16, torch.float32, torch.float64):
        raise Error(f"muon(): dtype must be torch.bfloat16, torch.float32 or torch.float64, not {dtype!r}.")

    def init(params: Tree) -> TraceState:
        leaves, structure = tree.flatten(params)
        named = zip(tree.paths(structure), leaves)
        if odd := [f"{path}  {describe(x.dtype, x.shape)}" for path, x in named if x.dim() != 2 or x.is_complex()]:
            raise Error(
                f"muon() updates real matrices, and these leaves are not:{listing(odd)}"
                "Give them another optimizer, with cf.optim.partition."
            )
        return TraceState(new_count(params), zeros_like(params))

    def leaf(grad: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.lerp(old, grad := grad.to(old.dtype), 1 - beta)
        x = (torch.lerp(grad, new, beta) if nesterov else new).to(dtype)
        x = orthogonalize(x, ns_coeffs, ns_steps, eps)
        return x.to(old.dtype) * _GAINS[adjust_lr_fn](*x.shape), new

    def update(updates: Tree, state: TraceState, params: Tree = None) -> tuple[Tree, TraceState]:
        updates, momentum = map_several(2, leaf, updates, state.trace)
        return updates, TraceState(state.count + 1, momentum)

    return GradientTransformation(init, update)


def muon(
    learning_rate: Rate,
    ns_coeffs: Coefficients = _QUINTIC,
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-7,
    weight_decay: Rate = 0.1,
    weight_decay_mask: PerLeaf = None,
    *,
    nesterov: bool = True,
    adjust_lr_fn: str = "original",
    dtype: torch.dtype = torch.bfloat16,
) -> GradientTransformation:
    """`torch.optim.Muon`, whose `momentum` is `beta` here. It takes only matrices: `partition` gives it those.

    A matrix is `[outputs, inputs]`, as in `nn.Linear`. With `adjust_lr_fn="match_rms_adamw"` the order does not
    matter, and AdamW's rate and decay suit it.
    """
    check_rates("muon()", learning_rate=learning_rate, weight_decay=weight_decay)
    return chain(
        scale_by_muon(ns_coeffs, ns_steps, beta, eps, nesterov=nesterov, adjust_lr_fn=adjust_lr_fn, dtype=dtype),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
