"""Bools arrive whole, in an eighth of the bytes."""

import pytest
import torch
from harness import normal
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.runtime import bits
from colofunc.runtime.transport import Pairwise, Transport


def test_eight_go_to_a_byte():
    assert bits._packed([torch.tensor([True, False, True]), torch.ones(2, 3, dtype=torch.bool)]).tolist() == [253, 1]


@pytest.mark.parametrize("transport", [Transport, Pairwise])
@pytest.mark.parametrize("shape", [(2, 7), (13, 2), (24, 48)])
def test_uneven_and_empty_pieces_arrive(transport, shape):
    mask = normal(*shape) > 0

    def work(mesh):
        return cf.unshard(cf.place(cf.place(mask, P("x"), mesh=mesh), P(None, "x"), mesh=mesh))

    assert all(torch.equal(found, mask) for found in simulate({"x": 3}, work, transport=transport))
