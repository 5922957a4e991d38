"""Block-sparse attention."""

import torch
import torch.nn.functional as F
from colofunc_kernels.sparse import prepared
from torch import Tensor

from colofunc.api.placed import Placed
from colofunc.core.errors import Error
from colofunc.graph.sparse_attention import attend
from colofunc.nn.patterns import Pattern


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention on `[batch, heads, length, dim]` under the mask `pattern.mask(...)`, with no work on its empty blocks.

    >>> from colofunc.nn import patterns
    >>> q = k = torch.zeros(1, 1, 4, 8)
    >>> sparse_attention(q, k, torch.arange(4.0).view(1, 1, 4, 1), patterns.SlidingWindow(2), causal=True).flatten()
    tensor([0.0000, 0.5000, 1.5000, 2.5000])

    `k` and `v` may have one head for a group of `q`'s. `mask: [batch, length]` is zero at padding, to which nothing
    attends. `dropout` drops attention weights, at the cost of dense attention.
    """
    try:
        q, k, v, bias, causal, scale = args = prepared(q, k, v, pattern, causal, scale, mask)
    except ValueError as error:
        raise Error(str(error)) from None
    if not 0 <= dropout <= 1:
        raise Error(f"sparse_attention(): dropout must be between 0 and 1, not {dropout!r}.")
    if not dropout and not any(isinstance(x, Placed) for x in args):
        return attend(pattern, *args)
    seen = pattern.mask(q.shape[2], heads=q.shape[1], causal=causal, device=q.device)
    seen = seen if bias is None else torch.where(seen, bias, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, seen, dropout, scale=scale, enable_gqa=True)
