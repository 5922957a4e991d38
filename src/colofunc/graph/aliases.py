"""Removes views and mutation while tracing.

Every traced tensor is a window on a buffer. A buffer's contents are one value of the graph. Reading a window
replays its view ops on that value, and writing to one runs them backwards to make the buffer's next value.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from colofunc.core import compat
from colofunc.core.arguments import listed
from colofunc.core.errors import Error, user_line
from colofunc.core.layout import Shape
from colofunc.graph import ops
from colofunc.graph.builder import Builder
from colofunc.graph.ir import Op, Value, name_of, named_arguments

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"}
_SIGNS = {"_conj": torch.ops.aten.conj_physical.default, "_neg_view": torch.ops.aten.neg.default}  # lazy in torch


class Window(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype
    conjugated: bool
    negated: bool

    @staticmethod
    def of(x: torch.Tensor) -> "Window":
        shape, strides = tuple(x.shape), x.stride()
        if 1 in shape:  # such a dim's stride says nothing, and some of torch's kernels change it
            strides = tuple([0 if length == 1 else stride for length, stride in zip(shape, strides)])
        return Window(shape, strides, int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())


class _Step(NamedTuple):
    op: Op
    args: tuple[Any, ...]
    shape: Shape


@dataclass
class _Buffer:
    storage: Any  # held so that its id is not reused
    whole: Window
    values: dict[Window, Value]
    writable: bool
    branch: object  # in which it was made
    views: dict[Window, tuple[Window, list[_Step]]] = field(default_factory=dict)


class Aliases:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._buffers: dict[int, _Buffer] = {}
        self.branch: object = None  # of torch.cond, which may write only to its own buffers

    def knows(self, tensor: torch.Tensor) -> bool:
        return compat.storage_id(tensor) in self._buffers

    def sees(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded op made this window."""
        buffer, window = self._buffers[compat.storage_id(tensor)], Window.of(tensor)
        return window == buffer.whole or window in buffer.views

    def define(self, tensor: torch.Tensor, value: Value, writable: bool = True) -> None:
        """Makes `tensor` the whole of a new buffer."""
        window = Window.of(tensor)
        buffer = _Buffer(tensor.untyped_storage(), window, {window: value}, writable, self.branch)
        self._buffers[compat.storage_id(tensor)] = buffer

    def view(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], parent: Window, result: Any) -> None:
        """Notes that a view op made `result`, a tensor or a list of them, from the window `parent`."""
        start = 0
        for tensor in listed(result):
            window, buffer = Window.of(tensor), self._buffers[compat.storage_id(tensor)]
            steps, start = _steps(op, named_arguments(op, args, kwargs), parent, window, start)
            if steps and window != buffer.whole:
                buffer.views.setdefault(window, (parent, steps))

    def read(self, tensor: torch.Tensor) -> Value:
        return self._read(self._buffers[compat.storage_id(tensor)], Window.of(tensor))

    def _path(self, buffer: _Buffer, window: Window) -> tuple[Window, list[_Step]]:
        if window in buffer.views:
            return buffer.views[window]
        strided = _Step(ops.STRIDED, (buffer.whole.strides, *window[:3]), window.shape)
        return buffer.whole, _rearranged(buffer.whole, window) or [strided]

    def _read(self, buffer: _Buffer, window: Window) -> Value:
        if window not in buffer.values:
            parent, steps = self._path(buffer, window)
            buffer.values[window] = self._replay(self._read(buffer, parent), steps, window.dtype)
        return buffer.values[window]

    def _replay(self, value: Value, steps: list[_Step], dtype: torch.dtype) -> Value:
        for step in steps:
            value = self._builder.add(step.op, (value, *step.args), step.shape, dtype)
        return value

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        buffer, window = self._buffers[compat.storage_id(tensor)], Window.of(tensor)
        if not buffer.writable:
            raise Error(
                f"{user_line()} changes a closed-over tensor in place, which a traced function cannot do. "
                "Put the tensor in params, where train_step carries its new value."
            )
        if self.branch not in (None, buffer.branch):
            raise Error(f"{user_line()} changes a tensor from outside a branch of torch.cond. Return the new value.")
        values = {window: (value := self._builder.conformed(value, window.shape, window.dtype))}
        while window != buffer.whole:
            window, steps = self._path(buffer, window)
            for count in reversed(range(len(steps))):
                before = self._replay(self._read(buffer, window), steps[:count], window.dtype)
                value = self._undo(steps[count], before, value)
            values[window] = value
        buffer.values = values

    def _undo(self, step: _Step, before: Value, part: Value) -> Value:
        """`before`, with `part` where the step looks."""
        op: Op = ops.WRITE_VIEW
        args: tuple[Any, ...] = (before, part, step.op, step.args)
        if step.op is ops.RESHAPE:
            op, args = ops.RESHAPE, (part, before.shape)
        elif step.op is ops.PERMUTE:
            op, args = ops.PERMUTE, (part, tuple(map(step.args[0].index, range(len(before.shape)))))
        elif step.op is ops.SLICE:
            op, args = ops.WRITE_SLICE, (before, part, *step.args)
        elif step.op is ops.RETYPE:
            op, args = ops.RETYPE, (part, before.shape, before.dtype)
        elif step.op in _SIGNS.values():
            op, args = step.op, (part,)
        elif step.op is torch.ops.aten.diagonal.default:
            op, args = torch.ops.aten.diagonal_scatter.default, (before, part, *step.args)
        elif step.op is ops.EXPAND:
            op, args = ops.WRITE_VIEW, (before, part, torch.ops.aten.expand.default, step.args)
        return self._builder.add(op, args, before.shape, before.dtype)


