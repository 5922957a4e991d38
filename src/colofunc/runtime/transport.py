"""Moves buckets of tensors within a group of ranks. Each call starts the work, and gives the function that ends it.

`Transport` uses the backend's own collectives, as NCCL wants. `Pairwise` rebuilds them on sends and receives,
since gloo's gather and reduce-scatter move several times the bytes that they must. `Neighbourly` passes those
through shared memory where it can.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colofunc.core import compat
from colofunc.runtime.neighbours import neighbours

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
Messages = Sequence[tuple[int, Tensor]]  # each with its peer
Result = TypeVar("Result")

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_KNOWN = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
_CHUNK_BYTES = 1 << 20  # gloo moves a long message faster in pieces that the socket takes whole
_MAILED_BYTES = 1 << 24  # a longer message would leave a mailbox that large
_yield = getattr(os, "sched_yield", lambda: None)


def _flat(x: Tensor) -> Tensor:
    return x if x.dim() == 1 else x.reshape(-1)


def _packed(tensors: Tensors) -> Tensor:
    return _flat(tensors[0].contiguous()) if len(tensors) == 1 else torch.cat(list(map(_flat, tensors)))


def _parts(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Consecutive views. What is left of `flat` after them is padding."""
    sizes = [shape.numel() for shape in shapes]
    parts = flat.split_with_sizes([*sizes, len(flat) - sum(sizes)])
    return [part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, shapes)]


def _portable(x: Tensor) -> Tensor:
    """A flat view of a dense tensor, as bytes if a backend may not know its dtype (int16, fp8, complex)."""
    flat = x.as_strided((x.numel(),), (1,))
    return flat if x.dtype in _KNOWN else flat.view(torch.uint8)


def _shapes(tensors: Tensors) -> list[torch.Size]:
    return [x.shape for x in tensors]


def _copy_all(targets: Tensors, sources: Tensors) -> None:
    """Skips a source that already lies in its target."""
    pairs = [pair for pair in zip(targets, sources) if pair[0].data_ptr() != pair[1].data_ptr()]
    if pairs:
        compat.copy_each(*zip(*pairs))


def _batches(alone: Sequence[bool]) -> list[list[int]]:
    """Indices of the tensors that travel together: some alone, then all the others."""
    others = [index for index, flag in enumerate(alone) if not flag]
    return [[index] for index, flag in enumerate(alone) if flag] + ([others] if others else [])


def _taken(tensors: Tensors, batch: list[int]) -> Tensors:
    return [tensors[index] for index in batch]


def _gathered(batches: list[list[int]], waits: list[Callable[[], list[Tensor]]]) -> Callable[[], list[Tensor]]:
    """Waits for each batch, and gives the results in their first order."""

    def wait() -> list[Tensor]:
        results = {index: x for batch, end in zip(batches, waits) for index, x in zip(batch, end())}
        return [results[index] for index in range(len(results))]

    return wait if len(waits) > 1 else waits[0]


def _as_rows(pieces: Tensors) -> Tensor | None:
    """The matrix of which these are the rows, if they are a flat tensor's equal parts."""
    first, length = pieces[0], pieces[0].numel()
    for index, x in enumerate(pieces):
        if x.shape != (length,) or compat.storage_id(x) != compat.storage_id(first) or x.stride() != (1,):
            return None
        if x.storage_offset() != first.storage_offset() + index * length:
            return None
    return first.as_strided((len(pieces), length), (length, 1))


def _then(works: Sequence[Any], finish: Callable[[], Result]) -> Callable[[], Result]:
    def wait() -> Result:
        for work in works:
            work.wait()
        return finish()

    return wait


