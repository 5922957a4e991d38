"""`train_step`: the loss, its gradient and the optimizer's update, as one program."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from colofunc.api import terms
from colofunc.api.building import run_builder
from colofunc.api.call import Call, Static, filled, values_of
from colofunc.api.function import Function, opened
from colofunc.api.jit import check_seed, loss_of
from colofunc.api.job import Job
from colofunc.api.placed import place_on
from colofunc.api.runner import Runner
from colofunc.api.sharing import Sharing
from colofunc.api.state import TrainState, checked, first_state
from colofunc.api.update import Param, append_update
from colofunc.compiler import planning
from colofunc.compiler.tracing import Traced, trace, wrapped
from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import REPLICATED, Layout, Owned
from colofunc.core.mesh import Mesh
from colofunc.core.tree import Tree
from colofunc.graph.ir import Graph, Value
from colofunc.graph.transform import Leaf, Offload, Plan, scaling_of


class TrainStep:
    """What `train_step` returns."""

    def __init__(
        self,
        fn: Function,
        optimizer: Any,
        mesh: Mesh | None,
        has_aux: bool,
        metrics: Function | None,
        compile: bool,
        donate: bool,
    ) -> None:
        if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
            raise Error(
                f"train_step(): the optimizer needs init and update, as cf.optim.adamw(1e-3) has. Got {optimizer!r}."
            )
        self._fn, self._transforms = opened("train_step()", fn)
        self._scaling = scaling_of(self._transforms)
        self._optimizer = self._scaling.around(optimizer) if self._scaling else optimizer
        self._has_aux, self._metrics, self._donate = has_aux, metrics, donate
        self._steps = Runner("train_step()", mesh, compile=compile)
        self._updates = Runner("apply_gradients()", mesh, compile=compile)
        self._latest: tuple[Hashable, Traced] | None = None  # so that `init` and the first step share a trace
        self._trained: dict[tree.Structure, list[bool]] = {}  # which leaves `init` gave to the optimizer
        self._sharing = Sharing(self._optimizer)
        self._batch_axes: dict[str, int] | None = None
        self._clock = terms.Clock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}  # a trace cannot be pickled

    def init(self, params: Tree | Callable[[], Tree], batch: Tree, *rest: Any, seed: int = 0) -> TrainState:
        """The state before the first step: a copy of `params`, or of what the function `params()` builds."""
        check_seed("init()", seed)
        runner = Runner("init()", self._steps.mesh)
        builder, params = run_builder(params, seed, runner.mesh_for(Call((batch, *rest))))
        call = Call((None if builder else params, batch, *rest))
        compiled = runner.compiled(call, functools.partial(self._init_job, call, builder))
        return compiled([*call.tensors, seed, -1])

    def __call__(self, state: TrainState, batch: Tree, *rest: Any) -> tuple[TrainState, dict[str, Any]]:
        """One update: the next state, and the metrics."""
        state, metrics = self._run(self._steps, self._step_job, state, batch, *rest)
        self._clock.tick(state.opt_state)
        return state, metrics

    def apply_gradients(self, state: TrainState, grads: Tree) -> TrainState:
        """The update alone, from gradients with the structure of the params."""
        state = self._run(self._updates, self._apply_job, state, grads)
        self._clock.tick(state.opt_state)
        return state

    def _run(self, runner: Runner, make: Callable[..., Job], state: TrainState, *args: Any) -> Any:
        call, started = Call((checked(state), *args)), self._clock.started(state.opt_state)
        return runner.compiled(call, functools.partial(make, call, started=started), started)(call.tensors)

    @property
    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: this rank reads the index-th of count equal runs of a batch's rows."""
        mesh, axes = self._steps.mesh_for(Call(())), self._batch_axes
        if axes is None:
            leaf = Leaf("", Value((mesh.size,) * 8, torch.int64))
            try:
                planning.lay_out(Plan(Graph(), mesh.shape, [], [leaf], []), self._transforms)
            except Error as error:
                raise Error(
                    f"data_shard: call init first, if the batch's layout depends on its paths. {error}"
                ) from None
            axes = leaf.axes or {}
        index, count, at = 0, 1, place_on(mesh)
        for axis in [axis for axis, dim in axes.items() if dim == 0 and axis in at]:
            index, count = index * mesh.shape[axis] + at[axis], count * mesh.shape[axis]
        return index, count

    def _plan(self, args: tuple[Any, ...], layouts: Sequence[Layout | None], mesh: Mesh) -> tuple[Traced, Job]:
        leaves, structure = tree.flatten(args)
        key = (structure, mesh, *((x.shape, x.dtype) if isinstance(x, Value) else Static(x) for x in leaves))
        if self._latest is None or self._latest[0] != key:
            fn, objective = wrapped(self._fn, self._transforms), loss_of(self._has_aux)
            self._latest = key, trace(fn, args, {}, mesh, seeded=True, objective=objective, scaled=bool(self._scaling))
        traced = self._latest[1]
        planned = planning.make_plan(traced, layouts, self._transforms, mesh.shape)
        self._sharing.plan(args[0], traced, planned, mesh)
        return traced, Job(planned)

    def _init_job(self, call: Call, builder: Traced | None, mesh: Mesh) -> Job:
        params, *others = call.abstract()[0]
        params = builder.result if builder else params
        count = len(values_of(params))
        traced, job = self._plan((params, *others), [None] * (count if builder else 0) + call.layouts, mesh)
        trained = [bool(argument.gradient) for argument in traced.arguments[:count]]
        if not any(trained):
            raise Error("init(): no gradient reaches any leaf of the params, so there is nothing to train.")
        self._trained[tree.flatten(params)[1]], leaves = trained, job.planned.leaves
        batch = [leaf.axes or {} for leaf, argument in zip(leaves, traced.arguments) if argument.position == 1]
        self._batch_axes = next((axes for axes in batch if 0 in axes.values()), {})
        self._sharing.apply(leaves[:count], mesh)
        first = first_state(self._optimizer, call, builder, leaves[:count], trained, mesh)
        terms.check_layouts(first.result.opt_state, {leaf.path: leaf.moments for leaf in leaves[:count]}, mesh.shape)
        if offload := job.planned.offload:  # the first step brings to the device what a budget leaves there
            given = first.planned.problem.graph.inputs[: 0 if builder else count]
            first.offload(Offload(offload.store), _apart(given, values_of(first.result)))
        return first

    def _step_job(self, call: Call, mesh: Mesh, started: Sequence[bool] = ()) -> Job:
        state, *others = args = call.abstract()[0]
        layouts, own = dict(zip(values_of(args), call.layouts)), values_of((state.params, others))
        traced, job = self._plan((state.params, *others), [layouts[value] for value in own], mesh)

        # The trace has inputs for all but the optimizer's state. They go into the call's order.
        problem = job.planned.problem
        scale = [self._scale_in(state)] if self._scaling else []
        inputs = dict(zip([*own, state.seed, state.step, *scale], problem.graph.inputs))
        problem.graph.inputs = [inputs.get(value, value) for value in values_of(args)]
        problem.fixed |= {inputs.get(x, x): layouts[x] or REPLICATED for x in values_of(state.opt_state)}
        arguments = traced.arguments[: len(values_of(state.params))]
        self._sharing.apply(
            job.planned.leaves[: len(arguments)], mesh, [(x, layouts[x]) for x in values_of(state.opt_state)]
        )
        state = filled(state, problem.graph.inputs)

        trained = self._trained.setdefault(tree.flatten(state.params)[1], [bool(x.gradient) for x in arguments])
        if late := [argument.path for argument, was in zip(arguments, trained) if argument.gradient and not was]:
            raise Error(
                f"train_step(): this call's gradient reaches leaves that the call given to init did not, so they have "
                f"no optimizer state:{listing(late)}Give init a batch that uses every leaf."
            )
        params = [
            Param(argument.stored, leaf.stored, leaf.moments, on, argument.gradient, traced.scale, argument.changed)
            for argument, leaf, on in zip(arguments, job.planned.leaves, trained)
        ]
        state, extra = self._update(job, state, _with_axes(params, state, started, mesh), call, mesh, self._metrics)
        metrics = dict(zip(("loss", "aux"), traced.result)) if self._has_aux else {"loss": traced.result}
        if self._scaling:
            metrics |= {"loss_scale": traced.scale, "skipped": state.opt_state.skipped}
        job.result = state, metrics | extra
        return job

    def _scale_in(self, state: TrainState) -> Value:
        if not isinstance(scale := getattr(state.opt_state, "scale", None), Value):
            raise Error(
                "train_step(): this step scales its loss, but state.opt_state has no scale. Call this step's init, and "
                "put another step's opt_state into the new one with _replace(inner_state=...)."
            )
        return scale

    def _apply_job(self, call: Call, mesh: Mesh, started: Sequence[bool] = ()) -> Job:
        state, grads = args = call.abstract()[0]
        fixed = {value: layout or REPLICATED for value, layout in zip(values_of(args), call.layouts)}
        job = Job(planning.unscheduled(Graph(values_of(args)), mesh.shape, fixed))
        leaves = [Leaf(path, value, fixed[value]) for path, value in _by_path(state.params)]
        planning.lay_out(plan := Plan(Graph(), mesh.shape, leaves, [], []), self._transforms)
        for leaf in leaves:
            owners = {axis: placement for axis, placement in fixed[leaf.value].items if isinstance(placement, Owned)}
            leaf.moments = Layout.of({**dict(leaf.moments.items), **owners})
        if moments := [(x, fixed[x]) for x in values_of(state.opt_state) if x.shape]:  # else it would only add a gather
            self._sharing.apply(leaves, mesh, moments)
        job.offload(plan.offload, [])
        floating = [leaf.value.dtype.is_floating_point for leaf in leaves]
        trained, given = self._trained.get(tree.flatten(state.params)[1], floating), dict(_by_path(grads))

        params, odd = [], []
        for leaf, on in zip(leaves, trained):
            stored, grad = fixed[leaf.value], given.pop(leaf.path, None)
            if grad.shape != leaf.value.shape if grad else on:
                odd.append(f"{leaf.path}  {leaf.value} has the gradient {grad}")
            params.append(Param(leaf.value, stored, leaf.moments, on, grad))
        if odd := odd + [f"{path}  is not among the params" for path in given]:
            raise Error(f"apply_gradients(): the gradients do not fit state.params:{listing(odd)}".rstrip())
        job.result = self._update(job, state, _with_axes(params, state, started, mesh), call, mesh, None)[0]
        return job

    def _update(
        self, job: Job, state: TrainState, params: list[Param], call: Call, mesh: Mesh, metrics: Function | None
    ) -> tuple[TrainState, dict[str, Any]]:
        new, extra = append_update(job, self._optimizer, state, params, mesh.device, metrics)
        before, after = values_of(state), values_of(new)  # an optimizer's state may grow
        job.offload(job.planned.offload, zip(before, after) if len(before) == len(after) else _apart(before, after))
        if self._donate:
            successors = dict(zip(values_of(state.params), values_of(new.params)))
            job.donated = {x: successors.get(x) for x, form in zip(values_of(state), call.forms) if form.mesh}
        return new, extra