def _dense_order(window: Window) -> list[int] | None:
    """The dims as they lie in memory, if the elements are one run of it."""
    order, run = sorted(range(len(window.shape)), key=lambda dim: -window.strides[dim]), 1
    for dim in reversed(order):
        if window.shape[dim] != 1 and window.strides[dim] != run:
            return None
        run *= window.shape[dim]
    return order


def _rearranged(whole: Window, window: Window) -> list[_Step] | None:
    """`as_strided` in ops that can be partitioned, where it only rearranges a whole buffer."""
    before, after = _dense_order(whole), _dense_order(window)
    if before is None or after is None or math.prod(whole.shape) != math.prod(window.shape) or whole[2:] != window[2:]:
        return None
    shape = tuple(window.shape[dim] for dim in after)
    return [
        _Step(ops.PERMUTE, (tuple(before),), tuple(whole.shape[dim] for dim in before)),
        _Step(ops.RESHAPE, (shape,), shape),
        _Step(ops.PERMUTE, (tuple(map(after.index, range(len(after)))),), window.shape),
    ]


def _steps(op: Op, named: dict[str, Any], parent: Window, window: Window, start: int) -> tuple[list[_Step], int]:
    """One result of a view op in primitives, and where the op's next result starts."""
    name, shape, rank = name_of(op).removesuffix("_"), window.shape, len(parent.shape)
    reshape = _Step(ops.RESHAPE, (shape,), shape)
    if window == parent or name in ("as_strided", "resize", "resize_as"):
        return [], 0  # the window alone says which elements these are
    if name in _RESHAPES and window.dtype == parent.dtype:
        return [reshape], 0
    if name in ("view", "view_as_real", "view_as_complex"):
        return [_Step(ops.RETYPE, (shape, window.dtype), shape)], 0
    if name in _SIGNS:
        return [_Step(_SIGNS[name], (), shape)], 0
    if name == "expand":
        return [_Step(ops.EXPAND, (shape,), shape)], 0
    if name in ("permute", "transpose", "t"):
        order = [dim % rank for dim in named.get("dims", range(rank))]
        if name != "permute":
            first, second = named.get("dim0", 0), named.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return [_Step(ops.PERMUTE, (tuple(order),), shape)], 0
    if name in ("slice", "select") or name in _SPLITS:
        dim = named["dim"] % rank
        length = shape[dim] if len(shape) == rank else 1
        stop, step = start + length, 1
        if name == "slice":
            start, stop, step = slice(named["start"], named["end"], named["step"]).indices(parent.shape[dim])
        elif name == "select":
            start, stop = named["index"] % parent.shape[dim], named["index"] % parent.shape[dim] + 1
        sliced = (*parent.shape[:dim], length, *parent.shape[dim + 1 :])
        return [_Step(ops.SLICE, (dim, start, max(start, stop), step), sliced), reshape], stop
    return [_Step(op, tuple(named.values())[1:], shape)], 0
