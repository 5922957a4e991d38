"""The simulator notices each fault that it is there to find."""

import pytest
import torch
import torch.distributed as dist
from simulator import Violation, simulate

import colofunc as cf
from colofunc.runtime.transport import Transport


def on_two(work):
    return simulate({"x": 2}, lambda mesh: work(Transport(dist.new_group([0, 1]), cf.rank(), 2), 1 - cf.rank()))


def _sends_then_receives(link, peer):
    for wait in (link.exchange([(peer, torch.ones(1))], []), link.exchange([], [(peer, torch.ones(1))])):
        wait()


def _groups_in_opposite_orders(link, peer):
    links = [link, Transport(dist.new_group([0, 1]), link.index, 2)]
    for wait in [each.all_reduce([torch.ones(1)], "sum") for each in links[:: 1 if peer else -1]]:
        wait()


def _writes_in_flight(link, peer):
    wait = link.exchange([(peer, x := torch.ones(1))], [(peer, torch.ones(1))])
    x.zero_()
    wait()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (_sends_then_receives, "deadlock"),
        (_groups_in_opposite_orders, "deadlock"),
        (lambda link, peer: peer and link.all_reduce([torch.ones(1)], "sum")(), "deadlock"),
        (lambda link, peer: link.all_reduce([torch.ones(1 + peer)], "sum")(), "mismatch"),
        (lambda link, peer: link.exchange([(peer, torch.ones(1))], [(peer, torch.ones(2))])(), "mismatch"),
        (_writes_in_flight, "before waiting"),
        (lambda link, peer: link.all_reduce([torch.ones(1)], "sum"), "nobody waited"),
    ],
)
def test_a_fault_is_reported(work, message):
    with pytest.raises(Violation, match=message):
        on_two(work)


def test_a_batch_progresses_together_and_holds_poison_until_its_wait():
    def swap(link, peer):
        wait = link.exchange([(peer, torch.tensor([float(link.index)]))], [(peer, received := torch.zeros(1))])
        assert received.isnan()
        wait()
        return received.item()

    assert on_two(swap) == [1, 0]
