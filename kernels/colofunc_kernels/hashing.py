"""Random bits as a pure function of a key, the number of a draw, and each element's position in the whole draw."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Positions = Sequence[Tensor | None]  # a piece of a draw: the wanted indices of each dim, or None for all of them

_CPU_BLOCK = 1 << 16  # elements hashed at once, so that the passes over them stay in cache


def _signed(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _scramble(x: Tensor) -> Tensor:
    """A bijection that spreads every bit over all of them, in place: SplitMix64's finalizer, or lowbias32."""
    bits = 8 * x.element_size()
    rounds = [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]
    for shift, factor in rounds if bits == 64 else [(16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)]:
        x ^= (x >> shift).bitwise_and_((1 << bits - shift) - 1)
        if factor != 1:
            x *= _signed(factor, bits)
    return x


def fold(key: Tensor, data: Tensor | int) -> Tensor:
    """A new key for each value of `data`."""
    return _scramble(_scramble(key + _signed(0x9E3779B97F4A7C15, 64)) + data)


def threshold(probability: float) -> int:
    """Random int32s are below it with that probability, if that is less than 1."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


def piece_shape(shape: Sequence[int], positions: Positions) -> list[int]:
    return [length if found is None else len(found) for length, found in zip(shape, positions or [None] * len(shape))]


def flat_indices(key: Tensor, shape: Sequence[int], positions: Positions) -> Tensor:
    """Where each element of the piece lies in the flattened whole."""
    flat = key.new_zeros(1)
    for length, found in zip(shape, positions or [None] * len(shape)):
        flat = (
            flat[:, None] * length + (torch.arange(length, device=key.device) if found is None else found)
        ).flatten()
    return flat


def blocks(
    key: Tensor, number: int, shape: Sequence[int], positions: Positions, out: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of rows of `out`, which is contiguous and has the piece's shape, each with its random int32s."""
    key = fold(key, number)
    rows = _scramble((flat_indices(key, shape[:-1], positions[:-1]) + key).int())
    columns = _scramble((flat_indices(key, shape[-1:], positions[-1:]) + (key >> 32)).int())
    height = max(1, _CPU_BLOCK // max(1, len(columns))) if key.is_cpu else max(1, len(rows))
    for block, part in zip(rows.split(height), out.view(len(rows), len(columns)).split(height)):
        yield part, _scramble(block[:, None] ^ columns)
