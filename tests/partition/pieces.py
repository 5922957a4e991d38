"""Runs a partitioned graph node by node on every rank's piece, with no runtime: a check of the rules alone."""

import functools

import torch

from colofunc.compiler.tracing import trace
from colofunc.core import tree
from colofunc.core.layout import REPLICATED, Layout, Partial, Split
from colofunc.core.mesh import Mesh
from colofunc.graph.ir import Value, name_of
from colofunc.partition.partition import partition
from colofunc.partition.propagate import Problem
from colofunc.partition.route import Space, move_of
from colofunc.partition.rule import Piece

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def deal(whole, layout, ranks):
    if isinstance(layout["x"], Partial):
        noise = [torch.rand_like(whole.double()).mul(4).round().to(whole.dtype) for _ in range(ranks - 1)]
        return [whole - sum(noise), *noise]
    return [layout.piece(whole, {"x": ranks}, {"x": rank}) for rank in range(ranks)]


def join(pieces, value):
    placement = value.layout["x"]
    held = {rank: x for rank, x in enumerate(pieces) if x is not None}
    if isinstance(placement, Partial):
        return functools.reduce(COMBINE[placement.op], held.values())
    if placement is None:
        return pieces[0]
    order = [value.layout.positions(value.shape, placement.dim, {"x": len(pieces)}, {"x": rank}) for rank in held]
    return torch.cat(list(held.values()), placement.dim).index_select(placement.dim, torch.cat(order).argsort())


def _call(node, known, ranks, rank, device):
    """One rank's results. A rank with no share of an input computes nothing, as in a real program."""
    piece = Piece({"x": ranks}, {"x": rank})
    if any(value.numel and 0 in piece.shape(value) for value in node.inputs):
        return [
            None if value.layout["x"] and 0 not in piece.shape(value) else _empty(value, piece, device)
            for value in node.outputs
        ]

    def bound(item):
        if isinstance(item, Value):
            return known[item][rank]
        if isinstance(item, torch.Tensor):
            return item.to(device)
        return tuple(map(bound, item)) if isinstance(item, tuple) else item

    kernel, args = (node.local and node.local(node, piece)) or (getattr(node.op, "kernel", node.op), node.args)
    found = kernel(*bound(args), **{name: device if name == "device" else bound(x) for name, x in node.kwargs.items()})
    found = [found] if isinstance(node.result, Value) else [x for x, value in zip(found, node.result) if value]
    assert [(x.shape, x.dtype) for x in found] == [(piece.shape(x), x.dtype) for x in node.outputs], node
    return found


def _empty(value, piece, device):
    assert 0 in piece.shape(value), "a rank with no input was to make a whole result"
    return torch.empty(piece.shape(value), dtype=value.dtype, device=device)


class Split1D:
    """A function and its gradient, traced once, to be run on one axis with any placement of its inputs."""

    def __init__(self, fn, inputs):
        """`fn(inputs)` gives `(loss, outputs)`."""
        self.inputs, self.device = inputs, inputs[0].device
        abstract = [Value(tuple(x.shape), x.dtype) for x in inputs]
        self.traced = trace(fn, (abstract,), {}, Mesh(self.device), seeded=True, objective=lambda result: result[0])
        grads = [argument.gradient for argument in self.traced.arguments]
        self.graph = self.traced.graph.pruned([*tree.leaves(self.traced.result[1]), *filter(None, grads)])

    def partitioned(self, ranks, placements):
        fixed = dict.fromkeys(self.graph.inputs, REPLICATED)
        for index, argument in enumerate(self.traced.arguments):
            fixed[argument.stored] = fixed[argument.used] = Layout.of({"x": placements.get(index)})
        return partition(Problem(self.graph, Space((("x", ranks),)), fixed))

    def run(self, partitioned):
        """The whole outputs and gradients."""
        graph, ranks = partitioned.graph, partitioned.space.sizes["x"]
        seed = torch.zeros((), dtype=torch.int64, device=self.device)
        given = [*zip(graph.inputs, [*self.inputs, seed, seed]), *graph.constants.items()]
        known = {value: deal(x.to(self.device), value.layout, ranks) for value, x in given}
        for node in graph.nodes:
            if move_of(node):
                whole = join(known[node.inputs[0]], node.inputs[0])
                known[node.outputs[0]] = [x.contiguous() for x in deal(whole, node.outputs[0].layout, ranks)]
                continue
            for value, pieces in zip(
                node.outputs, zip(*(_call(node, known, ranks, r, self.device) for r in range(ranks)))
            ):
                zeros = isinstance(value.layout["x"], Partial) and value.layout["x"].op == "sum"
                known[value] = [torch.zeros_like(pieces[0]) if x is None and zeros else x for x in pieces]
        return [join(known[value], value) for value in graph.outputs]

    def placements(self):
        """Each input split on each dim: evenly, unevenly, with an idle rank, by an inner factor; and as a sum."""
        for index, x in enumerate(self.inputs):
            for dim, length in enumerate(x.shape):
                counts = {2, 3, length + 1} if length <= 4 else {2, 3}
                for ranks in counts if length > 1 and x.numel() else ():
                    yield ranks, {index: REPLICATED.divided(tuple(x.shape), dim, "x", {"x": ranks})["x"]}
                if length % 2 == 0 and length > 2 and x.numel():
                    yield 2, {index: Split(dim, 2, 1)}
        yield 2, {index: Partial() for index, x in enumerate(self.inputs) if x.is_floating_point()}


def split_ops(graph):
    """The names of the ops that run on pieces."""
    return {name_of(node.op) for node in graph.nodes if any(value.layout for value in (*node.inputs, *node.outputs))}


def with_loss(fn):
    """Each output's gradient depends on the output, so it arrives split as the output is."""

    def loss(inputs):
        outputs = [x for x in tree.leaves(fn(*inputs)) if isinstance(x, torch.Tensor)]
        real = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]
        terms = [(x * x.detach().nan_to_num(0, 0, 0).add(1).cos()).sum() for x in real if x.is_floating_point()]
        return sum(terms, torch.zeros((), dtype=torch.float64)), outputs

    return loss


def eager(loss, inputs):
    """What `Split1D.run` should give."""
    inputs = [x.clone().requires_grad_(x.is_floating_point() or x.is_complex()) for x in inputs]
    value, outputs = loss(inputs)
    if value.requires_grad:
        value.backward()
    return [x.detach() for x in outputs] + [x.grad for x in inputs if x.grad is not None]
