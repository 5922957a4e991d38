"""The time and memory of a plan, from a chain of layers: a millisecond, where building a program takes seconds.

Arrays have an entry for each layer, for each stage, or for each rank along `pp`.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from colofunc.compiler.overlap import bucket_bytes
from colofunc.planner import orders
from colofunc.planner.grid import Grid
from colofunc.planner.layers import Table
from colofunc.planner.plan import Plan
from colofunc.schedules import Costs


@dataclass(frozen=True)
class Training:
    """What a step asks beyond its layers."""

    rows: int  # of the whole batch
    moments: float = 2  # the optimizer's bytes for each of the params'
    holds_gradients: bool = True  # whether the update waits for all of them, as it does under clipping
    batch_bytes: int = 0
    other_bytes: int = 0  # of the function's other arguments and its constants, which every rank holds whole
    overlap: bool = True  # whether communication runs beside computation, on devices that can do both


class Actions(NamedTuple):
    forward: Any
    input_grad: Any
    weight_grad: Any
    link: Any


def microbatch_rows(plan: Plan, training: Training) -> float:
    """The mean, on the fullest rank."""
    return -(-training.rows // plan.dp) / plan.microbatches


def layer_times(table: Table, grid: Grid, rank: int, rows: float) -> Any:
    """Forward and backward, with their all-reduces, if that rank along `pp` ran them."""
    (alpha, beta), (counts, sizes) = grid.tp[:, rank], (table.all_reduces[::2], table.all_reduces[1::2])
    return table.passes(grid.devices[rank], rows) + alpha * counts + beta * rows * sizes


class Estimate:
    """`starts` has the first layer of each stage. The plan's cuts and its budget are not read."""

    def __init__(self, plan: Plan, starts: tuple[int, ...], table: Table, grid: Grid, training: Training) -> None:
        self.plan, self.starts, self._table, self._grid, self._training = plan, starts, table, grid, training
        self._shape = (plan.schedule, plan.pp, plan.chunks) if plan.pp > 1 else ("1f1b", 1, None)
        placement, self._kinds = orders.outline(*self._shape)
        self._ranks = numpy.array(placement)
        self._stage_of = numpy.repeat(numpy.arange(len(starts)), numpy.diff([*starts, len(table)]))
        self._rows = microbatch_rows(plan, training)
        self._working = table["working"] + table["scratch"] / numpy.ceil(self._rows)  # for each row
        self._inputs = numpy.full(plan.pp, training.batch_bytes / plan.dp + training.other_bytes)
        self._overlaps = training.overlap and grid.overlaps
        # An update that needs only its own leaf is shared out under plain data parallelism too.
        self._zero = max(plan.zero, int(not training.holds_gradients)) if plan.dp > 1 else 0
        self._each_action = plan.keep == "action"  # whether ZeRO gathers and scatters that often

        self._trained, self._shared = table["params"].copy(), numpy.zeros(plan.pp)
        self._ties: list[tuple[float, list[int]]] = []  # the weights that several ranks hold
        for size, readers in table.tied.values():
            owners = {placement[self._stage_of[index]]: index for index in reversed(readers)}
            self._trained[list(owners.values())] += size
            if len(owners) > 1:
                self._ties.append((size, sorted(owners)))
                self._shared[list(owners)] += size
        self._own = self._by_rank(self._by_stage(self._trained))
        self._bucket = bucket_bytes(int(self.kept["parameters"].max() + self.kept["optimizer"].max()))

    def _by_stage(self, layers: Any, combine: Any = numpy.add) -> Any:
        return combine.reduceat(layers, self.starts, axis=-1)

    def _by_rank(self, stages: Any, combine: Any = numpy.add) -> Any:
        combine.at(found := numpy.zeros(self.plan.pp), self._ranks, stages)
        return found

    def _largest(self, layers: Any) -> Any:
        return self._by_rank(self._by_stage(layers, numpy.maximum), numpy.maximum)

    def _split(self, stage: int) -> int:
        return self.plan.dp if self._zero >= stage else 1

    @functools.cached_property
    def _order(self) -> orders.Order:
        name, ranks, chunks = self._shape
        return orders.order_of(name, ranks, orders.shortened(name, ranks, self.plan.microbatches), chunks)

    # Memory

    @functools.cached_property
    def kept(self) -> dict[str, Any]:
        """The bytes that last from step to step."""
        weights = self._own + self._by_rank(self._by_stage(self._table["frozen"]))
        return {
            "parameters": weights / self._split(3),
            "optimizer": self._training.moments * self._own / self._split(1),
        }

    @functools.cached_property
    def gradients(self) -> Any:
        """Those that are summed over microbatches, or that wait for the update."""
        if self.plan.microbatches == 1:
            return self._own / self._split(1) if self._training.holds_gradients else self._shared
        scattered = self._split(2) if self._each_action else 1
        return self._shared + (self._own - self._shared) / scattered

    @functools.cached_property
    def buffers(self) -> Any:
        """Gathered and narrowed weights, and gradients on their way: a layer's is there twice as it joins a sum."""
        table, waves = self._table, self.plan.microbatches if self._each_action and self._zero >= 2 else 1
        travelling = numpy.minimum(waves * self._own, min(1 + waves, 4) * self._bucket) * (self.plan.dp > 1)
        if self._zero == 2 and waves > 1:  # the last leaf's is still in flight during the next microbatch
            travelling = numpy.maximum(travelling, self._largest(table["largest"]))
        if self._zero == 3 and self._each_action:
            largest = self._largest(table["gathered"])
            copies = numpy.minimum(largest + self._bucket, 2 * largest) + largest
        else:
            copies = self._by_rank(self._by_stage(table["gathered" if self._zero == 3 else "narrowed"]))
        return copies + 2 * self._largest(self._trained) + travelling

    @property
    def state(self) -> Any:
        """All but the activations."""
        return sum(self.kept.values()) + self.gradients + self.buffers + self._inputs

    @functools.cached_property
    def activations(self) -> Any:
        """With nothing computed again."""
        table, before = self._table, self._table["saved"].cumsum()
        later = self._by_stage(before, numpy.maximum)[self._stage_of] - before  # is freed before a layer's backward
        held = self._order.peaks(*(self._by_stage(table[name]) for name in ("saved", "saved_for_weight_grad")))
        return numpy.ceil(self._rows) * (held + self._largest(self._working - later))

    @functools.cached_property
    def least_activations(self) -> Any:
        """With the forward pass run twice, in spans of the best length."""
        table = self._table
        entering = numpy.append(0, table["output"][:-1])
        late, counts = self._by_stage(table["saved_for_weight_grad"]), numpy.diff([*self.starts, len(table)])
        first, others, usual = (
            entering[[*self.starts]],
            self._by_stage(entering),
            self._by_stage(table["saved"]) / counts,
        )
        options = [
            self._order.peaks(first + (others - first) / span, late)
            + numpy.maximum(self._largest(table["saved"] + self._working), span * self._by_rank(usual, numpy.maximum))
            for span in (1, 2, 4, 8)
        ]
        return numpy.minimum(numpy.ceil(self._rows) * numpy.min(options, 0), self.activations)

    def memory(self, budget: int | None) -> dict[str, Any]:
        """By kind, at each rank's peak."""
        activations, gradients = self.activations, self.gradients
        if budget is not None:
            activations = numpy.clip(budget, self.least_activations, activations)
        elif self.plan.microbatches == 1:  # gradients then appear only as activations go
            gradients = numpy.maximum(gradients - activations, 0)
        fed = {"activations": activations, "inputs": self._inputs}
        return {**self.kept, "gradients": gradients, "buffers": self.buffers, **fed}

    @property
    def recomputes(self) -> bool:
        """Whether recomputation is worth trying. What a W action reads is kept in any case."""
        return "W" not in self._kinds

    def loads(self, limits: Any, recomputing: bool) -> tuple[Any, Any]:
        """For other cuts: the bytes that each layer would add to each stage, and the room that each stage has."""
        table, ranks, chunks = self._table, self._ranks, len(self.starts) // self.plan.pp
        lasting = (sum(self.kept.values()) + self.gradients).sum() / max((self._trained + table["frozen"]).sum(), 1)
        held = self._order.peaks(*numpy.ones((2, len(ranks))))[ranks] / chunks
        each = numpy.ceil(self._rows) * table["output" if recomputing else "saved"]
        loads = lasting * (self._trained + table["frozen"]) + held[:, None] * each
        working = numpy.ceil(self._rows) * self._largest(self._working + recomputing * table["saved"])
        return loads, ((limits - self.buffers - self._inputs - working) / chunks)[ranks]

    # Time

    def _traffic(self, ranks: Any, size: Any, whole: bool = False, weights: bool = False) -> Any:
        """Of a gather or a reduce-scatter over `dp`, or if `whole` an all-reduce. Each bucket is a collective."""
        alpha, beta = (self._grid.dp if whole else self._grid.pieces)[:, ranks]
        return alpha * numpy.ceil(size / self._message[weights]) + beta * size

    @functools.cached_property
    def _message(self) -> tuple[float, float]:
        """The mean bytes of a bucket of gradients, and of ZeRO-3's weights. No leaf is cut to fit one."""
        table, trained = self._table, self._trained
        leaves = (trained / numpy.maximum(table["largest"], self._bucket)).sum()
        if not leaves:
            return self._bucket, self._bucket
        share = table["gathered"].sum() / (trained + table["frozen"]).sum()
        return (mean := trained.sum() / leaves), max(mean * share, self._bucket)

    def _beside(self, compute: Any, traffic: Any, exposed: Any) -> Any:
        """The first gather of an action, and its last reduction, have nothing to hide behind."""
        return (
            numpy.maximum(compute + numpy.minimum(exposed, traffic), traffic) if self._overlaps else compute + traffic
        )

    @functools.cached_property
    def _passes(self) -> Any:
        """Each layer's, on its own rank."""
        ranks, found = self._ranks[self._stage_of], numpy.zeros((2, len(self._table)))
        for first, alike in self._grid.kinds.items():
            numpy.copyto(found, layer_times(self._table, self._grid, first, self._rows), where=numpy.isin(ranks, alike))
        return found

    def _actions(self, budget: int | None) -> Actions:
        table, ranks, several = self._table, self._ranks, self.plan.microbatches > 1
        forward, backward = self._by_stage(self._passes)
        trained, weight_grad = self._by_stage(self._trained), self._by_stage(self._passes[1] * table["weight_grad"])
        input_grad = backward - weight_grad
        if budget is not None:
            savable = numpy.maximum(self.activations - self.least_activations, 1)
            input_grad += forward * numpy.clip((self.activations - budget) / savable, 0, 1)[ranks]
        if several:  # adding to the sum reads two tensors and writes one
            summed = trained / (self._split(2) if self._each_action else 1)
            weight_grad += 3 * summed / self._grid.bandwidth[ranks]
        if "W" not in self._kinds:
            input_grad, weight_grad = input_grad + weight_grad, 0 * weight_grad

        if self._each_action and self._zero >= 2:
            edge = self._traffic(ranks, self._message[True])
            gather = self._traffic(ranks, self._by_stage(table["gathered"]), weights=True) * (self._zero == 3)
            scatter = self._traffic(ranks, trained) * several
            forward = self._beside(forward, gather, edge)
            if "W" in self._kinds:
                input_grad, weight_grad = self._beside(input_grad, gather, edge), self._beside(weight_grad, scatter, 0)
            else:
                input_grad = self._beside(input_grad, gather + scatter, edge)

        sizes = self._rows * table["output"][numpy.array(self.starts[1:], int) - 1]
        link = numpy.array([self._grid.between(*pair).time(size) for *pair, size in zip(ranks, ranks[1:], sizes)])
        if self._overlaps:
            return Actions(forward, input_grad, weight_grad, link)
        messages = numpy.append(link, 0) + numpy.append(0, link)  # both ends then wait for each
        return Actions(forward + messages, input_grad + messages, weight_grad, 0 * link)

    def _finish(self, ends: Any, actions: Actions) -> float:
        """The step's end, given each rank's last action's: gradients are reduced, and weights updated and gathered."""
        ranks, ends = numpy.arange(self.plan.pp), ends.copy()
        for size, owners in self._ties:
            slowest = max(self._grid.between(owners[0], other, "all_reduce").time(size) for other in owners[1:])
            ends[owners] = ends[owners].max() + slowest * 2 * (len(owners) - 1) / len(owners)
        whole = not self._zero
        scattered = self._each_action and self._zero >= 2 and self.plan.microbatches > 1
        reduce = self._traffic(ranks, self._own - self._shared, whole) * (not scattered)
        backward = self._by_rank(actions.weight_grad if "W" in self._kinds else actions.input_grad)
        last = self._traffic(ranks, self._largest(self._trained), whole)
        ends += self._beside(backward, reduce, last) - backward + self._traffic(ranks, self._shared, whole)

        ends += (3 + 2 * self._training.moments) * self._own / self._split(1) / self._grid.bandwidth
        if self._zero in (1, 2):
            ends += self._traffic(ranks, self._own)
        elif self._zero == 3 and not self._each_action:
            gather = self._traffic(ranks, self._by_rank(self._by_stage(self._table["gathered"])), weights=True)
            forward = self._by_rank(actions.forward)
            ends += self._beside(forward, gather, self._traffic(ranks, self._message[True])) - forward
        return float(ends.max())

    def least_time(self) -> float:
        """A bound that needs no schedule: a rank starts once the first microbatch arrives, and is then never idle."""
        actions = self._actions(None)
        work = self._by_rank(actions.forward + actions.input_grad + actions.weight_grad)
        starts = numpy.append(0, (actions.forward[:-1] + actions.link).cumsum())
        ends = starts[[list(self._ranks).index(rank) for rank in range(self.plan.pp)]] + self.plan.microbatches * work
        if "W" not in self._kinds and self.plan.pp > 1:  # its last backward pass must still reach the first rank
            ends[0] = (ends + numpy.append(0, (actions.input_grad[:-1] + actions.link).cumsum())[: len(ends)]).max()
        return self._finish(ends, actions)

    def time(self, budget: int | None) -> float:
        actions = self._actions(budget)
        work = self._by_rank(actions.forward + actions.input_grad + actions.weight_grad)
        skipped = self.plan.microbatches - orders.shortened(*self._shape[:2], self.plan.microbatches)
        return self._finish(self._order.ends(Costs(*list[Any](map(list, actions)))) + skipped * work.max(), actions)
