"""Each takes seconds to compile, so between them they cover the widths, dtypes and options, but not every mix."""

import torch
from colofunc_kernels import flash, paged, patterns, sparse


def _both_ways(forward, backward, make, width, dtype, mask=None, **options):
    q, k = make(2, 32, 4096, width, dtype=dtype), make(2, 8, 4096, width, dtype=dtype)
    args = q, k, k, mask, "spans" not in options, 0.1
    backward(q, *forward(*args, **options), *args, **options)


def flash_causal(make):
    _both_ways(flash.attention_forward, flash.attention_backward, make, 128, torch.bfloat16)


def flash_packed_masked_and_widest(make):
    spans, mask = (make(1, 4096, 2, dtype=torch.int32),) * 2, make(2, 1, 4096, 4096, dtype=torch.float16)
    _both_ways(flash.attention_forward, flash.attention_backward, make, 256, torch.float16, mask, spans=spans)


def block_sparse_in_float32(make):
    kernels = sparse.sparse_attention_forward, sparse.sparse_attention_backward
    _both_ways(*kernels, make, 64, torch.float32, pattern=patterns.BigBird(layouts=2))


def paged_cache(make):
    cache, k, angles = make(4096, 16, 8, 128), make(512, 8, 128), make(512, 64, dtype=torch.float32)
    slots, tables, starts, lengths = (make(*shape, dtype=torch.int32) for shape in [[512], [64, 512], [65], [64]])
    paged.write_paged(cache, cache, k, k, slots, angles, angles)
    paged.paged_attention(make(512, 32, 128), cache, cache, tables, starts, lengths, angles, angles)


CASES = [flash_causal, flash_packed_masked_and_widest, block_sparse_in_float32, paged_cache]
