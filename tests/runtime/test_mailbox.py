"""Both ends of a mailbox in one process, and then real ranks that find each other."""

import os
import random
import threading
import time
from unittest import mock

import pytest
import torch
from harness import assert_close, normal, on_mesh

import colofunc as cf
from colofunc import P
from colofunc.runtime import mailbox, neighbours, transport, world


def opened():
    sender, receiver = mailbox.new_ends()
    return mailbox.Outbox(sender, 1), mailbox.Inbox(receiver, 0), sender.file


def test_messages_keep_their_order_whichever_is_waited_for_first():
    outbox, inbox, file = opened()
    chance, flying = random.Random(0), []
    for number in range(300):
        x = torch.full((chance.randint(1, 1000),), number, dtype=torch.int16)
        outbox.send(x.tensor_split(chance.choice([1, 3, 1500])))
        flying.append((inbox.receive(x.zero_().tensor_split(2)), x, number))
        while len(flying) > chance.randint(0, 5):
            wait, found, expected = flying.pop(chance.randrange(len(flying)))
            wait()
            assert (found == expected).all()
    assert os.fstat(file).st_size < 7 * 2 * 2048  # the room is used again


def test_a_message_outlives_its_sender_and_then_the_receiver_hears_of_the_end():
    outbox, inbox, _ = opened()
    outbox.send([torch.ones(3)])
    del outbox
    inbox.receive([x := torch.zeros(3)])()
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="closed by peer: rank 0"):
        inbox.receive([x])()


def test_a_wait_ends_at_the_timeout(monkeypatch):
    monkeypatch.setenv("COLOFUNC_TIMEOUT", "0.05")
    _outbox, inbox, _ = opened()
    with pytest.raises(RuntimeError, match=r"Timed out waiting 0\.05 s for rank 0"):
        inbox.receive([torch.zeros(1)])()


def test_a_message_that_does_not_fit_is_refused():
    outbox, inbox, _ = opened()
    outbox.send([torch.ones(3)])
    with pytest.raises(RuntimeError, match="sent 12 bytes where 8 were expected"):
        inbox.receive([torch.zeros(2)])()
    with pytest.raises(ValueError, match="dense"):
        outbox.send([torch.ones(2, 2).T])


@pytest.mark.parametrize(("count", "size"), [(10_000, 1), (60, 1 << 20)])
def test_a_sender_that_runs_ahead_is_held_back(count, size):
    (outbox, inbox, file), found = opened(), []

    def read():
        time.sleep(0.3)
        for _ in range(count):
            inbox.receive([x := torch.empty(size, dtype=torch.int32)])()
            found.append(int(x[-1]))

    (reader := threading.Thread(target=read)).start()
    for number in range(count):
        outbox.keep_pace()
        outbox.send([torch.full((size,), number, dtype=torch.int32)])
    reader.join()
    assert found == list(range(count)) and os.fstat(file).st_size <= 2**25 + 4 * size


def _found_and_summed(mesh, fault):
    x, summed = normal(3, 5000), cf.shard(lambda _, x: cf.constrain(x.sum(0), P("dp")), batch=P("dp"))
    offer = neighbours._offer

    def offered(name, secret, index):
        return offer(name + " elsewhere" * (fault == "unreachable" and index == 2), secret, index)

    os.environ["COLOFUNC_SHARED_MEMORY"] = str(int(fault != "switched off" or cf.rank() != 2))
    with mock.patch.object(neighbours, "_offer", offered), mock.patch.object(transport, "_MAILED_BYTES", 13_330):
        assert_close(cf.unshard(cf.jit(summed, mesh=mesh)({}, x)), x.sum(0))  # pieces of 13,328 and 13,336 bytes
    return sorted(neighbours.neighbours(world.process_group((0, 1, 2), "cpu")))


@pytest.mark.parametrize("fault", [None, "switched off", "unreachable"])
def test_neighbours_use_mailboxes_and_the_others_gloo(fault):
    expected = [[1], [0], []] if fault else [[1, 2], [0, 2], [0, 1]]
    assert on_mesh({"dp": 3}, _found_and_summed, fault) == expected
