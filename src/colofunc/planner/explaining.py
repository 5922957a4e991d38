"""`explain`: reads a forecast out for one rank."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from colofunc.api.train import TrainStep
from colofunc.compiler.lower import Lowered
from colofunc.core.errors import user_line
from colofunc.core.layout import Layout, Owned, Shape
from colofunc.core.mesh import Mesh, coordinates
from colofunc.core.program import Start, registers
from colofunc.graph.ir import Node
from colofunc.partition.propagate import describe_fallbacks
from colofunc.planner.anatomy import Anatomy, Part, global_flops, layer_of, phase_of
from colofunc.planner.blueprint import Blueprint
from colofunc.planner.explanation import Collective, Explanation, Flops, Leaf, Memory, Span
from colofunc.planner.forecast import ClusterLike, Forecast, Times
from colofunc.planner.ledger import Ledger, phase_in
from colofunc.planner.output import size
from colofunc.planner.simulation import Lane
from colofunc.planner.traffic import bytes_sent, sent_by_part, whole_bytes

_POINTS = 4000  # of the memory curve
_CAUSES = ("forward", "recompute", "backward", "update", "communication", "offload", "bubble")


def explain(
    step: Any,
    /,
    *args: Any,
    rank: int = 0,
    cluster: ClusterLike | None = None,
    mesh: Mesh | None = None,
    times: Times | None = None,
    **kwargs: Any,
) -> Explanation:
    """What one rank does in `step(params, batch, *rest)`, from this process alone. Only the tensors' shapes count.

    >>> import colofunc as cf
    >>> step = cf.train_step(cf.zero(lambda w, x: (x @ w).sum()), cf.optim.adamw(1e-3), mesh=cf.Mesh("cuda", dp=64))
    >>> plan = explain(step, lambda: torch.randn(4096, 4096), torch.ones(512, 4096), rank=63, cluster="h100")
    >>> plan.leaves[0].stored, plan.model_flops == 4 * 512 * 4096**2
    ("P('dp', None)", True)

    `step` is from `train_step`, `jit`, `grad` or `value_and_grad`. `params` may be a builder, or a step's state.
    `cluster` is a `Cluster`, a file or the name of a device. `mesh` takes the place of the step's own.
    `times` maps globs to the measured seconds of each layer that they match: its forward pass on one microbatch, or a
    pair with its backward pass.
    """
    found = Forecast(step, args, kwargs, cluster=cluster, mesh=mesh, times=times, rank=rank)
    lane, line = found.lane_of(rank), user_line()
    ledger, flops, memory = lane.ledger, _flops(found, lane.ledger), _memory(found, lane)
    model = sum(part.model for part in flops)
    lanes = {**found.lanes, found.topology.leader[rank]: lane}.values()
    name = getattr(step._fn if isinstance(step, TrainStep) else step, "__name__", "a function")
    return Explanation(
        title=f"{'Train step' if isinstance(step, TrainStep) else 'Call'} of {name}",
        mesh=dict(found.plan.sizes),
        rank=rank,
        cluster=repr(found.cluster),
        seconds=found.seconds,
        time=_time(lane, found.seconds),
        utilisation=model / (found.seconds * _peak_flops(found)) if model and found.seconds else 0.0,
        peak_bytes=ledger.peak,
        memory=memory,
        bytes_sent=bytes_sent(ledger.program, rank),
        collectives=_collectives(found, ledger, line),
        model_flops=model,
        flops=flops,
        leaves=tuple(_leaves(found.plan, rank)),
        fallbacks=tuple(describe_fallbacks(found.first.fallbacks)),
        warnings=tuple(_warnings(found)),
        schedule=found.plan.job.planned.schedule,
        timeline=tuple(span for each in lanes for span in _spans(each, found)),
    )


def _warnings(found: Forecast) -> Iterator[str]:
    peaks = found.peaks
    for leader, ranks in found.topology.alike.items():
        smallest = min(ranks, key=lambda rank: found.cluster.device(rank).memory)
        if peaks[leader] > (memory := found.cluster.device(smallest).memory):
            yield f"Rank {smallest} needs {size(peaks[leader])}, and its device has {size(memory)}."
    if node := found.first.undivided:
        yield f"From {node.origin.source} on, most of the function runs on the whole batch, and not by microbatches."


def _written(layout: Layout, shape: Shape, sizes: dict[str, int]) -> str:
    def entry(dim: int) -> str:
        splits = {axis: split for axis, split in layout.splits(dim).items() if axis in sizes}
        names = repr(next(iter(splits)) if len(splits) == 1 else tuple(splits) or None)
        outer = min((shape[dim] // (split.size * split.inner) for split in splits.values()), default=1)
        return f"{outer} x {names}" if outer > 1 else names

    split = any(axis in sizes for axis in layout.splits())
    owners = [f" on {axis}={','.join(map(str, p.ranks))}" for axis, p in layout.items if isinstance(p, Owned)]
    return (f"P({', '.join(map(entry, range(len(shape))))})" if split else "whole") + "".join(owners)


def _leaves(plan: Blueprint, rank: int) -> Iterator[Leaf]:
    planned, at = plan.job.planned, coordinates(plan.sizes, rank)
    for index, leaf in enumerate(planned.leaves):
        value, stored = leaf.value, leaf.stored if leaf.given is None else leaf.given
        argument = "params" if index < len(plan.trained) else "batch" if value in planned.problem.batch else "rest"
        trained = argument == "params" and plan.trained[index]
        used, kept, gradient, moments = (
            _written(layout, value.shape, plan.sizes) for layout in (leaf.used, stored, leaf.gradient, leaf.moments)
        )
        piece = math.prod(stored.local_shape(value.shape, plan.sizes, at)) * value.dtype.itemsize * stored.holds(at)
        dtype, stateful = str(value.dtype).removeprefix("torch."), any(x.shape for x in plan.moments or ())
        optional = gradient if trained else None, moments if trained and stateful else None
        yield Leaf(argument, leaf.path, value.shape, dtype, used, kept, *optional, piece)


def _line(anatomy: Anatomy, node: Node, call: str) -> str:
    """What no line of the user's asks for, such as a weight's gather, is put down to the line that uses the weight."""
    part, own = anatomy.parts.get(node), node
    while own.origin.source in ("", call):
        if part and own.outputs[0].shape and part.path in anatomy.lines:
            return anatomy.lines[part.path]
        if (earlier := next((value.node for value in own.inputs if value.node), None)) is None:
            return call
        own = earlier
    return own.origin.source


def _collectives(found: Forecast, ledger: Ledger, call: str) -> tuple[Collective, ...]:
    sizes, anatomy = found.plan.sizes, found.anatomy
    totals: dict[tuple[str, tuple[int, ...], Node | None, str], list[float]] = defaultdict(lambda: [0, 0, 0])
    for each in ledger.program.instructions:
        if isinstance(start := each.call, Start):
            wait = ledger.dry.waits[each.results]
            given, results = iter(registers(each.args[0])), iter(registers(wait.results))
            for part, sent in zip(start.parts, sent_by_part(start, ledger.rank)):
                kind = start.kind if start.kind != "exchange" else "receive" if part.to is None else "send"
                run = ledger.run_of(next(given if kind == "send" else results))
                total = totals[kind, start.group, run.node if run else None, phase_in(run) if run else "forward"]
                total[:] = total[0] + 1, total[1] + whole_bytes(start, part), total[2] + sent

    axes = {}
    for group in {group for _, group, *_ in totals}:
        first, *others = (coordinates(sizes, rank) for rank in group)
        axes[group] = tuple(axis for axis in sizes if any(at[axis] != first[axis] for at in others))

    def part_of(node: Node | None) -> str:
        return str(anatomy.parts.get(node, "")) if node and node.outputs[0].shape else "(a scalar)" * bool(node)

    return tuple(
        Collective(
            kind, axes[group], phase, part_of(node), _line(anatomy, node, call) if node else call, *map(round, x)
        )
        for (kind, group, node, phase), x in totals.items()
    )


def _flops(found: Forecast, ledger: Ledger) -> tuple[Flops, ...]:
    anatomy, sizes = found.anatomy, found.plan.job.planned.problem.space.sizes
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0, 0])

    def row(node: Node) -> list[float]:
        return totals[str(anatomy.parts.get(node, Part("(no weights)")))]

    for node in found.first.graph.nodes:
        if count := global_flops(node, sizes):
            repeated = round(count * anatomy.repeated_share(node))
            row(node)[2 if phase_of(node) == "update" else 0] += count - repeated
            row(node)[1] += repeated
    for works in ledger.heavy.values():
        for node, work in works:
            row(node)[3] += work.flops
    return tuple(Flops(part, *map(round, counts)) for part, counts in totals.items())


def _peak_flops(found: Forecast) -> float:
    """Of all devices, in the dtype that does most of the work."""
    counts: dict[torch.dtype, float] = defaultdict(float)
    for lane in found.lanes.values():
        for _, work in (item for works in lane.ledger.heavy.values() for item in works):
            counts[work.dtype] += work.flops
    dtype = max(counts, key=counts.__getitem__, default=torch.float32)
    homes = Counter(found.cluster.homes[: found.mesh.size])
    return sum(found.cluster.hosts[home].device.peak(dtype) * count for home, count in homes.items())


def _label(found: Forecast, run: Lowered | None) -> str:
    """A schedule's action, or with one microbatch and one stage the layer."""
    schedule, part = found.plan.job.planned.schedule, found.anatomy.parts.get(run.node) if run else None
    if schedule.microbatches * len(schedule.placement) == 1:
        return layer_of(part.path) if part else ""
    if run is None or run.action is None:
        return ""
    return (
        str(run.action) if len(schedule.placement) > len(schedule.rows) else f"{run.action.kind}{run.action.microbatch}"
    )


