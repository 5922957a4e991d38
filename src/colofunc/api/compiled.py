"""A program as a function of tensors: it takes this rank's pieces of the arguments, and wraps the results."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from colofunc.api.job import Job
from colofunc.api.placed import Cell, Form, Placed, form_of, place_on
from colofunc.compiler.build import Built
from colofunc.core import compat, tree
from colofunc.core.errors import Error
from colofunc.core.layout import Layout
from colofunc.core.lazy import Lazy
from colofunc.core.mesh import Mesh, rank_at
from colofunc.graph.ir import Value
from colofunc.runtime import moves, spill
from colofunc.runtime.agreement import together
from colofunc.runtime.executor import Executable, connect

Tensor = torch.Tensor

# Inside `cf.profile`: gives the watcher of a program's next run.
profiler: ContextVar[Callable[["Compiled"], Any] | None] = ContextVar("profiler", default=None)


class Compiled:
    def __init__(self, job: Job, built: Built, mesh: Mesh) -> None:
        self.program, self.device = built.program, mesh.device
        self.job, self.built, self.mesh = job, built, mesh  # for a profile
        self._sizes, self._at = mesh.shape, place_on(mesh)
        transports = connect(built.program, rank_at(self._sizes, self._at), self.device)
        self._executable = Executable(built.program, transports, self.device)

        graph = job.planned.problem.graph
        self._layouts = [value.layout if used else None for value, used in zip(built.graph.inputs, self.program.inputs)]
        host = torch.device("cpu") if self.device.type != "meta" else self.device
        self._devices = [(host if x.place else self.device) if x else None for x in self.program.inputs]
        self._donated = [index for index, value in enumerate(graph.inputs) if value in job.donated]
        position = {value: index for index, value in enumerate(graph.outputs)}
        self._written = {graph.inputs.index(old): position[new] for old, new in job.written.items()}

        def form(value: Value, layout: Layout) -> Form:
            placed = (None, None) if job.plain or not value.shape else (layout, mesh)
            return form_of(value.shape, value.dtype, *placed)

        kept = {*self._written.values()}  # these results are arguments, and need no new wrapper
        self._forms = [None if at in kept else form(x, x.layout) for at, x in enumerate(built.graph.outputs)]
        leaves, self._structure = tree.flatten(job.result)
        self._zeros = {
            index: form(x, job.zeros[x]) for index, x in enumerate(leaves) if isinstance(x, Value) and x in job.zeros
        }
        self._results = [
            (index, position[x]) for index, x in enumerate(leaves) if isinstance(x, Value) and x in position
        ]
        self._leaves = leaves

    def __call__(self, tensors: Sequence[Any]) -> tree.Tree:
        with compat.below_autograd():
            if Lazy in map(type, tensors):
                inputs = self._read(tensors)
            else:
                inputs = list(map(self._piece, tensors, self._layouts, self._devices))
            if self._donated:
                self._donate(tensors, inputs)
            targets = {index: self._target(tensors[index]) for index in self._written}
            pieces = self._executable(inputs, (watch := profiler.get()) and watch(self))
            outputs = [form and self._wrap(form, piece) for form, piece in zip(self._forms, pieces)]
            for index, output in self._written.items():
                target, piece = targets[index], pieces[output]
                if target is not None and piece is not None and target.data_ptr() != piece.data_ptr():
                    target.copy_(piece)
                outputs[output] = tensors[index]
        leaves = list(self._leaves)
        for index, output in self._results:
            leaves[index] = outputs[output]
        for index, form in self._zeros.items():
            leaves[index] = self._zero(form)
        return self._structure.unflatten(leaves)

    def _read(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        """A lazy leaf that the program expects on the disk goes there before the next is read."""
        spilled = {
            index: (register.place.path, register.bytes)
            for index, (x, register) in enumerate(zip(tensors, self.program.inputs))
            if type(x) is Lazy and register and register.place and register.place.disk and self.device.type != "meta"
        }
        with together(math.prod(self._sizes.values()) > 1):
            spill.reserve(spilled.values())
            pieces = []
            for index, piece in enumerate(map(self._piece, tensors, self._layouts, self._devices)):
                pieces.append(
                    spill.stored(piece, spilled[index][0]) if piece is not None and index in spilled else piece
                )
            if spilled:  # they may have taken the program's own room
                moves.reserve_disk(self.program)
        return pieces

    def _piece(self, tensor: Any, layout: Layout | None, device: torch.device | None) -> Tensor | None:
        if type(tensor) is Placed:  # another program may have left it off the device, or on it
            piece = tensor.cell.get()
            return piece if piece is None or device in (None, piece.device) else piece.to(device)
        if layout is None:
            return None
        if not isinstance(tensor, Tensor):
            return torch.full((), tensor, dtype=torch.int64, device=self.device)
        if type(tensor) is Lazy:
            return tensor.piece(layout, self._sizes, self._at).to(device)
        piece = layout.piece(tensor.detach() if tensor.requires_grad else tensor, self._sizes, self._at)
        return piece.to(device, non_blocking=tensor.is_cpu)

    def _donate(self, tensors: Sequence[Any], inputs: list[Tensor | None]) -> None:
        """A buffer that another argument shares, or whose elements do, must survive: the program gets a copy."""
        # Placed tensors overlap only if they have one cell. A plain one may be a view of any other.
        cells = Counter([id(x.cell) for x in tensors if type(x) is Placed])
        plain = Counter([compat.storage_id(x) for x in tensors if type(x) is not Placed and isinstance(x, Tensor)])
        for index in self._donated:
            piece, tensor = inputs[index], tensors[index]
            own = cells[id(tensor.cell)] if type(tensor) is Placed else 0
            if piece is not None and (not piece.is_contiguous() or own + plain.get(compat.storage_id(piece), 0) > 1):
                inputs[index] = piece.clone(memory_format=torch.contiguous_format)
            if type(tensor) is Placed and index not in self._written:
                tensor.cell.piece, tensor.cell.donated = None, True

    def _target(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, Lazy):
            tensor.refuse_write()
        if not isinstance(tensor, Placed):
            return tensor
        if tensor.cell.base:
            raise Error(
                f"{tensor!r} is a slice or a view of a placed tensor, and a write to it would not reach that one."
            )
        tensor.cell.writes += 1
        if tensor.cell.piece is not None:
            tensor.cell.piece = tensor.cell.piece.contiguous()
        return tensor.cell.piece

    def _wrap(self, form: Form, piece: Tensor | None) -> Any:
        return piece if form.layout is None else Placed(form, Cell(piece), self.device)

    def _zero(self, form: Form) -> Tensor:
        layout = form.layout or Layout()
        shape = layout.local_shape(form.shape, self._sizes, self._at)
        zero = torch.zeros((), dtype=form.dtype, device=self.device).expand(shape)
        return self._wrap(form, zero if layout.holds(self._at) else None)
