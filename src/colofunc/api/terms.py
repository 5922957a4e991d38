"""Lets an optimizer read each rank's own gradient, in the place of their sum."""

from typing import Any, NamedTuple

import optree
import torch

from colofunc.api.job import Job
from colofunc.core import compat, tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import Layout, Partial
from colofunc.core.mesh import check_axis
from colofunc.core.tree import Tree
from colofunc.graph import ops, trace
from colofunc.graph.ir import Value

Tensor = torch.Tensor


class PerRank(NamedTuple):
    """A node of an optimizer's state. Once `count` has reached `start`, the optimizer gets terms for gradients.

    The terms of a leaf's gradient have one more dim in front, of the ranks along `axis`, and sum to it over that dim.
    """

    axis: str
    start: int
    count: Any  # of updates, as a 0-d tensor; a step adds at most 1
    state: Tree  # like the params, with that dim in front too, and None for the leaves whose gradients stay summed


def per_rank(opt_state: Tree) -> list[PerRank]:
    found = optree.tree_leaves(opt_state, is_leaf=lambda node: isinstance(node, PerRank))
    return [node for node in found if isinstance(node, PerRank)]


def axes_by_path(nodes: list[PerRank]) -> dict[str, str]:
    return {path: node.axis for node in nodes for path in tree.paths(tree.flatten(node.state)[1])}


def check_layouts(opt_state: Tree, moments: dict[str, Layout], sizes: dict[str, int]) -> None:
    for node in per_rank(opt_state):
        count, paths = check_axis("1-bit Adam", sizes, node.axis), axes_by_path([node])
        if split := [path for path, layout in moments.items() if path in paths and layout[node.axis]]:
            raise Error(
                f"1-bit Adam reads each rank's own gradient along {node.axis!r}, so it needs whole leaves there, but "
                f"zero(), shard() or pipeline() divides these over it:{listing(split)}Split only the batch over "
                "that axis, with shard(batch=...), or give these leaves another optimizer with optim.partition."
            )
        if others := {x.shape[0] for x in tree.leaves(node.state)} - {count}:
            raise Error(
                f"1-bit Adam's state has the errors of {min(others)} ranks, but {node.axis!r} has {count}. Resume on "
                "as many, or call init with the saved params."
            )


def terms_of(job: Job, gradient: Value, layout: Layout, axis: str) -> Tensor:
    """A gradient that this job has not computed is already summed, and is shared out equally."""
    tracer, count = trace.current(), job.planned.problem.space.sizes.get(axis, 1)
    if count == 1 or gradient.node is None or gradient.node.origin.role == "update":
        return (tracer.tensor(job.lay(gradient, layout)) / count).expand(count, *gradient.shape)
    pending = job.lay(gradient, layout.set(axis, Partial()))
    return tracer.tensor(tracer.builder.add(ops.TERMS, (pending, axis, count), (count, *pending.shape), pending.dtype))


class Clock:
    """Says which nodes have started. It reads a count only when it is new to it, or may just have reached its start."""

    def __init__(self) -> None:
        self._needed = True
        self._known: list[tuple[Tensor, int, bool]] = []  # each count, the most that it can be, and if it has started

    def started(self, opt_state: Tree) -> tuple[bool, ...]:
        nodes = per_rank(opt_state) if self._needed else []
        if len(nodes) != len(self._known):
            self._known = [(torch.empty(0), 0, False)] * len(nodes)
        for index, (node, (count, most, started)) in enumerate(zip(nodes, self._known)):
            if node.count is not count or compat.was_written(count) or (most >= node.start) != started:
                most = int(node.count)
                self._known[index] = node.count, most, most >= node.start
        return tuple(started for *_, started in self._known)

    def tick(self, opt_state: Tree) -> None:
        """Follows a step to the state that it gave."""
        self._needed = bool(self._known)  # most optimizers' states need never be searched again
        if self._needed:
            pairs = zip(per_rank(opt_state), self._known)
            self._known = [(node.count, most + 1, started) for node, (_, most, started) in pairs]
