"""`train_step`: the loss, its gradient and the optimizer's update, as one program."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from colofunc.api.call import Call
from colofunc.api.function import Function, opened
from colofunc.api.jit import check_seed, loss_of
from colofunc.api.placed import place_on
from colofunc.api.runner import Job, Runner
from colofunc.compiler import planning
from colofunc.compiler.tracing import Traced, add_input, as_values, new_tracer, recording, trace, wrapped
from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import REPLICATED, Layout
from colofunc.core.mesh import Mesh
from colofunc.core.tree import Tree
from colofunc.graph import random
from colofunc.graph.ir import Graph, Value
from colofunc.graph.trace import Tracer
from colofunc.graph.transform import Leaf, Plan

Tensor = torch.Tensor


class TrainState(NamedTuple):
    """All that training carries from step to step. `step` and `seed` are 0-d tensors."""

    params: Tree
    opt_state: Tree
    step: Any
    seed: Any

    def replace(self, **changes: Any) -> "TrainState":
        return self._replace(**changes)


class _Param(NamedTuple):
    """One tensor of the params, on its way through an update."""

    value: Value
    stored: Layout
    moments: Layout
    trained: bool
    gradient: Value | None = None


def _values(abstract: Tree) -> list[Value]:
    return [leaf for leaf in tree.leaves(abstract) if isinstance(leaf, Value)]


def _filled(template: Tree, items: Sequence[Any], statics: bool = True) -> Tree:
    """The template with `items` for its Values, and None for its static leaves unless `statics`."""
    given = iter(items)
    return tree.tree_map(lambda leaf: next(given) if isinstance(leaf, Value) else leaf if statics else None, template)


class TrainStep:
    """What `train_step` returns."""

    def __init__(
        self, fn: Function, optimizer: Any, mesh: Mesh | None, has_aux: bool, metrics: Function | None, donate: bool
    ) -> None:
        if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
            raise Error(
                f"train_step(): the optimizer needs init and update, as cf.optim.adamw(1e-3) has. Got {optimizer!r}."
            )
        self._fn, self._transforms = opened("train_step()", fn)
        self._optimizer, self._has_aux, self._metrics, self._donate = optimizer, has_aux, metrics, donate
        self._steps, self._updates = Runner("train_step()", mesh), Runner("apply_gradients()", mesh)
        self._latest: tuple[Hashable, Traced] | None = None  # so that `init` and the first step share a trace
        self._trained: dict[tree.Structure, list[bool]] = {}  # which leaves `init` gave to the optimizer
        self._batch: list[Leaf] = []

    def init(self, params: Tree | Callable[[], Tree], batch: Tree, *rest: Any, seed: int = 0) -> TrainState:
        """The state before the first step: a copy of `params`, or of what the function `params()` builds."""
        check_seed("init()", seed)
        runner, builder = Runner("init()", self._steps.mesh), None
        if callable(params) and not isinstance(params, torch.nn.Module):
            builder, params = _built(params, seed, runner.mesh_for(Call((batch, *rest))))
        call = Call((None if builder else params, batch, *rest))
        compiled = runner.compiled(call, functools.partial(self._init_job, call, builder))
        return compiled([*call.tensors, seed, -1])

    def __call__(self, state: TrainState, batch: Tree, *rest: Any) -> tuple[TrainState, dict[str, Any]]:
        call = Call((_checked(state), batch, *rest))
        return self._steps.compiled(call, functools.partial(self._step_job, call))(call.tensors)

    def apply_gradients(self, state: TrainState, grads: Tree) -> TrainState:
        """The update alone, from gradients with the structure of the params."""
        call = Call((_checked(state), grads))
        return self._updates.compiled(call, functools.partial(self._apply_job, call))(call.tensors)

    @property
    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: this rank reads the index-th of count equal runs of a batch's rows."""
        mesh, leaves = self._steps.mesh_for(Call(())), self._batch
        if not leaves:
            leaves = [Leaf("", Value((mesh.size,) * 8, torch.int64))]
            try:
                planning.lay_out(Plan(Graph(), mesh.shape, [], leaves, []), self._transforms)
            except Error as error:
                raise Error("data_shard: the batch's layout depends on its paths, so call init first.") from error
        index, count, at = 0, 1, place_on(mesh)
        axes = next((leaf.axes or {} for leaf in leaves if leaf.value.shape), {})
        for axis in [axis for axis, dim in axes.items() if dim == 0 and axis in at]:
            index, count = index * mesh.shape[axis] + at[axis], count * mesh.shape[axis]
        return index, count

    def _plan(self, args: tuple[Any, ...], layouts: Sequence[Layout | None], mesh: Mesh) -> tuple[Traced, Job]:
        leaves, structure = tree.flatten(args)
        key = (structure, mesh, [(x.shape, x.dtype) if isinstance(x, Value) else (type(x), x) for x in leaves])
        if self._latest is None or self._latest[0] != key:
            fn = wrapped(self._fn, self._transforms)
            self._latest = key, trace(fn, args, {}, mesh, seeded=True, objective=loss_of(self._has_aux))  # type: ignore[assignment]
        assert self._latest is not None
        traced = self._latest[1]
        return traced, Job(planning.make_plan(traced, layouts, self._transforms, mesh.shape))

    def _init_job(self, call: Call, builder: Traced | None, mesh: Mesh) -> Job:
        template, *others = call.abstract()[0]
        graph = Graph()
        if builder:
            template, graph = builder.result, Graph([], dict(builder.graph.constants), list(builder.graph.nodes))
        count = len(_values(template))
        layouts = [*([None] * count if builder else []), *call.layouts]
        traced, planned = self._plan((template, *others), layouts, mesh)
        leaves, arguments = planned.planned.leaves[:count], traced.arguments
        self._batch = [leaf for leaf, argument in zip(planned.planned.leaves, arguments) if argument.position == 1]
        trained = self._trained[tree.flatten(template)[1]] = [bool(argument.gradient) for argument in arguments[:count]]
        if not any(trained):
            raise Error("init(): no gradient reaches any leaf of the params, so there is nothing to train.")

        inputs = [add_input(graph, form) for form in call.forms]
        graph.inputs += builder.graph.inputs if builder else [Value((), torch.int64), Value((), torch.int64)]
        fixed = {value: layout or REPLICATED for value, layout in zip(inputs, call.layouts)}
        if not builder:
            fixed |= {value: leaf.stored for value, leaf in zip(inputs, leaves) if leaf.given is None}
        job = Job(planning.unscheduled(graph, mesh.shape, fixed))
        params = [job.lay(value, leaf.stored) for value, leaf in zip(_values(template) if builder else inputs, leaves)]
        tracer = new_tracer(graph, mesh.device)
        with recording(tracer, "update"):
            shown = [
                tracer.tensor(job.lay(x, leaf.moments)) if on else None for x, leaf, on in zip(params, leaves, trained)
            ]
            opt_state = as_values(tracer, self._optimizer.init(_filled(template, shown, statics=False)))
        job.result = TrainState(
            _filled(template, params), opt_state, tracer.builder.full((), 0, torch.int64), graph.inputs[-2]
        )
        return job

    def _step_job(self, call: Call, mesh: Mesh) -> Job:
        state, *others = args = call.abstract()[0]
        layouts = dict(zip(_values(args), call.layouts))
        own = _values((state.params, others))
        traced, job = self._plan((state.params, *others), [layouts[value] for value in own], mesh)
        graph, count = job.planned.problem.graph, len(_values(state.params))
        inputs = dict(zip([*own, state.seed, state.step], graph.inputs))
        graph.inputs = [inputs.get(value, value) for value in _values(args)]
        job.planned.problem.fixed |= {value: layouts[value] or REPLICATED for value in _values(state.opt_state)}

        arguments, leaves = traced.arguments[:count], job.planned.leaves
        reached = [bool(argument.gradient) for argument in arguments]
        trained = self._trained.setdefault(tree.flatten(state.params)[1], reached)
        if late := [argument.path for argument, was in zip(arguments, trained) if argument.gradient and not was]:
            raise Error(
                f"train_step(): this call's gradient reaches leaves that the call given to init did not, so they have "
                f"no optimizer state:{listing(late)}Give init a batch that uses every leaf."
            )
        params = [
            _Param(argument.changed or argument.stored, leaf.stored, leaf.moments, on, argument.gradient)
            for argument, leaf, on in zip(arguments, leaves, trained)
        ]
        state = tree.tree_map(lambda leaf: inputs.get(leaf, leaf) if isinstance(leaf, Value) else leaf, state)
        new_state, extra = self._update(job, state, params, call, mesh, self._metrics)
        loss, aux = traced.result if self._has_aux else (traced.result, None)
        job.result = new_state, {"loss": loss, **({"aux": aux} if self._has_aux else {}), **extra}
        return job

    def _apply_job(self, call: Call, mesh: Mesh) -> Job:
        state, grads = args = call.abstract()[0]
        values, structure = _values(state.params), tree.flatten(state.params)[1]
        if tree.paths(tree.flatten(grads)[1]) != tree.paths(structure) or [x.shape for x in _values(grads)] != [
            x.shape for x in values
        ]:
            raise Error("apply_gradients(): the gradients must have the structure and the shapes of state.params.")
        fixed = {value: layout or REPLICATED for value, layout in zip(_values(args), call.layouts)}
        job = Job(planning.unscheduled(Graph(_values(args)), mesh.shape, fixed))
        leaves = [
            Leaf(path, value, fixed[value])
            for path, value in zip(tree.paths(structure), tree.leaves(state.params))
            if isinstance(value, Value)
        ]
        planning.lay_out(Plan(Graph(), mesh.shape, leaves, [], []), self._transforms)
        trained = self._trained.get(structure, [value.dtype.is_floating_point for value in values])
        params = [
            _Param(value, fixed[value], Layout.of({**dict(fixed[value].items), **dict(leaf.moments.items)}), on, grad)
            for value, leaf, on, grad in zip(values, leaves, trained, _values(grads))
        ]
        job.result = self._update(job, state, params, call, mesh, None)[0]
        return job

    def _update(
        self, job: Job, state: Any, params: list[_Param], call: Call, mesh: Mesh, metrics: Function | None
    ) -> tuple[TrainState, dict[str, Any]]:
        """Appends the optimizer's update to the job's graph. It sees None for each leaf that is not trained."""
        problem = job.planned.problem
        tracer = new_tracer(problem.graph, mesh.device)
        with recording(tracer, "update"):
            tracer.key = random.fold(
                random.fold(tracer.tensor(state.seed), tracer.tensor(state.step)), torch.tensor(-1)
            )
            weights = [tracer.tensor(job.lay(param.value, param.moments)) for param in params]
            grads = [
                tracer.tensor(job.lay(param.gradient, param.moments)).to(x.dtype)
                if param.gradient
                else torch.zeros_like(x)
                for param, x in zip(params, weights)
            ]

            def shown(tensors: Sequence[Tensor]) -> Tree:
                return _filled(state.params, [x if p.trained else None for x, p in zip(tensors, params)], statics=False)

            opt_state = _filled(state.opt_state, [tracer.tensor(value) for value in _values(state.opt_state)])
            found, opt_state = self._optimizer.update(shown(grads), opt_state, shown(weights))
            given = iter(tree.flatten(shown(weights))[1].flatten_up_to(found))
            updates = [next(given) if param.trained else torch.zeros_like(x) for param, x in zip(params, weights)]
            new = [
                tracer.value((x + update).to(x.dtype)) if param.trained else param.value
                for param, x, update in zip(params, weights, updates)
            ]
            extra = _extra_metrics(
                tracer, metrics, *(_filled(state.params, each) for each in (grads, updates, weights))
            )
            opt_state, step = as_values(tracer, (opt_state, tracer.tensor(state.step) + 1))

        before, after = _values(state.opt_state), _values(opt_state)
        if [(x.shape, x.dtype) for x in before] == [(x.shape, x.dtype) for x in after]:
            opt_state = _filled(opt_state, [job.lay(x, problem.fixed[old]) for x, old in zip(after, before)])
        new = [job.lay(value, param.stored) for value, param in zip(new, params)]
        if self._donate:
            successors, own = dict(zip(_values(state.params), new)), _values(state)
            job.donated = {value: successors.get(value) for value, form in zip(own, call.forms) if form.mesh}
        return TrainState(_filled(state.params, new), opt_state, step, state.seed), extra


