"""Appends nodes to a graph, folding what can be seen at once to be redundant."""

from typing import Any

import torch

from colofunc.core.layout import Shape
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Op, Origin, Value


class Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.origin = Origin()

    def append(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.graph.nodes.append(Node(op, args, kwargs, result, self.origin))

    def add(self, op: Op, args: tuple[Any, ...], shape: Shape, dtype: torch.dtype, **kwargs: Any) -> Value:
        """The result of an op that has one."""
        x = args[0]
        if 0 in shape and op is not ops.PLACE:  # it has no dim to split, so it must not make anything be gathered
            return self.full(shape, 0, dtype)
        if op is ops.RESHAPE and (earlier := x.made_by(op)):
            x = earlier.args[0]
            args = (x, shape)
        elif op is ops.PERMUTE and (earlier := x.made_by(op)):
            x = earlier.args[0]
            args = (x, tuple(earlier.args[1][dim] for dim in args[1]))
        if op is ops.PERMUTE and args[1] == tuple(range(len(shape))):
            return x
        if op in (ops.RESHAPE, ops.EXPAND, ops.SLICE, ops.CAST) and (x.shape, x.dtype) == (shape, dtype):
            return x
        if op is ops.WRITE_SLICE and args[1].shape == shape:
            return args[1]
        if op is ops.WRITE_SLICE and not args[1].numel:
            return x
        self.append(op, args, kwargs, result := Value(shape, dtype))
        return result

    def full(self, shape: Shape, fill: Any, dtype: torch.dtype) -> Value:
        self.append(ops.FULL, (shape, fill), {"dtype": dtype, "device": None}, result := Value(shape, dtype))
        return result

    def place(self, x: Value) -> Value:
        return self.add(ops.PLACE, (x,), x.shape, x.dtype)

    def conformed(self, x: Value, shape: Shape, dtype: torch.dtype) -> Value:
        """Cast and broadcast, as `copy_` does."""
        x = self.add(ops.CAST, (x, dtype), x.shape, dtype)
        if len(x.shape) > len(shape):
            kept = x.shape[len(x.shape) - len(shape) :]
            x = self.add(ops.RESHAPE, (x, kept), kept, dtype)
        return self.add(ops.EXPAND, (x, shape), shape, dtype)
