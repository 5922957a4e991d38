"""One launch serves all the tensors that have the same dtypes.

A table on the device has a line for each leaf: its first block in the grid, its size, and its tensors' addresses.
A program finds its leaf there by bisection. Leaves whose addresses and sizes allow 16-byte loads are `EVEN`, and have a
launch of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofunc_kernels.gpu.rows import load
from colofunc_kernels.launching import launch
from colofunc_kernels.optimizers import Settings, Tensors, trust_ratios

_BLOCK = 8192  # long, so that the bisection is a small part of a program
_TILE = 1024


@triton.jit
def _own_leaf(Table, leaves, LINE: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    """The leaf's number and line, and the program's range of its elements."""
    low = tl.zeros((), tl.int32)
    high = low + leaves
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(Table + middle * LINE) <= tl.program_id(0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    Line = Table + low * LINE
    start = (tl.program_id(0) - tl.load(Line)) * BLOCK
    size = tl.load(Line + 1)
    if EVEN:
        size = size // 8 * 8  # the same number, which the compiler now knows to be a multiple
    return low, Line, start, tl.minimum(start + BLOCK, size)


@triton.jit
def _address(Line, index, Like, EVEN: tl.constexpr):
    pointer = tl.load(Line + 2 + index).to(tl.pointer_type(Like.dtype.element_ty))
    if EVEN:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit(do_not_specialize=["leaves"])
def _overflowed(Table, leaves, Like, Flag, EVEN: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    _, Line, start, end = _own_leaf(Table, leaves, 3, EVEN, BLOCK)
    X, taint = _address(Line, 0, Like, EVEN), tl.zeros((TILE,), tl.float32)
    for first in range(start, end, TILE):
        offsets = first + tl.arange(0, TILE).to(tl.int64)
        taint = tl.where(tl.abs(load(X + offsets, offsets < end)) < float("inf"), taint, 1.0)
    tl.store(Flag, 1, tl.max(taint, 0) > 0)  # all that write, write the same


@triton.jit(do_not_specialize=["leaves"])
def _adam(
    Table, leaves, Param, Grad, Mu, Nu, Numbers, Squares, Ratios, new1, b2, new2, eps,
    EVEN: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """AdamW. LAMB runs it with `Squares`, which only measures, and then with `Ratios`. Param to Nu give the dtypes."""
    leaf, Line, start, end = _own_leaf(Table, leaves, 6, EVEN, BLOCK)
    Params, Grads = _address(Line, 0, Param, EVEN), _address(Line, 1, Grad, EVEN)
    Mus, Nus = _address(Line, 2, Mu, EVEN), _address(Line, 3, Nu, EVEN)
    rate, decay, unscale = tl.load(Numbers), tl.load(Numbers + 1), 1 / tl.load(Numbers + 4)
    over1, over2 = 1 / tl.load(Numbers + 2), 1 / tl.load(Numbers + 3)
    if Ratios is not None:
        rate *= tl.load(Ratios + leaf)
    of_params, of_directions = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(start, tl.where(tl.load(Numbers + 5) == 0, end, start), TILE):
        offsets = first + tl.arange(0, TILE).to(tl.int64)
        inside = offsets < end
        param, mu, nu = load(Params + offsets, inside), load(Mus + offsets, inside), load(Nus + offsets, inside)
        grad = load(Grads + offsets, inside) * unscale
        mu, nu = mu + new1 * (grad - mu), b2 * nu + new2 * grad * grad
        direction = mu * over1 / (tl.sqrt_rn(nu * over2) + eps) + decay * param
        if Squares is None:
            tl.store(Params + offsets, param - rate * direction, inside)
            tl.store(Mus + offsets, mu, inside)
            tl.store(Nus + offsets, nu, inside)
        else:
            of_params += param * param
            of_directions += tl.where(inside, direction * direction, 0.0)
    if Squares is not None:
        tl.store(Squares + 2 * tl.program_id(0), tl.sum(of_params, 0))
        tl.store(Squares + 2 * tl.program_id(0) + 1, tl.sum(of_directions, 0))


@triton.jit
def _leaf_sums(Table, Squares, Out, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Adds each leaf's blocks in a fixed order, as atomics would not: replicas must keep equal bits."""
    leaf, pair = tl.program_id(0), tl.arange(0, 2)
    start = tl.load(Table + leaf * 6)
    end, sums = start + tl.cdiv(tl.load(Table + leaf * 6 + 1), BLOCK), tl.zeros((TILE, 2), tl.float32)
    for first in range(start, end, TILE):
        blocks = first + tl.arange(0, TILE)[:, None].to(tl.int64)
        sums += load(Squares + 2 * blocks + pair[None, :], blocks < end)
    tl.store(Out + 2 * leaf + pair, tl.sum(sums, 0))


