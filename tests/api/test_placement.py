import itertools

import pytest
import torch
from harness import assert_close, normal
from simulator import on_ranks, simulate

import colofunc as cf
from colofunc import P
from colofunc.runtime.transport import Pairwise, Transport

# Every way to lay two axes on two dims.
SPECS = [
    ((), ()),
    *[spec for axes in (("a",), ("b",), ("a", "b"), ("b", "a")) for spec in ((axes, ()), ((), axes))],
    (("a",), ("b",)),
    (("b",), ("a",)),
]


def piece_of(whole, spec, at, sizes):
    for dim, axes in enumerate(spec):
        for axis in axes:
            whole = whole.tensor_split(sizes[axis], dim)[at[axis]]
    return whole


@pytest.mark.parametrize(
    ("shape", "transport"), [((6, 12), Transport), ((7, 5), Transport), ((4, 9), Pairwise), ((2, 3), Transport)]
)
def test_every_pair_of_layouts(shape, transport):
    """Even, uneven, even on the outer axis alone, and with fewer rows than ranks."""
    sizes, whole = {"a": 2, "b": 3}, normal(*shape)
    pairs = list(itertools.product(SPECS, SPECS))

    def work(mesh):
        at = dict(zip(sizes, divmod(cf.rank(), 3)))
        sources = cf.place([whole] * len(pairs), lambda path, _: P(*pairs[int(path)][0]), mesh=mesh)
        targets = cf.place(sources, lambda path, _: P(*pairs[int(path)][1]))
        for (source, target), piece in zip(pairs, cf.local(targets)):
            if min(shape) > 2:  # a single row is not split further, but replicated
                assert torch.equal(piece, piece_of(whole, target, at, sizes)), (source, target)
        assert all(torch.equal(x, whole) for x in cf.unshard(targets[:: len(SPECS) + 1] if min(shape) > 2 else targets))

    simulate(sizes, work, transport=transport, alike=True)


@on_ranks(a=2, b=2)
def test_ranks_can_pass_their_own_pieces(mesh):
    whole, at = normal(7, 5), dict(zip("ab", divmod(cf.rank(), 2)))
    pieces = [piece_of(whole, spec, at, mesh.shape) for spec in SPECS]
    placed = cf.place(
        [*pieces, torch.tensor(3)], lambda path, x: P(*SPECS[int(path)]) if x.dim() else P(), mesh=mesh, local=True
    )
    assert_close(cf.unshard(placed), [*[whole] * len(SPECS), torch.tensor(3)])


@on_ranks(dp=2, tp=2)
def test_pieces_and_replicas_that_do_not_fit_are_refused_on_every_rank(mesh):
    rank = cf.rank()
    for tree, local, message in [
        ({"x": torch.ones(1 + 3 * (rank // 2))}, True, r"x  float32\[5\] needs pieces"),
        ({"x": torch.ones(2, dtype=torch.int64 if rank else torch.int32)}, True, "one structure"),
        ({"x": torch.full((2,), rank)}, True, "ranks 0 and 1.*\n  x, piece 0 of dp"),
        ({"x": torch.full((2,), rank // 3)}, False, "ranks 0 and 3.*\n  x\n"),
        ({"x": cf.place(torch.ones(4), P("dp"), mesh=mesh)}, True, "already placed"),
    ]:
        with pytest.raises(cf.Error, match=message):
            cf.place(tree, P("dp"), mesh=mesh, local=local)


@on_ranks(dp=2)
def test_place_copies_and_keeps_what_is_not_a_tensor(mesh):
    tree = {"x": normal(4, 2), "scalar": torch.tensor(1.0), "empty": torch.ones(0, 3), "name": "n", "none": None}
    placed = cf.place(tree, P("dp"), mesh=mesh)
    tree["x"].zero_(), tree["scalar"].zero_()
    whole = cf.unshard(placed)
    assert list(whole) == list(tree) and (whole["name"], whole["none"], whole["scalar"]) == ("n", None, 1)
    assert type(whole["x"]) is torch.Tensor and torch.equal(whole["x"], normal(4, 2)) and whole["empty"].shape == (0, 3)


@on_ranks(dp=4)
def test_place_moves_between_meshes(mesh):
    moved = cf.place(cf.place(normal(6, 4), P("dp"), mesh=mesh), P("x", "y"), mesh=cf.Mesh("cpu", x=2, y=-1))
    assert_close(cf.local(moved), normal(6, 4).chunk(2)[cf.rank() // 2].chunk(2, 1)[cf.rank() % 2])
