"""`remat` outside a runner.

The function runs once, as it always does, while a tape notes its torch calls. Its results then trade their graph for
one node that replays the tape. The Python code never runs again, so no effect repeats, and it may close over anything.

A tensor that the tape did not make is an input of that node, and keeps its own graph. So whatever cannot be replayed
(an `autograd.Function`, an inner `torch.func` transform, a write to an argument) costs memory, and is still right.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from numbers import Number
from types import EllipsisType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.utils.weak import WeakIdKeyDictionary

from colofunc.api.function import Function
from colofunc.core import compat, tree
from colofunc.core.arguments import found_in, mapped, writes_first
from colofunc.core.errors import Error, user_line
from colofunc.transforms.remat.derivative import attached
from colofunc.transforms.remat.replay import Replay, Settings, Slot, Step, random_states

Tensor = torch.Tensor

_PLAIN = Tensor | EllipsisType | Number | str | slice | torch.Generator | None
_OPTIONS = torch.dtype | torch.device | torch.layout | torch.memory_format
_VIEWS = (Tensor.T, Tensor.mT, Tensor.H, Tensor.mH, Tensor.real, Tensor.imag, Tensor.data)
_EXPOSES = {"data_ptr", "numpy", "untyped_storage", "__array__", "__dlpack__"}
_WATCHES = {"register_hook", "retain_grad"}


def recomputed(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, whose backward pass computes again what it needs."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and _is_reverse_mode()):
        return fn(*args, **kwargs)
    modes = compat.function_modes()
    tape = _Tape(next((mode for mode in modes if isinstance(mode, _Tape)), None))
    # Below all other modes, the tape sees the calls that are really made.
    with compat.only_function_modes([tape, *(mode for mode in modes if mode is not tape.outer)]), _custom_functions:
        result = fn(*args, **kwargs)
    with compat.only_function_modes([]):
        leaves, structure = tree.flatten(result)
        new = tape.lightened(leaves)
    return result if all(x is y for x, y in zip(leaves, new)) else structure.unflatten(new)


def _is_reverse_mode() -> bool:
    unusual = compat.in_forward_mode() or compat.in_custom_forward() or torch.is_inference_mode_enabled()
    return not unusual and "Functionalize" not in compat.func_transforms()


def _custom_function(apply: Function, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    tape = next((mode for mode in compat.function_modes() if isinstance(mode, _Tape)), None)
    if tape is None:
        return apply(kind, *args, **kwargs)
    with compat.only_function_modes([]):
        args = tuple(tape.for_custom(kind, args))
    return apply(kind, *args, **kwargs)


_custom_functions = compat.around_custom_functions(_custom_function)


def _memory(x: Tensor) -> Any:
    x = compat.unwrapped(x)
    return x.untyped_storage() if x.layout == torch.strided else Tensor  # all the others count as one


def _state(x: Tensor) -> tuple[int, bool]:
    return compat.version(x), x.requires_grad


def _copy(x: Tensor) -> Tensor:
    with torch.enable_grad():
        return x.clone()


def _on_copies(norm: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A norm that leaves its running statistics alone."""
    args, kwargs = mapped((args, kwargs), lambda x: x.clone() if x.dim() == 1 else x)
    return norm(*args, **kwargs)


def _nested(replay: Replay, *inputs: Tensor) -> Sequence[Tensor]:
    """An inner `remat`, as one step of an outer one."""
    if not torch.is_grad_enabled() or compat.in_forward_mode():
        return replay(*inputs)
    with torch.no_grad():
        results = replay(*inputs)
    return attached(replay, replay.functional, inputs, results)


class _Seen(NamedTuple):
    slot: Slot
    state: tuple[int, bool]  # if this has changed, something has happened to the tensor that the tape did not see


