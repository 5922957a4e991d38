"""What a transform is, and the plan that its passes fill in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED, Layout, Shape
from colofunc.core.mesh import check_axis
from colofunc.core.spec import Axes, P, assign
from colofunc.core.stores import Store
from colofunc.graph.ir import Graph, Node, Value
from colofunc.graph.microbatch import TimeAxis


@dataclass(eq=False)
class Leaf:
    """A tensor among the function's arguments. Users' transforms may rely on `path`, `shape` and `dtype`."""

    path: str
    value: Value  # as the function sees it
    given: Layout | None = None  # if it arrived placed
    axes: Axes | None = None  # as the layout phase asks; None if nobody did
    by_default: bool = False  # whether `axes` is a default of the storage phase

    # From the storage phase on:
    used: Layout = REPLICATED
    stored: Layout = REPLICATED
    gradient: Layout = REPLICATED
    moments: Layout = REPLICATED

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True)
class Stages:
    """A cut of the forward pass over a mesh axis."""

    axis: str
    of: dict[Node, int]  # for each node of `Plan.work`
    schedule: Any  # a `Schedule`, from the floor beside this one
    costs: Any  # and the `Costs` of its actions


@dataclass(frozen=True)
class Offload:
    """Where weights, moments and gradients wait, and how many bytes the device may hold."""

    store: Store
    budget: int | None = None


@dataclass(eq=False)
class Plan:
    """What the passes fill in. Users' transforms may rely on `sizes`, `params`, `batch`, `use` and `store`."""

    graph: Graph
    sizes: dict[str, int]  # of the mesh's axes; empty where there is no mesh
    params: list[Leaf]
    batch: list[Leaf]
    rest: list[Leaf]
    time: list[TimeAxis] = field(default_factory=list)  # the slowest first
    scattered_early: set[str] = field(default_factory=set)  # axes that reduce gradients after each microbatch
    gathered_once: set[str] = field(default_factory=set)  # axes whose gathers of params last for the whole step
    stages: Stages | None = None
    attention: str | None = None  # how it runs on a split sequence
    offload: Offload | None = None
    phase: str = "layout"

    def use(self, leaf: Leaf, spec: P) -> None:
        """In the layout phase: the function computes on `leaf` split by `spec`. It merges as stacked shards do."""
        self._check_phase("use", "layout")
        if not isinstance(spec, P):
            raise Error(f"plan.use(): the layout of {leaf.path} must be a P, such as P(None, 'tp'), not {spec!r}.")
        self.merge("plan.use()", leaf, assign("plan.use()", spec, [leaf.path], [leaf], self.sizes)[0])

    def store(self, leaf: Leaf, axis: str, *, stage: int = 3) -> None:
        """In the storage phase: keeps one param as `zero` of that stage would over `axis`. Stage 0 undoes a `zero`."""
        self._check_phase("store", "storage")
        if isinstance(stage, bool) or stage not in (0, 1, 2, 3):
            raise Error(f"plan.store(): stage must be 0, 1, 2 or 3, not {stage!r}.")
        if leaf in self.batch or leaf in self.rest:
            raise Error(f"plan.store(): {leaf.path} is not one of plan.params. Only they have a place to be kept.")
        if check_axis("plan.store()", self.sizes, axis) == 1:
            return
        if stage >= 2 and axis not in self.gathered_once:
            self.scattered_early.add(axis)
        if axis in (leaf.axes or ()):
            return  # already used split, as experts are
        leaf.used = leaf.used.without(axis)
        for name, least in (("moments", 1), ("gradient", 2), ("stored", 3)):
            layout = getattr(leaf, name).without(axis)
            setattr(leaf, name, layout.shared_out(leaf.shape, axis, self.sizes) if stage >= least else layout)

    def _check_phase(self, method: str, phase: str) -> None:
        if self.phase != phase:
            raise Error(f"plan.{method}() is called in the {self.phase} phase. Call it in the transform's {phase}().")

    def merge(self, caller: str, leaf: Leaf, axes: Axes) -> None:
        """Where two transforms split one dim, their axes nest in the mesh's order, whichever came first."""
        before, order = leaf.axes or {}, list(self.sizes)
        for axis in before.keys() & axes.keys():
            if before[axis] != axes[axis]:
                raise Error(
                    f"{caller}: one shard splits dim {before[axis]} of {leaf.path} over {axis!r}, and another dim "
                    f"{axes[axis]}. An axis can split only one dim."
                )
        leaf.axes = before | axes
        if order and list(before.items()) != list(axes.items()) and set(before.values()) & set(axes.values()):
            leaf.axes = dict(sorted(leaf.axes.items(), key=lambda x: order.index(x[0]) if x[0] in order else -1))

    @property
    def leaves(self) -> list[Leaf]:
        return [*self.params, *self.batch, *self.rest]

    def work(self, role: str = "forward") -> list[Node]:
        """The nodes that combine the batch with the params. A schedule runs these; the others run when needed."""
        weighted, fed = (self.graph.downstream(leaf.value for leaf in leaves) for leaves in (self.params, self.batch))
        both = weighted & fed
        return [node for node in self.graph.nodes if node.origin.role == role and node.outputs[0] in both]

    def add_time(self, axis: TimeAxis) -> None:
        if any(other.name == axis.name for other in self.time):
            raise Error(f"{axis.name} is applied twice to one function. Apply it once, with all the microbatches.")
        self.time.append(axis)


class Scaling(Protocol):
    """A factor on the backward pass, by which the runner then divides the gradients."""

    def attempts(self) -> Sequence[float]:
        """For a runner with no state: the factors to try, until the gradients fit."""

    def fits(self, grads: Any) -> Any:
        """Whether they are finite, as a 0-d bool."""

    def around(self, optimizer: Any) -> Any:
        """The optimizer for a step. Its state has the step's factor as `scale`, and its verdict as `skipped`."""


class Transform:
    """A function wrapper, and a pass for any of the compiler's phases. Each is optional."""

    portable = False  # whether the wrapper is all of it, so that it also works inside another function

    def order(self) -> tuple[str, ...]:
        """Transforms run in this order, not in the one they were stacked in, which so cannot matter."""
        return (type(self).__name__,)

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function to call or trace in the place of `fn`."""
        return fn

    def scaling(self) -> Scaling | None:
        """What multiplies the backward pass."""
        return None

    def layout(self, plan: Plan) -> None:
        """Sets the `axes` of leaves, and adds microbatch axes."""

    def storage(self, plan: Plan) -> None:
        """Sets where params, gradients and moments are kept. The batch's `axes` are still open."""

    def cut(self, plan: Plan) -> None:
        """Sets the stages."""

    def wire(self, graph: Graph, sizes: dict[str, int], params: set[Value]) -> Graph:
        """Rewrites the partitioned graph, in which every movement is a node. Inputs and outputs keep their layouts.

        `params` are those of its inputs that hold the function's first argument.
        """
        return graph


def in_order(transforms: Sequence[Transform]) -> tuple[Transform, ...]:
    return tuple(sorted(transforms, key=lambda transform: transform.order()))


def scaling_of(transforms: Sequence[Transform]) -> Scaling | None:
    return next(filter(None, (transform.scaling() for transform in transforms)), None)