def _extra_metrics(
    tracer: Tracer, metrics: Function | None, grads: Tree, updates: Tree, params: Tree
) -> dict[str, Any]:
    found = metrics(grads, updates, params) if metrics else {}
    if not isinstance(found, dict) or "loss" in found or "aux" in found:
        raise Error("train_step(): metrics(grads, updates, params) must return a dict, without 'loss' or 'aux'.")
    return as_values(tracer, found)


def _checked(state: Any) -> TrainState:
    if not isinstance(state, TrainState):
        raise Error(f"A step takes the state that step.init(params, batch) returns, not a {type(state).__name__}.")
    if type(state.step) is int or type(state.seed) is int:
        return state.replace(step=torch.as_tensor(state.step), seed=torch.as_tensor(state.seed))
    return state


def _built(builder: Callable[[], Tree], seed: int, mesh: Mesh) -> tuple[Traced | None, Tree]:
    """A trace of the builder, so that each rank makes only its own pieces; or its result, if it needs real data."""
    try:
        return trace(builder, (), {}, mesh, seeded=True, role="update"), None
    except Exception:  # it has its own generator, reads a file or looks at values; any real fault is raised again below
        with torch.random.fork_rng(devices=[mesh.device] if mesh.device.type == "cuda" else []):
            torch.manual_seed(seed)
            return None, builder()


def train_step(
    fn: Function,
    optimizer: Any,
    *,
    mesh: Mesh | None = None,
    has_aux: bool = False,
    metrics: Callable[[Tree, Tree, Tree], dict[str, Any]] | None = None,
    donate: bool = True,
) -> TrainStep:
    """One step of `optimizer` on the gradient of `fn(params, batch, *rest)`, on the mesh.

    >>> from colofunc import optim
    >>> step = train_step(lambda w, x: (w * x).sum(), optim.sgd(0.5))
    >>> state, metrics = step(step.init(torch.ones(2), torch.ones(2)), torch.ones(2))
    >>> metrics["loss"], state.params.sum(), state.step
    (tensor(2.), tensor(1.), tensor(1))

    The metrics hold "loss", "aux" if `has_aux`, and the dict that `metrics(grads, updates, params)` returns.
    A step reuses the memory of the state that it is given, unless `donate` is False.
    """
    return TrainStep(fn, optimizer, mesh, has_aux, metrics, donate)
