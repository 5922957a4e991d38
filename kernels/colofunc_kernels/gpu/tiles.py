"""Attention a tile of scores at a time: the three kernels behind dense, packed and block-sparse attention.

A program owns `OWN` rows (queries, or keys for their gradients) and walks over the other side `STEP` at a time. A row
meets one span of the other side: a band around its own position, or what `SPANS` lists. A sparse walk visits only the
steps that `STEPS` lists. No kernel adds atomically, so a rerun gives the same bits.

A tensor is followed by its four strides. Scores are in units of log 2, but not under a mask, whose "very negative"
would overflow on the way there.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_SIZES = ["heads", "group", "queries", "keys", "before", "after"]


@triton.jit
def _tile(X, strides, batch, head, rows, length, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The pointers to some rows of one head, and which of them exist."""
    columns = tl.arange(0, PADDED)
    X += batch * strides[0] + head * strides[1]
    pointers = X + rows.to(tl.int64)[:, None] * strides[2] + columns.to(tl.int64)[None, :] * strides[3]
    return pointers, (rows < length)[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def _load(X, strides, batch, head, rows, length, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    pointers, exist = _tile(X, strides, batch, head, rows, length, WIDTH, PADDED)
    return tl.load(pointers, exist, 0.0)


@triton.jit
def _store(X, strides, batch, head, rows, length, x, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    pointers, exist = _tile(X, strides, batch, head, rows, length, WIDTH, PADDED)
    tl.store(pointers, x.to(X.dtype.element_ty), exist)


@triton.jit
def _spans(SPANS, batch, own, length, others, before, after):
    """For each row, the first of the other side that it meets, and one past the last."""
    if SPANS is not None:
        first = tl.load(SPANS + (batch * length + own) * 2, own < length, 0)
        last = tl.load(SPANS + (batch * length + own) * 2 + 1, own < length, 0)
    else:
        first, last = tl.maximum(own - before, 0), tl.minimum(own + after + 1, others)
    some = (own < length) & (first < last)
    return tl.where(some, first, others), tl.where(some, last, 0)


@triton.jit
def _walk(STARTS, LAYOUTS, head, tile, tiles, first, last, STEP: tl.constexpr):
    """The bounds of the loop over the other side."""
    if STARTS is not None:
        row = STARTS + tl.load(LAYOUTS + head) * tiles + tile
        begin, end = tl.load(row), tl.load(row + 1)
    else:
        begin, end = tl.min(first) // STEP, (tl.max(last) + STEP - 1) // STEP
    return begin, end


@triton.jit
def _start(STEPS, step, STEP: tl.constexpr):
    if STEPS is not None:
        step = tl.load(STEPS + step)
    return step * STEP


@triton.jit
def _scores(a, b, scale, MASK, strides, batch, head, own, start, first, last, inner, PRECISION: tl.constexpr):
    """`inner` is the span that all rows share. A step inside it, as most are, needs no comparisons."""
    others = start + tl.arange(0, b.shape[0])
    scores = tl.dot(a, tl.trans(b), input_precision=PRECISION)
    if MASK is not None:
        seen = (others[None, :] >= first[:, None]) & (others[None, :] < last[:, None])
        at = own.to(tl.int64)[:, None] * strides[2] + others.to(tl.int64)[None, :] * strides[3]
        bias = tl.load(MASK + batch * strides[0] + head * strides[1] + at, seen, 0.0)
        scores = tl.where(seen, scores * scale + bias.to(tl.float32), float("-inf"))
    else:
        scores *= scale * _LOG2_E
        if (start < inner[0]) | (start + b.shape[0] > inner[1]):
            seen = (others[None, :] >= first[:, None]) & (others[None, :] < last[:, None])
            scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def _exp(x, MASK):
    if MASK is not None:
        x *= _LOG2_E
    return tl.exp2(x)


@triton.jit
def _saved_lse(LSE, at, exist, MASK):
    """In the scores' unit. A query that sees no key may have any value but -inf, which would give NaN."""
    lse = tl.load(LSE + at, exist, 0.0)
    if MASK is None:
        lse *= _LOG2_E
    return tl.where(lse == float("-inf"), 0.0, lse)


# fmt: off
@triton.jit(do_not_specialize=_SIZES)
def attend(
    Q, q_at, K, k_at, V, v_at, MASK, mask_at, OUT, out_at, LSE, unseen,
    SPANS, STARTS, STEPS, LAYOUTS, heads, group, queries, keys, before, after, scale,
    D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr, PAD_E: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    tiles = (queries + OWN - 1) // OWN
    tile = tiles - 1 - tl.program_id(0) % tiles  # under a causal mask the last have most to do, so they start first
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head, own = pair // heads, pair % heads, tile * OWN + tl.arange(0, OWN)
    q = _load(Q, q_at, batch, head, own, queries, D, PAD_D)
    first, last = _spans(SPANS, batch, own, queries, keys, before, after)
    inner = tl.max(first), tl.min(last)
    begin, end = _walk(STARTS, LAYOUTS, head, tile, tiles, first, last, STEP)

    top = tl.full((OWN,), float("-inf"), tl.float32)
    total, out = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, PAD_E), tl.float32)
    for step in range(begin, end):
        start = _start(STEPS, step, STEP)
        k = _load(K, k_at, batch, head // group, start + tl.arange(0, STEP), keys, D, PAD_D)
        v = _load(V, v_at, batch, head // group, start + tl.arange(0, STEP), keys, E, PAD_E)
        scores = _scores(q, k, scale, MASK, mask_at, batch, head, own, start, first, last, inner, PRECISION)
        higher = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, fade = _exp(scores - shift[:, None], MASK), _exp(top - shift, MASK)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision=PRECISION)
        top, total = higher, total * fade + tl.sum(weights, 1)

    if MASK is None:
        top /= _LOG2_E
    _store(OUT, out_at, batch, head, own, queries, out / tl.where(total == 0, 1.0, total)[:, None], E, PAD_E)
    tl.store(LSE + pair * queries + own, tl.where(total == 0, unseen, top + tl.log(total)), own < queries)


# fmt: off
@triton.jit(do_not_specialize=_SIZES)
def query_gradients(
    Q, q_at, K, k_at, V, v_at, MASK, mask_at, GRAD, grad_at, LSE, DELTA, OUT, out_at, LSE_GRAD, DQ, dq_at,
    SPANS, STARTS, STEPS, LAYOUTS, heads, group, queries, keys, before, after, scale,
    D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr, PAD_E: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """Also writes `DELTA`, the weighted mean of the weights' gradients, for `key_gradients`."""
    tiles = (queries + OWN - 1) // OWN
    tile = tiles - 1 - tl.program_id(0) % tiles
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head, own = pair // heads, pair % heads, tile * OWN + tl.arange(0, OWN)
    q = _load(Q, q_at, batch, head, own, queries, D, PAD_D)
    grad = _load(GRAD, grad_at, batch, head, own, queries, E, PAD_E)
    delta = tl.sum(grad.to(tl.float32) * _load(OUT, out_at, batch, head, own, queries, E, PAD_E).to(tl.float32), 1)
    if LSE_GRAD is not None:
        delta -= tl.load(LSE_GRAD + pair * queries + own, own < queries, 0.0)
    tl.store(DELTA + pair * queries + own, delta, own < queries)
    lse = _saved_lse(LSE, pair * queries + own, own < queries, MASK)
    first, last = _spans(SPANS, batch, own, queries, keys, before, after)
    inner = tl.max(first), tl.min(last)
    begin, end = _walk(STARTS, LAYOUTS, head, tile, tiles, first, last, STEP)

    dq = tl.zeros((OWN, PAD_D), tl.float32)
    for step in range(begin, end):
        start = _start(STEPS, step, STEP)
        k = _load(K, k_at, batch, head // group, start + tl.arange(0, STEP), keys, D, PAD_D)
        v = _load(V, v_at, batch, head // group, start + tl.arange(0, STEP), keys, E, PAD_E)
        scores = _scores(q, k, scale, MASK, mask_at, batch, head, own, start, first, last, inner, PRECISION)
        spread = tl.dot(grad, tl.trans(v), input_precision=PRECISION) - delta[:, None]
        dq = tl.dot((_exp(scores - lse[:, None], MASK) * spread).to(k.dtype), k, dq, input_precision=PRECISION)
    _store(DQ, dq_at, batch, head, own, queries, dq * scale, D, PAD_D)


# fmt: off
@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    Q, q_at, K, k_at, V, v_at, MASK, mask_at, GRAD, grad_at, LSE, DELTA, DK, dk_at, DV, dv_at,
    SPANS, STARTS, STEPS, LAYOUTS, heads, group, queries, keys, before, after, scale,
    D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr, PAD_E: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """The scores are transposed here, and so are `MASK`, `SPANS` and `STEPS`."""
    tiles = (keys + OWN - 1) // OWN
    tile, pair = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    batch, key_head, own = pair // (heads // group), pair % (heads // group), tile * OWN + tl.arange(0, OWN)
    k = _load(K, k_at, batch, key_head, own, keys, D, PAD_D)
    v = _load(V, v_at, batch, key_head, own, keys, E, PAD_E)
    first, last = _spans(SPANS, batch, own, keys, queries, after, before)
    inner = tl.max(first), tl.min(last)

    dk, dv = tl.zeros((OWN, PAD_D), tl.float32), tl.zeros((OWN, PAD_E), tl.float32)
    for member in range(0, group):
        head = key_head * group + member
        begin, end = _walk(STARTS, LAYOUTS, head, tile, tiles, first, last, STEP)
        for step in range(begin, end):
            start = _start(STEPS, step, STEP)
            others = start + tl.arange(0, STEP)
            q = _load(Q, q_at, batch, head, others, queries, D, PAD_D)
            grad = _load(GRAD, grad_at, batch, head, others, queries, E, PAD_E)
            at = (batch * heads + head) * queries + others
            lse, delta = _saved_lse(LSE, at, others < queries, MASK), tl.load(DELTA + at, others < queries, 0.0)
            scores = _scores(k, q, scale, MASK, mask_at, batch, head, own, start, first, last, inner, PRECISION)
            weights = _exp(scores - lse[None, :], MASK)
            dv = tl.dot(weights.to(grad.dtype), grad, dv, input_precision=PRECISION)
            spread = tl.dot(v, tl.trans(grad), input_precision=PRECISION) - delta[None, :]
            dk = tl.dot((weights * spread).to(q.dtype), q, dk, input_precision=PRECISION)
    _store(DK, dk_at, batch, key_head, own, keys, dk * scale, D, PAD_D)
    _store(DV, dv_at, batch, key_head, own, keys, dv, E, PAD_E)
