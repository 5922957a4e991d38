"""What a schedule means: its actions, run in one process with `torch.func.vjp`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.core.errors import Error, describe
from colofunc.core.tree import Tree, flatten, leaves
from colofunc.schedules.checker import global_order
from colofunc.schedules.schedule import Schedule, check_schedule

Stage = Callable[[Tree, Tree], Tree]
Floats = list[torch.Tensor]


def interpret(
    schedule: Schedule, stages: Sequence[Stage], params: Sequence[Tree], microbatches: Sequence[Tree]
) -> tuple[list[Tree], list[Tree] | None]:
    """Sends each microbatch `x` through `x = stages[s](params[s], x)`, in the order of the schedule.

    Gives the last stage's output for each microbatch, and the gradient of their sum for each stage's params. With no
    backward pass the outputs may be any trees, and the gradients are None. Values between stages are trees too, in
    which integers and masks travel with no gradient.

    >>> from colofunc.schedules import build
    >>> stages, params = [lambda w, x: w * x, lambda w, x: (w + x).sum()], [torch.tensor(2.0), torch.tensor(1.0)]
    >>> interpret(build("zb-h1", ranks=2, microbatches=2), stages, params, [torch.ones(3), torch.zeros(3)])
    ([tensor(9.), tensor(3.)], [tensor(3.), tensor(6.)])
    """
    _check_counts(schedule, stages, params, microbatches)
    last, trains = len(stages) - 1, "B" in schedule.kinds
    weights_in = "W" if "W" in schedule.kinds else "B"
    inputs = {(0, index): x for index, x in enumerate(microbatches)}
    pullbacks: dict[tuple[int, int], Callable[[Floats], tuple[Floats, Floats]]] = {}  # these hold the activations
    cotangents: dict[tuple[int, int], Floats] = {}
    grads = [[torch.zeros_like(leaf) for leaf in _floats(own)] for own in params]

    for kind, stage, index in global_order(schedule):
        here = stage, index
        if kind == "F" and not trains:
            inputs[stage + 1, index] = stages[stage](params[stage], inputs.pop(here))
        elif kind == "F":
            inputs[stage + 1, index], pullbacks[here] = _vjp(stages[stage], params[stage], inputs.pop(here))
            if stage == last:
                cotangents[here] = _seed(inputs[stage + 1, index])
        if kind == "B" and stage:
            cotangents[stage - 1, index] = pullbacks[here](cotangents[here])[1]
        if kind == weights_in:
            grads[stage] = [a + b for a, b in zip(grads[stage], pullbacks.pop(here)(cotangents.pop(here))[0])]

    outputs = [inputs[last + 1, index] for index in range(len(microbatches))]
    return outputs, [
        _with_floats(own, grad, others=lambda _: None) for own, grad in zip(params, grads)
    ] if trains else None


def _vjp(stage: Stage, params: Tree, x: Tree) -> tuple[Tree, Callable[[Floats], tuple[Floats, Floats]]]:
    """`torch.func.vjp` over the floating-point leaves alone."""
    if not _floats((params, x)):
        return stage(params, x), lambda _: ([], [])
    made = []

    def floats_only(weights: Floats, values: Floats) -> tuple[Floats, list[torch.Tensor]]:
        made.append(y := stage(_with_floats(params, weights), _with_floats(x, values)))
        # vjp wants at least one output, and unwraps only the tensors that it is handed.
        return [*_floats(y), torch.zeros(())], [leaf for leaf in leaves(y) if isinstance(leaf, torch.Tensor)]

    (*floats, spare), pullback, tensors = torch.func.vjp(floats_only, _floats(params), _floats(x), has_aux=True)  # type: ignore[misc]
    found, structure = flatten(made.pop())
    y = structure.unflatten([tensors.pop(0) if isinstance(leaf, torch.Tensor) else leaf for leaf in found])
    return _with_floats(y, floats), lambda cotangents: pullback([*cotangents, spare])


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _floats(tree: Tree) -> Floats:
    return [leaf for leaf in leaves(tree) if _is_float(leaf)]


def _with_floats(tree: Tree, floats: Floats, others: Callable[[Any], Any] = lambda leaf: leaf) -> Tree:
    (found, structure), new = flatten(tree), iter(floats)
    return structure.unflatten([next(new) if _is_float(leaf) else others(leaf) for leaf in found])


def _seed(loss: Any) -> Floats:
    if not _is_float(loss) or loss.ndim:
        found = describe(loss.dtype, loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise Error(f"interpret(): the last stage gave {found}. Return a scalar loss, or run schedule.only('F').")
    return [torch.ones_like(loss)]


def _check_counts(
    schedule: Schedule, stages: Sequence[Any], params: Sequence[Any], microbatches: Sequence[Any]
) -> None:
    check_schedule("interpret()", schedule)
    for name, given, count, each in (
        ("stages", stages, len(schedule.placement), "stages"),
        ("params", params, len(schedule.placement), "stages"),
        ("microbatches", microbatches, schedule.microbatches, "microbatches"),
    ):
        if not isinstance(given, Sequence) or len(given) != count:
            found = f"has {len(given)} entries" if isinstance(given, Sequence) else f"is a {type(given).__name__}"
            raise Error(f"interpret(): {name} {found}. Give a list with one for each of the schedule's {count} {each}.")
