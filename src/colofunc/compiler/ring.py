"""Ring attention: keys and values visit every rank in turn, and each adds their share to its own queries.

No rank ever holds more than two ranks' keys, or any whole matrix of scores. Under a causal mask, rank r first trades
its run of the sequence for chunks r and 2n-1-r, which gives every rank the same work at every step.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from colofunc.compiler.emitter import Emitter
from colofunc.core.layout import Cut, share
from colofunc.core.program import Register
from colofunc.graph.attention import ATTENTION, ATTENTION_BACKWARD
from colofunc.graph.ir import Node, replace_values, values_in
from colofunc.graph.plain_attention import Dropout, dropout_part, mask_part

Tensor = torch.Tensor
Runs = list[range]  # of global positions, in the order that a rank holds them


class Block(NamedTuple):
    queries: slice
    keys: slice
    rows: slice  # the same two, by global position
    columns: slice
    causal: bool


def ring_axis(node: Node) -> str | None:
    """The axis over which an attention node's keys are split by position."""
    if node.op is not ATTENTION and node.op is not ATTENTION_BACKWARD:
        return None
    return next(iter(node.args[-5].layout.splits(2)), None)


def _options(block: Block, scale: float, dropout: Dropout | None) -> tuple[Any, ...]:
    return block.causal, scale, dropout_part(dropout, block.rows, block.columns)


def _attend(out: Any, lse: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, blocks: Any, *options: Any) -> Any:
    """Merges the blocks into the running output, each weighted by its share of the softmax's sum."""
    if out is None:
        wide = torch.promote_types(q.dtype, torch.float32)
        out, lse = q.new_zeros(*q.shape[:3], v.shape[3], dtype=wide), q.new_full(q.shape[:3], -math.inf, dtype=wide)
    for block in blocks:
        rows, own = (slice(None), slice(None), block.queries), mask_part(mask, block.queries, block.columns)
        part, part_lse = ATTENTION.kernel(
            q[rows], k[:, :, block.keys], v[:, :, block.keys], own, *_options(block, *options)
        )
        if own is not None:  # kernels differ on a query that sees no key
            seen = own > -math.inf
            seen = seen.expand(-1, -1, part.shape[2], part.shape[2]).tril() if block.causal else seen
            part_lse = part_lse.masked_fill(~seen.any(3), -math.inf)
        out[rows].lerp_(part.to(out.dtype), torch.sigmoid(part_lse - lse[rows]).nan_to_num_(0)[..., None])
        lse[rows] = torch.logaddexp(lse[rows], part_lse)
    return out, lse


