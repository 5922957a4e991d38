"""What all runners share: a cache of programs by the forms of their arguments, and running one."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from colofunc.api.call import Call
from colofunc.api.placed import Cell, Form, Placed, form_of, place_on
from colofunc.compiler.build import Built, build
from colofunc.compiler.planning import Planned
from colofunc.core import compat, tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import Layout
from colofunc.core.mesh import Mesh, rank_at
from colofunc.graph.builder import Builder
from colofunc.graph.ir import Origin, Value
from colofunc.partition.propagate import describe_fallbacks
from colofunc.runtime import world
from colofunc.runtime.agreement import agree
from colofunc.runtime.executor import Executable, connect

Tensor = torch.Tensor

_WARN_AT = 8  # traces of one function
_KEPT = 64  # programs of one function


@dataclass
class Job:
    """A graph to run. Its inputs are the call's tensors, then any that the runner adds."""

    planned: Planned
    result: tree.Tree = None  # with a Value for each tensor
    donated: dict[Value, Value | None] = field(default_factory=dict)  # with the output that succeeds each
    written: dict[Value, Value] = field(default_factory=dict)  # inputs whose tensors get a new value
    zeros: dict[Value, Layout] = field(default_factory=dict)  # results that are zero, and take no memory
    plain: bool = False  # whether the results are whole, plain tensors

    def lay(self, value: Value, layout: Layout) -> Value:
        """The value in the given layout."""
        builder = Builder(self.planned.problem.graph)
        builder.origin = Origin("update")
        self.planned.problem.fixed[placed := builder.place(value)] = layout
        return placed

    def build(self, sizes: dict[str, int], rank: int, device: torch.device) -> Built:
        problem = self.planned.problem
        outputs = [leaf for leaf in tree.leaves(self.result) if isinstance(leaf, Value) and leaf not in self.zeros]
        problem.graph = problem.graph.pruned(list(dict.fromkeys([*self.written.values(), *outputs])))
        return build(self.planned, sizes, rank, device, self.donated)


class Compiled:
    def __init__(self, job: Job, built: Built, mesh: Mesh) -> None:
        self.program, self.device = built.program, mesh.device
        self._sizes, self._at = mesh.shape, place_on(mesh)
        transports = connect(built.program, rank_at(self._sizes, self._at), self.device)
        self._executable = Executable(built.program, transports, self.device)

        graph = job.planned.problem.graph
        self._layouts = [value.layout if used else None for value, used in zip(built.graph.inputs, self.program.inputs)]
        self._donated = [index for index, value in enumerate(graph.inputs) if value in job.donated]
        position = {value: index for index, value in enumerate(graph.outputs)}
        self._written = {graph.inputs.index(old): position[new] for old, new in job.written.items()}

        def form(value: Value, layout: Layout) -> Form:
            placed = (None, None) if job.plain or not value.shape else (layout, mesh)
            return form_of(value.shape, value.dtype, *placed)

        self._forms = [form(value, value.layout) for value in built.graph.outputs]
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
            inputs = list(map(self._piece, tensors, self._layouts))
            if self._donated:
                self._donate(tensors, inputs)
            targets = {index: self._target(tensors[index]) for index in self._written}
            pieces = self._executable(inputs)
            outputs = [self._wrap(form, piece) for form, piece in zip(self._forms, pieces)]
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

    def _piece(self, tensor: Any, layout: Layout | None) -> Tensor | None:
        if type(tensor) is Placed:
            return tensor.cell.get()
        if layout is None:
            return None
        if not isinstance(tensor, Tensor):
            return torch.full((), tensor, dtype=torch.int64, device=self.device)
        piece = layout.piece(tensor.detach() if tensor.requires_grad else tensor, self._sizes, self._at)
        return piece.to(self.device, non_blocking=tensor.is_cpu)

    def _donate(self, tensors: Sequence[Any], inputs: list[Tensor | None]) -> None:
        """A buffer that another argument shares, or whose elements do, must survive: the program gets a copy."""
        owners = [id(x.cell) if type(x) is Placed else id(x) for x in tensors]
        shared = len(set(owners)) < len(owners)
        for index in self._donated:
            piece, tensor = inputs[index], tensors[index]
            if piece is not None and (not piece.is_contiguous() or (shared and owners.count(owners[index]) > 1)):
                inputs[index] = piece.clone(memory_format=torch.contiguous_format)
            if type(tensor) is Placed and index not in self._written:
                tensor.cell.piece, tensor.cell.donated = None, True

    def _target(self, tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, Placed):
            return tensor
        if not tensor.writable:
            raise Error(
                f"{tensor!r} is a slice or a view of a placed tensor, and a write to it would not reach that one."
            )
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


