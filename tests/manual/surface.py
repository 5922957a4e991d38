"""Everything that users may rely on: names, members, flags and routes. `public.txt` records it, a line for each."""

import argparse
import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import colofunc_kernels

import colofunc as cf
from colofunc import cli
from colofunc.api.train import TrainStep
from colofunc.graph import transform
from colofunc.planner import explanation
from colofunc.planner.automatic import Auto
from colofunc.planner.profiling import Profile, report

RECORD = Path(__file__).with_name("public.txt")
HEADER = "# Kept for good. `make manual` adds to this list, and refuses to take from it.\n"

# What users are handed, and never make: each class, and its public members if not all are.
HANDED = {
    "step": (TrainStep, None),
    "planned": (Auto, ("mesh", "plan", "predictions")),
    "profiled": (Profile, None),
    "profiled.times[name]": (report.Spread, None),
    "profiled.tensors[i]": (report.Tensors, None),
    "explained.memory": (explanation.Memory, None),
    "explained.leaves[i]": (explanation.Leaf, None),
    "explained.collectives[i]": (explanation.Collective, None),
    "explained.flops[i]": (explanation.Flops, None),
    "explained.timeline[i]": (explanation.Span, None),
    "plan": (transform.Plan, ("sizes", "params", "batch", "use", "store")),
    "leaf": (transform.Leaf, ("path", "shape", "dtype")),
}
# Exported for their types. Their constructors are ours alone, so that they can gain fields.
RESULTS = {"Explanation", "Prediction", "Simulation", "Request", "Completion", "Update", "Stats"}
# Members that only our own modules share.
INTERNAL = {
    "Transform": ("cut", "wire", "scaling", "order", "portable"),
    "Settings": ("top_p_after",),
    "Pattern": ("error", "is_band", "reach"),
    "Cluster": ("homes", "host", "device"),
    "Device": ("peak",),
}
_CALLED = ("__call__", "__len__", "__getitem__", "__iter__", "__next__")


class Name(NamedTuple):
    path: str
    kind: str  # module, function, class, handed, value, method or field
    found: Any = None

    @property
    def signature(self) -> str:
        """With no annotations, which differ between versions of Python and torch."""
        if self.kind not in ("function", "class", "method") or _is_exception(self.found):
            return ""
        if self.kind == "class" and self.found.__name__ in RESULTS:
            return ""
        parameters = list(inspect.signature(self.found).parameters.values())
        shown = [
            each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else _Shown(each))
            for each in parameters
            if each.name not in ("self", "cls")
        ]
        return str(inspect.Signature(shown))


class _Shown:
    def __init__(self, parameter):
        self.default = parameter.default

    def __repr__(self):
        text = getattr(self.default, "__name__", None) or repr(self.default)
        return "..." if "<" in text or dataclasses.is_dataclass(self.default) else text


def _is_exception(found):
    return isinstance(found, type) and issubclass(found, BaseException)


def _is_ours(found):
    return getattr(found, "__module__", "").startswith("colofunc")


def _of_module(path, module):
    yield Name(path, "module", module)
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found):
            continue
        kind = "class" if isinstance(found, type) else "function" if callable(found) else "value"
        yield Name(f"{path}.{name}", kind, found)
        if kind == "class":
            yield from _of_class(f"{path}.{name}", found)
    for name in module.__all__:
        if inspect.ismodule(found := getattr(module, name)):
            yield from _of_module(f"{path}.{name}", found)


def _of_class(path, kind, only=None):
    members, bases = {}, list(filter(_is_ours, reversed(kind.__mro__)))
    for base in bases:
        members |= dict.fromkeys(_fields(base)) | vars(base)
    internal = {name for base in bases for name in INTERNAL.get(base.__name__, ())}
    for name, member in members.items():
        if name in internal or not (name in only if only else not name.startswith("_") or name in _CALLED):
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield Name(f"{path}.{name}", "method", getattr(kind, name))
        else:
            described = isinstance(member, property | functools.cached_property)
            yield Name(f"{path}.{name}", "field", member if described else None)


def _fields(kind):
    """Those that it declares, and those that its `__init__` sets."""
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or "__init__" not in vars(kind):
        return list(inspect.get_annotations(kind))
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind.__init__))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [*inspect.get_annotations(kind), *(node.attr for node in stores if ast.unparse(node.value) == "self")]


def names():
    yield from _of_module("cf", cf)
    yield from _of_module("colofunc_kernels", colofunc_kernels)
    for path, (kind, only) in HANDED.items():
        yield Name(path, "handed", kind)
        yield from _of_class(path, kind, only)


@functools.cache
def commands():
    def below(name, parser):
        yield name, parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for word, each in action.choices.items():
                    yield from below(f"{name} {word}", each)

    return dict(below("colofunc", cli._parser()))


def flags(parser):
    return [flag for action in parser._actions for flag in action.option_strings if flag not in ("-h", "--help")]


def _command_lines(command, parser):
    yield command
    actions = [x for x in parser._actions if not isinstance(x, argparse._SubParsersAction | argparse._HelpAction)]
    positional = [action for action in actions if not action.option_strings]
    for action in actions:
        values = action.choices or [{0: "", "+": "VALUE...", "*": "VALUE..."}.get(action.nargs, "VALUE")]
        for flag in action.option_strings or [f"#{positional.index(action) + 1}"]:
            yield from (f"{command} {flag} {value}".strip() for value in values)
            if action.required:
                yield f"{command} needs {flag}"


def bodies():
    from colofunc.cli.server import colossalai, megatron, openai

    return {
        "POST /v1/completions": openai.Completions,
        "PUT /api": megatron.Api,
        "POST /generation": colossalai.Generation,
    }


def _route_lines():
    from colofunc.cli.server import web

    for route in web.application(mock.Mock(), None, 0).routes:
        for name in (f"{method} {route.path}" for method in sorted(route.methods)):
            yield name
            for field, about in (bodies()[name].model_fields if name[:3] in ("POS", "PUT") else {}).items():
                yield f"{name} {field}"
                if about.is_required():
                    yield f"{name} needs {field}"


def lines():
    flagged = [line for command, parser in commands().items() for line in _command_lines(command, parser)]
    return [*(name.path + name.signature for name in names()), *flagged, *_route_lines()]


def recorded():
    return RECORD.read_text("utf-8").splitlines()[1:]


def _promises(signature):
    """What a caller may rely on, and what every caller must pass."""
    given = ast.parse(f"def f{signature}: ...").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    pairs = [(x.arg, default and ast.unparse(default)) for x, default in zip(ordered + given.kwonlyargs, defaults)]
    promises = {(index, x.arg) for index, x in enumerate(ordered)} | {x.arg for x in given.args + given.kwonlyargs}
    promises |= {pair for pair in pairs if pair[1]}
    promises |= {("*", len(ordered))} if given.vararg else set()
    promises |= {"**"} if given.kwarg else set()
    return promises, {name for name, default in pairs if not default}


def broken(old, new):
    """The lines of `old` that callers could no longer rely on, and the lines of `new` that ask more of them."""
    before, after = (dict(re.match(r"([^(]*)(.*)", line).groups() for line in each) for each in (old, new))

    def holds(name, signature):
        if name not in after or not (signature and after[name]):
            return " needs " in name or after.get(name) == signature
        (promised, needed), (promises, needs) = _promises(signature), _promises(after[name])
        return promised <= promises and needs <= needed

    demands = [name for name in after if name not in before and name.partition(" needs ")[0] in before]
    return [name + signature for name, signature in before.items() if not holds(name, signature)] + demands
