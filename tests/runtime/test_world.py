"""What starting a job asks of CUDA and NCCL, which are mocks here."""

import multiprocessing
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import colofunc as cf
from colofunc.runtime import transport, world


@pytest.fixture
def calls(monkeypatch):
    """This process is rank 1 of 2, on a host with two GPUs."""
    calls = mock.Mock()
    for name, number in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(number))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    monkeypatch.setattr(dist, "init_process_group", calls.init_process_group)
    return calls


def test_a_rank_takes_its_gpu_before_nccl_starts(calls):
    mesh = world.bind(cf.Mesh(dp=-1))
    assert mesh == cf.Mesh("cuda:1", dp=2) and transport.transport_for(mesh.device) is transport.Transport
    assert [call[:2] for call in calls.mock_calls[:2]] == [
        ("set_device", (1,)),
        ("init_process_group", ("cpu:gloo,cuda:nccl",)),
    ]


def test_more_ranks_than_gpus_are_refused(calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(cf.Error, match="this host has 1 GPUs"):
        world.bind(cf.Mesh(dp=2))
    assert not calls.mock_calls


def test_ranks_are_spawned_and_never_forked_where_there_is_a_gpu(calls, monkeypatch):
    calls.context.return_value.Pipe.side_effect = InterruptedError  # far enough
    monkeypatch.setattr(multiprocessing, "get_context", calls.context)
    with pytest.raises(InterruptedError):
        cf.launch(print, 2)
    calls.context.assert_called_once_with("spawn")
