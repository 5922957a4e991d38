"""Runs a program on meta tensors, to see what each instruction allocates, shares and touches.

Nothing here knows the compiler's passes. Layers and microbatches repeat, so each distinct call runs once.
"""

import contextlib
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from colofunc_kernels import launching

from colofunc.compiler.inductor import Fused
from colofunc.core import compat, tree
from colofunc.core.program import Instruction, Move, Program, Register, Start, Wait, registers
from colofunc.graph import adamw
from colofunc.planner.traffic import staged_bytes

Tensor = torch.Tensor
Strides = tuple[int, ...] | None  # None for a dense tensor

_META = torch.device("meta")
_LOOKUPS = {"index", "index_select", "embedding", "gather", "nll_loss_forward"}  # which read only what they give
_SCATTERS = {"index_add_", "index_put_", "index_copy_", "scatter_", "scatter_add_"}  # and write only what they get
_HEAVY = ("mm", "linear", "attention", "convolution")


class Effect(NamedTuple):
    """What a call does. Each result shares an argument's memory (its index), or has so many bytes of its own."""

    results: tuple[tuple[Strides, int | None, int], ...] = ()
    scratch: int = 0  # held only meanwhile
    touched: int = 0
    kernels: int = 0
    views: int = 0
    heavy: bool = False  # whether it may be where its node's FLOPs are done


@dataclass(eq=False, slots=True)
class Buffer:
    bytes: int
    since: int  # the first instruction during which it is held,
    until: int  # and the last
    registers: list[Register] = field(default_factory=list)  # that share it, in order


def _extent(x: Tensor) -> int:
    return min(x.numel() * x.element_size(), x.untyped_storage().nbytes())


def _tensors(item: Any) -> list[Tensor]:
    return [x for x in tree.leaves(item) if isinstance(x, Tensor)]


class _Meter(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()
        self.peak = self.touched = self.kernels = self.views = 0
        self.heavy = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given, found, name = _tensors((args, kwargs)), _tensors(result), op.overloadpacket.__name__
        old = {x.untyped_storage() for x in given}
        if new := {x.untyped_storage() for x in found} - old:
            self.made |= new
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.made))
        if "empty" in name or not (new or compat.schema(op).is_mutable):
            self.views += 1
            return result
        if name in _LOOKUPS:
            given = found
        elif name in _SCATTERS:
            given = found = given[1:]
        elif name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like"):
            given = given[1:]
        self.touched += sum(map(_extent, (*given, *found)))
        self.kernels += 1
        self.heavy |= any(word in name for word in _HEAVY)
        return result