def _memory(found: Forecast, lane: Lane) -> Memory:
    ledger, held = lane.ledger, lane.ledger.held
    totals = held.device.sum(0)
    top, at = int(totals.argmax()), "the end of the step"
    if top < len(ledger.runs):
        at = " ".join(filter(None, (ledger.phase(top), _label(found, run := ledger.runs[top]))))
        at += f", {run.node.origin.source}" if run and run.node.origin.source and ledger.phase(top) != "update" else ""
    runs = numpy.array_split(numpy.arange(len(totals)), min(len(totals), _POINTS))
    chosen = [int(run[totals[run].argmax()]) for run in runs]  # so that no peak is lost
    curve = tuple((lane.starts[index], *held.device[:, index].tolist()) for index in chosen)
    limit = found.cluster.device(ledger.rank).memory
    return Memory(ledger.at_peak, at, limit, int(held.host.max()), int(held.disk.max()), curve)


def _time(lane: Lane, seconds: float) -> dict[str, float]:
    spent = dict.fromkeys(_CAUSES, 0.0)
    spent["forward"] = lane.starts[0]
    for index, time in enumerate(lane.seconds):
        spent[lane.ledger.phase(index)] += time
    for cause, idle, time in lane.stalls.values():
        spent[cause] += time
        spent["bubble"] += idle
    spent["bubble"] += max(seconds - lane.now, 0)
    return spent


