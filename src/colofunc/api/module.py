"""`from_module`: an `nn.Module` as params and a pure function."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from colofunc.api import hollow
from colofunc.api.building import trace_builder
from colofunc.api.function import Function
from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.mesh import Mesh
from colofunc.graph import trace
from colofunc.graph.evaluate import interpret

Tensor = torch.Tensor
Wrapper = Callable[[Function], Function]


def from_module(
    module: torch.nn.Module, training: bool | None = None, wrap: Mapping[str, Wrapper] | None = None
) -> tuple[dict[str, Tensor], Function]:
    """`(params, apply)`, where `apply(params, *args, **kwargs)` is `module(*args, **kwargs)` with those weights.

    >>> params, apply = from_module(torch.nn.Linear(2, 3))
    >>> list(params), apply(params, torch.ones(2)).shape
    (['weight', 'bias'], torch.Size([3]))

    `params` is flat, by `state_dict` name, with a tied weight once, and shares the module's memory. `apply` keeps the
    mode that `training` gives (by default each submodule's mode now), and stops the gradient of buffers and frozen
    parameters. `wrap` maps globs to transforms for the outermost submodules that match: `{"layers.*": cf.remat}`.
    Of a module on the meta device, `step.init(params, batch)` makes each rank's pieces by the module's initialisers.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_module(): expected an nn.Module, not a {type(module).__name__}.")
    state = {name: x for name, x in module.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(x), name) for name, x in state.items()}
    names = {name: names[name] for name in _one_for_each_slot(module, names)}
    params = {name: state[name].detach() for name in first.values()}
    for name in [name for name, x in params.items() if x.is_meta]:
        hollow.Source(module, name).mark(params[name])
    frozen = {name for name in params if not state[name].requires_grad}
    modes = {part: part.training if training is None else training for part in module.modules()}
    wrappers = _wrappers(module, wrap or {})
    expected, buffers = set(params), [name for name in params if not isinstance(state[name], torch.nn.Parameter)]
    rebuilt = _rebuilt_buffers(module, state)

    def apply(params: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        if odd := sorted(expected ^ set(params)):
            raise Error(f"apply(): these names are in only one of the params and the module:{listing(odd)}".rstrip())
        weights = {name: params[name].detach() if name in frozen else params[name] for name in expected}
        if tracer := trace.active():
            tracer.cleanup.callback(hollow.restorer(modes))
        with contextlib.ExitStack() as stack:
            for part, mode in modes.items():
                stack.enter_context(_set(part, "training", mode))
                for setting in _hugging_face_settings(part):
                    stack.enter_context(_set(*setting))
            for part, wrapper in wrappers.items():
                stack.enter_context(_set(part, "forward", wrapper(part.forward)))
            tied = {name: weights[source] for name, source in names.items()} | rebuilt
            stack.enter_context(_naming_meta(module, tied))
            result = torch.func.functional_call(module, tied, args, kwargs, tie_weights=False)
        for name in buffers:
            if tied[name] is not weights[name]:  # the module assigned to it, as in `self.mean = 0.9 * self.mean + ...`
                _write_back(name, weights[name], tied[name])
        return result

    return params, apply


def _wrappers(module: torch.nn.Module, wrap: Mapping[str, Wrapper]) -> dict[torch.nn.Module, Wrapper]:
    parts = {name: part for name, part in module.named_modules() if name}
    found: dict[str, Wrapper] = {}
    for name, glob in zip(parts, tree.first_matches("from_module()", wrap, list(parts))):
        runs = type(parts[name]).forward is not torch.nn.Module.forward  # a ModuleList does not
        if glob is not None and runs and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = wrap[glob]
    return {parts[name]: wrapper for name, wrapper in found.items()}


def _one_for_each_slot(module: torch.nn.Module, names: Iterable[str]) -> list[str]:
    """A submodule may have two names. `functional_call` would swap its weights twice, and leave ours in it."""
    parts, slots = dict(module.named_modules(remove_duplicate=False)), dict[Any, str]()
    for name in names:
        owner, _, attribute = name.rpartition(".")
        slots.setdefault((parts.get(owner, owner), attribute), name)
    return list(slots.values())


def _write_back(name: str, buffer: Tensor, new: Any) -> None:
    if not isinstance(new, Tensor) or new.shape != buffer.shape:
        raise Error(
            f"apply(): the module gave its buffer {name} another shape, which params cannot follow. "
            "If it is a cache, register it with persistent=False."
        )
    buffer.copy_(new.detach())


def _rebuilt_buffers(module: torch.nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The buffers that no checkpoint holds (rotary frequencies), for a module made on the meta device."""
    names = [name for name, x in module.named_buffers(remove_duplicate=False) if x.is_meta and name not in state]
    if not names or trace.active():
        return {}
    with torch.device(cpu := torch.device("cpu")), contextlib.suppress(Error):  # `apply` names those that it misses
        traced = trace_builder(lambda: hollow.initial(module, _one_for_each_slot(module, names)), Mesh(cpu))
        graph = traced.graph.pruned(list(traced.result.values()))
        return dict(zip(traced.result, interpret(graph, [torch.tensor(0), torch.tensor(-1)], cpu)))
    return {}


@contextlib.contextmanager
def _naming_meta(module: torch.nn.Module, given: Mapping[str, Tensor]) -> Iterator[None]:
    """Says which tensors a failure to compute with the meta device is about."""
    try:
        yield
    except (Error, RuntimeError) as error:
        held = {
            f"{path}.{key}".lstrip("."): x
            for path, part in module.named_modules()
            for key, x in (vars(part) | part._buffers).items()
        }
        left = [name for name, x in held.items() if isinstance(x, Tensor) and x.is_meta and name not in given]
        if not left or "meta" not in str(error):
            raise
        raise Error(
            f"apply(): the module has these tensors on the meta device, and not in params:{listing(left)}Assign real "
            "ones before from_module, or register each as a buffer and set it in a reset_parameters() method."
        ) from error


def _hugging_face_settings(part: torch.nn.Module) -> Iterator[tuple[Any, str, Any]]:
    config, experts = getattr(part, "config", None), "_experts_implementation_internal"
    if getattr(config, "use_cache", False):
        yield config, "use_cache", False
    if getattr(part, "gradient_checkpointing", False) is True:
        yield part, "_gradient_checkpointing_func", _recomputed
    if trace.active() and getattr(config, experts, None) in ("eager", "auto", "grouped_mm"):
        yield config, experts, "batched_mm"  # the form that keeps tokens apart, which `graph.routed` makes fast


def _recomputed(fn: Function, *args: Any, **kwargs: Any) -> Any:
    """Hugging Face's gradient checkpointing, whose own form would recompute with the module's weights and not ours."""
    with tracer.scope() if (tracer := trace.active()) else contextlib.nullcontext():
        return fn(*args, **kwargs)


@contextlib.contextmanager
def _set(target: Any, name: str, value: Any) -> Iterator[None]:
    had, before = name in vars(target), vars(target).get(name)
    vars(target)[name] = value
    try:
        yield
    finally:
        vars(target).pop(name)
        if had:
            vars(target)[name] = before
