"""Sends floats in a narrower dtype, and adds them up in fp32.

A message is bytes: a scale for each tensor, which takes its largest magnitude to the dtype's, and then their elements.
bf16 has fp32's range, and needs no scales. What has an infinity or a NaN arrives with one, so an overflow still shows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.runtime.transport import Tensors, Transport

Tensor = torch.Tensor


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _scale_bytes(tensors: Tensors, wire: torch.dtype) -> int:
    return 0 if wire == torch.bfloat16 else len(tensors) * _wide(tensors[0]).itemsize


def box_for(tensors: Tensors, wire: torch.dtype) -> Tensor:
    """Room for the message of tensors like these."""
    size = _scale_bytes(tensors, wire) + sum(x.numel() for x in tensors) * wire.itemsize
    return tensors[0].new_empty(size, dtype=torch.uint8)


def _fields(box: Tensor, tensors: Tensors, wire: torch.dtype) -> list[tuple[Tensor | None, Tensor]]:
    """Views of each tensor's scale and elements in a message."""
    start = _scale_bytes(tensors, wire)
    scales: Any = box[:start].view(_wide(tensors[0])) if start else [None] * len(tensors)
    flat = box[start:].view(wire).split_with_sizes([x.numel() for x in tensors])
    return [(scale, elements.view(x.shape)) for scale, elements, x in zip(scales, flat, tensors)]


def packed(tensors: Tensors, wire: torch.dtype) -> Tensor:
    box = box_for(tensors, wire)
    for x, (scale, elements) in zip(tensors, _fields(box, tensors, wire)):
        if scale is None:
            elements.copy_(x)
        elif x.numel():
            low, high = torch.aminmax(x)
            scale.copy_(torch.maximum(-low, high)).div_(torch.finfo(wire).max)
            elements.copy_(x.to(scale.dtype) / scale.clamp_(min=torch.finfo(scale.dtype).tiny))
    return box


def unpack(box: Tensor, targets: Tensors, wire: torch.dtype) -> None:
    for x, (scale, elements) in zip(targets, _fields(box, targets, wire)):
        if scale is None:
            x.copy_(elements)
        elif x.dtype == scale.dtype:
            x.copy_(elements).mul_(scale)
        else:
            x.copy_(elements.to(scale.dtype).mul_(scale))


class Narrow:
    """A transport's collectives, on such messages."""

    def __init__(self, inner: Transport, wire: torch.dtype) -> None:
        self._inner, self._wire = inner, wire

    def all_gather(self, tensors: Tensors, targets: Sequence[Tensors]) -> Callable[[], None]:
        return self._deliver(self._inner.all_gather, [packed(tensors, self._wire)], targets)

    def all_to_all(self, pieces: Sequence[Tensors], targets: Sequence[Tensors]) -> Callable[[], None]:
        return self._deliver(self._inner.all_to_all, [[packed(own, self._wire)] for own in pieces], targets)

    def _deliver(self, collective: Callable[..., Any], sent: Any, targets: Sequence[Tensors]) -> Callable[[], None]:
        """A rank reads its own piece from a message too, so that replicas hold the same bits."""
        boxes = [box_for(own, self._wire) for own in targets]
        wait = collective(sent, [[box] for box in boxes])

        def finish() -> None:
            wait()
            for box, own in zip(boxes, targets):
                unpack(box, own, self._wire)

        return finish

    def reduce_scatter(self, pieces: Sequence[Tensors], op: str) -> Callable[[], list[Tensor]]:
        """Each term is rounded once, on its way to the rank that sums it. A ring would round every partial sum."""
        assert op == "sum"
        own, peers = pieces[self._inner.index], [rank for rank in range(len(pieces)) if rank != self._inner.index]
        boxes = [(peer, box_for(own, self._wire)) for peer in peers]
        wait = self._inner.exchange([(peer, packed(pieces[peer], self._wire)) for peer in peers], boxes)

        def reduce() -> list[Tensor]:
            wait()
            totals = [x.to(_wide(x), memory_format=torch.contiguous_format, copy=True) for x in own]
            for _, box in boxes:
                for total, (scale, elements) in zip(totals, _fields(box, own, self._wire)):
                    total.add_(elements if scale is None else elements.to(total.dtype).mul_(scale))
            return [total.to(x.dtype) for total, x in zip(totals, own)]

        return reduce
