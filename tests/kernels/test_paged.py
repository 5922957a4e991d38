import itertools
from unittest import mock

import pytest
import torch
from attending import assert_near, dense
from colofunc_kernels import paged, ragged
from colofunc_kernels.paged import paged_attention, write_paged


def turned(x, angles):
    if angles is None:
        return x.double()
    pairs = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones(()).double(), angles.double())[:, None]
    return torch.cat([pairs.real, pairs.imag], -1)


class Batch:
    """Sequences of (new tokens, length), in shuffled blocks of a cache that is NaN elsewhere; then some padding."""

    def __init__(self, sizes, width, dtype, heads=4, key_heads=2, size=5, rope=True):
        generator, self.sizes = torch.Generator().manual_seed(0), sizes
        self.starts = torch.tensor([0, *itertools.accumulate(new for new, _ in sizes)], dtype=torch.int32)
        self.lengths, count = torch.tensor([length for _, length in sizes]), int(self.starts[-1]) + 2
        wide = -(-int(self.lengths.max()) // size) + 1
        self.tables = torch.randperm(len(sizes) * wide, generator=generator).view(-1, wide)
        self.cache = torch.full((len(sizes) * wide, 2, size, key_heads, width), torch.nan, dtype=dtype).unbind(1)
        self.q = torch.randn(heads, width, count, generator=generator).to(dtype).permute(2, 0, 1)
        self.angles = torch.randn(count, width // 2, generator=generator) if rope else None
        self.pairs = [torch.randn(2, length, key_heads, width, generator=generator).to(dtype) for _, length in sizes]
        for table, pair in zip(self.tables, self.pairs):
            at = torch.arange(pair.shape[1])
            self.cache[0][table[at // size], at % size], self.cache[1][table[at // size], at % size] = pair
            table[-(-len(at) // size) :] = 2**30

    def run(self, first=0, last=None):
        """Some of the sequences, as a batch of their own."""
        starts = self.starts[first : last and last + 1]
        tokens = slice(int(starts[0]), last and int(starts[-1]))
        turn = () if self.angles is None else (self.angles[tokens].cos(), self.angles[tokens].sin())
        own = self.tables[first:last], starts - starts[0], self.lengths[first:last]
        return paged_attention(self.q[tokens], *self.cache, *own, *turn)

    def expected(self):
        q, out = turned(self.q, self.angles), torch.zeros_like(self.q, dtype=torch.float64)
        for start, (new, length), pair in zip(self.starts.tolist(), self.sizes, self.pairs):
            operands = (x.transpose(0, 1)[None] for x in (q[start : start + new], *pair.double()))
            seen = torch.ones(new, length, dtype=torch.bool).tril(length - new)
            out[start : start + new] = dense(*operands, seen)[0][0].transpose(0, 1)
        return out


@pytest.mark.parametrize(
    ("sizes", "width", "dtype", "options"),
    [
        ([(1, 1), (0, 0), (40, 127), (1, 129), (2, 2)], 8, torch.float32, {}),
        ([(1, 600), (3, 9)], 128, torch.bfloat16, {"heads": 3, "key_heads": 1, "size": 16}),
        ([(1, 4100)], 2, torch.float16, {"heads": 1, "key_heads": 1, "size": 64}),
        ([(2, 7), (1, 3)], 1, torch.float32, {"rope": False, "heads": 20, "key_heads": 1}),
        ([(2, 7), (1, 3)], 127, torch.float16, {"rope": False}),
        ([(2, 7), (1, 3)], 129, torch.float32, {"rope": False}),
        ([(0, 3)], 4, torch.float32, {}),
    ],
)
def test_attention(launched, sizes, width, dtype, options):
    batch = Batch(sizes, width, dtype, **options)
    assert_near(batch.run(), batch.expected(), dtype)
    assert {"attend_pages", "merge_splits"} <= set(launched)


@pytest.mark.parametrize("dense_cache", [False, True])
@pytest.mark.parametrize("gathered", [1, 5000, 2**30])
def test_the_torch_form(monkeypatch, dense_cache, gathered):
    """In a dense cache, a sequence of one block or of blocks in a row is read in place."""
    monkeypatch.setattr(paged, "_GATHERED", gathered)
    batch = Batch([(1, 12), (1, 1), (0, 4), (9, 27), (1, 29), (2, 2), (0, 0)], 8, torch.float64)
    first = batch.tables[0, :3].clone()
    batch.cache = [torch.cat([x, x[first]]) for x in batch.cache]
    batch.tables[0, :3] = torch.arange(3) + len(batch.cache[0]) - 3
    batch.cache = torch.stack(batch.cache, 0 if dense_cache else 1).unbind(0 if dense_cache else 1)
    batch.angles = batch.angles.double()
    torch.testing.assert_close(batch.run(), batch.expected())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 127, 129])
def test_the_torch_form_decodes_many_sequences_at_once(dtype, width):
    sizes = [(1, 12), (1, 1), (0, 4), (9, 27), (1, 29), (1, 5), (2, 2), (1, 130)]
    batch = Batch(sizes, width, dtype, heads=3, key_heads=3, rope=False)
    batch.cache = [x.contiguous() for x in batch.cache]
    with mock.patch.object(ragged, "attend", wraps=ragged.attend) as attend:
        torch.testing.assert_close(batch.run(), batch.expected().to(dtype))
        batch.q[0] = torch.nan
        assert batch.run().isnan().flatten(1).any(1).nonzero().tolist() == [[0]]
    assert attend.call_count == 2


@pytest.mark.parametrize(("table", "length"), [([2], 2), ([-1], 2), ([0], 3)])
def test_the_torch_form_reads_nothing_outside_the_cache(table, length):
    _, keys, values = torch.zeros(3, 2, 2, 1, 1)
    with pytest.raises(IndexError, match=r"tables\[0\] must list blocks below 2"):
        paged_attention.torch(torch.zeros(1, 1, 1), keys, values, *map(torch.tensor, ([table], [0, 1], [length])))


def test_a_result_has_the_same_bits_in_any_batch(launched):
    batch = Batch([(3, 8), (1, 300), (35, 40), (1, 520)], 8, torch.float32, heads=2, key_heads=1)
    alone = [batch.run(index, index + 1) for index in range(4)]
    assert torch.cat(alone).equal(batch.run()[:-2]) and launched


@pytest.mark.parametrize(
    ("count", "width", "dtype"),
    [(129, 6, torch.float32), (5, 1, torch.float32), (5, 127, torch.float16), (5, 129, torch.float32),
     (5, 130, torch.bfloat16), (0, 4, torch.float32)],
)  # fmt: skip
@pytest.mark.parametrize("form", ["triton", "torch", "torch on a dense cache"])
def test_writing(launched, count, width, dtype, form):
    generator = torch.Generator().manual_seed(0)
    k, v = torch.randn(width, count, 2, 3, generator=generator).to(dtype).permute(2, 1, 3, 0)
    angles = None if width % 2 else torch.randn(count, width // 2, generator=generator)
    slots, cache = torch.randperm(150, generator=generator)[:count], torch.ones(30, 2, 5, 3, width, dtype=dtype)
    slots[1:2] = -1
    cache = cache.transpose(0, 1).contiguous().transpose(0, 1) if "dense" in form else cache
    write = write_paged if form == "triton" else write_paged.torch
    write(*cache.unbind(1), k, v, slots, *(() if angles is None else (angles.cos(), angles.sin())))
    expected, real = torch.ones(2, 150, 3, width, dtype=torch.float64), slots >= 0
    expected[:, slots[real]] = torch.stack([turned(k, angles), v.double()])[:, real]
    assert_near(cache.transpose(0, 1).flatten(1, 2), expected, dtype)
    assert ("write_slots" in launched) == (form == "triton") or not count


def test_offsets_pass_32_bits(launched):
    """Only the pages that are touched take memory."""
    keys, values = torch.empty(2**27 + 1, 2, 2, 1, 4, dtype=torch.float16).unbind(1)
    k, v = torch.arange(16.0).sin().half().view(2, 2, 1, 4)
    write_paged(keys, values, k, v, torch.tensor([2**28, 2**28 + 1], dtype=torch.int32))
    assert keys[-1].equal(k) and values[-1].equal(v)
    indices = (torch.tensor(x, dtype=torch.int32) for x in ([[2**27]], [0, 1], [2]))
    expected = dense(*(x.double().transpose(0, 1)[None] for x in (k[1:], k, v)))[0][0]
    assert_near(paged_attention(k[1:], keys, values, *indices), expected, torch.float16)
    assert launched