class DryRun:
    """On a GPU, the Triton kernels count in the place of their torch forms."""

    def __init__(self, program: Program, gpu: bool) -> None:
        self.effects: list[Effect] = []  # one for each instruction
        self.buffers: list[Buffer] = []
        self._gpu, self._end = gpu, len(program.instructions)
        self._buffers: dict[Register, Buffer] = {}
        self._strides: dict[Register, Strides] = {}
        self._known: dict[Hashable, Effect] = {}
        self.waits = {each.args[0]: each for each in program.instructions if isinstance(each.call, Wait)}
        self.starts = {each.results: each for each in program.instructions if isinstance(each.call, Start | Move)}

        for register in (*filter(None, program.inputs), *program.constants):
            self._allocate(register, register.bytes, 0).until = 0 if register in program.donated else self._end
        held: dict[Register, list[Buffer]] = {}  # by communication in flight
        for index, each in enumerate(program.instructions):
            if isinstance(each.call, Start | Move):
                assert isinstance(each.results, Register)
                held[each.results] = self._start(index, each, each.results)
            elif isinstance(each.call, Wait):
                for buffer in held.pop(each.args[0]):
                    buffer.until = max(buffer.until, index)
                self.effects.append(Effect())
            else:
                self._compute(index, each)
            for register in each.frees:
                if freed := self._buffers.get(register):
                    freed.until = max(freed.until, index)
        for register in filter(None, program.outputs):
            self._buffers[register].until = self._end

    def _allocate(self, register: Register, size: int, index: int) -> Buffer:
        self.buffers.append(buffer := Buffer(size, index, index))
        return self._share(register, buffer)

    def _share(self, register: Register, buffer: Buffer) -> Buffer:
        self._buffers[register] = buffer
        buffer.registers.append(register)
        return buffer

    def _start(self, index: int, each: Instruction, handle: Register) -> list[Buffer]:
        given, results = registers(each.args[0]), registers(self.waits[handle].results)
        reduces = isinstance(each.call, Start) and each.call.kind == "all_reduce"
        targets = given if reduces else each.args[1] if len(each.args) > 1 else [None] * len(results)
        for result, target in zip(results, targets):
            if target is None:
                self._allocate(result, result.bytes, index)
            else:
                self._share(result, self._buffers[target])
        staged = staged_bytes(each.call, self._gpu) if isinstance(each.call, Start) else 0
        self.effects.append(Effect(touched=2 * staged, kernels=2 * bool(staged)) if self._gpu else Effect())
        staging = [self._allocate(handle, staged, index)] if staged else []
        return [*staging, *(self._buffers[register] for register in given)]

    def _compute(self, index: int, each: Instruction) -> None:
        reads: list[Register] = []
        key = (each.call, self._key((each.args, *each.kwargs.items()), reads))
        if (effect := self._known.get(key)) is None:
            effect = self._known[key] = self._measured(each, reads)
        self.effects.append(effect)
        for register, (strides, shared, size) in zip(registers(each.results), effect.results):
            self._strides[register] = strides
            if shared is None:
                self._allocate(register, size, index)
            else:
                self._share(register, self._buffers[reads[shared]])

    def _key(self, item: Any, reads: list[Register]) -> Hashable:
        if type(item) is Register:
            reads.append(item)
            return item.shape, item.dtype, self._strides.get(item)
        if isinstance(item, tuple | list):
            return tuple([self._key(inner, reads) for inner in item])
        return item if isinstance(item, Hashable) else repr(item)

    def _measured(self, each: Instruction, reads: list[Register]) -> Effect:
        results = registers(each.results)
        touched = sum(register.bytes for register in (*reads, *results))
        try:
            effect = self._run(each, reads)
        except Exception:  # it has no meta kernel
            return Effect(tuple((None, None, register.bytes) for register in results), 0, touched, 1, 0, True)
        if each.call is adamw.STEP.kernel or isinstance(each.call, Fused):  # one kernel, though not on meta tensors
            return Effect(effect.results, 0, touched, 1)
        return effect

    def _run(self, each: Instruction, reads: list[Register]) -> Effect:
        def stand_in(register: Register) -> Tensor:
            if (strides := self._strides.get(register)) is None:
                return torch.empty(register.shape, dtype=register.dtype, device=_META)
            return torch.empty_strided(register.shape, strides, dtype=register.dtype, device=_META)

        def bound(item: Any) -> Any:
            if isinstance(item, Register):
                return next(unused)
            if type(item) in (tuple, list) or registers(item):
                return tuple(map(bound, item))
            return _META if isinstance(item, torch.device) else item

        given = list(map(stand_in, reads))
        unused, call = iter(given), each.call
        args, kwargs = bound(each.args), {name: bound(item) for name, item in each.kwargs.items()}
        assert callable(call)
        triton: Any = launching.recording() if self._gpu else contextlib.nullcontext([])
        with torch.no_grad(), triton as launches, _Meter() as meter:
            found = call(*args, **kwargs)
        found = [found] if isinstance(each.results, Register) else [x for x, own in zip(found, each.results) if own]

        shared = {x.untyped_storage(): index for index, x in enumerate(given)}
        results, counted = [], set()
        for x in found:
            storage = x.untyped_storage()
            size = 0 if storage in shared or storage in counted else storage.nbytes()
            results.append((None if x.is_contiguous() else x.stride(), shared.get(storage), size))
            counted.add(storage)
        scratch = max(meter.peak - sum(size for *_, size in results), 0)
        launched = sum(_extent(x) for launch in launches for x in _tensors((launch.args, launch.options)))
        kernels, heavy = meter.kernels + len(launches), meter.heavy or bool(launches)
        return Effect(tuple(results), scratch, meter.touched + launched, kernels, meter.views, heavy)
