"""The four ways across the edge of per-rank code, from which every collective is built.

Inside a region a tensor is either the same on all ranks of an axis, or it varies over it:

    ENTER  [n, ...], the same    -> [...], varying       LEAVE  is its inverse and its transpose
    VARY   [...], the same       -> [...], varying       TOTAL  sums over the ranks, and is its transpose

A trace records them, and the partitioner turns them into communication. In one process, each axis is a `vmap`
instead, and they only move a batch dim: `_Cross.vmap` is their readable definition.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from colofunc.core import compat
from colofunc.core.errors import Error, user_line
from colofunc.core.mesh import check_axis
from colofunc.graph import ops, random
from colofunc.graph.ir import Primitive, Value
from colofunc.graph.microbatch import ENTER, LEAVE, TOTAL, TRANSPOSES, VARY
from colofunc.graph.trace import Tracer

Tensor = torch.Tensor
Axes = frozenset[str]
Pairs = tuple[tuple[int, int], ...]

_active: ContextVar["Region | None"] = ContextVar("region", default=None)


class Region:
    """One call of a `shard_map`. With a tracer it is recorded; without, `indices` has each axis's `vmap` index."""

    def __init__(self, sizes: dict[str, int], tracer: Tracer | None) -> None:
        self.sizes, self.tracer = sizes, tracer
        self.indices: dict[str, Tensor] = {}
        self.device = tracer.device if tracer else torch.device("cpu")
        self.busy = False  # in a collective, whose own ops need no help to agree on what varies
        self._varying: dict[Value, Axes] = {}
        self._seen = len(tracer.graph.nodes) if tracer else 0
        self._keys = {Axes(): tracer.key} if tracer and tracer.key is not None else {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if _active.get():
            raise Error(f"shard_map() at {user_line()} is inside another. One region can use all the mesh's axes.")
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def axes(self, caller: str, names: str | Sequence[str]) -> list[str]:
        """The named axes that have more than one rank."""
        names = [names] if isinstance(names, str) else list(names)
        if len(set(names)) < len(names):
            raise Error(f"{caller} at {user_line()}: {names} names an axis twice.")
        return [name for name in names if check_axis(f"{caller} at {user_line()}", self.sizes, name) > 1]

    def varying(self, x: Tensor) -> Axes:
        """The axes over which `x` may differ."""
        if self.tracer is None:
            levels = compat.vmap_levels(x)
            return Axes(axis for axis, index in self.indices.items() if compat.vmap_levels(index) <= levels)
        with compat.no_torch_func():
            value, nodes = self.tracer.value(compat.unwrapped(x)), self.tracer.graph.nodes
        for node in nodes[self._seen :]:
            axes = Axes().union(*(self._varying.get(source, ()) for source in node.inputs))
            if node.op in TRANSPOSES and node.args[-1] in self.sizes:
                axes = axes | {node.args[-1]} if node.op in (ENTER, VARY) else axes - {node.args[-1]}
            self._varying.update(dict.fromkeys(node.outputs, axes))
        self._seen = len(nodes)
        return self._varying.get(value, Axes())

    def cross(self, op: Primitive, x: Tensor, axis: str) -> Tensor:
        busy, self.busy = self.busy, True
        try:
            return _Cross.apply(x, self.indices.get(axis), op, axis, self)
        finally:
            self.busy = busy

    def vary(self, x: Tensor, axes: Sequence[str] | Axes) -> Tensor:
        for axis in sorted(set(axes) - self.varying(x)):
            x = self.cross(VARY, x, axis)
        return x

    def stack(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        """Every rank's `x`, along a new first dim."""
        x = self.vary(x, axes)[None]
        for axis in reversed(axes):
            x = self.cross(LEAVE, x, axis).flatten(0, 1)
        return x

    def unstack(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        """For each rank its own entry of the first dim, which `x` must not vary over."""
        for axis in axes:
            x = self.cross(ENTER, x.unflatten(0, (self.sizes[axis], x.shape[0] // self.sizes[axis])), axis)
        return x[0]

    def permute(self, x: Tensor, axes: Sequence[str], pairs: Pairs) -> Tensor:
        if self.tracer and axes:
            return _Permute.apply(self.vary(x, axes), tuple(axes), _Opaque(pairs), self)
        stacked, sources = self.stack(x, axes), {target: source for source, target in pairs}
        rows = [
            stacked[sources[row]] if row in sources else torch.zeros_like(stacked[0]) for row in range(len(stacked))
        ]
        return self.unstack(torch.stack(rows), axes)

    @contextlib.contextmanager
    def drawing(self, axes: Axes) -> Iterator[None]:
        """A random op differs between ranks where its arguments do, so that dropout masks are not repeated."""
        if not self._keys or self.tracer is None:
            yield
            return
        if axes not in self._keys:
            with compat.no_torch_func(), torch.no_grad():
                count = torch.Size(self.sizes[axis] for axis in axes).numel()
                self._keys[axes] = random.fold(self._keys[Axes()], self.unstack(torch.arange(count), sorted(axes)))
        outer, self.tracer.key = self.tracer.key, self._keys[axes]
        try:
            yield
        finally:
            self.tracer.key = outer


def current(caller: str) -> Region:
    if (region := _active.get()) is None:
        raise Error(f"{caller} at {user_line()} is outside cf.shard_map, where there are no ranks to speak of.")
    return region


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, index: None, op: Primitive, axis: str, region: Region) -> Tensor:
        assert region.tracer is not None
        apply, count = region.tracer.apply, region.sizes[axis]
        if op in (LEAVE, TOTAL) and axis not in region.varying(x):  # a gradient that is a constant
            x = apply(VARY, x, axis, out=torch.empty_like(x))
        if op is ENTER:
            return apply(op, x, axis, out=x.new_empty(1, *x.shape[1:]))[0].clone()
        if op is LEAVE:
            return apply(op, x[None], axis, out=x.new_empty(count, *x.shape))
        return apply(op, x, axis, out=torch.empty_like(x))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.op, ctx.axis, ctx.region = inputs[2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.op in (LEAVE, TOTAL) and ctx.axis in ctx.region.varying(grad):
            raise Error(ops.UNSUMMED.format(axis=ctx.axis))
        return ctx.region.cross(TRANSPOSES[ctx.op], grad, ctx.axis), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return ctx.region.cross(ctx.op, tangents[0], ctx.axis)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, index: Any, op: Primitive, axis: str, region: Region) -> Any:
        dim, ours = in_dims[0], in_dims[1] is not None
        if not ours:  # the vmap of another axis, or the user's: its dim passes through, at the end
            result = _Cross.apply(x.movedim(dim, -1), index, op, axis, region)
            return result, result.dim() - 1
        if op is ENTER:
            return x.view_as(x), 0  # torch.func would take `x` itself for the argument, with no batch dim
        ranks = x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        if op is VARY:
            return ranks, 0
        return ranks.sum(0, dtype=x.dtype) if op is TOTAL else ranks, None


class _Opaque:
    """Keeps torch.func from opening a tuple as a tree."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, axes: tuple[str, ...], perm: _Opaque, region: Region) -> Tensor:
        assert region.tracer is not None
        return region.tracer.apply(ops.PPERMUTE, region.vary(x, axes), perm.pairs, axes, out=torch.empty_like(x))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.axes, ctx.perm, ctx.region = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        back = _Opaque(tuple((target, source) for source, target in ctx.perm.pairs))
        return _Permute.apply(grad, ctx.axes, back, ctx.region), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _Permute.apply(tangents[0], ctx.axes, ctx.perm, ctx.region)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, *rest: Any) -> Any:
        return _Permute.apply(x, *rest), in_dims[0]