class Runner:
    """`name` is how errors call it. A runner of single ops is `casual`: it keeps many programs, and says little."""

    def __init__(self, name: str, mesh: Mesh | None, casual: bool = False) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise Error(f"{name}: mesh= takes a Mesh, such as cf.Mesh(dp=2), not {mesh!r}.")
        self.name, self.mesh, self._casual = name, mesh, casual
        self._programs: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._traces = 0
        self._latest: dict[str, Any] = {}

    def __reduce__(self) -> Any:
        return Runner, (self.name, self.mesh, self._casual)

    def mesh_for(self, call: Call) -> Mesh:
        """The runner's mesh, else that of the placed arguments, else one with every axis of size 1."""
        meshes = list(dict.fromkeys(form.mesh for form in call.forms if form.mesh))
        if self.mesh is not None:
            meshes = list(dict.fromkeys([world.bind(self.mesh), *meshes]))
        if len(meshes) > 1:
            raise Error(f"{self.name}: this call mixes {meshes[0]} and {meshes[1]}. Move tensors with cf.place.")
        return meshes[0] if meshes else world.bind(Mesh(next((x.device for x in call.tensors if not x.is_cpu), None)))

    def compiled(self, call: Call, make: Callable[[Mesh], Job], variant: Hashable = None) -> Compiled:
        key = (call.key, variant)
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise Error(f"{self.name} was called under torch.autocast. Put that block inside the function.")
        if (found := self._programs.get(key)) is None:
            found = self._programs[key] = self._compile(call, make)
            if len(self._programs) > _KEPT * (64 if self._casual else 1):
                self._programs.popitem(last=False)
        return found

    def _compile(self, call: Call, make: Callable[[Mesh], Job]) -> Compiled:
        call.check_concrete(self.name)
        mesh = self.mesh_for(call)
        try:
            call.check(self.name)
            job = make(mesh)
            built = job.build(mesh.shape, rank_at(mesh.shape, place_on(mesh)), mesh.device)
        except Exception as error:
            if mesh.size > 1 and not self._casual:
                agree(self.name, error)
            raise
        if mesh.size > 1 and (built.program.groups or not self._casual):
            wholes = {
                path: x for path, x in zip(call.paths(), call.leaves) if isinstance(x, Tensor) and type(x) is not Placed
            }
            wholes |= {f"closed-over tensor {number}": x for number, x in enumerate(built.graph.constants.values())}
            agree(self.name, built.program.digest, dict(zip(call.paths(), map(repr, call.described))), wholes)
        if built.fallbacks:
            warnings.warn(
                f"colofunc has no partitioning rule for these ops:{listing(describe_fallbacks(built.fallbacks))}"
                "Their inputs are gathered, and each runs whole on every rank: right, but slow.",
                stacklevel=4,
            )
        if not self._casual:
            self._count_trace(call)
        return Compiled(job, built, mesh)

    def _count_trace(self, call: Call) -> None:
        before, self._latest = self._latest, dict(zip(call.paths(), call.described))
        self._traces += 1
        if self._traces == _WARN_AT:
            changes = [
                f"{path}  {before.get(path)} -> {now}" for path, now in self._latest.items() if before.get(path) != now
            ]
            warnings.warn(
                f"{self.name} has been traced {_WARN_AT} times. The last time, this changed:{listing(changes)}"
                "Pad batches to a few shapes, and pass numbers that change as tensors.",
                stacklevel=5,
            )
