"""Traces the making of params, so that each rank makes only its own pieces."""

import contextlib
import functools
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch

from colofunc.api import hollow
from colofunc.api.call import Call
from colofunc.api.hollow import Source
from colofunc.compiler.tracing import Traced, trace
from colofunc.core import compat, tree
from colofunc.core.errors import Error, describe, listing
from colofunc.core.mesh import Mesh
from colofunc.core.tree import Tree
from colofunc.graph import random, redraw
from colofunc.graph.trace import active

Tensor = torch.Tensor

_WARN_BYTES = 1 << 26  # of params that every rank had to make whole


def _truncated_normal(x: Tensor, *args: float, generator: torch.Generator | None = None) -> Tensor:
    if active() is None:
        return compat.truncated_normal(x, *args, generator)
    for _ in range(compat.truncated_normal_writes() - 1):  # `hollow` compares this count with that on meta
        torch.autograd.graph.increment_version(x)
    with torch.no_grad():
        if generator is None:
            return x.copy_(random.truncated_normal(x, *args))
        return x.copy_(redraw.recorded(x, generator, lambda blank, own: compat.truncated_normal(blank(), *args, own)))


def _swap(first: Tensor, second: Tensor, swap: Any = torch.utils.swap_tensors) -> None:
    """`Module.to` swaps fake tensors, which torch's own function then refuses to do."""
    if active() is None:
        swap(first, second)
    else:
        first.data, second.data = second.data, first.data


_PATCHES = (
    compat.in_place_of_truncated_normal(_truncated_normal),
    compat.Patch(torch.utils, "swap_tensors", _swap),
    compat.Patch(logging.getLogger(compat.FakeTensor.__module__), "disabled", True),  # a failed trace is no fault
)


class _OnMeta(torch.overrides.TorchFunctionMode):
    """Follows the tensors that would be on the meta device, had the trace not put everything on the mesh's."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: WeakSet[Any] = WeakSet()

    def holds(self, items: Tree) -> bool:
        fakes = [x for x in tree.leaves(items) if isinstance(x, compat.FakeTensor)] if self._storages else []
        return any(x.untyped_storage() in self._storages for x in fakes)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, device = fn(*args, **(kwargs or {})), (kwargs or {}).get("device")
        if isinstance(result, compat.FakeTensor) and (
            self.holds(args[:1]) if device is None else str(device) == "meta"
        ):
            self._storages.add(result.untyped_storage())
        return result


def trace_builder(builder: Callable[[], Tree], mesh: Mesh) -> Traced:
    with redraw.allowed(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        for patch in _PATCHES:
            stack.enter_context(patch)
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")  # as copy.deepcopy does
        return trace(builder, (), {}, mesh, seeded=True, role="update")


def run_builder(builder: Tree | Callable[[], Tree], seed: int, mesh: Mesh) -> tuple[Traced | None, Tree]:
    """A trace of the builder; or the params, if they are given or it needs real data."""
    if not callable(builder) or isinstance(builder, torch.nn.Module):
        return None, _with_stand_ins(builder, mesh)
    try:
        return trace_builder(
            builder if mesh.device.type == "meta" else functools.partial(_guarded, builder), mesh
        ), None
    except Exception as error:  # it reads a file or looks at values; any real fault is raised again below
        reason = str(error)
    with torch.random.fork_rng(devices=[mesh.device] if mesh.device.type == "cuda" else []):
        torch.manual_seed(seed)
        params = builder()
    made = sum(x.nbytes for x in tree.leaves(params) if type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta)
    if mesh.size > 1 and made >= _WARN_BYTES:
        warnings.warn(f"init(): the builder ran whole on every rank, since it cannot be traced. {reason}", stacklevel=3)
    return None, _with_stand_ins(params, mesh)


def _guarded(builder: Callable[[], Tree]) -> Tree:
    with _OnMeta() as meta:
        params = builder()
    if meta.holds(params):  # libraries skip their initialisers there, so these have no values yet
        raise Error("It returns tensors on the meta device.")
    return params


def _with_stand_ins(params: Tree, mesh: Mesh) -> Tree:
    """For each leaf that a module will initialise, a tensor that takes no memory and is never read."""

    def stand_in(x: Tensor) -> Tensor:
        if not x.is_meta or (source := Source.of(x)) is None:
            return x
        return source.mark(torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape))

    if mesh.device.type == "meta" or not any(isinstance(x, Tensor) and x.is_meta for x in tree.leaves(params)):
        return params
    Call((params := tree.map_tensors(stand_in, params),)).check_has_data("init()")
    return params


def trace_hollow(leaves: Sequence[Tensor], paths: Sequence[str], mesh: Mesh) -> Traced | None:
    """A trace that gives, by index, the leaves that come from a module on the meta device."""
    indices: dict[torch.nn.Module, dict[int, str]] = defaultdict(dict)
    for index, leaf in enumerate(leaves):
        if (source := Source.of(leaf)) and not leaf.is_meta:
            indices[source.module][index] = source.name

    def build() -> dict[int, Tensor]:
        found, unset = dict[int, Tensor](), []
        for module, names in indices.items():
            values = hollow.initial(module, list(names.values()))
            found |= {index: values[name].to(leaves[index].dtype) for index, name in names.items() if name in values}
            unset += [index for index in names if index not in found]
        if unset:
            lines = [f"{paths[index]}  {describe(leaves[index].dtype, leaves[index].shape)}" for index in unset]
            raise Error(
                f"init(): these tensors are on the meta device, and their module does not initialise them:"
                f"{listing(lines)}Set them in a reset_parameters() method, put values for them in params, or give "
                "init a function that builds the module: lambda: cf.from_module(Model())[0]."
            )
        return found

    return trace_builder(build, mesh) if indices else None