def _spans(lane: Lane, found: Forecast) -> list[Span]:
    ledger, rank = lane.ledger, lane.ledger.rank
    spans: list[Span] = []
    joins = False  # whether the last bar may grow. It lasts through waits for communication, but not through a bubble.
    for index, time in enumerate(lane.seconds):
        joins = joins and not lane.stalls.get(index, ("", 0))[1]
        if time and ledger.dry.effects[index].kernels:
            start, phase = lane.starts[index], ledger.phase(index)
            label = "" if phase == "update" else _label(found, ledger.runs[index])
            if joins and (spans[-1].kind, spans[-1].label) == (phase, label):
                start = spans.pop().start
            spans.append(Span(rank, "compute", phase, label, start, lane.starts[index] + time))
            joins = True
    for index, (cause, idle, time) in lane.stalls.items():
        end = lane.starts[index + 1]
        spans += [Span(rank, "waits", "bubble", "", end - time - idle, end - time)] if idle else []
        spans += [Span(rank, "waits", cause, _moved(ledger, index), end - time, end)] if time else []
    for index, begin, end in lane.transfers:
        cause = "communication" if isinstance(ledger.program.instructions[index].call, Start) else "offload"
        spans.append(Span(rank, "transfers", cause, _moved(ledger, index), begin, end))
    return spans


def _moved(ledger: Ledger, index: int) -> str:
    """What an instruction starts, or waits for."""
    each = ledger.program.instructions[index]
    each = ledger.dry.starts.get(registers(each.args)[0], each) if registers(each.args) else each
    if isinstance(call := each.call, Start):
        return f"{call.kind} of {size(sum(whole_bytes(call, part) for part in call.parts))}"
    return f"copy of {size(each.args[0].bytes)}"
