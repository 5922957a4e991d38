"""Sends bools eight to a byte."""

from collections.abc import Callable, Sequence

import torch
from colofunc_kernels import pack_bits, unpack_bits

from colofunc.runtime.transport import Tensors, Transport

Tensor = torch.Tensor


def _packed(tensors: Tensors) -> Tensor:
    return pack_bits(torch.cat([x.reshape(-1) for x in tensors]))


def _unpack(packed: Tensor, targets: Tensors) -> None:
    sizes = [x.numel() for x in targets]
    for target, bits in zip(targets, unpack_bits(packed, sum(sizes)).split(sizes)):
        target.copy_(bits.view(target.shape))


class AsBits:
    """A transport's collectives that only move data, for bools."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def all_gather(self, tensors: Tensors, targets: Sequence[Tensors]) -> Callable[[], None]:
        return self._start(self._transport.all_gather, [_packed(tensors)], targets)

    def all_to_all(self, pieces: Sequence[Tensors], targets: Sequence[Tensors]) -> Callable[[], None]:
        return self._start(self._transport.all_to_all, [[_packed(own)] for own in pieces], targets)

    def _start(
        self, call: Callable[..., Callable[[], None]], sent: object, targets: Sequence[Tensors]
    ) -> Callable[[], None]:
        received = [own[0].new_empty(-(-sum(x.numel() for x in own) // 8), dtype=torch.uint8) for own in targets]
        wait = call(sent, [[x] for x in received])

        def finish() -> None:
            wait()
            for packed, own in zip(received, targets):
                _unpack(packed, own)

        return finish
