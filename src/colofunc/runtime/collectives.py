"""Carries out a program's `Start` instructions on a transport."""

from collections.abc import Callable, Sequence

import torch

from colofunc.core.layout import Cut
from colofunc.core.program import Part, Start
from colofunc.runtime.bits import AsBits
from colofunc.runtime.narrow import Narrow, box_for, packed, unpack
from colofunc.runtime.transport import Transport

Tensor = torch.Tensor
_Passages = Sequence[tuple[Part, Tensor]]
Handle = Callable[[], Sequence[Tensor]]


def _by_rank(cuts: Sequence[Cut | None], tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return list(zip(*(cut.pieces(x) for cut, x in zip(cuts, tensors) if cut)))


def start(
    call: Start,
    transport: Transport,
    device: torch.device,
    tensors: Sequence[Tensor],
    into: Sequence[Tensor | None] = (),
) -> Handle:
    """Begins the collective. `into` may give the buffers for a gather's results."""
    parts = call.parts
    if any(part.dtype.is_complex for part in parts):  # a backend sends memory, and would miss a pending conjugation
        tensors = [x.resolve_conj() for x in tensors]
    if call.kind == "all_reduce":
        return transport.all_reduce(tensors, call.op)
    carrier = Narrow(transport, parts[0].wire) if parts[0].wire else transport
    if call.kind == "reduce_scatter":
        reduced = carrier.reduce_scatter(_by_rank([part.scatter for part in parts], tensors), call.op)
        return lambda: [x.view(part.shape) for x, part in zip(reduced(), parts)]

    parts = tuple(part for part in parts if part.to is None)
    results = [
        torch.empty(part.shape, dtype=part.dtype, device=device) if given is None else given
        for part, given in zip(parts, into or [None] * len(parts))
    ]
    if call.kind == "exchange":
        sent = [part for part in call.parts if part.to is not None]
        wait = _exchange(transport, list(zip(sent, tensors)), list(zip(parts, results)))
    else:
        targets = _by_rank([part.gather for part in parts], results)
        own, mover = targets[transport.index], AsBits(transport) if parts[0].dtype == torch.bool else carrier
        if call.kind == "all_gather":
            tensors = [x.to(place.dtype).reshape(place.shape) for x, place in zip(tensors, own)]
            wait = mover.all_gather(list(map(_apart, tensors, own)) if into else tensors, targets)
        else:
            pieces = _by_rank([part.scatter for part in parts], tensors)
            pieces[transport.index] = [x.reshape(place.shape) for x, place in zip(pieces[transport.index], own)]
            wait = mover.all_to_all(pieces, targets)

    def finish() -> Sequence[Tensor]:
        wait()
        return results

    return finish


def _exchange(transport: Transport, sends: _Passages, receives: _Passages) -> Callable[[], None]:
    """Messages must progress together, whatever dtypes they travel in."""
    wrapped = [(part.to or 0, packed([x], part.wire) if part.wire else x.contiguous()) for part, x in sends]
    boxes = [(part.source or 0, box_for([x], part.wire) if part.wire else x) for part, x in receives]
    wait = transport.exchange(wrapped, boxes)

    def finish() -> None:
        wait()
        for (part, x), (_, box) in zip(receives, boxes):
            if part.wire:
                unpack(box, [x], part.wire)

    return finish


def _apart(x: Tensor, place: Tensor) -> Tensor:
    """`x`, copied out if it lies in the result's buffer anywhere but in its own place."""
    shared = x.untyped_storage().data_ptr() == place.untyped_storage().data_ptr()
    there = x.data_ptr() == place.data_ptr() and (x.stride() == place.stride() or x.numel() < 2)
    return x.clone() if shared and not there else x
