"""Gives values to a module that was made on the meta device, by tracing its own initialisers."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter

from colofunc.core import compat
from colofunc.core.errors import listing
from colofunc.graph import ops, trace
from colofunc.graph.ir import Value

Tensor = torch.Tensor

_RESETS = ("reset_parameters", "_reset_parameters")
_OWN = ("_init_weights", "init_weights")


@dataclass(frozen=True)
class Source:
    """The tensor of a module that a leaf on the meta device stands for."""

    module: Module
    name: str

    def mark(self, leaf: Tensor) -> Tensor:
        vars(leaf)["_colofunc_source"] = self
        return leaf

    @staticmethod
    def of(leaf: Any) -> "Source | None":
        return vars(leaf).get("_colofunc_source") if isinstance(leaf, Tensor) else None


def restorer(parts: Iterable[Module]) -> Callable[[], None]:
    """What a module keeps on itself while it is traced holds no data, and must not outlive the trace."""
    saved: list[Any] = [
        (table, dict(table)) for part in parts for table in (vars(part), part._parameters, part._buffers)
    ]

    def restore() -> None:
        for table, before in saved:
            table.clear()
            table.update(before)

    return restore


def initial(module: Module, names: Iterable[str]) -> dict[str, Tensor]:
    """In a trace: the values of those of the named tensors that the module initialises. The module stays as it is.

    Each place that holds a tensor starts with a blank of its own. A tied weight takes the first that gets a value.
    """
    tracer, parts = trace.current(), dict(module.named_modules(remove_duplicate=False))
    places = {
        f"{path}.{key}".lstrip("."): (part, table, key, x)
        for path, part in parts.items()
        for table in list[Any]((part._parameters, part._buffers))
        for key, x in table.items()
        if x is not None
    }
    wanted = {id(places[name][-1]): name for name in names if name in places}
    blanks, found, altered = set(), dict[int, Tensor](), []
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(restorer(parts.values()))
        for _, table, key, x in places.values():
            blanks.add(tracer.value(blank := torch.empty(x.shape, dtype=x.dtype)))
            table[key] = Parameter(blank, x.requires_grad) if isinstance(x, Parameter) else blank
        holders = {part for part, _, _, x in places.values() if id(x) in wanted}
        known = _run_initialisers(module, holders)
        for name, (part, table, key, x) in places.items():
            if id(x) in wanted and id(x) not in found and _is_set(tracer.value(new := table[key]), blanks):
                found[id(x)] = new.detach().to(x.dtype)
                if part not in known and compat.version(x) > max(compat.version(new), 1):
                    altered.append(name)
    if altered:
        warnings.warn(
            f"These tensors were written to on the meta device more often than their initialisers do:{listing(altered)}"
            "What __init__ did to them is lost. Move it into reset_parameters(), or give init a function that builds "
            "the module: lambda: cf.from_module(Model())[0].",
            stacklevel=2,
        )
    return {name: found[id(places[name][-1])] for name in names if name in places and id(places[name][-1]) in found}


def _upwards(module: Module, above: tuple[Module, ...], seen: set[Module]) -> Iterator[tuple[Module, ...]]:
    """Each submodule after its children, as a constructor would finish them, followed by its ancestors."""
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _upwards(child, (module, *above), seen)
    yield module, *above


def _takes(part: Module, name: str, count: int) -> bool:
    """Whether the class has this method, for `count` arguments. A wrapper's `__getattr__` would give another's."""
    try:
        return hasattr(type(part), name) and bool(inspect.signature(getattr(part, name)).bind(*[None] * count) or True)
    except (TypeError, ValueError):
        return False


def _run_initialisers(module: Module, holders: set[Module]) -> set[Module]:
    """Runs those of the holders and their ancestors. Gives the parts whose library initialises all in this way."""
    lines = list(_upwards(module, (), set()))
    needed = {part for line in lines if line[0] in holders for part in line}
    adapters = {
        part: line[0]
        for line in lines
        for name in getattr(type(line[0]), "adapter_layer_names", ())  # peft's
        if isinstance(adapter := getattr(line[0], name, None), Module)
        for part in adapter.modules()
    }
    known = set(adapters)
    for part, *above in lines:
        if part in needed and (part not in adapters or _lora_modes(adapters[part], above)):
            for name in [name for name in _RESETS if _takes(part, name, 0)][:1]:
                getattr(part, name)()
    for line in lines:
        part, owner = line[0], next((each for each in line if _takes(each, "_init_weights", 1)), None)
        hugging_face = hasattr(type(owner), "initialize_weights")
        known.update([part] if hugging_face else [])
        if part in adapters or not (part in needed or needed.intersection(line[1:2])):
            continue
        if owner is not None:
            owner._init_weights(part)  # type: ignore[operator]
        if part in needed and not (hugging_face and part is owner):
            for name in [name for name in _OWN if _takes(part, name, 0)][:1]:
                getattr(part, name)()
            for adapter, mode in _lora_modes(part, line).items():
                part.reset_lora_parameters(adapter, mode)  # type: ignore[operator]
    return known


def _lora_modes(layer: Module, line: Iterable[Module]) -> dict[str, Any]:
    """How peft initialises each adapter of a LoRA layer. Its other ways read the base weights."""
    if not _takes(layer, "reset_lora_parameters", 2):
        return {}
    configs: Any = next((vars(part)["peft_config"] for part in line if "peft_config" in vars(part)), {})
    modes = {name: getattr(configs.get(name), "init_lora_weights", True) for name in vars(layer)["r"]}
    return modes if all(mode in (True, False, "gaussian") for mode in modes.values()) else {}


def _is_set(value: Value, blanks: set[Value]) -> bool:
    """Whether no element of a blank reaches the value."""
    stack, seen = [value], {value}
    while stack:
        if (value := stack.pop()) in blanks:
            return False
        if value.node is not None and value.node.op is not ops.FULL_LIKE:
            sources = _covering(value) or value.node.inputs
            stack += [source for source in sources if source not in seen]
            seen.update(sources)
    return True


def _covering(value: Value) -> list[Value]:
    """The slices that were written into a value, if they leave nothing of what it held before."""
    parts, covered = [], dict[int, set[int]]()
    while node := value.made_by(ops.WRITE_SLICE):
        value, part, dim, *bounds = node.args
        parts.append(part)
        covered.setdefault(dim, set()).update(range(*bounds))
        if len(covered[dim]) == value.shape[dim]:
            return parts
    return []
