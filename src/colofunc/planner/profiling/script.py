"""A program as a profile sees it: stretches of instructions that do one thing, between which the clock is read."""

import functools
from collections import Counter
from typing import NamedTuple

import torch

from colofunc.api.call import values_of
from colofunc.api.compiled import Compiled
from colofunc.api.placed import place_on
from colofunc.api.state import TrainState
from colofunc.core.mesh import rank_at
from colofunc.core.program import Move, Register, Start, Wait
from colofunc.graph.cost import flops
from colofunc.planner.anatomy import Anatomy, global_flops, layer_of, pattern, phase_of
from colofunc.planner.blueprint import Blueprint
from colofunc.planner.ledger import Ledger
from colofunc.schedules import Action


class Label(NamedTuple):
    phase: str  # "forward", "backward", "recompute", "optimizer" or "waiting"
    action: Action | None = None
    layer: str = ""  # when waiting, what for
    op: str = ""  # with the user's line


class Stretch(NamedTuple):
    label: Label
    first: int  # instruction
    last: int


class Script(Ledger):
    """With `ops`, each op that is no view is a stretch."""

    def __init__(self, compiled: Compiled, ops: bool) -> None:
        job, sizes = compiled.job, compiled.mesh.shape
        state = job.result[0] if isinstance(job.result, tuple) and job.result else None
        moments = None
        if isinstance(state, TrainState) and job.planned.params:
            moments = job.planned.problem.graph.inputs[len(job.planned.params) :][: len(values_of(state.opt_state))]
        plan = Blueprint(job, sizes, compiled.device, (), moments)
        self.graph, self.planned, self.ranks = compiled.built.graph, job.planned, compiled.mesh.size
        super().__init__(plan, compiled.built, Anatomy(plan, self.graph), rank_at(sizes, place_on(compiled.mesh)))
        self.device, self.trains = compiled.device, any(node.origin.role == "backward" for node in self.graph.nodes)
        self.stretches = self._stretches(ops)

    def _stretches(self, ops: bool) -> list[Stretch]:
        found: list[Stretch] = []
        begun: dict[Register, str] = {}
        for index, (each, run, effect) in enumerate(zip(self.program.instructions, self.runs, self.dry.effects)):
            before = found[-1].label if found else Label("waiting")
            if isinstance(each.call, Start | Move):
                assert isinstance(each.results, Register)
                begun[each.results] = what = each.call.kind if isinstance(each.call, Start) else "offload"
                label, joins = Label("waiting", before.action, f"start {what}", each.source), False
            elif isinstance(each.call, Wait):
                label, joins = Label("waiting", before.action, f"wait for {begun[each.args[0]]}", each.source), False
            elif run is None:  # a copy of an input
                label = Label("backward" if self.trains else "forward")
                joins = before.phase != "waiting"
            else:
                phase, part = phase_of(run.node), self.anatomy.parts.get(run.node)
                label = Label(phase, run.action, layer_of(part.path) if part else "", each.source * ops)
                label = Label("optimizer", None, "", label.op) if phase == "update" else label
                joins = (label == before and not ops) or (not effect.kernels and before.phase != "waiting")
            if joins:
                found[-1] = found[-1]._replace(last=index)
            else:
                found.append(Stretch(label, index, index))
        return found

    @functools.cached_property
    def model_flops(self) -> Counter[torch.dtype]:
        """Of all ranks, in the forward and backward passes. What is computed again does not count."""
        found: Counter[torch.dtype] = Counter()
        for node in self.graph.nodes:
            if node.origin.role != "update" and flops(node):
                count = global_flops(node, self.planned.problem.space.sizes) * (1 - self.anatomy.repeated_share(node))
                found[node.inputs[0].dtype] += round(count)
        return +found

    @property
    def batch(self) -> tuple[int | None, int | None]:
        """The rows of the whole batch, and its tokens if it has integers of shape `[rows, length]`."""
        leaves = [x for x in self.planned.problem.graph.inputs if x in self.planned.batch and x.shape]
        tokens = [x for x in leaves if len(x.shape) == 2 and x.dtype in (torch.int64, torch.int32)]
        largest = max(tokens or leaves, key=lambda x: x.numel, default=None)
        return (largest.shape[0], largest.numel if tokens else None) if largest else (None, None)

    def describe(self, sharing: list[Register]) -> tuple[str, str]:
        """The kind of the memory that these registers share, and the leaf or the user's line that it comes from."""
        kind = self._kind(sharing)
        if sharing[0] in self._paths:
            return kind, self._paths[sharing[0]]
        run = self.run_of(sharing[0])
        if run and kind == "weight copies" and run.node in self.anatomy.parts:
            return kind, pattern(self.anatomy.parts[run.node].path)
        return kind, run.tasks[0].instruction.source if run else ""

    @functools.cached_property
    def _paths(self) -> dict[Register, str]:
        pairs = zip(self.program.inputs, self.graph.inputs)
        return {x: pattern(self.anatomy.paths[value]) for x, value in pairs if x and value in self.anatomy.paths}
