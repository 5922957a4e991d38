"""On the backend's own collectives, a large tensor is its own bucket."""

from unittest import mock

import torch
from harness import normal
from simulator import simulate

import colofunc as cf
from colofunc.core import compat
from colofunc.runtime import world
from colofunc.runtime.transport import Transport


def test_a_large_even_tensor_is_scattered_and_gathered_with_no_copy():
    def work(mesh):
        transport = Transport(world.process_group((0, 1), "cpu"), cf.rank(), 2)
        transport.alone_bytes = 64
        wholes = [normal(size) * (1 + cf.rank()) for size in (2, 16, 17, 4)]  # small, large, uneven and small
        results = [torch.empty_like(x) for x in wholes]
        pieces, targets = ([*zip(*(x.tensor_split(2) for x in each))] for each in (wholes, results))
        with mock.patch.object(compat, "reduce_scatter_single", wraps=compat.reduce_scatter_single) as scatter:
            wait = transport.reduce_scatter(pieces, "sum")
        sums = wait()
        with mock.patch.object(compat, "all_gather_single", wraps=compat.all_gather_single) as gather:
            wait = transport.all_gather(sums, targets)
        wait()
        sent = [call.args[1].data_ptr() == wholes[1].data_ptr() for call in scatter.call_args_list]
        filled = [call.args[0].data_ptr() == results[1].data_ptr() for call in gather.call_args_list]
        return results, sent, filled

    for results, sent, filled in simulate({"dp": 2}, work):
        torch.testing.assert_close(results, [3 * normal(size) for size in (2, 16, 17, 4)])
        assert sent == filled == [True, False, False]


def test_ranks_whose_tensors_lie_differently_make_the_same_calls():
    def work(mesh):
        transport = Transport(world.process_group((0, 1), "cpu"), cf.rank(), 2)
        transport.alone_bytes = 64
        large = normal(16, 2)[:, 0]  # as a column of merged matmuls lies, on a rank that had rows enough to merge them
        wholes = [normal(4), large if cf.rank() else large.contiguous()]
        return transport.reduce_scatter([*zip(*(x.chunk(2) for x in wholes))], "sum")()

    expected = zip(*((2 * x).chunk(2) for x in (normal(4), normal(16, 2)[:, 0])))
    torch.testing.assert_close(simulate({"dp": 2}, work), [*expected])
