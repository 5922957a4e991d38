"""Sends bools eight to a byte."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from colofunc.runtime.transport import Tensors, Transport

Tensor = torch.Tensor

_GATHER = 0x0102040810204080  # times eight bytes of 0 or 1, it has them as the bits of its top byte


def _packed(tensors: Tensors) -> Tensor:
    flat = torch.cat([x.reshape(-1) for x in tensors]).to(torch.uint8)
    words = F.pad(flat, (0, -len(flat) % 8)).view(torch.int64) if len(flat) else flat.long()
    return (words * _GATHER >> 56).to(torch.uint8)


def _unpack(packed: Tensor, targets: Tensors) -> None:
    places = 1 << torch.arange(8, dtype=torch.uint8, device=packed.device)
    sizes = [x.numel() for x in targets]
    for target, bits in zip(targets, (packed[:, None] & places).view(-1)[: sum(sizes)].split(sizes)):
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