def _apart(before: Sequence[Value], after: Sequence[Value]) -> list[tuple[Value | None, Value | None]]:
    return [*((value, None) for value in before), *((None, value) for value in after)]


def _by_path(abstract: Tree) -> list[tuple[str, Value]]:
    leaves, structure = tree.flatten(abstract)
    return [(path, leaf) for path, leaf in zip(tree.paths(structure), leaves) if isinstance(leaf, Value)]


def _with_axes(params: list[Param], state: TrainState, started: Sequence[bool], mesh: Mesh) -> list[Param]:
    """Marks the leaves for which the optimizer now reads each rank's own gradient."""
    paths = [path for path, _ in _by_path(state.params)]
    terms.check_layouts(state.opt_state, {path: param.moments for path, param in zip(paths, params)}, mesh.shape)
    axes = terms.axes_by_path([node for node, on in zip(terms.per_rank(state.opt_state), started) if on])
    return [param._replace(axis=axes.get(path)) for path, param in zip(paths, params)]


def train_step(
    fn: Function,
    optimizer: Any,
    *,
    mesh: Mesh | None = None,
    has_aux: bool = False,
    metrics: Callable[[Tree, Tree, Tree], dict[str, Any]] | None = None,
    compile: bool = False,
    donate: bool = True,
) -> TrainStep:
    """One step of `optimizer` on the gradient of `fn(params, batch, *rest)`, on the mesh.

    >>> from colofunc import optim
    >>> step = train_step(lambda w, x: (w * x).sum(), optim.sgd(0.5))
    >>> state, metrics = step(step.init(torch.ones(2), torch.ones(2)), torch.ones(2))
    >>> metrics["loss"], state.params.sum(), state.step
    (tensor(2.), tensor(1.), tensor(1))

    The metrics hold "loss", "aux" if `has_aux`, and the dict that `metrics(grads, updates, params)` returns.
    A step reuses the memory of the state that it is given, unless `donate` is False. `compile` is as for `jit`.
    """
    return TrainStep(fn, optimizer, mesh, has_aux, metrics, compile, donate)