class _Tape(torch.overrides.TorchFunctionMode):
    def __init__(self, outer: "_Tape | None") -> None:
        super().__init__()
        self.outer = outer
        self._depth = len(compat.func_transforms())
        self._steps: list[Step] = []
        self._numbers = map(Slot, itertools.count())
        self._seen = WeakIdKeyDictionary()
        self._inputs: dict[Slot, tuple[Tensor, int]] = {}  # with their versions
        self._foreign: dict[Any, list[Slot]] = {}  # the inputs in each memory
        self._changing: WeakSet[Any] = WeakSet()  # memory that is written outside the tape, and so is read by copying
        self._bypassed: set[Slot] = set()  # whose own graph some gradient no longer passes through
        self._watched = False  # whether a hook waits for the gradient of a tensor made here

    def _listens(self) -> bool:
        return not self._watched and len(compat.func_transforms()) == self._depth and _is_reverse_mode()

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return fn(*args, **(kwargs or {}))
        kwargs, name = kwargs or {}, getattr(fn, "__name__", "").partition(".")[0]
        if not self._listens() or (name == "__get__" and not any(fn.__self__ is view for view in _VIEWS)):
            return fn(*args, **kwargs)
        if fn is compat.custom_function_call:
            return fn(args[0], *self.for_custom(args[0], args[1:]), **kwargs)
        if name in _WATCHES or fn is torch.autograd.grad:
            self._watch(found_in(args[1] if name == "grad" else args[0]), name)
        elif name in _EXPOSES and _memory(args[0]) not in self._foreign:
            self._release(args[:1])
        elif name not in ("requires_grad_", "backward") and _is_plain((args, kwargs)):
            return self._record(fn, name, args, kwargs)
        return fn(*args, **kwargs)

    def _record(self, fn: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors, replayed = found_in((args, kwargs)), fn
        writes = writes_first(name) or name == "__set__" or kwargs.get("inplace")
        targets = found_in((args[:1] or tensors[:1]) if writes else kwargs.get("out"))
        if name == "__set__" or not all(map(self._owns, targets)):
            self._release(targets)
            return fn(*args[:1], *self.lightened(args[1:]), **kwargs)
        statistics = [x for x in tensors if x.dim() == 1] if name.endswith(("batch_norm", "instance_norm")) else []
        if statistics:
            self._release(statistics)
            replayed = functools.partial(_on_copies, fn)

        arguments, versions = mapped((args, kwargs), self._read), list(map(compat.version, tensors))
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        before = random_states([torch.default_generator, *gpus, *found_in((args, kwargs), torch.Generator)])
        result = fn(*args, **kwargs)
        results, expected = found_in(result), set(map(_memory, (*targets, *statistics)))
        if not (results or targets) or any(
            compat.version(x) != version and _memory(x) not in expected for x, version in zip(tensors, versions)
        ):
            return result
        with compat.no_torch_func():
            drawn = {key: before[key] for key, now in random_states(list(before)).items() if not now.equal(before[key])}
        for x, seen in list(self._seen.items()) if targets else ():
            if _memory(x) in expected:
                self._seen[x] = _Seen(seen.slot, _state(x))
        settings, device = Settings.now("attention" in name), None if tensors else results[0].device
        self._steps.append(
            Step(replayed, arguments, list(map(self._note, results)), bool(targets), settings, drawn, device)
        )
        self._release(statistics)
        return result

    def _note(self, x: Tensor) -> Slot:
        self._seen[x] = _Seen(slot := next(self._numbers), _state(x))
        return slot

    def _slot(self, x: Tensor) -> Slot | None:
        seen = self._seen.get(x)
        return seen.slot if seen and seen.state == _state(x) else None

    def _owns(self, x: Tensor) -> bool:
        """Whether a replay would have `x` in memory of its own."""
        return self._slot(x) is not None and _memory(x) not in self._foreign and _memory(x) not in self._changing

    def _read(self, x: Tensor) -> Slot:
        if (slot := self._slot(x)) is None:
            slot = self._note(x)
            if _memory(x) in self._changing:
                x = _copy(x)
            self._inputs[slot] = x, compat.version(x)
            self._foreign.setdefault(_memory(x), []).append(slot)
        return slot

    def _release(self, tensors: Sequence[Tensor]) -> None:
        """Lets their memory be written outside the tape, which keeps copies of what it has read there."""
        if not (memories := set(map(_memory, tensors))):
            return
        self._changing |= memories
        for slot in [slot for memory in memories for slot in self._foreign.pop(memory, ())]:
            x, version = self._inputs[slot]
            if compat.version(x) == version:
                self._inputs[slot] = (x := _copy(x)), compat.version(x)
        for x in [x for x in self._seen if _memory(x) in memories]:
            del self._seen[x]

    def _watch(self, tensors: Sequence[Tensor], name: str) -> None:
        slots = [slot for x in tensors if (slot := self._slot(x)) is not None and self._owns(x)]
        if not self._bypassed.isdisjoint(slots):
            raise Error(
                f"{user_line()} asks for the gradient of a tensor that remat has already dropped. "
                "Pass that tensor to the function as an argument, or leave remat off."
            )
        self._watched |= bool(slots) and name in _WATCHES

    def for_custom(self, kind: Any, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments of an `autograd.Function`, whose own graph stays. What leads up to it need not."""
        codes = [getattr(inspect.unwrap(method), "__code__", None) for method in (kind.forward, kind.setup_context)]
        in_place = any(code and "mark_dirty" in code.co_names for code in codes)
        return self.lightened(args) if self._listens() and torch.is_grad_enabled() and not in_place else args

    def lightened(self, items: Sequence[Any]) -> Sequence[Any]:
        """The same values. Those that the tape made and a gradient may reach get a graph that replays it."""
        made = {
            self._seen[x].slot: x
            for x in items
            if isinstance(x, Tensor) and self._owns(x) and any(level.requires_grad for level in compat.levels(x))
        }
        if not made or self._watched or not torch.is_grad_enabled():
            return items
        replay = Replay(self._steps, list(made))
        kept = [self._inputs[slot] for slot in replay.inputs]
        if any(compat.version(x) != version for x, version in kept):
            return items
        inputs = [x for x, _ in kept]
        if replay.functional and any(step.states for step, _ in replay.steps):
            inputs += [x.detach().new_zeros(()) for x in made.values()]  # a draw may be all that a vmap batches
        results = attached(replay, replay.functional, inputs, list(made.values()))
        self._bypassed |= replay.made
        if self.outer:
            self.outer.add(functools.partial(_nested, replay), inputs, results)
        new = dict(zip(map(id, made.values()), results))
        return [new.get(id(x), x) for x in items]

    def add(self, fn: Callable[..., Any], inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Notes a call that has been made."""
        if self._listens():
            arguments = tuple(map(self._read, inputs)), dict[str, Any]()
            self._steps.append(
                Step(fn, arguments, list(map(self._note, results)), False, Settings.now(False), {}, None)
            )


def _is_plain(arguments: Any) -> bool:
    """Whether all of them will be the same later, as an array or a function may not."""
    leaves = found_in(arguments, object)
    bounds = [(x.start, x.stop, x.step) for x in leaves if isinstance(x, slice)]
    return all(isinstance(x, _PLAIN | _OPTIONS) for x in leaves) and not found_in(bounds)
