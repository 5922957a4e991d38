"""`compress`: fewer bytes over the axes whose links are slow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.api.function import Function, apply
from colofunc.core.errors import Error
from colofunc.core.mesh import check_axis
from colofunc.graph.ir import Graph, Value
from colofunc.graph.transform import Plan, Transform
from colofunc.transforms.compress.kinds import KINDS, movements
from colofunc.transforms.compress.rows import send_rows

_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Compress(Transform):
    axes: tuple[str, ...]

    def layout(self, plan: Plan) -> None:
        for axis in self.axes:
            check_axis("compress()", plan.sizes, axis)


@dataclass(frozen=True)
class CompressFloats(Compress):
    dtype: torch.dtype
    only: tuple[str, ...]

    def order(self) -> tuple[str, ...]:
        """Where two name one movement, the narrower dtype comes last and holds."""
        return (*super().order(), str(_DTYPES.index(self.dtype)))

    def wire(self, graph: Graph, sizes: dict[str, int], params: set[Value]) -> Graph:
        for node, kind in movements(graph, sizes, params):
            if kind in self.only and not set(self.axes).isdisjoint(node.args[2]):
                node.kwargs = {**node.kwargs, "wire": self.dtype}
        return graph


@dataclass(frozen=True)
class CompressRows(Compress):
    def wire(self, graph: Graph, sizes: dict[str, int], params: set[Value]) -> Graph:
        return send_rows(graph, sizes, self.axes)


def _names(option: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"compress(): {option} takes a name, or a list of names, not {given!r}.")
    return names


def compress(
    fn: Function | None = None,
    *,
    axis: str | Sequence[str] = "dp",
    dtype: torch.dtype | None = None,
    only: str | Sequence[str] | None = None,
    embeddings: bool = False,
) -> Any:
    """The same function, but for the rounding of what it sends over `axis` to `dtype`.

    >>> @compress(axis="dp", dtype=torch.bfloat16, only="gradients", embeddings=True)
    ... def loss(params, batch): ...

    `dtype` is bf16, fp16 or an fp8. Sums are in fp32, and replicas keep equal bits. `only` chooses among "gradients",
    "weights" and "activations". Scalars, integers, the batch, the state and the results always travel as they are.

    With `embeddings`, a lookup table's gradient travels as the rows that the batch touched, where that takes fewer
    bytes. That changes no number.
    """
    axes, kinds = _names("axis", axis), KINDS if only is None else _names("only", only)
    if dtype is None and (only is not None or not embeddings):
        raise Error("compress(): give a dtype, such as dtype=torch.bfloat16, or else embeddings=True alone.")
    if dtype is not None and dtype not in _DTYPES:
        raise Error(f"compress(): dtype must be one of {list(_DTYPES)}, not {dtype!r}.")
    if not set(kinds) <= set(KINDS):
        raise Error(f"compress(): only chooses among {list(KINDS)}, not {only!r}.")
    if not isinstance(embeddings, bool):
        raise Error(f"compress(): embeddings is True or False, not {embeddings!r}. It finds the tables itself.")

    def decorate(fn: Function) -> Function:
        fn = apply("compress()", CompressFloats(axes, dtype, kinds), fn) if dtype else fn
        return apply("compress()", CompressRows(axes), fn) if embeddings else fn

    return decorate if fn is None else decorate(fn)