def _finish(out: Tensor, lse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return out.to(dtype), lse.masked_fill_(lse == -math.inf, 0)


def _attend_backward(
    dq: Any, saved: Sequence[Tensor], k: Tensor, v: Tensor, mask: Any, blocks: Any, *options: Any
) -> Any:
    """Adds to the queries' gradient, and gives this step's gradients of the visiting keys and values."""
    wide = saved[2].dtype
    dq = saved[3].new_zeros(saved[3].shape, dtype=wide) if dq is None else dq
    dk, dv = k.new_zeros(k.shape, dtype=wide), v.new_zeros(v.shape, dtype=wide)
    for block in blocks:
        operands = (*(x[:, :, block.queries] for x in saved), k[:, :, block.keys], v[:, :, block.keys])
        grads = ATTENTION_BACKWARD.kernel(
            *operands, mask_part(mask, block.queries, block.columns), *_options(block, *options)
        )
        for total, part, grad in zip((dq, dk, dv), (block.queries, block.keys, block.keys), grads):
            total[:, :, part] += grad
    return dq, dk, dv


def _reordered(x: Tensor, parts: Sequence[slice]) -> Tensor:
    return torch.cat([x[:, :, part] for part in parts or [slice(0)]], 2)


def _located(runs: Runs) -> list[tuple[range, slice]]:
    """Each run that is not empty, with its place in the local tensor."""
    ends = [sum(map(len, runs[: count + 1])) for count in range(len(runs))]
    return [(run, slice(end - len(run), end)) for run, end in zip(runs, ends) if run]


def _common(first: Runs, second: Runs) -> Runs:
    return [both for a in first for b in second if (both := range(max(a.start, b.start), min(a.stop, b.stop)))]


def _places(wanted: Runs, held: Runs) -> tuple[slice, ...]:
    """Where the wanted positions are in a tensor that has the held ones."""
    return tuple(
        slice(place.start + both.start - run.start, place.start + both.stop - run.start)
        for want in wanted
        for run, place in sorted(_located(held), key=lambda item: item[0].start)
        for both in _common([want], [run])
    )


def _runs(length: int, count: int) -> Runs:
    return [range(start, start + size) for start, size in (share(length, count, index) for index in range(count))]


class Ring:
    """Lowers one attention node, forward or backward."""

    def __init__(self, to: Emitter, node: Node, axis: str) -> None:
        q, k, _, mask, self._causal, _ = node.args[-6:]
        self._to, self._node, self._ranks, self._me = to, node, to.line(axis), to.at[axis]
        self._mask_has_rows = mask is not None and mask.shape[2] > 1
        count = len(self._ranks)
        self._home = self._queries = [[run] for run in _runs(q.shape[2], count)]
        self._keys = [[run] for run in _runs(k.shape[2], count)]
        if self._causal:
            chunks = _runs(q.shape[2], 2 * count)
            self._queries = self._keys = [[chunks[rank], chunks[-1 - rank]] for rank in range(count)]

    def lower(self, inputs: list[Register]) -> list[Register]:
        registers, node = dict(zip(self._node.inputs, inputs)), self._node
        self._options = node.args[-1], replace_values(node.kwargs.get("dropout"), registers.get)
        inputs = inputs[: len(values_in(node.args))]
        mask = inputs.pop() if self._node.args[-3] is not None else None
        mask = self._trade(mask, self._home, self._queries) if mask and self._mask_has_rows else mask
        *saved, k, v = (self._trade(x, self._home, self._queries) for x in inputs)
        results = self._forward(saved[0], k, v, mask) if len(saved) == 1 else self._backward(tuple(saved), k, v, mask)
        return [self._trade(x, self._queries, self._home) for x in results]

    def _forward(self, q: Register, k: Register, v: Register, mask: Register | None) -> list[Register]:
        wide = self._node.outputs[1].dtype
        shapes, totals = [(*q.shape[:3], v.shape[3]), q.shape[:3]], list[Any]([None, None])
        for step in range(len(self._ranks)):
            args = (*totals, q, k, v, mask, self._blocks(step, q), *self._options)
            if step + 1 < len(self._ranks):  # sent first, so that it travels while this step is computed
                k, v = self._pass(k, step), self._pass(v, step)
            totals = self._continue(_attend, args, totals, [Register(shape, wide) for shape in shapes])
        return self._continue(
            _finish, (*totals, q.dtype), totals, [Register(shapes[0], q.dtype), Register(shapes[1], wide)]
        )

    def _backward(self, saved: tuple[Register, ...], k: Register, v: Register, mask: Register | None) -> list[Register]:
        q, wide = saved[3], saved[2].dtype
        dq, visiting = None, list[Register]()
        for step in range(len(self._ranks)):
            args = (dq, saved, k, v, mask, self._blocks(step, q), *self._options)
            results = [Register(x.shape, wide) for x in (q, k, v)]
            if step + 1 < len(self._ranks):
                k, v = self._pass(k, step), self._pass(v, step)
            dq, *own = self._continue(_attend_backward, args, [dq], results)
            for index, earlier in enumerate(visiting):
                own[index] = self._to.emit(
                    torch.add, (own[index], earlier), Register(earlier.shape, wide), in_place=Tensor.add_
                )
            visiting = [self._pass(x, step) for x in own]  # they follow their keys, and the last pass brings them home
        assert dq is not None
        return [
            x if wide == q.dtype else self._to.emit(Tensor.to, (x, q.dtype), Register(x.shape, q.dtype))
            for x in (dq, *visiting)
        ]

    def _continue(
        self, call: Any, args: tuple[Any, ...], totals: Sequence[Any], results: list[Register]
    ) -> list[Register]:
        """A call that updates running totals in place, or makes them if they are None."""
        return self._to.emit(call, args, results, overwrites=[pair for pair in zip(totals, results) if pair[0]])

    def _visitors(self, step: int) -> Runs:
        return self._keys[(self._me - step) % len(self._ranks)]

    def _blocks(self, step: int, q: Register) -> tuple[Block, ...]:
        return tuple(
            Block(
                rows,
                columns,
                slice(queries.start, queries.stop),
                slice(keys.start, keys.stop),
                self._causal and keys == queries,
            )
            for queries, rows in _located(self._queries[self._me])
            for keys, columns in _located(self._visitors(step))
            if q.bytes and (not self._causal or keys.start <= queries.start)
        )

    def _pass(self, x: Register, step: int) -> Register:
        ranks, shape = self._ranks, (*x.shape[:2], sum(map(len, self._visitors(step + 1))), *x.shape[3:])
        return self._to.shift(x, ranks, ranks[(self._me + 1) % len(ranks)], ranks[self._me - 1], shape)

    def _trade(self, x: Register, have: list[Runs], want: list[Runs]) -> Register:
        """From each rank's positions in `have` to those in `want`."""
        if have is want:
            return x
        leaving = [_common(have[self._me], runs) for runs in want]
        arriving = [_common(runs, want[self._me]) for runs in have]
        scatter, gather = (
            Cut(math.prod(x.shape[:2]), tuple(sum(map(len, runs)) for runs in each), math.prod(x.shape[3:]))
            for each in (leaving, arriving)
        )
        shape = (*x.shape[:2], sum(gather.lengths), *x.shape[3:])
        if have is self._home:  # zigzag chunks are in the order of their home ranks, but not the reverse
            order = _places([run for runs in leaving for run in runs], have[self._me])
            x = self._to.emit(_reordered, (x, order), Register(x.shape, x.dtype))
        x = self._to.deal(x, tuple(self._ranks), scatter, gather, shape)
        if want is self._home:
            order = _places(want[self._me], [run for runs in arriving for run in runs])
            x = self._to.emit(_reordered, (x, order), Register(shape, x.dtype))
        return x
