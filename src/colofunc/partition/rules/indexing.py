"""Lookups and scatters. Where the indexed dim is split, each rank serves the indices that it holds."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from colofunc.graph import ops, routed
from colofunc.graph.ir import Node, Value, name_of
from colofunc.partition.rule import Call, Dims, Piece, Rule, broadcast, by_name, dims_of, rule_of, with_args

Tensor = torch.Tensor


def _held(
    kernel: Callable[..., Tensor], table: Tensor, after: int, x: Tensor, dim: int, index: Tensor, *values: Any
) -> Any:
    """A lookup, or a sum of values into `x`, that takes the indices held elsewhere as zeros."""
    index = ops.take(table, 0, index)
    elsewhere = (index < 0)[(..., *[None] * after)]
    if values:
        return kernel(x, dim, index.clamp(min=0), values[0].masked_fill(elsewhere, 0))
    return kernel(x, dim, index.clamp(min=0)).masked_fill_(elsewhere, 0)


def _local_indices(after: int, node: Node, piece: Piece) -> Call | None:
    x = node.inputs[0]
    table = piece.table(x, node.args[1] % len(x.shape))
    return None if table is None else (functools.partial(_held, with_args(node, {})[0]), (table, after, *node.args))


@rule_of("colofunc::take colofunc::add_at")
def _take(node: Node) -> Rule:
    x, dim, index = node.args[:3]
    own, indices = dims_of(x), [("index", number) for number in range(len(index.shape))]
    local = functools.partial(_local_indices, len(own) - dim - 1)
    if node.op is ops.TAKE:
        return Rule([own, indices], [[*own[:dim], *indices, *own[dim + 1 :]]], local=local)
    # Only to zeros may every rank add its own updates.
    summed: Dims = indices if ops.is_zeros(x) else [None] * len(indices)
    return Rule([own, summed, [*own[:dim], *summed, *own[dim + 1 :]]], [own], local=local)


def _held_choices(
    kernel: Callable[..., Tensor], table: Tensor, a: Tensor, b: Tensor, choice: Tensor, *rest: int
) -> Any:
    return kernel(a, b, ops.take(table, 0, choice), *rest)


@rule_of("colofunc::routed_mm colofunc::routed_outer")
def _routed(node: Node) -> Rule:
    forward = node.op is routed.ROUTED_MM

    def local(node: Node, piece: Piece) -> Call | None:
        stack = node.inputs[1] if forward else node.outputs[0]
        args = node.args if forward else (*node.inputs, piece.shape(stack)[0])
        table = piece.table(stack, 0)
        return None if table is None else (functools.partial(_held_choices, node.op.kernel), (table, *args))

    return Rule(["tk", "ekn", "t"], ["tn"], local=local) if forward else Rule(["tk", "tn", "t"], ["ekn"], local=local)


@rule_of("gather scatter scatter_add scatter_reduce")
def _gather(node: Node) -> Rule | None:
    name, (x, index) = name_of(node.op), node.inputs[:2]
    if not x.shape or {len(value.shape) for value in node.inputs} != {len(x.shape)}:
        return None
    dim = node.args[1] % len(x.shape)
    own: list[Hashable] = [d if len({v.shape[d] for v in node.inputs}) == 1 else None for d in range(len(x.shape))]
    indices, own[dim] = list(own), None
    indices[dim] = "index"
    if name == "gather" or (name == "scatter_add" and node.inputs[2].shape == index.shape and ops.is_zeros(x)):
        own[dim] = dim
        inputs = by_name(node, self=own, index=indices, src=indices)
        return Rule(inputs, [indices if name == "gather" else own], local=functools.partial(_local_indices, 0))
    return Rule([own] * len(node.inputs), [own])


def _counting_dim(index: Value, length: int) -> int | None:
    """The dim along which an index is `arange(length)`, as in `x[arange(n), chosen]`. That is no real lookup."""
    node = index.node
    if node is None or length < 2 or index.numel != length or length not in index.shape:
        return None
    while node is not None and node.op in (ops.RESHAPE, ops.CAST, ops.PERMUTE):
        node = node.inputs[0].node
    if node is None or name_of(node.op) != "arange" or (node.arg("start", 0), node.arg("step", 1)) != (0, 1):
        return None
    return index.shape.index(length)


def _count_locally(kernel: Any, counting: dict[int, int], x: Tensor, indices: tuple[Any, ...], *rest: Any) -> Tensor:
    own = [
        torch.arange(x.shape[dim], device=x.device).view(index.shape) if dim in counting else index
        for dim, index in enumerate(indices)
    ]
    return kernel(x, own, *rest)


@rule_of("index _unsafe_index index_put _unsafe_index_put")
def _index(node: Node) -> Rule | None:
    x, indices = node.args[0], {dim: index for dim, index in enumerate(node.args[1]) if index is not None}
    if any(index.dtype == torch.bool for index in indices.values()):
        return None
    reads = len(node.inputs) == 1 + len(indices)
    shape = tuple(torch.broadcast_shapes(*(index.shape for index in indices.values())))
    free = reads or (node.arg("accumulate") and ops.is_zeros(x))
    labels: list[Hashable] = [("index", dim) if free else None for dim in range(len(shape))]
    own, counting = dims_of(x, list(indices)), dict[int, int]()
    for dim, index in indices.items():
        if (along := _counting_dim(index, x.shape[dim])) is not None:
            along += len(shape) - len(index.shape)
            if along not in counting.values():
                counting[dim], own[dim], labels[along] = along, dim, dim

    rest = [dim for dim in range(len(own)) if dim not in indices]
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    looked_up = [*rest[:first], *labels, *rest[first:]]
    inputs = [own, *(broadcast(index, shape, labels) for index in indices.values())]
    if not reads:
        lengths = (*(x.shape[dim] for dim in rest[:first]), *shape, *(x.shape[dim] for dim in rest[first:]))
        if len(node.inputs[-1].shape) > len(lengths):
            return None
        inputs.append(broadcast(node.inputs[-1], lengths, looked_up))

    def local(node: Node, piece: Piece) -> Call | None:
        return (functools.partial(_count_locally, node.op, counting), node.args) if counting else None

    return Rule(inputs, [looked_up if reads else own], local=local)


@rule_of("index_copy index_fill")
def _index_copy(node: Node) -> Rule:
    dims = dims_of(node.inputs[0], [node.arg("dim")])
    return Rule(by_name(node, self=dims, source=dims), [dims])


@rule_of("bucketize searchsorted")
def _search(node: Node) -> Rule:
    dims, table = dims_of(node.outputs[0]), node.arg("boundaries") or node.arg("sorted_sequence")
    rows = [*dims[: len(table.shape) - 1], None]
    return Rule(by_name(node, self=dims, sorted_sequence=rows, sorter=rows), [dims])


def _held_classes(kernel: Callable[..., Tensor], table: Tensor, *args: Any) -> Tensor:
    *tensors, target, ignore = args
    skipped = target == ignore
    return kernel(*tensors, ops.take(table, 0, target.masked_fill(skipped, 0)).masked_fill_(skipped, -1), -1)


@rule_of("colofunc::pick colofunc::pick_backward colofunc::logit_gradient")
def _pick(node: Node) -> Rule:
    inputs = ["rc"[: len(value.shape)] for value in node.inputs]

    def local(node: Node, piece: Piece) -> Call | None:
        table = piece.table(node.inputs[inputs.index("rc")], 1)
        return None if table is None else (functools.partial(_held_classes, node.op.kernel), (table, *node.args))

    return Rule(inputs, ["r" if node.op is ops.PICK else "rc"], local=local)
