"""Runs batches through the model's parts, and holds the cache.

Each step moves every batch in flight on by one stage, so a pipeline's stages all work at once, on different requests.
Without a pipeline there is one stage, and a batch is through in one step.
"""

import itertools
import math
import zlib
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy
import torch
from torch import Tensor

from colofunc.api.placed import Placed, place_on
from colofunc.api.placement import moved, unshard
from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout, Partial
from colofunc.core.mesh import Mesh
from colofunc.core.spec import layout_of
from colofunc.inference import sampling
from colofunc.inference.decoders import Decoder, Params
from colofunc.inference.parts import Part, cache_rank, on_rank, parts_of, weights_by_part
from colofunc.inference.scheduler import Batch, Row
from colofunc.inference.weights import axes_of, wrap
from colofunc.runtime.agreement import together


def padded(count: int, most: int) -> int:
    """The next of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on. Up to 16, the time goes into reading the weights."""
    power = 1 << (count - 1).bit_length()
    return min(most, power * 3 // 4 if 16 < count <= power * 3 // 4 else power)


class _Stage(NamedTuple):
    """Indices of parts that are mostly on one rank. From `alone` up to `shared`, they need no other."""

    start: int
    alone: int
    shared: int
    end: int


def _stages(parts: list[Part]) -> list[_Stage]:
    stages = []
    for _, run in itertools.groupby(range(len(parts)), lambda index: parts[index].rank):
        indices = list(run)
        start, end = indices[0], indices[-1] + 1
        alone = start + parts[start].straddles
        stages.append(_Stage(start, alone, next((i for i in range(alone, end) if parts[i].straddles), end), end))
    return stages


@dataclass(eq=False)
class _Flight:
    batch: Batch
    x: Placed  # the tokens, then the residual stream, then the logits
    positions: Placed
    pages: list[Placed]  # as `attention.attend` takes them
    copies: Tensor | None  # this lane's sources and targets
    digest: int  # of the tokens

    @property
    def rows(self) -> int:
        return max(len(work.rows) for work in self.batch)


class Pipeline:
    def __init__(self, decoder: Decoder, params: Params, mesh: Mesh) -> None:
        self._decoder, self._mesh, self._device = decoder, mesh, mesh.device
        self._sizes, self._at = mesh.shape, place_on(mesh)
        self._axes = axes_of(params, decoder.head_width, self._sizes)
        self._parts = parts_of(params, decoder, self._axes, mesh)
        self._homes = [cache_rank(layer, self._axes, mesh) for layer in self._parts[1:-1]]
        self.lanes = math.prod(self._sizes[axis] for axis in self._axes.lanes)
        self._by_lane, self._by_data = (
            layout_of(dict.fromkeys(axes, 0), (self.lanes,), self._sizes)
            for axes in (self._axes.lanes, self._axes.data)
        )
        self._entries = [on_rank(self._by_data, part.entry, self._axes, mesh) for part in self._parts]
        self._lane = int(self._by_lane.positions((self.lanes,), 0, self._sizes, self._at))
        key = params["layers"][0]["attention"]["key"]["weight"]
        self._dtype, self._heads = key.dtype, (len(key) // decoder.head_width, decoder.head_width)

        self.caches: list[Placed] = []
        self._stages = _stages(self._parts)
        self._flights: deque[_Flight | None] = deque([None] * self.stages, self.stages)

    @property
    def stages(self) -> int:
        return len(self._stages)

    @property
    def token_bytes(self) -> int:
        """Of the cache, on the rank that has the most layers."""
        heads = self._heads[0] // math.prod(self._sizes[axis] for axis in self._axes.heads)
        return 2 * heads * self._heads[1] * self._dtype.itemsize * max(map(self._homes.count, self._homes))

    def configure(self, blocks: int, block_size: int, max_length: int, max_sequences: int, step_tokens: int) -> None:
        self._size, self._width = block_size, -(-max_length // block_size)
        self._sequences, self._tokens = max_sequences, step_tokens
        self._cache_shape = (self.lanes, 2, blocks, block_size, *self._heads)
        self._turns: tuple[Tensor, ...] = ()
        if self._decoder.angles:
            angles = self._decoder.angles(torch.arange(max_length, device=self._device), self._dtype)
            self._turns = angles.cos(), angles.sin()

    def allocate(self) -> None:
        """Makes each layer's cache, on the ranks that run its attention."""
        split, shape = Layout.of(self._by_lane.splits() | self._axes.heads.splits()), self._cache_shape
        local, caches = split.local_shape(shape, self._sizes, self._at), []
        with together(self._mesh.size > 1):  # only some stages may lack the memory
            for home in self._homes:
                layout = on_rank(split, home, self._axes, self._mesh)
                piece = self._empty(local) if layout.holds(self._at) else None
                caches.append(wrap(piece, shape, self._dtype, layout, self._mesh, self._device))
        self.caches = caches

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        try:
            return torch.empty(shape, dtype=self._dtype, device=self._device)
        except RuntimeError as error:  # on a CPU it is no OutOfMemoryError
            size = (blocks := self._cache_shape[2]) * self._size * self.token_bytes / 2**30
            raise Error(
                f"Engine: {self._device} has no room for a cache of {blocks} blocks, which takes {size:.1f} GiB. "
                "Give fewer blocks, or a smaller max_length."
            ) from error

    def swap(self, params: Params) -> None:
        """For params that lie as the old ones did."""
        for part, weights in zip(self._parts, weights_by_part(params, self._decoder, self._axes, self._mesh)):
            part.hold(weights)

    def clear(self) -> None:
        """Drops the batches in flight."""
        self._flights.extend([None] * self.stages)

    def step(self, batch: Batch | None) -> list[tuple[Row, sampling.Pick]]:
        """Starts a batch, and gives the results of the one that leaves the last stage."""
        if not self.caches:
            self.allocate()
        self._flights.appendleft(self._start(batch) if batch else None)
        busy = [(stage, flight) for stage, flight in zip(self._stages, self._flights) if flight]
        # All stages work alone at the same time. Otherwise one would wait for a neighbour that is still at work.
        for phase in range(3):
            for stage, flight in reversed(busy):
                for index in range(stage[phase], stage[phase + 1]):
                    self._run(index, flight)
        for stage, flight in reversed(busy):
            if stage.end < len(self._parts):
                self._bring(flight, stage.end)
        last, self._flights[-1] = self._flights[-1], None
        return self._results(last) if last and last.rows else []

    def _piece(self, whole: numpy.ndarray, layout: Layout) -> Tensor:
        return layout.piece(torch.from_numpy(whole), self._sizes, self._at).to(self._device, non_blocking=True)

    def _placed(self, whole: numpy.ndarray, layout: Layout) -> Placed:
        piece = self._piece(whole, layout)
        return wrap(piece, whole.shape, piece.dtype, layout, self._mesh, self._device)

    def _start(self, batch: Batch) -> _Flight:
        count, size = padded(max(work.tokens for work in batch), self._tokens), self._size
        sequences = min(count, self._sequences)
        tokens, positions = numpy.zeros((2, self.lanes, count), "i8")
        slots, tables = numpy.full((self.lanes, count), -1), numpy.zeros((self.lanes, sequences, self._width), "i4")
        starts, lengths = (numpy.zeros((self.lanes, sequences + extra), "i4") for extra in (1, 0))
        for lane, work in enumerate(batch):
            chunks, own = work.chunks, slice(work.tokens)
            tokens[lane, own] = [token for chunk in chunks for token in chunk.tokens]
            positions[lane, own] = [at for new, start, _ in chunks for at in range(start, start + len(new))]
            counts = [len(chunk.tokens) for chunk in chunks] + [0] * (sequences - len(chunks))
            starts[lane, 1:] = numpy.cumsum(counts)
            for row, (new, start, blocks) in enumerate(chunks):
                tables[lane, row, : len(blocks)], lengths[lane, row] = blocks, start + len(new)
            pages, offsets = divmod(positions[lane, own], size)
            slots[lane, own] = tables[lane, numpy.arange(sequences).repeat(counts), pages].astype("i8") * size + offsets

        turns = []
        if self._turns:
            here = self._piece(positions, self._by_lane)
            shape = (self.lanes, count, self._turns[0].shape[1])
            turns = [wrap(x[here], shape, x.dtype, self._by_lane, self._mesh, self._device) for x in self._turns]
        copies = batch[self._lane].copies
        return _Flight(
            batch,
            self._placed(tokens, self._by_data),
            self._placed(positions, self._by_data),
            [self._placed(x, self._by_lane) for x in (slots, tables, starts, lengths)] + turns,
            torch.tensor(copies, device="cpu").T.to(self._device, non_blocking=True) if copies else None,
            zlib.crc32(tokens.tobytes() + positions.tobytes()),
        )

    def _bring(self, flight: _Flight, index: int) -> None:
        """Sends the residual stream to where a part starts, unless it is there."""
        if flight.x.form.layout != (layout := self._entries[index]):
            flight.x = cast(Placed, moved([flight.x], [layout], plain=False)[0])

    def _run(self, index: int, flight: _Flight) -> None:
        part = self._parts[index]
        if index == 0:
            flight.x = part(flight.x, flight.positions)
            return
        self._bring(flight, index)
        if index <= len(self.caches):
            cache = self.caches[index - 1]
            if flight.copies is not None and (piece := cache.cell.get()) is not None:
                piece.index_copy_(2, flight.copies[1], piece.index_select(2, flight.copies[0]))
            flight.x = part(flight.x, cache, *flight.pages)
        elif flight.rows:
            flight.x = part(self._rows(flight))

    def _rows(self, flight: _Flight) -> Placed:
        """Only the tokens whose logits are needed go through the head."""
        if all(len(work.rows) == work.tokens for work in flight.batch):  # as in decoding
            return flight.x
        x, places = flight.x, numpy.zeros((self.lanes, padded(flight.rows, self._tokens), 1), "i8")
        for lane, work in enumerate(flight.batch):
            places[lane, : len(work.rows), 0] = [row.place for row in work.rows]
        if (piece := x.cell.get()) is not None:
            piece = piece.take_along_dim(self._piece(places, self._by_data), 1)
        return wrap(
            piece, (*places.shape[:2], x.shape[2]), x.dtype, x.form.layout or REPLICATED, self._mesh, self._device
        )

    def _results(self, flight: _Flight) -> list[tuple[Row, sampling.Pick]]:
        """One rank samples each row, and one sum tells all ranks. So they agree even if their logits do not."""
        logits, layout, (_, count, vocabulary) = flight.x.cell.get(), flight.x.form.layout or REPLICATED, flight.x.shape
        top = max(row.ask.top for work in flight.batch for row in work.rows)
        top = top and padded(top, vocabulary)
        table = torch.zeros(self.lanes * count + 1, 2 + 2 * top, dtype=torch.float64, device=self._device)
        if logits is not None and not any(index for axis, index in self._at.items() if not layout[axis]):
            places = layout.positions(tuple(flight.x.shape), 1, self._sizes, self._at).tolist()
            rows = flight.batch[self._lane].rows
            if asks := [rows[place].ask for place in places if place < len(rows)]:
                table[self._lane * count + places[0] :][: len(asks)] = sampling.pick(logits[0, : len(asks)], asks, top)
        if (ranks := math.prod(self._sizes.values())) > 1:
            table[-1].fill_(flight.digest)
            pending = Layout.of({axis: Partial() for axis, size in self._sizes.items() if size > 1})
            table = unshard(wrap(table, table.shape, table.dtype, pending, self._mesh, self._device))
        found = table.tolist()
        if ranks > 1 and found[-1][0] != ranks * flight.digest:
            raise Error("Engine: the ranks have different requests. Every rank must make the same calls, in one order.")
        return [
            (row, sampling.read(found[lane * count + place], row.ask))
            for lane, work in enumerate(flight.batch)
            for place, row in enumerate(work.rows)
        ]
