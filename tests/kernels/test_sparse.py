import functools
import pickle
from unittest import mock

import pytest
import torch
from attending import assert_same, dense, inputs
from colofunc_kernels import attending, buckets, gathering, sparse_attention
from colofunc_kernels.patterns import BigBird, Custom, Fixed, Longformer, SlidingWindow, Variable
from torch.utils.flop_counter import FlopCounterMode

HOLES = torch.arange(2 * 9 * 9).view(2, 9, 9).sin() > 0.6
HOLES[0, 1] = HOLES[1, :, 2] = False


def patterns(block):
    return [
        Fixed(block=block, window_blocks=3, layouts=2),
        Variable(block=block, window_blocks=[1, 2], global_blocks=[3], random_blocks=1, layouts=3),
        BigBird(block=block, layouts=2),
        Longformer(block=block),
        SlidingWindow(block + 2, block=block),
        Custom(HOLES, block=block),
    ]


def check(pattern, causal, tensors, mask=None):
    seen = pattern.mask(tensors[0].shape[2], heads=tensors[0].shape[1], causal=causal)
    seen = seen if mask is None else seen & mask[:, None, None]
    found = functools.partial(sparse_attention, pattern=pattern, causal=causal, mask=mask)
    assert_same(found, lambda *qkv: dense(*qkv, seen)[0], tensors)


def drawn(pattern, blocks, causal=False, layout=0):
    return " ".join(
        "".join(".#"[x] for x in row) for row in pattern.blocks(16 * blocks, causal=causal)[layout].tolist()
    )


def test_the_layouts_are_deepspeeds():
    assert drawn(Fixed(window_blocks=3), 7) == "###..## ###..## ###..## ..##### ..##### ..##### ..#..##"
    assert drawn(Fixed(window_blocks=2, layouts=2), 5, layout=1) == "###.# ###.# #.### #.### #.#.#"
    assert drawn(Fixed(window_blocks=2), 5, causal=True) == "#.... ##... .##.. .###. .#.##"
    assert drawn(Fixed(window_blocks=2, global_rows=True), 4) == "##.# #### .### ####"
    assert drawn(Fixed(global_blocks=2), 5) == "##### ##### ##### ##### ..###"
    assert drawn(Variable(window_blocks=[1, 2], global_blocks=[4, 9]), 6) == "#...#. .##.#. .##.#. ...##. ...##. ....##"
    assert drawn(BigBird(random_blocks=0, global_blocks=2, window_blocks=1), 4) == "#### #### ###. ##.#"
    assert drawn(Longformer(global_blocks=range(4, 5)), 6) == "##..#. ###.#. .####. ..###. ###### ....##"


@pytest.mark.parametrize("causal", [False, True])
def test_random_blocks_follow_from_the_seed(causal):
    pattern = BigBird(window_blocks=1, global_blocks=0, random_blocks=2, layouts=2)
    blocks = pattern.blocks(16 * 40, causal=causal)
    assert set(blocks[:, 2:].sum(2).flatten().tolist()) == {2, 3} and not blocks[0].equal(blocks[1])
    assert not blocks.equal(BigBird(**vars(pattern) | {"seed": 1}).blocks(16 * 40, causal=causal))


def test_a_window_counts_tokens():
    distance = torch.arange(11)[:, None] - torch.arange(11)
    assert SlidingWindow(4, block=2).mask(11)[0].equal(distance.abs() < 4)
    assert SlidingWindow(4, block=2).mask(11, causal=True)[0].equal((distance >= 0) & (distance < 4))


def test_patterns_are_values():
    for first, second in zip(patterns(2), pickle.loads(pickle.dumps(patterns(2)))):
        assert first == second and hash(first) == hash(second) and repr(first) == repr(second)
    assert len({*patterns(2), *patterns(3), Custom(~HOLES, block=2)}) == 13


@pytest.fixture(params=[1, 4], ids=["runs", "shared keys"])
def small_pieces(request):
    """Makes tiny inputs take the paths of large ones."""
    cut = buckets._cut
    with (
        mock.patch.dict(buckets._ELEMENTS, {True: 2000}),
        mock.patch.object(buckets, "_cut", lambda grid, block, _: cut(grid, block, request.param)),
        mock.patch.object(buckets, "_buckets", functools.cache(buckets._buckets.__wrapped__)),
        mock.patch.object(buckets, "pieces", functools.cache(buckets.pieces.__wrapped__)),
        mock.patch.multiple(attending, _TALL=6, _WIDE=6),
        mock.patch.dict(gathering._QUERIES, {True: 900 if request.param == 1 else 200}),
    ):
        yield


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("pattern", patterns(3), ids=lambda pattern: type(pattern).__name__)
def test_the_torch_form(small_pieces, pattern, causal):
    mask = (torch.arange(26) < torch.tensor([[20], [0], [26]])) & (torch.arange(26) >= torch.tensor([[0], [0], [7]]))
    for length, value_width in [(0, 5), (1, 8), (24, 5), (26, 5), (26, 8)]:  # torch fuses only equal widths
        check(
            pattern, causal, inputs(length, batch=2, heads=4, key_heads=2, value_width=value_width, dtype=torch.float64)
        )
    check(pattern, causal, inputs(26, batch=3, dtype=torch.float64), mask)
    check(pattern, causal, inputs(26, batch=3, dtype=torch.bfloat16), mask)
    check(pattern, causal, inputs(5, batch=0))