class _Batch(NamedTuple):
    """Leaves with the same dtypes."""

    leaves: list[list[Tensor]]  # contiguous, and kept alive here, since the table only has their addresses
    places: list[int]  # in the caller's lists
    table: Tensor
    blocks: int
    even: bool

    def launch(self, kernel: Any, *args: Any) -> None:
        args = self.table, len(self.leaves), *self.leaves[0], *args
        launch(kernel, (self.blocks,), *args, EVEN=self.even, BLOCK=_BLOCK, TILE=_TILE)


def _uploaded(numbers: list[Any], device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the device."""
    x = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


def _batches(*lists: Tensors) -> Iterator[_Batch]:
    kinds: dict[Any, list[int]] = {}
    dense = [[x.contiguous() for x in leaf] for leaf in zip(*lists)]
    for place, leaf in enumerate(dense):
        even = not leaf[0].numel() % 8 and not any(x.data_ptr() % 16 for x in leaf)
        kinds.setdefault((even, *(x.dtype for x in leaf)), []).append(place)
    for (even, *_), places in kinds.items():
        leaves, lines, blocks = [dense[place] for place in places], [], 0
        for leaf in leaves:
            lines.append([blocks, leaf[0].numel(), *(x.data_ptr() for x in leaf)])
            blocks += -(-leaf[0].numel() // _BLOCK)
        yield _Batch(leaves, places, _uploaded(lines, leaves[0][0].device), blocks, even)


def _written(batches: Sequence[_Batch], params: Tensors, mus: Tensors, nus: Tensors) -> None:
    """Tells autograd, and updates the tensors of which the kernel had a copy."""
    torch.autograd.graph.increment_version([*params, *mus, *nus])
    for batch in batches:
        for place, (param, _, mu, nu) in zip(batch.places, batch.leaves):
            for old, new in (params[place], param), (mus[place], mu), (nus[place], nu):
                if new is not old:
                    old.copy_(new)


def _constants(settings: Settings) -> list[float]:
    return [float(x) for x in (1 - settings.b1, settings.b2, 1 - settings.b2, settings.eps)]


def overflowed(tensors: Tensors) -> Tensor:
    flag = tensors[0].new_zeros((), dtype=torch.uint8)
    for batch in _batches(tensors):
        batch.launch(_overflowed, flag)
    return flag.view(torch.bool)


def adamw_update(params: Tensors, grads: Tensors, mus: Tensors, nus: Tensors, settings: Settings) -> None:
    batches, numbers = list(_batches(params, grads, mus, nus)), settings.numbers(params[0].device).float()
    for batch in batches:
        batch.launch(_adam, numbers, None, None, *_constants(settings))
    _written(batches, params, mus, nus)


def lamb_update(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    settings: Settings,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> None:
    batches, numbers = list(_batches(params, grads, mus, nus)), settings.numbers(params[0].device).float()
    squares, places = numbers.new_empty(len(params), 2), [_uploaded(batch.places, numbers.device) for batch in batches]
    for batch, own in zip(batches, places):
        of_blocks, of_leaves = numbers.new_empty(batch.blocks, 2), numbers.new_empty(len(own), 2)
        batch.launch(_adam, numbers, of_blocks, None, *_constants(settings))
        launch(_leaf_sums, (len(own),), batch.table, of_blocks, of_leaves, BLOCK=_BLOCK, TILE=_TILE)
        squares[own] = of_leaves
    ratios = trust_ratios(reduce(squares) if reduce else squares)
    for batch, own in zip(batches, places):
        batch.launch(_adam, numbers, None, ratios[own], *_constants(settings))
    _written(batches, params, mus, nus)
