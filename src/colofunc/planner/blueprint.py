"""What a runner would compile for a call, with no process group, no device and no weights."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from colofunc.api.building import run_builder
from colofunc.api.call import Call, values_of
from colofunc.api.jit import with_seed
from colofunc.api.job import Job
from colofunc.api.placed import Cell, Placed, form_of
from colofunc.api.runner import Runner
from colofunc.api.state import TrainState, checked
from colofunc.api.terms import per_rank
from colofunc.api.train import TrainStep
from colofunc.compiler.build import Built
from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh
from colofunc.core.tree import Tree
from colofunc.graph.ir import Value
from colofunc.partition.partition import partition

META = torch.device("meta")


@dataclass
class Blueprint:
    """A job, from which any rank's program can be built for `device`."""

    job: Job
    sizes: dict[str, int]
    device: torch.device
    trained: Sequence[bool]  # for each leaf of the params, whether it gets a gradient
    moments: Sequence[Value] | None = None  # in a train step, the inputs that hold the optimizer's state
    _first: Built | None = field(default=None, repr=False)

    def built(self, rank: int) -> Built:
        built = self.job.build(self.sizes, rank, self.device, self._first)
        self._first = self._first or built
        return built


class _Call(Call):
    """Its Values are made once, so that they can be found again in a job."""

    @functools.cached_property
    def _abstract(self) -> Any:
        return super().abstract()

    def abstract(self) -> Any:
        return self._abstract


def _runner(step: Any) -> Runner:
    return step._steps if isinstance(step, TrainStep) else step.jobs[0]


def mesh_of(caller: str, step: Any, args: tuple[Any, ...], given: Mesh | None, devices: int | None = None) -> Mesh:
    """The mesh that the call would run on. A size of -1 fills `devices`, if their number is known."""
    if not isinstance(step, TrainStep) and not hasattr(step, "jobs"):
        raise Error(
            f"{caller}: the first argument must be what cf.train_step, cf.jit, cf.grad or cf.value_and_grad returns, "
            f"not {step!r:.80}. Pass cf.jit(fn, mesh=mesh), say."
        )
    if given is not None and not isinstance(given, Mesh):
        raise Error(f"{caller}: mesh= takes a Mesh, such as cf.Mesh(dp=2), not {given!r}.")
    own = _runner(step).mesh
    mesh = given or own or next((x.form.mesh for x in tree.leaves(args) if type(x) is Placed), None) or Mesh()
    return mesh if devices is None else filling(caller, mesh, devices)


def filling(caller: str, mesh: Mesh, devices: int) -> Mesh:
    """With its size of -1, if it has one, chosen to fill a cluster."""
    sizes = dict(mesh._sizes)
    if -1 not in sizes.values():
        return mesh
    left, remainder = divmod(devices, -math.prod(sizes.values()))
    if remainder:
        raise Error(
            f"{caller}: {mesh} does not fit the cluster's {devices} devices: its sizes must divide that number."
        )
    return Mesh(mesh._device, **{axis: left if size == -1 else size for axis, size in sizes.items()})


def blueprint(
    caller: str,
    step: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mesh: Mesh,
    device: torch.device,
    started: bool = True,
) -> Blueprint:
    """`args[0]` may be a builder, or a train step's state. `started` says whether 1-bit Adam's warm-up is over."""
    present = mesh.device.type == "cpu" or torch.cuda.is_available()
    mesh = Mesh(mesh.device if present else META, **mesh.shape)  # graphs are the same for every device
    if args and not isinstance(args[0], TrainState):
        args = (_shapes(args[0], mesh), *args[1:])
    Call(args, kwargs).check(caller)
    if isinstance(step, TrainStep):
        if kwargs:
            raise Error(f"{caller} has no option {next(iter(kwargs))!r}, and a train step takes no keywords.")
        if len(args) < 2:
            raise Error(f"{caller}: a train step takes params, a batch and other positional arguments, as init does.")
        found = _train_blueprint(step, args, mesh, device, started)
    else:
        found = _call_blueprint(step, args, kwargs, mesh, device)
    found.job.planned = dataclasses.replace(found.job.planned, inductor=_runner(step)._inductor)
    return found


def _call_blueprint(
    step: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mesh: Mesh, device: torch.device
) -> Blueprint:
    _, make, plain = step.jobs
    call = _Call(args, with_seed(plain, {name: x for name, x in kwargs.items() if name != "seed"}, kwargs.get("seed")))
    job = make(call, True, mesh)
    backward = "B" in job.planned.schedule.kinds
    trained = [backward and value not in job.zeros for value in values_of(call.abstract()[0][:1])]
    return Blueprint(job, mesh.shape, device, trained)


def abstracted(caller: str, params: Any, *others: Any) -> tuple[Any, ...]:
    """The arguments with Values for their tensors. `params` may be a builder."""
    builder, params = run_builder(params, 0, Mesh(META))
    (call := Call((None if builder else params, *others))).check(caller)
    params, *rest = call.abstract()[0]
    return builder.result if builder else params, *rest


def _shapes(params: Any, mesh: Mesh) -> Tree:
    if not callable(params) or isinstance(params, torch.nn.Module):
        return params
    traced, made = run_builder(params, 0, Mesh(META, **mesh.shape))
    return tree.tree_map(
        lambda x: torch.empty(x.shape, dtype=x.dtype, device=META) if isinstance(x, Value | torch.Tensor) else x,
        traced.result if traced else made,
    )


def _train_blueprint(
    step: TrainStep, args: tuple[Any, ...], mesh: Mesh, device: torch.device, started: bool
) -> Blueprint:
    given = (step._fn, step._transforms, step._scaling, step._optimizer, step._metrics)
    step = copy.deepcopy(step, {id(each): each for each in given})  # `init` leaves its decisions in the step
    state = checked(args[0]) if isinstance(args[0], TrainState) else _first_state(step, args, mesh)
    job = step._step_job(Call((state, *args[1:])), mesh, [started] * len(per_rank(state.opt_state)))
    trained = step._trained[tree.flatten(state.params)[1]]
    moments = job.planned.problem.graph.inputs[len(trained) :][: len(Call((state.opt_state,)).tensors)]
    return Blueprint(job, mesh.shape, device, trained, moments)


def _first_state(step: TrainStep, args: tuple[Any, ...], mesh: Mesh) -> TrainState:
    """What `init` would give, with no data."""
    job = step._init_job(Call(args), None, mesh)
    problem, outputs = job.planned.problem, list(dict.fromkeys(values_of(job.result)))
    laid = partition(dataclasses.replace(problem, graph=problem.graph.pruned(outputs))).graph.outputs
    layouts = {old: new.layout for old, new in zip(outputs, laid)}

    def stand_in(value: Value) -> torch.Tensor:
        if not value.shape:
            return torch.empty((), dtype=value.dtype, device=META)
        return Placed(form_of(value.shape, value.dtype, layouts[value], mesh), Cell(None), META)

    return tree.tree_map(lambda leaf: stand_in(leaf) if isinstance(leaf, Value) else leaf, job.result)
