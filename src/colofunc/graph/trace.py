"""Records what a function does to fake tensors, autograd included, as a functional graph."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from colofunc.core import compat
from colofunc.core.arguments import listed
from colofunc.core.errors import Error, user_line
from colofunc.graph import ops, schemas
from colofunc.graph.aliases import Aliases, Window
from colofunc.graph.builder import Builder
from colofunc.graph.evaluate import CONTENTS, Constants
from colofunc.graph.ir import Graph, Op, Origin, Primitive, Role, Scope, Value, name_of, named_arguments

Tensor = torch.Tensor
Rewrite = Callable[[compat.OpOverload], Callable[..., Any] | None]

_active: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)
_QUERIES = {"prim::device", "prim::layout", "is_same_size", "is_contiguous", "sym_size", "sym_stride", "sym_numel"}
_HOOKS = "torch.utils.checkpoint, or another saved-tensor hook, cannot be traced. Use cf.remat(fn) in its place."


def active() -> "Tracer | None":
    return _active.get()


def current() -> "Tracer":
    tracer = _active.get()
    assert tracer is not None
    return tracer


def opaque(*_: Any, **__: Any) -> Any:
    """Stands for the definition of an op of which nothing is known."""
    return NotImplemented


def _map(item: Any, fn: Callable[[Tensor], Any], sequence: type = tuple) -> Any:
    if isinstance(item, list | tuple):
        return sequence([_map(inner, fn, sequence) for inner in item])
    return fn(item) if isinstance(item, Tensor) else item


class Tracer(compat.TorchDispatchMode):
    """Appends to `graph` whatever torch does inside `with tracer.tracing(role)`.

    `rewrite(op)` may give a function that defines the op by others. It is called with the op's fake result and its
    arguments by name, and may decline by returning NotImplemented.
    """

    supports_higher_order_operators = True  # so that they get our error

    def __init__(self, graph: Graph, device: torch.device, rewrite: Rewrite) -> None:
        super().__init__()
        self.graph, self.device = graph, device
        self.builder = Builder(graph)
        self.role: Role = "forward"
        self.scopes: tuple[Scope, ...] = ()
        self.boundaries = 0
        self.key: Tensor | None = None  # of random ops
        self.draws = 0
        self.cleanup = contextlib.ExitStack()  # runs when `tracing` ends
        self.sizes: dict[str, int] = {}  # of the mesh's axes
        self._rewrite = rewrite
        self._aliases = Aliases(self.builder)
        self._fakes = compat.FakeTensorMode(allow_non_fake_inputs=True)
        self._closed_over: dict[int, tuple[Tensor, Tensor]] = {}
        self._constants = Constants(graph)
        self._origins: dict[int, Origin] = {}
        self._nested = False

    @contextlib.contextmanager
    def tracing(self, role: Role) -> Iterator[None]:
        self.role, token = role, _active.set(self)
        self.builder.origin = Origin(role)
        try:
            with (
                compat.traceable_autograd(),
                compat.unchecked_distributions(),
                torch.autograd.graph.disable_saved_tensors_hooks(_HOOKS),
                torch.set_grad_enabled(role != "update"),
                torch.compiler.set_stance("force_eager"),
                self._fakes,
                self,
                self.cleanup,
            ):
                yield
        except RuntimeError as error:
            if _HOOKS in str(error):
                raise Error(f"{user_line(error)}: {_HOOKS}") from error
            if "use_reentrant=True" in str(error):  # its backward refuses to run, and the last frame has its node
                node = [*traceback.walk_tb(error.__traceback__)][-1][0].f_locals["ctx"]
                raise Error(f"{self._origins.get(compat.autograd_step(node), Origin()).source}: {_HOOKS}") from error
            if "data is not allocated" in str(error) or "Cannot access data pointer" in str(error):
                raise Error(f"{user_line(error)} {CONTENTS.format('its memory')}") from error
            raise
        finally:
            _active.reset(token)

    @contextlib.contextmanager
    def scope(self, scope: Scope | None = None) -> Iterator[None]:
        outer, self.scopes = self.scopes, (*self.scopes, scope or Scope())
        try:
            yield
        finally:
            self.scopes = outer

    @contextlib.contextmanager
    def without_effects(self) -> Iterator[None]:
        """Refuses writes to the tensors that exist by now."""
        outer, self._aliases.branch = self._aliases.branch, object()
        try:
            yield
        finally:
            self._aliases.branch = outer

    def tensor(self, value: Value, writable: bool = True) -> Tensor:
        """A new fake tensor that stands for a value."""
        with compat.outside_trace(), self._fakes:
            tensor = torch.empty(value.shape, dtype=value.dtype, device=self.device)
        self._aliases.define(tensor, value, writable)
        return tensor

    def value(self, tensor: Tensor) -> Value:
        """The value that a tensor holds now."""
        return self._aliases.read(self._fake(tensor))

    def assign(self, tensor: Tensor, value: Value) -> None:
        self._aliases.write(tensor, value)

    def apply(self, op: Primitive, *args: Any, out: Any, **kwargs: Any) -> Any:
        """Records a primitive. `out`, a new tensor or a tuple of them, gives its shapes and then holds its result."""
        self._record(op, args, kwargs, out)
        return out

    def _fake(self, tensor: Tensor, literal: bool = False) -> Tensor:
        if isinstance(tensor, compat.FakeTensor):
            if not self._aliases.knows(tensor):
                raise Error(f"{user_line()} uses a tensor that an earlier trace left behind. Pass it as an argument.")
            return tensor
        if id(tensor) not in self._closed_over:
            if type(tensor) not in (Tensor, torch.nn.Parameter) or (tensor.is_meta and self.device.type != "meta"):
                kind = "meta" if tensor.is_meta else type(tensor).__name__
                raise Error(f"{user_line()} uses a closed-over {kind} tensor. Pass it as an argument, after the batch.")
            value = Value(tuple(tensor.shape), tensor.dtype)
            self.graph.constants[value] = tensor
            self._closed_over[id(tensor)] = tensor, self.tensor(value, writable=literal)
        return self._closed_over[id(tensor)][1]

    def _locate(self) -> Origin:
        if self.role == "backward" and (step := compat.running_autograd_step()) is not None:
            while step not in self._origins and step > next(iter(self._origins), step):
                step -= 1  # autograd makes some nodes after their op has run
            return dataclasses.replace(self._origins.get(step, Origin()), role="backward")
        origin = Origin(self.role, compat.newest_autograd_step(), self.scopes, self.boundaries, user_line())
        self._origins.setdefault(origin.step, origin)
        return origin

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, compat.HigherOrderOperator):
            raise Error(
                f"{user_line()} calls {op.name()}, which cannot be traced. Of torch's ops that take a function, only "
                "torch.cond can. Write a loop in Python, and attention with scaled_dot_product_attention."
            )
        kwargs, name = dict(kwargs or {}), name_of(op)
        if name in _QUERIES or name.startswith("profiler::"):
            return op(*args, **kwargs)
        if not self._nested:
            self.builder.origin = self._locate()
        if name == "lift_fresh":
            return self._fake(args[0], literal=True)
        if name.startswith(("c10d::", "_c10d_functional::")):
            raise Error(
                f"{user_line()} calls torch.distributed. "
                "Use cf.psum, cf.all_gather and the other collectives, inside cf.shard_map."
            )
        args = _map(args, self._fake, list)
        kwargs = {key: _map(item, self._fake, list) for key, item in kwargs.items()}
        if schemas.takes_device(op):  # whatever device the code names, a step runs on the mesh's
            kwargs["device"] = self.device
            kwargs.pop("pin_memory", None)
        nested, self._nested = self._nested, True
        try:
            return self._dispatch(op, tuple(args), kwargs)
        except compat.DATA_DEPENDENT:
            return self._on_constants(op, args, kwargs)
        finally:
            self._nested = nested

    def _dispatch(self, op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view and isinstance(args[0], int | float | complex):  # autograd conjugates Python's numbers too
            return self._on_constants(op, args, kwargs)
        if compat.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is torch.ops.aten.index.Tensor and any(x is not None and x.dtype == torch.bool for x in args[1]):
            with self:  # the shape depends on the mask alone, which may be a constant
                masks = [x.nonzero().unbind(1) if x is not None and x.dtype == torch.bool else [x] for x in args[1]]
                return op(args[0], [index for indices in masks for index in indices])
        first = args[0] if args and isinstance(args[0], Tensor) else None
        parent = None if first is None else Window.of(first)
        result = compat.for_fakes(op)(*args, **kwargs)
        if isinstance(result, Tensor) and result.layout != torch.strided:
            raise Error(f"{self.builder.origin.source} makes a sparse tensor, which cannot be traced. Use a dense one.")
        if schemas.written(op) and torch.Tag.inplace_view not in op.tags:
            self._mutate(op, args, kwargs, result)
            return result
        tensors = [item for item in listed(result) if isinstance(item, Tensor)]
        if not tensors:
            if torch.Tag.data_dependent_output in op.tags:
                return self._on_constants(op, args, kwargs)
        elif first is not None and parent and all(compat.storage_id(t) == compat.storage_id(first) for t in tensors):
            self._aliases.view(op, args, kwargs, parent, result)
        elif not any(tensor.numel() for tensor in tensors):
            for tensor in tensors:
                self._aliases.define(tensor, self.builder.full(tuple(tensor.shape), 0, tensor.dtype))
        elif (defined := self._rewritten(op, args, kwargs, result)) is NotImplemented:
            self._record(op, args, kwargs, result)
        else:
            for tensor, given in zip(listed(result), listed(defined)):
                if isinstance(tensor, Tensor):
                    shape = tuple(tensor.shape)
                    value = self.builder.full(shape, 0, tensor.dtype) if given is None else self.value(given)
                    self._aliases.define(tensor, self.builder.conformed(value, shape, tensor.dtype))
        return result

    def _rewritten(self, op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if (definition := self._rewrite(op)) is None:
            return NotImplemented
        for tensor in listed(result):  # so that the definition can make others like it
            if isinstance(tensor, Tensor) and not self._aliases.knows(tensor):
                self._aliases.define(tensor, self.builder.full(tuple(tensor.shape), 0, tensor.dtype))
        with self:
            return definition(result, **named_arguments(op, args, kwargs))

    def _record(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        foreign = not isinstance(op, Primitive) and (op.namespace != "aten" or self._rewrite(op) is opaque)

        def read(x: Tensor) -> Value:
            """A value has no strides, but an unknown kernel may count on a tensor that was contiguous here being so."""
            value = self.value(x)
            return (
                self.builder.add(ops.DENSE, (value,), value.shape, x.dtype) if foreign and x.is_contiguous() else value
            )

        args, kwargs = _map(args, read), {key: _map(item, read) for key, item in kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = None  # the graph is the same for every device
            if not isinstance(op, Primitive) and isinstance(result, Tensor) and "dtype" in named_arguments(op, (), {}):
                kwargs["dtype"] = result.dtype

        def define(tensor: Any) -> Value | None:
            if not isinstance(tensor, Tensor):
                return None
            if tensor is not result and _says_nothing(op, tensor):
                self._aliases.define(tensor, self.builder.full(tuple(tensor.shape), 0, tensor.dtype))
                return None
            self._aliases.define(tensor, value := Value(tuple(tensor.shape), tensor.dtype))
            return value

        outputs = define(result) if isinstance(result, Tensor) else tuple(map(define, result))
        self.builder.append(op, args, kwargs, outputs)

    def _mutate(self, op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        named = named_arguments(op, args, kwargs)
        written = [name for name in schemas.written(op) if named[name] is not None]
        targets = [tensor for name in written for tensor in listed(named[name])]
        new = self._rewritten(op, args, kwargs, result)
        if new is NotImplemented and (twin := schemas.functional_twin(op)) is not None:
            with self:
                new = twin(*args, **{key: item for key, item in kwargs.items() if key not in written})
        if new is NotImplemented:
            with self:
                new = [torch.empty_like(tensor) for tensor in targets]
            others = [None if any(item is target for target in targets) else item for item in listed(result)]
            self._record(ops.MUTATE, (op, tuple(written)), named, (*new, *others))
        for target, value in zip(targets, [self.value(tensor) for tensor in listed(new)]):
            if written[0] in kwargs and not self._aliases.sees(target):
                self._aliases.define(target, value)  # an `out=` that the op resized
            self._aliases.write(target, value)

    def contents(self, tensor: Tensor, reader: str) -> Tensor:
        """What a tensor holds, which must not depend on an argument."""
        return self._constants.contents(self.value(tensor), reader)

    def _on_constants(self, op: compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an op that needs to see data, which it may if the data does not depend on an argument."""
        evaluate = functools.partial(self.contents, reader=name_of(op))
        args, kwargs = _map(args, evaluate, list), {key: _map(item, evaluate, list) for key, item in kwargs.items()}
        with compat.outside_trace():
            result = op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
        return _map(result, functools.partial(self._fake, literal=True))


def _says_nothing(op: Op, result: Tensor) -> bool:
    """An empty result, or the seed that a kernel saves when it drops nothing. Neither should constrain a layout."""
    if isinstance(op, Primitive):
        return False
    return not result.numel() or (torch.Tag.nondeterministic_seeded in op.tags and not result.is_floating_point())
