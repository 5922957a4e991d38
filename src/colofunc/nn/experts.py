"""A mixture of experts. Tokens move by index, into a fixed number of slots for each expert."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc.api.marks import constrain
from colofunc.core.errors import Error, check_count, describe
from colofunc.core.spec import P
from colofunc.nn.initializers import normal
from colofunc.nn.layers import Params, init_linear, linear


def init_moe(
    width: int, hidden: int, experts: int, *, gated: bool = False, std: float = 0.02, out_std: float | None = None
) -> Params:
    """A linear `router`, and in `experts` the weights `up`, `down` and, if `gated`, `gate`, stacked along dim 0."""
    check_count("init_moe()", "experts", experts)
    stacked = {name: normal(experts, hidden, width, std=std) for name in (("gate", "up") if gated else ("up",))}
    stacked["down"] = normal(experts, width, hidden, std=std if out_std is None else out_std)
    return {"router": init_linear(width, experts, std=std), "experts": stacked}


def moe(
    params: Params,
    x: Tensor,
    *,
    top_k: int = 2,
    capacity_factor: float | None = 1.25,
    activation: Callable[[Tensor], Tensor] = F.gelu,
    expert_axis: str | None = None,
    batch_axes: tuple[str, ...] = (),
) -> tuple[Tensor, dict[str, Tensor]]:
    """For each token of `x: [groups, tokens, width]`, the weighted sum of the MLPs of its `top_k` likeliest experts.

    >>> y, routing = moe(init_moe(4, 16, experts=8), torch.randn(3, 10, 4))
    >>> y.shape, sorted(routing)
    (torch.Size([3, 10, 4]), ['balance_loss', 'dropped', 'z_loss'])

    The weights are the router's probabilities, scaled to sum to 1 if `top_k > 1`. In each group an expert serves its
    first `ceil(top_k * capacity_factor * tokens / experts)` tokens, or all of them if the factor is None, and adds
    nothing to the rest. The scalars, each a mean over groups, are `experts * sum(mean probability * share of choices)`,
    the share of choices that were dropped, and the mean square of the router's log-sum-exp.

    With `expert_axis`, tokens travel by all-to-all to experts that are split over that axis. `batch_axes` then names
    the axes that split the groups, outermost first; by default, `expert_axis` alone does.
    """
    experts = len(params["router"]["weight"])
    _check(x, experts, top_k, capacity_factor)
    groups, tokens, _ = x.shape
    capacity = tokens if capacity_factor is None else min(tokens, math.ceil(top_k * capacity_factor * tokens / experts))

    logits = linear(params["router"], x).to(torch.promote_types(x.dtype, torch.float32))
    probabilities = logits.softmax(-1)
    weights, chosen = probabilities.topk(top_k)
    if top_k > 1:  # a single weight would become 1, and the router would get no gradient
        weights = weights / weights.sum(-1, keepdim=True)

    # Queues fill in the order of the tokens, so no token depends on a later one.
    chosen = chosen.flatten(1)
    queues = (chosen[..., None] == torch.arange(experts, device=x.device)).cumsum(1)
    places = queues.gather(2, chosen[..., None])[..., 0] - 1
    kept, slots = places < capacity, chosen * capacity + places % capacity
    # An empty slot takes some token, and nothing reads its result. A dropped choice reads a full slot, with weight 0.
    # Both are spread out, since a GPU adds the gradients of one row's readers one after another.
    spare = torch.arange(experts * capacity, device=x.device) % tokens
    askers = torch.arange(tokens * top_k, device=x.device) // top_k
    sources = spare + slots.new_zeros(groups, len(spare)).scatter_add(1, slots, (askers - slots % tokens) * kept)

    inputs = _rows(x, sources).unflatten(1, (experts, capacity))
    if expert_axis is None:
        outputs = _mlps(params["experts"], inputs, activation)
    else:
        by_group = P(batch_axes or expert_axis)
        by_expert = P(tuple(axis for axis in batch_axes if axis != expert_axis), expert_axis)
        outputs = _mlps(params["experts"], constrain(constrain(inputs, by_group), by_expert), activation)
        outputs = constrain(constrain(outputs, by_expert), by_group)
    weights = (weights.flatten(1) * kept).to(outputs.dtype)
    y = (_rows(outputs.flatten(1, 2), slots) * weights[..., None]).unflatten(1, (tokens, top_k)).sum(2)

    shares = queues[:, -1].to(logits.dtype) / (tokens * top_k)
    return y, {
        "balance_loss": experts * (probabilities.mean(1) * shares).sum(-1).mean(),
        "dropped": (~kept).to(logits.dtype).mean(),
        "z_loss": logits.logsumexp(-1).square().mean(),
    }


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    """`x[group, indices[group]]` for each group."""
    return x.gather(1, indices[..., None].expand(-1, -1, x.shape[-1]))


def _mlps(experts: Params, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Each expert's MLP on its slots of `x: [groups, experts, capacity, width]`, as batched matmuls."""
    rows = x.transpose(0, 1).flatten(1, 2)
    hidden = rows @ experts["up"].mT
    hidden = activation(rows @ experts["gate"].mT) * hidden if "gate" in experts else activation(hidden)
    return (hidden @ experts["down"].mT).unflatten(1, (len(x), -1)).transpose(0, 1)


def _check(x: Tensor, experts: int, top_k: int, capacity_factor: float | None) -> None:
    check_count("moe()", "top_k", top_k)
    if top_k > experts:
        raise Error(f"moe(): top_k is {top_k}, but there are only {experts} experts.")
    if capacity_factor is not None and not 0 < capacity_factor < math.inf:
        raise Error(f"moe(): capacity_factor must be positive, or None to drop no token, not {capacity_factor!r}.")
    if x.dim() != 3 or not x.numel():
        raise Error(
            f"moe(): x must be [groups, tokens, width] and not empty, but it is {describe(x.dtype, x.shape)}. "
            "Tokens compete for experts inside a group, such as a row of the batch."
        )
