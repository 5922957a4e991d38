"""Flash, packed, block-sparse and paged attention. FLOPs count only the scores that are seen."""

import functools
from collections.abc import Iterator
from typing import Any

import colofunc_kernels as ck
import torch
import torch.nn.functional as F
from colofunc_kernels import patterns
from colofunc_kernels.paged import paged_attention, write_paged
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.kernels.case import Bench, Case
from benchmarks.kernels.row_cases import turned


def _qkv(bench: Bench, batch: int, heads: int, key_heads: int, length: int, dim: int) -> list[Tensor]:
    return [bench.normal(batch, length, count, dim).transpose(1, 2) for count in (heads, key_heads, key_heads)]


def _flops(scores: float, dim: int) -> tuple[float, float]:
    return 4 * scores * dim, 10 * scores * dim


def _torch_flash(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """What a compiled step runs. Left to itself, torch may prefer cuDNN."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return F.scaled_dot_product_attention(q, k, v, **options)


def dense(bench: Bench) -> Iterator[Case]:
    shapes = [(4, 16, 4, 4096, 128, True), (4, 16, 16, 4096, 128, False), (16, 16, 16, 1024, 64, True)]
    shapes = [(1, 2, 1, 20, 8, True)] if bench.tiny else [*shapes, (2, 8, 8, 4096, 256, True)]
    for batch, heads, key_heads, length, dim, causal in shapes:
        options: dict[str, Any] = {"is_causal": causal, "enable_gqa": heads != key_heads}
        yield Case(
            f"attention {batch}x{heads}/{key_heads}x{length}x{dim}{', causal' * causal}",
            functools.partial(_qkv, bench, batch, heads, key_heads, length, dim),
            functools.partial(ck.attention, causal=causal),
            functools.partial(F.scaled_dot_product_attention, **options),
            trained=3,
            peers={"flash": functools.partial(_torch_flash, **options)},
            vendor="flash",
            flops=_flops(batch * heads * length * (length + causal) / (1 + causal), dim),
        )


def _masked(bench: Bench, name: str, ours: Any, seen: Tensor) -> Case:
    """Beside dense attention under the same mask."""
    heads, dim = bench.size(16, 1), bench.size(128, 8)
    return Case(
        name,
        lambda: _qkv(bench, 1, heads, heads, seen.shape[-1], dim),
        ours,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, seen),
        trained=3,
        flops=_flops(heads * int(seen.sum()), dim),
    )


def structured(bench: Bench) -> Iterator[Case]:
    length = bench.size(8192, 20)
    ends = torch.tensor([0, length // 7, length // 3, length // 2, length], device=bench.device)
    sequence = torch.searchsorted(ends, torch.arange(length, device=bench.device), right=True)
    seen = (sequence[:, None] == sequence).tril()
    yield _masked(bench, "packed attention", functools.partial(ck.attention, causal=True, cu_seqlens=ends), seen)
    for name, pattern, causal in [
        ("BigBird, blocks of 64", patterns.BigBird(block=64, global_blocks=2, random_blocks=3), False),
        ("Fixed, blocks of 16", patterns.Fixed(window_blocks=16), True),
        ("a sliding window", patterns.SlidingWindow(length // 8), True),
    ]:
        ours = functools.partial(ck.sparse_attention, pattern=pattern, causal=causal)
        seen = pattern.mask(length, causal=causal, device=bench.device)[0]
        yield _masked(bench, f"sparse attention: {name}", ours, seen)


def paged(bench: Bench) -> Iterator[Case]:
    heads, key_heads, dim, size = bench.size(32, 2), bench.size(8, 1), bench.size(128, 8), 16
    row = 2 * key_heads * dim * bench.dtype.itemsize  # a token's key and value

    def cache_and_angles(blocks: int, tokens: int) -> list[Tensor]:
        angles = bench.normal(tokens, dim // 2, dtype=torch.float32)
        return [*(bench.normal(blocks, size, key_heads, dim) for _ in range(2)), angles.cos(), angles.sin()]

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return turned(x, cos.repeat(1, 2)[:, None], sin.repeat(1, 2)[:, None]).to(x.dtype)

    def write(keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        keys[slots // size, slots % size], values[slots // size, slots % size] = rotated(k, cos, sin), v

    tokens = bench.size(8192, 8)
    yield Case(
        "paged write",
        lambda: [
            *cache_and_angles(2 * tokens // size, tokens),
            *(bench.normal(tokens, key_heads, dim) for _ in range(2)),
            torch.randperm(2 * tokens, device=bench.device)[:tokens],
        ],
        lambda keys, values, cos, sin, *rest: write_paged(keys, values, *rest, cos, sin),
        write,
        traffic=2 * tokens * row,
        compared=lambda _, args: args[:2],
    )

    def attention(sequences: int, new: int, length: int) -> Case:
        def make() -> list[Tensor]:
            tables = torch.randperm(sequences * length // size, device=bench.device).view(sequences, -1)
            starts = torch.arange(sequences + 1, device=bench.device) * new
            indices = (x.int() for x in (tables, starts, torch.full_like(starts[1:], length)))
            return [
                *cache_and_angles(tables.numel(), sequences * new),
                bench.normal(sequences * new, heads, dim),
                *indices,
            ]

        def gathered(keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, q: Tensor, tables: Tensor, *_: Any) -> Any:
            # A group's heads go in as more queries, so that torch too reads each key once.
            q = rotated(q, cos, sin).view(sequences, new, key_heads, -1, dim).transpose(1, 2).flatten(2, 3)
            k, v = (x[tables].flatten(1, 2).transpose(1, 2) for x in (keys, values))
            seen = torch.ones(new, length, dtype=torch.bool, device=q.device).tril(length - new)
            mask = seen.repeat_interleave(heads // key_heads, 0) if new > 1 else None
            out = F.scaled_dot_product_attention(q, k, v, mask)
            return out.unflatten(2, (new, -1)).transpose(1, 2).reshape(-1, heads, dim)

        return Case(
            f"paged attention: {sequences}x{new} queries on {length} keys",
            make,
            lambda keys, values, cos, sin, q, *indices: paged_attention(q, keys, values, *indices, cos, sin),
            gathered,
            flops=(_flops(sequences * heads * new * (length - (new - 1) / 2), dim)[0], 0),
        )

    for shape in [(2, 1, 16), (1, 3, 16)] if bench.tiny else [(64, 1, 2048), (1, 1, 32768), (2, 512, 4096)]:
        yield attention(*shape)