class Transport:
    """Lists with one entry for each rank are in the order of the group, in which this rank is number `index`.

    If `frugal`, on which all ranks must agree, it gives up some speed to hold less.
    """

    alone_bytes = 1 << 22  # from this size on, a message of its own is cheaper than a copy into a shared one

    def __init__(self, group: Any, index: int, size: int, frugal: bool = False) -> None:
        self.group, self.index, self.size = group, index, size
        self._peers = [(index + step) % size for step in range(1, size)]

    def begin(self) -> None:
        """Called before each run of a program."""

    def all_reduce(self, tensors: Tensors, op: str) -> Callable[[], list[Tensor]]:
        """May overwrite the tensors."""
        batches = self._by_size(tensors)
        return _gathered(batches, [self._all_reduce(_taken(tensors, batch), op) for batch in batches])

    def _all_reduce(self, tensors: Tensors, op: str) -> Callable[[], list[Tensor]]:
        flat = _packed(tensors)
        work = dist.all_reduce(flat, _OPS[op], self.group, async_op=True)
        return _then([work], functools.partial(_parts, flat, _shapes(tensors)))

    def all_gather(self, tensors: Tensors, targets: Sequence[Tensors]) -> Callable[[], Any]:
        """Fills `targets[rank]` with that rank's `tensors`."""
        waits = [self._all_gather(_taken(tensors, batch), own, rows) for batch, own, rows in self._in_rows(targets)]
        return lambda: [wait() for wait in waits]

    def _all_gather(self, tensors: Tensors, targets: Sequence[Tensors], rows: Tensor) -> Callable[[], None]:
        _copy_all(_parts(rows[self.index], _shapes(tensors)), tensors)

        def unpack() -> None:
            for row, pieces in zip(rows, targets):
                _copy_all(pieces, _parts(row, _shapes(pieces)))

        work = compat.all_gather_single(_portable(rows), _portable(rows[self.index]), self.group, async_op=True)
        return _then([work], unpack)

    def reduce_scatter(self, pieces: Sequence[Tensors], op: str) -> Callable[[], list[Tensor]]:
        """Gives the reduction of every rank's `pieces[index]`."""
        found = self._in_rows(pieces)
        return _gathered(
            [batch for batch, *_ in found], [self._reduce_scatter(own, rows, op) for _, own, rows in found]
        )

    def _reduce_scatter(self, pieces: Sequence[Tensors], rows: Tensor, op: str) -> Callable[[], list[Tensor]]:
        for row, own in zip(rows, pieces):
            _copy_all(_parts(row, _shapes(own)), own)
        flat = torch.empty_like(rows[0])
        work = compat.reduce_scatter_single(flat, rows.view(-1), _OPS[op], self.group, async_op=True)
        return _then([work], functools.partial(_parts, flat, _shapes(pieces[self.index])))

    def all_to_all(self, pieces: Sequence[Tensors], targets: Sequence[Tensors]) -> Callable[[], None]:
        """Fills `targets[rank]` with that rank's `pieces[index]`."""
        sends, receives, packed = [], [], []
        for peer in self._peers:
            sends += [(peer, _packed(_taken(pieces[peer], batch))) for batch in self._by_size(pieces[peer])]
            for batch in self._by_size(targets[peer]):
                wanted = _taken(targets[peer], batch)
                direct = len(wanted) == 1 and wanted[0].is_contiguous()
                receives.append((peer, wanted[0] if direct else wanted[0].new_empty(sum(x.numel() for x in wanted))))
                packed += [] if direct else [(wanted, receives[-1][1])]
        wait = self.exchange(sends, receives)
        _copy_all(targets[self.index], pieces[self.index])

        def unpack() -> None:
            wait()
            for wanted, flat in packed:
                _copy_all(wanted, _parts(flat, _shapes(wanted)))

        return unpack

    def exchange(self, sends: Messages, receives: Messages) -> Callable[[], Any]:
        """Dense tensors to and from peers, in order for each pair. All of them progress together."""
        messages = [(dist.irecv, *item) for item in receives] + [(dist.isend, *item) for item in sends]
        ops = [dist.P2POp(op, _portable(x), group=self.group, group_peer=peer) for op, peer, x in messages if x.numel()]
        return _then(dist.batch_isend_irecv(ops) if ops else [], lambda: messages)

    def _by_size(self, tensors: Tensors) -> list[list[int]]:
        return _batches([x.nbytes >= self.alone_bytes for x in tensors])

    def _in_rows(self, pieces: Sequence[Tensors]) -> list[tuple[list[int], list[Tensors], Tensor]]:
        """Each batch of tensors, with its pieces and a buffer that has a row for each rank.

        Sizes alone decide the batches, since strides may differ between ranks. A tensor that travels alone, and whose
        pieces already lie in rows, is its own buffer, so a matmul has written it straight into its bucket. The
        backends want equal rows, so the others' short ones end in padding that nobody reads.
        """
        found = []
        for batch in _batches([x.nbytes * self.size >= self.alone_bytes for x in pieces[0]]):
            taken = [_taken(own, batch) for own in pieces]
            rows = _as_rows([own[0] for own in taken]) if len(batch) == 1 else None
            if rows is None:
                rows = taken[0][0].new_empty(self.size, max(sum(x.numel() for x in own) for own in taken))
            found.append((batch, taken, rows))
        return found


