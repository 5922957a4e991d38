"""Block-sparse attention. Its torch form gathers the blocks that are seen, so it too skips the others."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from colofunc_kernels import attending, gathering
from colofunc_kernels.choice import Maker, kernel
from colofunc_kernels.patterns import Fixed, Pattern, table

_EXAMPLE = Fixed(window_blocks=2, layouts=2)


def _example(run: Callable[..., Any], make: Maker) -> Any:
    return run(make(1, 2, 40, 24), make(1, 1, 40, 24), make(1, 1, 40, 24), None, True, 0.2, pattern=_EXAMPLE)


def _backward_example(run: Callable[..., Any], make: Maker) -> Any:
    def backward(*args: Any, **options: Any) -> Any:
        return run(make(1, 2, 40, 24), *sparse_attention_forward.torch(*args, **options), *args, **options)

    return _example(backward, make)


def _takes(*args: Any, pattern: Pattern, **_: Any) -> bool:
    return attending.fits_tiles(*args[-6:-3]) and (pattern.is_band or pattern.block % 16 == 0)


@kernel("flash", _example, _takes)
def sparse_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    /,
    *,
    pattern: Pattern,
    heads: tuple[int, ...] | None = None,
) -> tuple[Tensor, Tensor]:
    """As `attention_forward`, with a `mask` of `[batch, 1, 1, length]`. `heads` numbers these heads among all."""
    out, lse = attending.outputs_for(q, v)
    for own, _, portion in gathering.portions(q, k, v, mask, causal, pattern, heads):
        out[own], lse[own] = portion.forward(scale)
    return out, lse


@kernel("flash", _backward_example, _takes)
def sparse_attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    /,
    *,
    pattern: Pattern,
    heads: tuple[int, ...] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`."""
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for own, keys, portion in gathering.portions(q, k, v, mask, causal, pattern, heads):
        dq[own], dk[keys], dv[keys] = portion.backward(grad[own], out[own], lse[own], scale)
    return dq, dk, dv


def prepared(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, causal: bool, scale: Any, mask: Any) -> tuple[Any, ...]:
    """`sparse_attention`'s arguments, checked, as the positional ones of `sparse_attention_forward`."""
    q, k, v = attending.checked("sparse_attention()", q, k, v)
    if not isinstance(pattern, Pattern) or type(pattern) is Pattern:
        raise ValueError(f"sparse_attention(): expected a pattern, such as patterns.BigBird(), not {pattern!r}.")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"sparse_attention(): q and k must have one length, not {q.shape[2]} and {k.shape[2]}.")
    if mask is not None and (mask.shape != (len(q), q.shape[2]) or mask.device != q.device):
        raise ValueError(
            f"sparse_attention(): the mask must be [batch, length], here {[len(q), q.shape[2]]} on {q.device}, and "
            f"zero at padding. It is {list(mask.shape)} on {mask.device}."
        )
    table(pattern, q.shape[2], bool(causal))  # a length that the pattern refuses fails here, and not in a kernel
    mask = None if mask is None else attending.as_bias(mask.bool(), q.dtype)[:, None, None]
    return q, k, v, mask, bool(causal), max(1, q.shape[3]) ** -0.5 if scale is None else float(scale)


def attend(forward: Callable[..., Any], backward: Callable[..., Any], pattern: Pattern, *args: Any) -> Tensor:
    """The output of a pair of functions like `sparse_attention_forward` and its backward, with autograd."""
    *tensors, causal, scale = args

    def definition(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
        seen = pattern.mask(q.shape[2], heads=q.shape[1], causal=causal, device=q.device)
        return attending.written_out(q, k, v, torch.where(seen, 0 if mask is None else mask, -math.inf), scale)

    return attending.Attention(
        lambda *tensors: forward(*tensors, causal, scale, pattern=pattern),
        lambda grad, _, *saved: backward(grad, *saved, causal, scale, pattern=pattern),
        definition,
    )(*tensors)[0]


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`attention(q, k, v, mask=pattern.mask(length, heads=heads, causal=causal))`, with no work on empty blocks.

    >>> from colofunc_kernels.patterns import SlidingWindow
    >>> q = k = torch.zeros(1, 1, 4, 8)
    >>> sparse_attention(q, k, torch.arange(4.0).view(1, 1, 4, 1), SlidingWindow(2), causal=True).flatten()
    tensor([0.0000, 0.5000, 1.5000, 2.5000])

    `mask: [batch, length]` is zero at padding, to which nothing attends.
    """
    args = prepared(q, k, v, pattern, causal, scale, mask)
    return attend(sparse_attention_forward, sparse_attention_backward, pattern, *args)
