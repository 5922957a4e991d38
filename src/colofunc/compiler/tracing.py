"""The wrap phase: traces a function, and its gradient, at global shapes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from colofunc.core import heap, tree
from colofunc.core.errors import Error, describe, listing
from colofunc.core.layout import Shape
from colofunc.core.mesh import Mesh
from colofunc.graph import decompose, random
from colofunc.graph.capture import Capture
from colofunc.graph.ir import Graph, Role, Value
from colofunc.graph.trace import Tracer
from colofunc.graph.transform import Transform
from colofunc.partition.rules import has_rule

Tensor = torch.Tensor


class Abstract(NamedTuple):
    """All that a trace knows of a tensor."""

    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Argument:
    """One tensor among the arguments."""

    position: int | str  # of the argument that holds it: 0 for the params, 1 for the batch
    path: str
    stored: Value  # the graph's input
    used: Value  # what the function reads
    changed: Value | None  # what the function left in it, if it wrote to it
    gradient: Value | None  # None if no gradient can reach it


@dataclass(frozen=True)
class Traced:
    graph: Graph  # its inputs are the arguments' tensors, the seed, the step, and the scale if there is one
    arguments: list[Argument]
    result: tree.Tree  # with a Value for each tensor
    scale: Value | None = None  # a factor in all the gradients


def new_tracer(graph: Graph, device: torch.device) -> Tracer:
    return Tracer(graph, device, decompose.rewriter(has_rule))


def add_input(graph: Graph, like: Any) -> Value:
    graph.inputs.append(value := Value(tuple(like.shape), like.dtype))
    return value


@contextlib.contextmanager
def recording(tracer: Tracer, role: Role) -> Iterator[None]:
    with heap.uncollected(), tracer.tracing(role), Capture():
        yield


def as_values(tracer: Tracer, result: tree.Tree) -> tree.Tree:
    leaves, structure = tree.flatten(result)
    hidden = [
        f"{path or '(the result)'}  {type(leaf).__name__}"
        for path, leaf in zip(tree.paths(structure), leaves)
        if not isinstance(leaf, Tensor) and tree.hides_tensors(leaf)
    ]
    if hidden:
        raise Error(f"These results hide tensors in objects:{listing(hidden)}Return dicts, lists or tuples of tensors.")
    return tree.map_tensors(tracer.value, result)


def wrapped(fn: Callable[..., Any], transforms: Sequence[Transform]) -> Callable[..., Any]:
    for transform in reversed(transforms):
        if not callable(fn := transform.wrap(fn)):
            raise Error(f"{type(transform).__name__}.wrap() must return a function, not {fn!r}.")
    return fn


def trace(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mesh: Mesh,
    *,
    seeded: bool,
    objective: Callable[[Any], Any] | None = None,
    scaled: bool = False,
    role: Role = "forward",
) -> Traced:
    """Traces `fn` on arguments with a Value for each tensor. `objective(result)` is differentiated by the first one."""
    graph = Graph()
    tracer = new_tracer(graph, mesh.device)
    tracer.sizes = mesh.shape
    found: list[tuple[int | str, str, Value, Value, Tensor]] = []

    def fake(position: int | str, argument: tree.Tree) -> tree.Tree:
        leaves, structure = tree.flatten(argument)
        for index, (path, leaf) in enumerate(zip(tree.paths(structure), leaves)):
            if isinstance(leaf, Value):
                used = tracer.builder.place(stored := add_input(graph, leaf))
                leaves[index] = tensor = tracer.tensor(used)
                found.append((position, path, stored, used, tensor))
                if objective and position == 0 and (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
                    tensor.requires_grad_()
        return structure.unflatten(leaves)

    with recording(tracer, role):
        fakes = [fake(*item) for item in enumerate(args)], {name: fake(name, item) for name, item in kwargs.items()}
        seed, step = (tracer.tensor(add_input(graph, Abstract((), torch.int64))) for _ in range(2))
        tracer.key = random.fold(seed, step) if seeded else None
        result = fn(*fakes[0], **fakes[1])
        values = as_values(tracer, result)
        changed = [None if (now := tracer.value(tensor)) is used else now for *_, used, tensor in found]

    gradients: dict[int, Value] = {}
    scale = add_input(graph, Abstract((), torch.float32)) if scaled else None
    if objective:
        loss = _checked(objective(result))
        wanted = [tensor for *_, tensor in found if tensor.requires_grad and tensor.is_leaf]
        with tracer.tracing("backward"):
            if loss.requires_grad and wanted:
                first = tracer.tensor(scale).to(loss.dtype) if scale else torch.ones((), dtype=loss.dtype)
                grads = torch.autograd.grad(loss, wanted, first, allow_unused=True)
                gradients = {id(x): tracer.value(grad) for x, grad in zip(wanted, grads) if grad is not None}
    arguments = [Argument(*item[:4], now, gradients.get(id(item[4]))) for item, now in zip(found, changed)]
    if both := [argument.path for argument in arguments if argument.changed and argument.gradient]:
        raise Error(f"The function changes these leaves in place, and also trains them:{listing(both)}Change a copy.")

    outputs = [leaf for leaf in tree.leaves(values) if isinstance(leaf, Value)]
    outputs += [
        value for argument in arguments for value in (argument.used, argument.changed, argument.gradient) if value
    ]
    return Traced(graph.pruned(outputs), arguments, values, scale)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.shape != () or not loss.is_floating_point():
        found = describe(loss.dtype, loss.shape) if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise Error(
            f"A gradient needs the function to return a floating-point scalar, but it returned {found}. "
            "Reduce it to one, or return (loss, aux) and pass has_aux=True."
        )
    return loss
