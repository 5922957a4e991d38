"""Turns nodes at global shapes into one rank's tasks on its own pieces."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from colofunc.compiler import traffic
from colofunc.compiler.chunked import LINEAR_LOSS, Chunked
from colofunc.compiler.emitter import Emitter
from colofunc.compiler.kernels import kernels_of
from colofunc.compiler.regions import is_fusible
from colofunc.compiler.ring import Ring, ring_axis
from colofunc.compiler.task import Pace, Task
from colofunc.core.layout import At, Cut, Partial, Shape, holders
from colofunc.core.program import Register
from colofunc.graph import adamw, ops
from colofunc.graph.cost import flops
from colofunc.graph.ir import Graph, Node, Primitive, Value, name_of, replace_values, viewed
from colofunc.partition.route import LOCAL, Space, move_of
from colofunc.partition.rule import Piece
from colofunc.schedules import Action

Tensor = torch.Tensor

_COMBINE = {
    "sum": torch.ops.aten.add.Tensor,
    "max": torch.ops.aten.maximum.default,
    "min": torch.ops.aten.minimum.default,
}


def _take_piece(x: Tensor, cut: Cut, index: int, shape: Shape) -> Tensor:
    """Dense, since some kernels read what they saved (a norm's statistics) without a look at its strides."""
    return cut.pieces(x)[index].contiguous().view(shape)


def _take_run(x: Tensor, start: int, count: int, shape: Shape) -> Tensor:
    """The same in fewer calls, for a piece whose elements are consecutive.

    It must not read `storage_offset`, which a compiled region would keep from its first call.
    """
    return x.ravel().narrow(0, start, count).view(shape)


def _join_pieces(pieces: Sequence[Tensor], cut: Cut, shape: Shape) -> Tensor:
    return torch.cat([x.reshape(cut.before, length, cut.after) for x, length in zip(pieces, cut.lengths)], 1).view(
        shape
    )


def _neutrals(after: Any, wanted: Sequence[tuple[Shape, str, torch.dtype]], device: torch.device) -> list[Tensor]:
    """Reading `after` keeps all ranks' lists alike."""
    return [_neutral(*each, device) for each in wanted]


def _neutral(shape: Shape, op: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What a rank adds to a pending reduction when it has nothing."""
    fill: Any = 0
    if op != "sum":
        limits = (False, True) if dtype == torch.bool else (-math.inf, math.inf)
        if dtype != torch.bool and not dtype.is_floating_point:
            limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        fill = limits[op == "min"]
    return torch.full(shape, fill, dtype=dtype, device=device)


def _is_light(node: Node) -> bool:
    """A custom op, such as Muon's, may hold any amount of work, or have no kernel for the host."""
    known = isinstance(node.op, Primitive) or node.op.namespace == "aten"
    return move_of(node) == "slice" or (known and not (move_of(node) or flops(node) or "device" in node.kwargs))


class Lowered(NamedTuple):
    """One run of a node on this rank. The planner traces a program's registers back to the graph by these."""

    node: Node
    at: At
    action: Action | None
    tasks: list[Task]


class Lowering(Emitter):
    """`into` has, for a value that is gathered, the input whose memory it should take."""

    def __init__(
        self,
        graph: Graph,
        space: Space,
        mesh: dict[str, int],
        rank: int,
        device: torch.device,
        into: dict[Value, Value],
    ) -> None:
        super().__init__(space.sizes, mesh, rank, device)
        self.constants: dict[Register, Tensor] = {}
        self.made: dict[Value, list[Register]] = defaultdict(list)  # one for each time that the value is computed
        self.runs: list[Lowered] = []
        self.action: Action | None = None  # of the schedule, for the runs from now on
        self._graph, self._into = graph, into
        self._given: dict[Value, Register] = {}

    def given(self, value: Value) -> Register | None:
        """The register of an input or a constant, if this rank holds any of it."""
        if value.node is not None or not value.layout.holds(self.at):
            return None
        if value not in self._given:
            self._given[value] = self.register(value, self.at)
            if value in self._graph.constants:
                self.constants[self._given[value]] = self._graph.constants[value]
        return self._given[value]

    def lower(self, node: Node, inputs: list[Any], indices: dict[str, int], pace: Pace) -> list[Register | None]:
        """Appends the tasks of one run of a node, and gives the registers of its outputs."""
        at, start = {**self.at, **indices}, len(self.tasks)
        if move_of(node) in LOCAL:
            results = [self._move(node, inputs, at)]
        elif move_of(node):
            into = self._into.get(node.outputs[0])
            results = [traffic.reshard(self, node, inputs[0], at, self.given(into) if into else None)]
        elif node.op is ops.PPERMUTE:
            results = [traffic.ppermute(self, node, inputs[0])]
        elif axis := ring_axis(node):
            results, pace = [*Ring(self, node, axis).lower(inputs)], "now"
        elif node.op is LINEAR_LOSS:
            args = (*node.args, Piece(self.sizes, at).table(node.args[1], 1))
            results, pace = [*Chunked(self, node, self._bound(args, dict(zip(node.inputs, inputs)))).lower(at)], "now"
        elif isinstance(node.op, Primitive) and node.op.kernel is ops.identity:
            results = inputs[:1]
        else:
            results = [*self._compute(node, inputs, at)]
        backward = " in the backward pass" * (node.origin.role == "backward")
        source = f"{name_of(node.op).removeprefix('colofunc::')}{backward} at {node.origin.source}".removesuffix(" at ")
        light = node.origin.role == "update" and _is_light(node)
        renames = move_of(node) in ("slice", "spread") or viewed(node.outputs[0]) is not node.outputs[0]
        for task in self.tasks[start:]:
            task.pace, task.instruction.source, task.light, task.renames = pace, source, light, renames
            task.fusible = is_fusible(node)
            task.anywhere = light and task.instruction.call is not _neutrals
        self.runs.append(Lowered(node, at, self.action, self.tasks[start:]))
        for value, register in zip(node.outputs, results):
            if register:
                self.made[value].append(register)
        return results

    def _fill(self, after: Any, values: list[Value], results: list[Register]) -> list[Register]:
        reductions = [next((p.op for _, p in x.layout.items if isinstance(p, Partial)), "sum") for x in values]
        wanted = tuple((result.shape, op, result.dtype) for result, op in zip(results, reductions))
        return self.emit(_neutrals, (after, wanted, self.device), results)

    def _bound(self, item: Any, registers: dict[Value, Register]) -> Any:
        if isinstance(item, tuple) and not isinstance(item, Cut):
            return tuple([self._bound(inner, registers) for inner in item])
        if isinstance(item, Tensor):
            self.constants[register := Register(tuple(item.shape), item.dtype)] = item
            return register
        return registers[item] if isinstance(item, Value) else item

    def _compute(self, node: Node, inputs: list[Register], at: At) -> list[Register]:
        outputs, registers = [self.register(value, at) for value in node.outputs], dict(zip(node.inputs, inputs))
        if node.op is not adamw.STEP and any(x.numel and not register.bytes for x, register in registers.items()):
            # This rank has no share of a split, so each result is empty or adds nothing. No kernel need see that.
            # It is still one task, and an optimizer's step still joins its bucket, so that all ranks order alike.
            return self._fill(tuple(inputs), node.outputs, outputs)

        cpu_half = self.device.type == "cpu" and outputs[0].dtype == torch.float16
        (call, in_place), args = kernels_of(node.op, cpu_half), node.args
        if node.local and (local := node.local(node, Piece(self.sizes, at))):
            args = local[1]
            if local[0] is not getattr(node.op, "kernel", node.op):
                call, in_place = local[0], None
        kwargs = {
            name: self.device if name == "device" else self._bound(item, registers)
            for name, item in node.kwargs.items()
        }
        results = replace_values(node.result, dict(zip(node.outputs, outputs)).get)
        known: dict[str, Any] = {"in_place": in_place}
        if node.op is adamw.STEP:
            known = {"overwrites": list(zip(inputs, outputs)), "weight": self.register(node.outputs[0], {}).bytes}
        elif node.op.view if isinstance(node.op, Primitive) else node.op.is_view:
            known = {"view": "plain" if node.op in (ops.RESHAPE, ops.PERMUTE, ops.SLICE) else "overlapping"}
        self.emit(
            call,
            self._bound(args, registers),
            list(results) if isinstance(results, tuple) else results,
            kwargs,
            **known,
        )
        return outputs

    def _move(self, node: Node, inputs: list[Any], at: At) -> Register | None:
        (x, move, (axis,)), out = node.args, node.outputs[0]
        result, sizes = self.register(out, at), self.sizes
        if move == "slice":
            cut = out.layout.cut(axis, out.shape, sizes, at)
            if cut.before == 1 and result.bytes:
                args = (inputs[0], sum(cut.lengths[: at[axis]]) * cut.after, math.prod(result.shape), result.shape)
                return self.emit(_take_run, args, result, view="plain")
            return self.emit(_take_piece, (inputs[0], cut, at[axis], result.shape), result, view="plain")
        if move == "concatenate":
            return self.emit(
                _join_pieces, (tuple(inputs), x.layout.cut(axis, x.shape, sizes, at), result.shape), result
            )
        if move == "accumulate" and len(inputs) == 2:
            call, in_place = kernels_of(_COMBINE[x.layout[axis].op])
            return self.emit(call, tuple(inputs), result, in_place=in_place)
        if move == "spread":
            first = isinstance(x.layout[axis], Partial) or at[axis] == holders(x.layout[axis], sizes[axis])[0]
            if inputs[0] is None or not first:
                return self._fill(inputs[0], [out], [result])[0]
            return self.emit(ops.identity, (inputs[0],), result, view="plain")
        return inputs[0]
