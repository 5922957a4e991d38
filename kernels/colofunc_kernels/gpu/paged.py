"""The paged cache's kernels. Sequences are told apart on the device, so nothing waits for it.

A sequence with one query has too little work for a GPU, so its keys are split among programs, and a second kernel
merges their results. The splits, and the order of every sum, follow from the sequence's own sizes alone: its result has
the same bits in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.flash import dot_precision, padded
from colofunc_kernels.launching import launch

_MOST_SPLITS = tl.constexpr(16)
_GRAIN = tl.constexpr(256)  # a split is a multiple of this many keys


@triton.jit
def _turned(X, stride, COS, SIN, tokens, exist, D: tl.constexpr, PAD: tl.constexpr):
    """Rows that start at the pointers `X`, after RoPE."""
    columns = tl.arange(0, PAD).to(tl.int64)[None, :]
    exist = exist[:, None] & (columns < D)
    x = tl.load(X[:, None] + columns * stride, exist, 0.0)
    if COS is not None:
        other = tl.load(X[:, None] + (columns + D // 2) % D * stride, exist, 0.0).to(tl.float32)
        at = tokens[:, None] * (D // 2) + columns % (D // 2)
        cos, sin = tl.load(COS + at, exist, 0.0).to(tl.float32), tl.load(SIN + at, exist, 0.0).to(tl.float32)
        x = (x.to(tl.float32) * cos + tl.where(columns < D // 2, -other, other) * sin).to(x.dtype)
    return x


@triton.jit
def _cached(CACHE, strides, blocks, offsets, head, exist, D: tl.constexpr, PAD: tl.constexpr):
    """The pointers to rows of the cache, and which of them exist."""
    columns = tl.arange(0, PAD).to(tl.int64)[None, :]
    rows = CACHE + blocks.to(tl.int64) * strides[0] + offsets.to(tl.int64) * strides[1] + head * strides[2]
    return rows[:, None] + columns * strides[3], exist[:, None] & (columns < D)


@triton.jit
def _split_length(length):
    return (length + _MOST_SPLITS * _GRAIN - 1) // (_MOST_SPLITS * _GRAIN) * _GRAIN


# fmt: off
@triton.jit(do_not_specialize=["count"])
def write_slots(
    KEYS, keys_at, VALUES, values_at, K, k_at, V, v_at, SLOTS, COS, SIN, count, capacity,
    HEADS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr, ROWS: tl.constexpr,
):
    # fmt: on
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, head = rows // HEADS, rows % HEADS
    slots = tl.load(SLOTS + tokens, tokens < count, -1)
    real = (slots >= 0) & (slots < capacity)
    k = _turned(K + tokens * k_at[0] + head * k_at[1], k_at[2], COS, SIN, tokens, real, D, PAD)
    v = _turned(V + tokens * v_at[0] + head * v_at[1], v_at[2], None, None, tokens, real, D, PAD)
    pointers, exist = _cached(KEYS, keys_at, slots // SIZE, slots % SIZE, head, real, D, PAD)
    tl.store(pointers, k.to(KEYS.dtype.element_ty), exist)
    pointers, exist = _cached(VALUES, values_at, slots // SIZE, slots % SIZE, head, real, D, PAD)
    tl.store(pointers, v.to(VALUES.dtype.element_ty), exist)


# fmt: off
@triton.jit(do_not_specialize=["sequences", "table_width"])
def attend_pages(
    Q, q_at, KEYS, keys_at, VALUES, values_at, TABLES, STARTS, LENGTHS, COS, SIN, OUT, LSE,
    sequences, table_width, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """Rows are a sequence's tokens times the query heads of one key head, which so share each load of the cache.

    With `LSE`, it takes the sequences of one query, and `OUT` is `[sequences, heads, splits, D]`. Without, the others.
    """
    key_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    if LSE is not None:
        tiles = (GROUP + ROWS - 1) // ROWS
        sequence, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    else:  # sequence s has the programs from starts[s] * GROUP // ROWS + s on, which is enough for any lengths
        sequence = tl.full((), -1, tl.int32)
        for some in range(0, sequences, 128):
            at = some + tl.arange(0, 128)
            firsts = tl.load(STARTS + at, at < sequences, 0) * GROUP // ROWS + at
            sequence += tl.sum(((at < sequences) & (firsts <= tl.program_id(0))).to(tl.int32))
        sequence = tl.maximum(sequence, 0)
        tile = tl.program_id(0) - (tl.load(STARTS + sequence) * GROUP // ROWS + sequence)
    sequence = sequence.to(tl.int64)
    start, length = tl.load(STARTS + sequence), tl.load(LENGTHS + sequence).to(tl.int32)
    count = (tl.load(STARTS + sequence + 1) - start).to(tl.int32)
    rows = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int32)
    positions = length - count + rows // GROUP
    if LSE is not None:
        begin = split * _split_length(length)
        end = tl.where(count == 1, tl.minimum(begin + _split_length(length), length), 0)
    else:
        begin = 0
        mine = (count > 1) & (tile >= 0) & (tile * ROWS < count * GROUP)
        end = tl.where(mine, tl.minimum(tl.max(positions) + 1, length), 0)

    if begin < end:
        tokens, head, real = (start + rows // GROUP).to(tl.int64), key_head * GROUP + rows % GROUP, rows < count * GROUP
        q = _turned(Q + tokens * q_at[0] + head * q_at[1], q_at[2], COS, SIN, tokens, real, D, PAD)
        top = tl.full((ROWS,), float("-inf"), tl.float32)
        total, out = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, PAD), tl.float32)
        for first in range(begin, end, STEP):
            others = first + tl.arange(0, STEP)
            blocks = tl.load(TABLES + sequence * table_width + others // SIZE, others < end, 0)
            pointers, exist = _cached(KEYS, keys_at, blocks, others % SIZE, key_head, others < end, D, PAD)
            k = tl.load(pointers, exist, 0.0).to(q.dtype)
            pointers, exist = _cached(VALUES, values_at, blocks, others % SIZE, key_head, others < end, D, PAD)
            v = tl.load(pointers, exist, 0.0).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * 1.4426950408889634)
            scores = tl.where(others[None, :] <= positions[:, None], scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))  # finite, since every query sees the first key of its split
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
            out = tl.dot(weights.to(q.dtype), v, out * fade[:, None], input_precision=PRECISION)
            top, total = higher, total * fade + tl.sum(weights, 1)

        if LSE is not None:
            places = (sequence * HEADS + head) * _MOST_SPLITS + split
            tl.store(LSE + places, top + tl.log2(total), real)
        else:
            places = tokens * HEADS + head
        columns = tl.arange(0, PAD)[None, :]
        out = (out / total[:, None]).to(OUT.dtype.element_ty)
        tl.store(OUT + places[:, None] * D + columns, out, real[:, None] & (columns < D))


@triton.jit
def merge_splits(PARTS, LSE, STARTS, LENGTHS, OUT, HEADS: tl.constexpr, D: tl.constexpr, PAD: tl.constexpr):
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, length = tl.load(STARTS + sequence), tl.load(LENGTHS + sequence)
    if (tl.load(STARTS + sequence + 1) - start == 1) & (length > 0):
        splits, columns = tl.arange(0, _MOST_SPLITS), tl.arange(0, PAD)
        places, used = (sequence * HEADS + head) * _MOST_SPLITS + splits, splits * _split_length(length) < length
        lse = tl.load(LSE + places, used, float("-inf"))
        parts = tl.load(PARTS + places[:, None] * D + columns[None, :], used[:, None] & (columns < D)[None, :], 0.0)
        weights = tl.exp2(lse - tl.max(lse))
        out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
        tl.store(OUT + (start.to(tl.int64) * HEADS + head) * D + columns, out.to(OUT.dtype.element_ty), columns < D)


def _angles(cos: Tensor | None, sin: Tensor | None, x: Tensor) -> list[Tensor | None]:
    if cos is None or sin is None:
        return [None, None]
    return [each.expand(len(x), x.shape[2] // 2).contiguous() for each in (cos, sin)]


def write_paged(
    keys: Tensor,
    values: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> None:
    (count, heads, width), size = k.shape, keys.shape[1]
    rows = max(1, 1024 // padded(width))
    launch(
        write_slots,
        (-(-count * heads // rows),),
        *(item for x in (keys, values, k, v) for item in (x, x.stride())),
        *(slots.contiguous(), *_angles(cos, sin, k), count, len(keys) * size),
        HEADS=heads,
        SIZE=size,
        D=width,
        PAD=padded(width),
        ROWS=rows,
    )


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    starts: Tensor,
    lengths: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    scale: float | None = None,
) -> Tensor:
    (count, heads, width), (_, size, key_heads, _), sequences = q.shape, keys.shape, len(lengths)
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    if not out.numel() or not sequences:
        return out
    group, starts, lengths = heads // key_heads, starts.contiguous(), lengths.contiguous()
    step = min(64, 16384 // (padded(width) * q.element_size()))  # keys of 16 KB

    def run(grid: tuple[int, ...], rows: int, into: Tensor, lse: Tensor | None) -> None:
        launch(
            attend_pages,
            grid,
            *(item for x in (q, keys, values) for item in (x, x.stride())),
            *(tables.contiguous(), starts, lengths, *_angles(cos, sin, q), into, lse),
            *(sequences, tables.shape[1], width**-0.5 if scale is None else float(scale)),
            HEADS=heads,
            GROUP=group,
            SIZE=size,
            D=width,
            PAD=padded(width),
            ROWS=rows,
            STEP=step,
            PRECISION=dot_precision(q.dtype),
            num_warps=8 if q.dtype == torch.float32 else 4,
            num_stages=2,
        )

    parts = q.new_empty(sequences, heads, _MOST_SPLITS.value, width, dtype=torch.float32)
    lse, splits = parts.new_empty(parts.shape[:3]), min(_MOST_SPLITS.value, -(-tables.shape[1] * size // _GRAIN.value))
    run((sequences * -(-group // 16), key_heads, splits), 16, parts, lse)
    launch(merge_splits, (sequences, heads), parts, lse, starts, lengths, out, HEADS=heads, D=width, PAD=padded(width))
    run((count * group // step + sequences, key_heads, 1), step, out, None)
    return out
