"""The main paths on real processes, through both transports."""

import functools
from unittest import mock

import pytest
import torch
from harness import (
    MEGATRON,
    assert_close,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    on_mesh,
    stack,
    torch_train,
    train,
)

import colofunc as cf
from colofunc import P
from colofunc.runtime import transport

KINDS = [transport.Neighbourly, transport.Pairwise, transport.Transport]
BATCHES = [gpt_batch(seed) for seed in range(2)]
TENSOR = cf.shard(params={**MEGATRON, "embed": P("tp")})
STACKS = {
    "data": ("dp", [cf.shard(batch=P("dp")), cf.accumulate(microbatches=2)]),
    "tensor": ("tp", [TENSOR]),
    "zero 1": ("dp", [cf.zero(stage=1)]),
    "zero 3": ("dp", [cf.zero(stage=3)]),
    "gpipe": ("pp", [cf.pipeline(microbatches=3, schedule="gpipe")]),
}


def trained(mesh, transforms, kind, layers):
    loss = stack(functools.partial(gpt_loss, block=cf.remat(gpt_block)), *transforms)
    optimizer = cf.optim.chain(cf.optim.clip_by_global_norm(0.5), cf.optim.adamw(1e-2))
    with mock.patch.object(transport, "transport_for", lambda device: kind):
        return train(cf.train_step(loss, optimizer, mesh=mesh), gpt_params(layers), BATCHES)


def _each_alone(kind):
    return {name: trained(cf.Mesh("cpu", **{axis: 2}), own, kind, 1) for name, (axis, own) in STACKS.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_transform_trains_as_torch_does(kind):
    expected = torch_train(gpt_loss, gpt_params(1), BATCHES, clip=0.5)
    assert_close(cf.launch(_each_alone, 2, kind), [dict.fromkeys(STACKS, expected)] * 2)


def test_all_of_them_together_train_as_torch_does():
    transforms = [TENSOR, cf.zero(stage=2), cf.pipeline(microbatches=3)]
    found = on_mesh({"pp": 2, "dp": 2, "tp": 2}, trained, transforms, transport.Neighbourly, 2)
    assert_close(found[0], torch_train(gpt_loss, gpt_params(2), BATCHES, clip=0.5))
    torch.testing.assert_close(found, [found[0]] * 8, rtol=0, atol=0)


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.float8_e4m3fn, torch.bfloat16, torch.complex128]


def _data(dtype, rows):
    return (torch.arange(rows * 7).view(rows, 7) % 5).to(dtype)


def _moved(mesh):
    large = _data(torch.float32, 100_003)  # several chunks for each of three ranks
    summed = cf.shard(lambda _, x: (x.sum(1), x.amax(1), x.amin(1)), batch=P(None, "dp"))
    for turn, kind in enumerate(KINDS):
        with mock.patch.object(transport, "transport_for", lambda device, kind=kind: kind):
            tree = [large, *(_data(dtype, 4) for dtype in DTYPES)]
            tree = tree[turn:] + tree[:turn]  # another order, and so another cached program
            rows = cf.place(tree, P("dp"), mesh=mesh)
            for found, x in zip(cf.unshard([*rows, *cf.place(rows, P(None, "dp"))]), tree * 2):
                assert found.dtype == x.dtype and torch.equal(found.view(torch.uint8), x.view(torch.uint8))
            assert_close(cf.unshard(cf.jit(summed, mesh=mesh)({}, large)), summed({}, large))
            spun = _data(torch.float64, 4) * (1 + 2j)
            gathered = cf.jit(cf.shard(lambda _, x: cf.constrain(x.conj(), P()), batch=P("dp")), mesh=mesh)({}, spun)
            assert_close(cf.unshard(gathered), spun.conj().resolve_conj())


def test_long_messages_and_dtypes_that_backends_lack():
    on_mesh({"dp": 3}, _moved)