class Pairwise(Transport):
    alone_bytes = 1 << 18

    def _all_reduce(self, tensors: Tensors, op: str) -> Callable[[], list[Tensor]]:
        """One round trip, where that beats a ring's several. Between two ranks it sends no more bytes."""
        if sum(x.nbytes for x in tensors) > (2 * _CHUNK_BYTES if self.size == 2 else self.alone_bytes // self.size**2):
            return super()._all_reduce(tensors, op)
        flat, shapes = _packed(tensors), _shapes(tensors)
        terms = [flat if rank == self.index else torch.empty_like(flat) for rank in range(self.size)]
        wait = self.exchange([(peer, flat) for peer in self._peers], [(peer, terms[peer]) for peer in self._peers])

        def reduce() -> list[Tensor]:
            wait()
            total = flat if self.index < 2 else terms[0]
            for term in terms[1:]:  # in the same order everywhere, so that replicas keep equal bits
                terms[0] = _COMBINE[op](terms[0], term, out=total)
            return _parts(total, shapes)

        return reduce

    def all_gather(self, tensors: Tensors, targets: Sequence[Tensors]) -> Callable[[], None]:
        return self.all_to_all([tensors] * self.size, targets)

    def reduce_scatter(self, pieces: Sequence[Tensors], op: str) -> Callable[[], list[Tensor]]:
        own = pieces[self.index]
        terms = [own if rank == self.index else [x.new_empty(x.shape) for x in own] for rank in range(self.size)]
        wait = self.all_to_all(pieces, terms)

        def reduce() -> list[Tensor]:
            wait()
            totals = terms[self._peers[0]]
            for rank in (*self._peers[1:], self.index):
                for total, term in zip(totals, terms[rank]):
                    _COMBINE[op](total, term, out=total)
            return list(totals)

        return reduce

    def exchange(self, sends: Messages, receives: Messages) -> Callable[[], Any]:
        # gloo's I/O thread spins for whole time slices if it takes the core while this one holds a socket's lock.
        # After a yield it has no work left, and this one has a fresh slice.
        _yield()
        works = [self.group.recv([chunk], peer, 0) for peer, x in receives for chunk in _chunks(x)]
        for peer, chunk in ((peer, chunk) for peer, x in sends for chunk in _chunks(x)):
            _yield()
            works.append(self.group.send([chunk], peer, 0))
        return _then(works, lambda: sends)


class Neighbourly(Pairwise):
    def __init__(self, group: Any, index: int, size: int, frugal: bool = False) -> None:
        super().__init__(group, index, size)
        self._neighbours, self._most_bytes = neighbours(group), _CHUNK_BYTES // size if frugal else _MAILED_BYTES

    def begin(self) -> None:
        for neighbour in self._neighbours.values():
            neighbour.outbox.keep_pace()

    def all_to_all(self, pieces: Sequence[Tensors], targets: Sequence[Tensors]) -> Callable[[], None]:
        pieces, targets, arriving = list(pieces), list(targets), []
        for peer, (outbox, inbox) in self._neighbours.items():
            if self._is_mailed(peer, pieces[peer]):
                outbox.send([x.contiguous() for x in pieces[peer]])
                pieces[peer] = ()
            if self._is_mailed(peer, targets[peer]):
                dense = [x if x.is_contiguous() else x.new_empty(x.shape) for x in targets[peer]]
                arriving.append((inbox.receive(dense), targets[peer], dense))
                targets[peer] = ()
        others = super().all_to_all(pieces, targets)

        def unpack() -> None:
            for wait, wanted, dense in arriving:
                wait()
                _copy_all(wanted, dense)
            others()

        return unpack

    def exchange(self, sends: Messages, receives: Messages) -> Callable[[], Any]:
        (near_sends, far_sends), (near_receives, far_receives) = self._sorted(sends), self._sorted(receives)
        far = [super().exchange(far_sends, far_receives)] if far_sends or far_receives else []
        for peer, x in near_sends:
            self._neighbours[peer].outbox.send([x])
        waits = [self._neighbours[peer].inbox.receive([x]) for peer, x in near_receives] + far
        return lambda: [wait() for wait in waits]

    def _sorted(self, messages: Messages) -> tuple[Messages, Messages]:
        """Those for mailboxes, and those for gloo."""
        near = [(peer, x) for peer, x in messages if self._is_mailed(peer, [x])]
        return near, [(peer, x) for peer, x in messages if not self._is_mailed(peer, [x])]

    def _is_mailed(self, peer: int, tensors: Tensors) -> bool:
        """Both ends of a message decide alike."""
        return peer in self._neighbours and 0 < sum([x.nbytes for x in tensors]) <= self._most_bytes


def _chunks(x: Tensor) -> Tensors:
    if x.nbytes > _CHUNK_BYTES:
        return x.view(-1).split(_CHUNK_BYTES // x.element_size())
    return [x] if x.nbytes else []


def transport_for(device: torch.device) -> type[Transport]:
    return Neighbourly if device.type == "cpu" else Transport
