"""The bytes that a collective in a program sends, and those that it holds meanwhile."""

import math

import torch

from colofunc.core.layout import Cut
from colofunc.core.program import Part, Program, Start
from colofunc.runtime.transport import Pairwise, Transport

_SMALL_BYTES = 1 << 21  # gloo's all-reduce of at most this much is one exchange of whole copies


def _elements(cut: Cut | None) -> list[int]:
    assert cut is not None
    return [cut.before * length * cut.after for length in cut.lengths]


def _scale(part: Part) -> int:
    """A narrow message starts with one, unless it is in bfloat16."""
    return max(part.dtype.itemsize, 4) * (part.wire != torch.bfloat16)


def _message(part: Part, elements: int, bits: bool = False) -> float:
    if part.wire is None:
        return elements / 8 if bits and part.dtype == torch.bool else elements * part.dtype.itemsize
    return elements * part.wire.itemsize + _scale(part)


def sent_by_part(call: Start, rank: int) -> list[float]:
    """What the rank sends for each of the collective's tensors. An all-reduce counts as a ring's."""
    count, index = len(call.group), call.group.index(rank)

    def sent(part: Part) -> float:
        if call.kind == "exchange":
            return 0 if part.to is None else _message(part, math.prod(part.shape))
        if call.kind == "all_reduce":
            return _message(part, math.prod(part.shape)) * 2 * (count - 1) / count
        if call.kind == "all_gather":
            assert part.gather is not None
            own = part.gather.before * part.gather.lengths[index] * part.gather.after
            return _message(part, own, bits=True) * (count - 1)
        pieces, bits = _elements(part.scatter), call.kind == "all_to_all"
        return _message(part, sum(pieces) - pieces[index], bits) + _message(part, 0) * (count - 2)

    return list(map(sent, call.parts))


def bytes_sent(program: Program, rank: int) -> int:
    """By the rank whose program it is, in one run."""
    starts = [each.call for each in program.instructions if isinstance(each.call, Start)]
    return sum(math.ceil(sum(sent_by_part(call, rank))) for call in starts)


def whole_bytes(call: Start, part: Part) -> float:
    """Of the whole tensor on the wire, as `network` counts it."""
    elements = math.prod(part.shape)
    if part.scatter is not None:
        dealt = part.scatter.before * sum(part.scatter.lengths) * part.scatter.after
        elements = max(elements, dealt)
    return _message(part, elements, bits=call.kind in ("all_gather", "all_to_all"))


def is_shift(call: Start) -> bool:
    """Whether an all-to-all only passes each rank's tensors to one other, as ring attention does."""
    cuts = [cut for part in call.parts for cut in (part.scatter, part.gather) if cut]
    return call.kind == "all_to_all" and all(sum(map(bool, cut.lengths)) <= 1 for cut in cuts)


def staged_bytes(call: Start, gpu: bool) -> int:
    """The copies that a transport packs a collective's tensors into. A large, dense one travels from where it lies."""
    count, kind, several = len(call.group), call.kind, len(call.parts) > 1

    def staged(part: Part) -> float:
        whole, cuts = whole_bytes(call, part), [cut for cut in (part.scatter, part.gather) if cut]
        small = whole < (Transport.alone_bytes if gpu else Pairwise.alone_bytes)
        if kind == "all_reduce":
            return whole * ((small and several) + (not gpu and whole <= _SMALL_BYTES))
        if part.wire:
            return whole
        if gpu and kind in ("all_gather", "reduce_scatter"):
            return whole * (small or cuts[0].before > 1 or len(set(cuts[0].lengths)) > 1)
        copies = sum(cut.before > 1 for cut in cuts)  # a mailbox takes dense pieces as they lie
        terms = (count - 2) * (kind == "reduce_scatter")  # the first to arrive becomes the result
        return whole * (copies * (count - 1) + terms) / count

    return int(sum(map(staged, call.parts)))
