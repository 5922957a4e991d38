"""Multi-head self-attention, and rotary positions."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc.core.errors import Error, check_count, describe
from colofunc.nn.layers import Params, init_linear, linear
from colofunc.nn.patterns import Pattern
from colofunc.nn.sparse import sparse_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def rope_angles(
    positions: Tensor, pairs: int, dtype: torch.dtype, base: float, stretch: Sequence[float] | None
) -> Tensor:
    """`[*positions.shape, pairs]`, in at least float32."""
    wide = torch.promote_types(dtype, torch.float32)
    speeds = base ** (torch.arange(pairs, dtype=wide, device=positions.device) / -pairs)
    if stretch is not None:
        speeds = speeds / torch.tensor(stretch, dtype=wide, device=positions.device)
    return positions[..., None].to(wide) * speeds


def rope(
    x: Tensor, positions: Tensor | None = None, *, base: float = 10000.0, stretch: Sequence[float] | None = None
) -> Tensor:
    """Turns features `i` and `i + d/2` of `x: [..., length, d]` by the angle `position * base ** (-2i/d)`.

    >>> rope(torch.tensor([[1.0, 0.0], [1.0, 0.0]]))
    tensor([[1.0000, 0.0000],
            [0.5403, 0.8415]])

    `positions` counts from 0 unless given, and broadcasts against `x[..., 0]`. `stretch` divides the angle of each
    pair, as models that were extended to longer contexts do.
    """
    if x.shape[-1] % 2:
        raise Error(f"rope(): features turn in pairs, but {describe(x.dtype, x.shape)} has an odd number of them.")
    half = x.shape[-1] // 2
    if positions is None:
        positions = torch.arange(x.shape[-2], device=x.device)
    angles = rope_angles(positions, half, x.dtype, base, stretch)
    cos, sin, first, second = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def init_attention(
    width: int,
    heads: int,
    *,
    kv_heads: int | None = None,
    head_width: int | None = None,
    bias: bool = False,
    std: float = 0.02,
    out_std: float | None = None,
) -> Params:
    """The linears `query`, `key`, `value` and `out`.

    `kv_heads` is `heads` unless queries are grouped, `head_width` is by default `width / heads`, and `out_std`, the
    deviation of `out`, is by default `std`.
    """
    kv_heads = heads if kv_heads is None else kv_heads
    check_count("init_attention()", "heads", heads)
    check_count("init_attention()", "kv_heads", kv_heads)
    if heads % kv_heads:
        raise Error(f"init_attention(): kv_heads ({kv_heads}) must divide heads ({heads}).")
    if head_width is None and width % heads:
        raise Error(f"init_attention(): heads ({heads}) must divide the width ({width}).")
    each = head_width or width // heads
    return {
        "query": init_linear(width, heads * each, bias=bias, std=std),
        "key": init_linear(width, kv_heads * each, bias=bias, std=std),
        "value": init_linear(width, kv_heads * each, bias=bias, std=std),
        "out": init_linear(heads * each, width, bias=bias, std=std if out_std is None else out_std),
    }


def attention(
    params: Params,
    x: Tensor,
    *,
    heads: int,
    causal: bool = False,
    mask: Tensor | None = None,
    rotate: Callable[[Tensor], Tensor] | None = None,
    dropout: float = 0.0,
    pattern: Pattern | None = None,
    attend: Attend | None = None,
) -> Tensor:
    """Self-attention over `x: [batch, length, width]`.

    >>> params = init_attention(16, heads=4, kv_heads=2)
    >>> attention(params, torch.ones(2, 5, 16), heads=4, causal=True, rotate=rope).shape
    torch.Size([2, 5, 16])

    `mask: [batch, length]` is zero at padding, to which nothing attends. `rotate` is applied to queries and keys, as
    `[batch, heads, length, head width]`. `dropout` drops attention weights. A `pattern` makes it `sparse_attention`.
    `attend(q, k, v)`, if given, decides in the place of `causal` what each query sees, as a cache of keys does.
    """
    if x.dim() != 3 or (mask is not None and mask.shape != x.shape[:2]):
        raise Error(
            f"attention(): x must be [batch, length, width] and a mask [batch, length], but x is {list(x.shape)}"
            + ("." if mask is None else f" and the mask {list(mask.shape)}.")
        )
    q, k, v = (linear(params[name], x) for name in ("query", "key", "value"))
    if q.shape[-1] % heads:
        raise Error(f"attention(): heads ({heads}) must divide the {q.shape[-1]} outputs of the query.")
    q, k, v = (y.unflatten(-1, (-1, q.shape[-1] // heads)).transpose(1, 2) for y in (q, k, v))
    if rotate is not None:
        q, k = rotate(q), rotate(k)
    if attend is not None:
        if mask is not None or dropout or pattern is not None:
            raise Error("attention(): attend= takes no mask, dropout or pattern. Leave them out, or apply them in it.")
        return linear(params["out"], attend(q, k, v).transpose(1, 2).flatten(2))
    if pattern is not None:
        y = sparse_attention(q, k, v, pattern, causal=causal, mask=mask, dropout=dropout)
        return linear(params["out"], y.transpose(1, 2).flatten(2))
    seen = None if mask is None else mask.bool()[:, None, None, :]
    if causal and seen is not None:  # torch takes a mask or is_causal, not both
        seen, causal = seen & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril(), False
    y = F.scaled_dot_product_attention(q, k, v, seen, dropout, causal, enable_gqa=k.shape[1] != heads)
    return linear(params["out"], y.transpose(1, 2).flatten(2))
