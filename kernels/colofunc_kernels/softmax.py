"""The softmax of attention scores, with their scale and mask."""

import torch
from torch import Tensor

from colofunc_kernels.choice import kernel
from colofunc_kernels.common import check_broadcasts, check_floats, describe, differentiable, filled, needs_grad, wide


@kernel("softmax", lambda run, make: run(make(2, 5, 130), make(2, 1, 130) > 0, 0.5, True), filled)
def masked_softmax_forward(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool = False, *, safe: bool = True
) -> Tensor:
    """In the dtype of `x`. A row that is wholly masked gives zeros if `safe`, and else NaN, as torch's softmax does."""
    scores = wide(x) * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1), -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True) & safe
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(x.dtype)


@kernel("softmax", lambda run, make: run(make(5, 130), make(5, 130), 0.5), filled)
def masked_softmax_backward(grad: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    """The gradient of `x`, from the forward's result."""
    grad = wide(grad)
    return (y * (grad - (grad * y).sum(-1, keepdim=True)) * scale).to(y.dtype)


def masked_softmax(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """`softmax(x * scale + mask)` over the last dim, where a row that is wholly masked gives zeros.

    >>> masked_softmax(torch.zeros(2, 2), torch.tensor([[True], [False]]))
    tensor([[0.5000, 0.5000],
            [0.0000, 0.0000]])

    As in `F.scaled_dot_product_attention`, `mask` broadcasts, and is either added or True where a score counts; and
    with `causal`, row `i` sees the columns up to `i`.
    """
    check_floats("masked_softmax", "x", x, 2 if causal else 1)
    if mask is not None and not (isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())):
        raise ValueError(f"masked_softmax(): mask must be a tensor of bools or floats, not {describe(mask)}.")
    check_broadcasts("masked_softmax", x.shape, mask=mask)
    if isinstance(scale, Tensor) or needs_grad(mask) or not masked_softmax_forward.chosen(x, mask):
        return masked_softmax_forward.torch(x, mask, scale, causal)
    return differentiable(
        lambda x: (y := masked_softmax_forward.triton(x, mask, scale, causal), [y]),
        lambda grad, y: [masked_softmax_backward(grad, y, scale)],
        x,
    )
