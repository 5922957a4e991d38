"""Appends an optimizer's update to a job's graph, where the partitioner treats it as it does the loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from colofunc.api.call import filled, values_of
from colofunc.api.function import Function
from colofunc.api.job import Job
from colofunc.api.state import TrainState
from colofunc.api.terms import terms_of
from colofunc.compiler.tracing import as_values, new_tracer, recording
from colofunc.core import tree
from colofunc.core.errors import Error, describe, listing
from colofunc.core.layout import Layout
from colofunc.core.tree import Tree
from colofunc.graph import random
from colofunc.graph.ir import Value

Tensor = torch.Tensor


class Param(NamedTuple):
    """One tensor of the params, on its way through an update."""

    value: Value
    stored: Layout
    moments: Layout  # in which the optimizer works on it
    trained: bool
    gradient: Value | None
    scale: Value | None = None  # a factor in the gradient, to be taken out
    changed: Value | None = None  # what the function left in the tensor, if it wrote to it
    axis: str | None = None  # along which the optimizer reads the gradient's terms


def append_update(
    job: Job, optimizer: Any, state: TrainState, params: list[Param], device: torch.device, metrics: Function | None
) -> tuple[TrainState, dict[str, Any]]:
    """The next state, and what `metrics` returns. `state` has the job's inputs for its tensors."""
    problem = job.planned.problem
    with recording(tracer := new_tracer(problem.graph, device), "update"):
        step, opt_state = tracer.tensor(state.step), values_of(state.opt_state)
        tracer.key = random.fold(random.fold(tracer.tensor(state.seed), step), torch.tensor(-1))
        weights = [tracer.tensor(job.lay(param.changed or param.value, param.moments)) for param in params]

        def gradient(param: Param, x: Tensor, axis: str | None = None) -> Tensor:
            if axis:
                grad = terms_of(job, param.gradient or tracer.value(torch.zeros_like(x)), param.moments, axis)
            elif param.gradient:
                grad = tracer.tensor(job.lay(param.gradient, param.moments))
            else:
                return torch.zeros_like(x)
            return grad.to(x.dtype) / tracer.tensor(param.scale) if param.scale else grad.to(x.dtype)

        def untrained(param: Param) -> Value:
            """A step that overflowed keeps none of its statistics either."""
            if not param.changed or not param.scale:
                return param.changed or param.value
            before, after = (tracer.tensor(job.lay(value, param.stored)) for value in (param.value, param.changed))
            return tracer.value(torch.where(new_opt_state.skipped, before, after))

        grads = list(map(gradient, params, weights))
        read = [gradient(p, x, p.axis) if p.axis else grad for p, x, grad in zip(params, weights, grads)]

        def shown(tensors: Sequence[Tensor]) -> Tree:
            """The optimizer sees None for each leaf that is not trained."""
            return filled(state.params, [x if p.trained else None for x, p in zip(tensors, params)], statics=False)

        given = filled(state.opt_state, [tracer.tensor(value) for value in opt_state])
        found, new_opt_state = _stepped(optimizer, shown(read), given, shown(weights))
        updates = [next(found) if param.trained else None for param in params]
        new = [
            untrained(param) if update is None else tracer.value((x + update).to(x.dtype))
            for param, x, update in zip(params, weights, updates)
        ]
        extra = {}
        if metrics:
            updates = [torch.zeros_like(x) if update is None else update for x, update in zip(weights, updates)]
            extra = _checked(metrics(*(filled(state.params, each) for each in (grads, updates, weights))))
        new_opt_state, step, extra = as_values(tracer, (new_opt_state, step + 1, extra))

    after = values_of(new_opt_state)
    if [x.shape for x in after] == [x.shape for x in opt_state]:  # then the next step finds its program in the cache
        new_opt_state = filled(new_opt_state, [job.lay(x, problem.fixed[old]) for x, old in zip(after, opt_state)])
    new = [job.lay(value, param.stored) for value, param in zip(new, params)]
    return TrainState(filled(state.params, new), new_opt_state, step, state.seed), extra


def _stepped(optimizer: Any, grads: Tree, opt_state: Tree, params: Tree) -> tuple[Any, Tree]:
    """An iterator over the updates, one for each leaf of `params`, and the optimizer's next state."""
    try:
        result = optimizer.update(grads, opt_state, params)
    except (ValueError, TypeError, AttributeError) as error:
        if tree.flatten(optimizer.init(params))[1] == tree.flatten(opt_state)[1]:
            raise
        raise Error(
            "state.opt_state is not what this step's optimizer makes for these params. Call this step's init, and "
            "put saved values into the state that it returns."
        ) from error
    weights, structure = tree.flatten(params)
    try:
        updates, opt_state = result
        updates = structure.flatten_up_to(updates)
    except (ValueError, TypeError) as error:
        raise Error(
            "An optimizer's update must return (updates, state), with updates in the params' structure."
        ) from error
    if odd := [
        f"{path}  {describe(x.dtype, x.shape)} has an update of shape {list(update.shape)}"
        for path, x, update in zip(tree.paths(structure), weights, updates)
        if isinstance(update, Tensor) and (x + update).shape != x.shape
    ]:
        raise Error(f"The optimizer would change the shapes of these leaves:{listing(odd)}".rstrip())
    return iter(updates), opt_state


def _checked(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, dict) or "loss" in metrics or "aux" in metrics:
        raise Error("train_step(): metrics(grads, updates, params) must return a dict, without 'loss' or 'aux'.")
    return metrics
