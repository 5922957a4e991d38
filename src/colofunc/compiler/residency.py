"""Chooses what of the offloaded state stays on the device after all, so as to fill a budget."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from colofunc.compiler.lower import Lowering
from colofunc.compiler.memory import Memory
from colofunc.compiler.offload import Offloaded, Stays
from colofunc.compiler.task import Task
from colofunc.core.classes import Classes
from colofunc.core.errors import Error
from colofunc.core.program import Register
from colofunc.core.stores import Store, amount
from colofunc.graph import ops
from colofunc.graph.ir import Graph, viewed
from colofunc.graph.transform import Offload


def stowed(graph: Graph, lowering: Lowering) -> dict[Register, Store]:
    """The activations that wait off the device, and where."""
    return {x: node.args[1] for node in graph.nodes if node.op is ops.STOW for x in lowering.made[node.outputs[0]]}


def gradients(graph: Graph, lowering: Lowering) -> list[list[Register]]:
    """For each thing that the update reads of the backward pass, the registers that hold it in turn."""
    read = {value for node in graph.nodes if node.origin.role == "update" for value in node.inputs}
    found = {viewed(value) for value in read if value.shape and value.node and value.node.origin.role == "backward"}
    return [lowering.made[value] for value in found]


@dataclass
class Residency:
    """One rank's tasks, and which of their registers may leave the device."""

    tasks: list[Task]
    inputs: set[Register]
    donated: set[Register]
    outputs: Sequence[Register | None]
    saved: dict[Register, Store]  # activations, which always leave
    state: list[list[Register]]  # weights, moments and gradients; a tensor's old and new value together
    stored: set[int]  # the outputs that are state

    def planned(self, offload: Offload | None) -> tuple[Offloaded, Memory]:
        if offload is None or offload.budget is None:
            return self._emitted(self._stays(offload, self.state))
        groups, budget = self._groups(), offload.budget

        def fits(away: int) -> bool:
            return self._emitted(self._closed(offload, groups[:away]))[1].on_device().max() <= budget

        # Everything stays that is needed again within the step. What room is left goes to whole leaves' updates.
        if (away := bisect.bisect_left(range(len(groups) + 1), True, key=fits)) <= len(groups):
            return self._emitted(self._closed(offload, groups[:away]))
        stays = self._stays(offload, groups)
        offloaded, memory = self._emitted(stays)
        used = numpy.zeros(len(self.tasks) + 1, numpy.int64)
        numpy.maximum.at(used, offloaded.sources, memory.on_device()[:-1])
        used[-1] = max(used[-1], memory.on_device()[-1])
        if used.max() > budget:
            raise Error(
                f"zero(): with all of its state offloaded, this rank needs {amount(int(used.max()))} on the device, "
                f"and the budget is {amount(budget)}. Raise it, or hold fewer activations with remat or accumulate."
            )
        closed = []
        for first, second in sorted(stays.gaps(_all(groups)), key=lambda gap: gap[1].start):  # the latest are evicted
            if (during := used[first.last : second.start + 1]).max() + first.register.bytes <= budget:
                during += first.register.bytes
                closed.append((first, second))
        stays.close(closed)
        return self._emitted(stays)

    def _stays(self, offload: Offload | None, away: list[list[Register]]) -> Stays:
        homes = dict.fromkeys(_all(away), offload.store) if offload else {}
        stored = {index for index in self.stored if self.outputs[index] in homes}
        return Stays(self.tasks, self.outputs, self.saved | homes, stored)

    def _closed(self, offload: Offload, away: list[list[Register]]) -> Stays:
        stays = self._stays(offload, away)
        stays.close(stays.gaps(_all(away)))
        return stays

    def _emitted(self, stays: Stays) -> tuple[Offloaded, Memory]:
        offloaded = Offloaded(stays, self.inputs, self.donated)
        donated = {offloaded.inputs.get(register, register) for register in self.donated}
        return offloaded, Memory(offloaded.tasks, offloaded.outputs, donated)

    def _groups(self) -> list[list[Register]]:
        """The state that one update works on, in the order that they run."""
        classes = Classes[Register]()
        updates = [[x for x in (*task.reads, *task.writes) if x.shape] for task in self.tasks if task.anywhere]
        for together in (*updates, *self.state):
            classes.join(together)
        groups: dict[Register, list[Register]] = {classes.leader(together[0]): [] for together in updates if together}
        for together in self.state:
            groups.setdefault(classes.leader(together[0]), []).extend(together)
        return [group for group in groups.values() if group]


def _all(groups: list[list[Register]]) -> set[Register]:
    return {register for group in groups for register in group}
