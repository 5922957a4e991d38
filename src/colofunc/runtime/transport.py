"""Moves buckets of tensors within a group of ranks. Each call starts the work, and gives the function that ends it.

`Transport` uses the backend's own collectives, as NCCL wants. `Pairwise` rebuilds them on sends and receives,
since gloo's gather and reduce-scatter move several times the bytes that they must.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colofunc.core import compat

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
Result = TypeVar("Result")

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_ALONE_BYTES = 1 << 18  # from this size on, a message of its own is cheaper than a copy into a shared one


def _packed(tensors: Tensors) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].contiguous().view(-1)
    return torch.cat([x.reshape(-1) for x in tensors])


def _parts(flat: Tensor, like: Tensors) -> list[Tensor]:
    sizes = [x.numel() for x in like]
    return [part.view(x.shape) for part, x in zip(flat[: sum(sizes)].split_with_sizes(sizes), like)]


def _copy_all(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources):
        if target.data_ptr() != source.data_ptr() or not source.is_contiguous():  # else it is already there
            target.copy_(source)


def _batches(tensors: Tensors, alone: int) -> list[list[int]]:
    """Indices of the tensors that travel together: each large one alone, then all the small ones."""
    small = [index for index, x in enumerate(tensors) if x.nbytes < alone]
    return [[index] for index, x in enumerate(tensors) if x.nbytes >= alone] + ([small] if small else [])


def _then(works: Sequence[Any], finish: Callable[[], Result]) -> Callable[[], Result]:
    def wait() -> Result:
        for work in works:
            work.wait()
        return finish()

    return wait


class Transport:
    """Lists with one entry for each rank are in the order of the group, in which this rank is number `index`."""

    def __init__(self, group: Any, index: int, size: int) -> None:
        self.group, self.index, self.size = group, index, size

    def all_reduce(self, tensors: Tensors, op: str) -> Callable[[], list[Tensor]]:
        """May overwrite the tensors."""
        flat = _packed(tensors)
        return _then([dist.all_reduce(flat, _OPS[op], self.group, async_op=True)], lambda: _parts(flat, tensors))

    def all_gather(self, tensors: Tensors, targets: Sequence[Tensors]) -> Callable[[], None]:
        """Fills `targets[rank]` with that rank's `tensors`."""
        rows = self._rows(targets)
        _copy_all(_parts(rows[self.index], tensors), tensors)

        def unpack() -> None:
            for row, pieces in zip(rows, targets):
                _copy_all(pieces, _parts(row, pieces))

        return _then([compat.all_gather_single(rows.view(-1), rows[self.index], self.group, async_op=True)], unpack)

    def reduce_scatter(self, pieces: Sequence[Tensors], op: str) -> Callable[[], list[Tensor]]:
        """Gives the reduction of every rank's `pieces[index]`."""
        rows = self._rows(pieces)
        for row, own in zip(rows, pieces):
            _copy_all(_parts(row, own), own)
        flat = torch.empty_like(rows[0])
        work = compat.reduce_scatter_single(flat, rows.view(-1), _OPS[op], self.group, async_op=True)
        shapes = [torch.empty(x.shape, device="meta") for x in pieces[self.index]]  # the pieces themselves can go
        return _then([work], lambda: _parts(flat, shapes))

    def all_to_all(self, pieces: Sequence[Tensors], targets: Sequence[Tensors]) -> Callable[[], None]:
        """Fills `targets[rank]` with that rank's `pieces[index]`."""
        sends, receives, unpacked = [], [], []
        for peer in [(self.index + step) % self.size for step in range(1, self.size)]:
            sends += [
                (peer, _packed([pieces[peer][i] for i in batch])) for batch in _batches(pieces[peer], _ALONE_BYTES)
            ]
            for batch in _batches(targets[peer], _ALONE_BYTES):
                wanted = [targets[peer][i] for i in batch]
                direct = len(wanted) == 1 and wanted[0].is_contiguous()
                flat = wanted[0].view(-1) if direct else wanted[0].new_empty(sum(x.numel() for x in wanted))
                receives.append((peer, flat))
                unpacked += [] if direct else [(wanted, flat)]
        wait = self.exchange(sends, receives)
        _copy_all(targets[self.index], pieces[self.index])

        def unpack() -> None:
            wait()
            for wanted, flat in unpacked:
                _copy_all(wanted, _parts(flat, wanted))

        return unpack

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> Callable[[], Any]:
        """Dense tensors to and from peers, in order for each pair. All of them progress together."""
        messages = [(dist.irecv, *item) for item in receives] + [(dist.isend, *item) for item in sends]
        ops = [dist.P2POp(op, x, group=self.group, group_peer=peer) for op, peer, x in messages if x.numel()]
        return _then(dist.batch_isend_irecv(ops) if ops else [], lambda: messages)

    def _rows(self, pieces: Sequence[Tensors]) -> Tensor:
        """A row for each rank. The backends want them equal, so short ones end in padding that nobody reads."""
        return pieces[0][0].new_empty(self.size, max(sum(x.numel() for x in own) for own in pieces))


class Pairwise(Transport):
    def all_reduce(self, tensors: Tensors, op: str) -> Callable[[], list[Tensor]]:
        if sum(x.nbytes for x in tensors) * (self.size - 1) < _ALONE_BYTES:  # one round trip beats a ring's several
            return self.reduce_scatter([tensors] * self.size, op)
        batches = _batches(tensors, _ALONE_BYTES)
        waits = [super(Pairwise, self).all_reduce([tensors[index] for index in batch], op) for batch in batches]

        def wait() -> list[Tensor]:
            results = {index: x for batch, end in zip(batches, waits) for index, x in zip(batch, end())}
            return [results[index] for index in range(len(tensors))]

        return wait

    def all_gather(self, tensors: Tensors, targets: Sequence[Tensors]) -> Callable[[], None]:
        return self.all_to_all([tensors] * self.size, targets)

    def reduce_scatter(self, pieces: Sequence[Tensors], op: str) -> Callable[[], list[Tensor]]:
        own = pieces[self.index]
        terms = [own if rank == self.index else [x.new_empty(x.shape) for x in own] for rank in range(self.size)]
        arrived = self.all_to_all(pieces, terms)

        def reduce() -> list[Tensor]:
            arrived()
            totals = terms[self.index == 0]
            for rank in range(self.size):  # in the same order everywhere, so that replicas keep equal bits
                if rank != (self.index == 0):
                    for total, term in zip(totals, terms[rank]):
                        _COMBINE[op](total, term, out=total)
            return list(totals)

        return reduce

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> Callable[[], Any]:
        works = [self.group.recv([x], peer, 0) for peer, x in receives if x.numel()]
        works += [self.group.send([x], peer, 0) for peer, x in sends if x.numel()]
        return _then(works, lambda: sends)


def transport_for(device: torch.device) -> type[Transport]:
    return Pairwise if device.type == "cpu" else Transport
