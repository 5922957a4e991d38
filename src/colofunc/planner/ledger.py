"""One rank's program, traced back to the model: the work of each instruction, and the memory held during it."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy

from colofunc.api.call import values_of
from colofunc.compiler.build import Built
from colofunc.compiler.lower import Lowered
from colofunc.compiler.ring import ring_axis
from colofunc.core.program import Register, Start, registers
from colofunc.graph.cost import flops
from colofunc.graph.ir import Node, Value
from colofunc.planner.anatomy import KINDS, Anatomy, phase_of
from colofunc.planner.blueprint import Blueprint
from colofunc.planner.dry import DryRun
from colofunc.planner.hardware import Host
from colofunc.planner.work import Work, work_of

_VIEW = 1 / 8  # of a small op's time, on a CPU. It costs a GPU nothing, since the host runs ahead.


class Held(NamedTuple):
    """Bytes during each instruction, and after the last."""

    device: numpy.ndarray  # with a row for each of KINDS
    host: numpy.ndarray
    disk: numpy.ndarray


def phase_in(run: Lowered) -> str:
    """A weight that is gathered or cast again for the backward pass counts there."""
    phase = phase_of(run.node)
    return "backward" if phase == "forward" and run.action and run.action.kind != "F" else phase


class Ledger:
    def __init__(self, plan: Blueprint, built: Built, anatomy: Anatomy, rank: int) -> None:
        self.rank, self.program, self.anatomy = rank, built.program, anatomy
        self.dry = DryRun(built.program, gpu=plan.device.type != "cpu")
        self._plan, self._built = plan, built
        self._runs = {register: run for run in built.runs for task in run.tasks for register in task.writes}
        self.runs: list[Lowered | None] = []  # for each instruction
        for each in self.program.instructions:  # what later passes add, such as a copy, goes with what it reads
            results = registers(each.results)
            ends = registers(self.dry.waits[results[0]].results) if isinstance(each.call, Start) else results
            if (run := self._first_run(ends)) is None and (run := self._first_run(registers(each.args))):
                before = self.runs[-1] if self.runs else None  # what it reads may be from another action
                run = run._replace(action=before.action) if before else run
            self.runs.append(run)
            self._runs.update((register, run) for register in results if run and register not in self._runs)

    def _first_run(self, among: list[Register]) -> Lowered | None:
        return next(filter(None, map(self._runs.get, among)), None)

    def run_of(self, register: Register) -> Lowered | None:
        return self._runs.get(register)

    def phase(self, index: int) -> str:
        """Of an instruction: forward, recompute, backward or update."""
        run = self.runs[index]
        return "update" if run is None or self._on_host(index) else phase_in(run)

    def _on_host(self, index: int) -> bool:
        each = self.program.instructions[index]
        return callable(each.call) and any(x.place for x in registers(each.results))

    @functools.cached_property
    def heavy(self) -> dict[int, list[tuple[Node, Work]]]:
        """Each instruction's share of the nodes' FLOPs. A node that a pass has fused away runs with its reader."""
        instructions, sizes = self.program.instructions, self._plan.job.planned.problem.space.sizes
        makers = {register: index for index, each in enumerate(instructions) for register in registers(each.results)}
        counted = {node for node in self._built.graph.nodes if flops(node)}
        found: dict[int, list[tuple[Node, Work]]] = defaultdict(list)
        fused: dict[Value, list[tuple[Node, Work]]] = {}
        for node, at, _, tasks in self._built.runs:
            works = [work for value in node.inputs for work in fused.pop(value, ())] if fused else []
            if node in counted:
                work = work_of(node, sizes, at)  # in a ring, that is on one of the ranks' keys
                works.append(
                    (node, Work(work.flops * sizes.get(ring_axis(node) or "", 1), 0, work.dtype, 0, work.attention))
                )
            if works:
                places = sorted({makers[x] for task in tasks for x in task.writes if x in makers})
                places = [index for index in places if self.dry.effects[index].heavy] or places
                if not places:
                    fused[node.outputs[0]] = works
                for index in places:
                    found[index] += [(each, work._replace(flops=work.flops / len(places))) for each, work in works]
        return found

    def seconds(self, host: Host) -> list[float]:
        """Of each instruction, apart from any wait."""
        found = []
        for index, effect in enumerate(self.dry.effects):
            device = (
                host.processor
                if self._built.offloads and host.device.overlaps and self._on_host(index)
                else host.device
            )
            time = device.time(bytes=effect.touched, ops=effect.kernels + effect.views * _VIEW * (not device.overlaps))
            works = self.heavy.get(index, ())
            found.append(time + sum(work.time(device) for _, work in works))
        return found

    @functools.cached_property
    def _kinds(self) -> dict[Register, str]:
        """Of the inputs and outputs whose kind is settled."""
        program, job, kinds = self.program, self._plan.job, self.anatomy.kinds
        found = {x: kinds[value] for x, value in zip(program.inputs, self._built.graph.inputs) if x}
        if self._plan.moments is not None:
            outputs, state = dict(zip(job.planned.problem.graph.outputs, program.outputs)), job.result[0]
            for kind, values in (("parameters", state.params), ("optimizer", state.opt_state)):
                found |= {x: kind for value in values_of(values) if (x := outputs[value])}
        return found | dict.fromkeys(program.constants, "inputs")

    def _kind(self, sharing: list[Register]) -> str:
        if settled := self._kinds.get(sharing[0]) or self._kinds.get(sharing[-1]):
            return settled
        if sharing[0].dtype is None:
            return "temporary"
        if run := self._runs.get(sharing[0]):
            values, sizes = run.node.outputs, self._plan.job.planned.problem.space.sizes
            if len(values) > 1:
                values = [x for x in values if x.layout.local_shape(x.shape, sizes, run.at) == sharing[0].shape]
            return self.anatomy.kinds[values[0]] if values else "temporary"
        return "weight copies"  # fetched from where the state is offloaded

    @functools.cached_property
    def held(self) -> Held:
        count, rows = len(self.program.instructions) + 1, {kind: row for row, kind in enumerate(KINDS)}
        changes = [[0] * (count + 1) for _ in range(len(KINDS) + 2)]
        for buffer in self.dry.buffers:
            place = buffer.registers[0].place
            row = changes[len(KINDS) + place.disk if place else rows[self._kind(buffer.registers)]]
            row[buffer.since] += buffer.bytes
            row[buffer.until + 1] -= buffer.bytes
        totals = numpy.array(changes, numpy.int64).cumsum(1)[:, :count]
        for index, effect in enumerate(self.dry.effects):
            if effect.scratch:
                totals[len(KINDS) if self._on_host(index) else rows["temporary"], index] += effect.scratch
        return Held(totals[:-2], totals[-2], totals[-1])

    @property
    def peak(self) -> int:
        return int(self.held.device.sum(0).max())

    @property
    def at_peak(self) -> dict[str, int]:
        """By kind."""
        return dict(zip(KINDS, self.held.device[:, self.held.device.sum(0).argmax()].tolist()))