@pytest.mark.parametrize("block", [4, 8, 16])
def test_a_query_of_nan_gives_nan(block):
    q, k, v = inputs(32, heads=1)
    q[0, 0, 1] = torch.nan
    found = sparse_attention(q, k, v, Custom(torch.eye(8), block=block))
    assert found.isnan().all(3).flatten().nonzero().tolist() == [[1]]


def test_a_huge_key_does_not_reach_earlier_queries():
    q, k, v = inputs(128)
    expected = sparse_attention(q, k, v, BigBird(), causal=True)
    k[:, :, 100] *= 1e32
    assert sparse_attention(q, k, v, BigBird(), causal=True)[:, :, :100].equal(expected[:, :, :100])


def test_keys_that_many_rows_share_get_problems_of_their_own():
    pattern, sizes = Fixed(window_blocks=5), buckets.Sizes(1, 2040, 1, 16)
    pieces = buckets.pieces(pattern, True, (0,), sizes, torch.device("cpu"))
    assert torch.cat([piece.rows for piece in pieces]).bincount().max() == 2
    check(pattern, True, inputs(2040, heads=1, dtype=torch.float64))


@pytest.mark.parametrize(
    ("pattern", "causal", "length", "width", "dtype"),
    [
        (Fixed(block=32, window_blocks=2, layouts=2), True, 127, 127, torch.bfloat16),
        (Custom(HOLES), False, 50, 1, torch.float32),
        (Custom([[1, 0], [0, 1]], block=48), True, 65, 8, torch.float16),
        (BigBird(), False, 1, 129, torch.float32),
        (SlidingWindow(20, block=5), False, 129, 8, torch.float32),
    ],
)
def test_the_triton_form(launched, pattern, causal, length, width, dtype):
    check(pattern, causal, inputs(length, width=width, dtype=dtype))
    assert set(launched) == {"attend", "query_gradients", "key_gradients"}


def test_padding_and_empty_inputs_in_triton(launched):
    check(Longformer(), True, inputs(20, batch=2, heads=1), torch.arange(20) >= torch.tensor([[3], [20]]))
    check(Longformer(), True, inputs(0))
    assert launched


def test_triton_never_reads_an_empty_block(launched):
    (q, k, v), pattern = inputs(48), Custom([[1, 0, 0], [1, 0, 1], [0, 0, 1]])
    expected = sparse_attention(q, k, v, pattern)
    k[:, :, 16:32] = v[:, :, 16:32] = torch.nan
    assert sparse_attention(q, k, v, pattern).equal(expected) and launched


def test_the_work_is_in_proportion_to_the_density():
    pattern, tensors = BigBird(), [x.requires_grad_() for x in inputs(512, value_width=4)]  # unfused, and so counted
    with FlopCounterMode(display=False) as counter:
        sparse_attention(*tensors, pattern).sum().backward()
    assert 1 <= counter.get_total_flops() / (2 * 512**2 * (8 * 8 + 6 * 4) * pattern.density(512)) <= 1.25


def test_forward_mode_and_second_derivatives():
    tensors = [x.requires_grad_() for x in inputs(5, width=2, dtype=torch.float64)]
    fn = functools.partial(sparse_attention, pattern=Custom(HOLES, block=1))
    assert torch.autograd.gradcheck(fn, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Fixed(block=0), "block must be an integer of at least 1"),
        (lambda: Fixed(layouts=5), "Raise window_blocks"),
        (lambda: Variable(window_blocks=[]), "at least one"),
        (lambda: Longformer(global_blocks=1), "must be a list"),
        (lambda: Longformer(global_blocks=[-1]), "each of global_blocks"),
        (lambda: SlidingWindow(2.5), "size must be"),
        (lambda: Custom(torch.ones(2, 3)), r"must be \[n, n\]"),
        (lambda: BigBird().blocks(10**7), "larger blocks"),
        (lambda: sparse_attention(*inputs(40), Custom(torch.eye(2))), "needs 3"),
        (lambda: sparse_attention(*inputs(4), "bigbird"), "expected a pattern"),
        (lambda: sparse_attention(*inputs(4, 5), BigBird()), "one length"),
        (lambda: sparse_attention(*inputs(4), BigBird(), mask=torch.ones(4, 4)), r"\[batch, length\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
