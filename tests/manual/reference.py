"""docs/reference.md, from the signatures and docstrings of the public names."""

import inspect
import re

from manual import surface

INTRODUCTION = """# Reference

Every public name, from its signature and its docstring. `make manual` writes this page. These names and their arguments
are kept for good, and all else in the packages is internal. The examples leave out the prefix of the module that they
are about. The commands are in [Training](training.md), [Serving](serving.md) and the pages of their topics."""
HANDED = """## What calls give

You never make these. `step` comes from `cf.train_step`, `planned` from `cf.auto`, `profiled` from `cf.profile` and
`explained` from `cf.explain`. [A transform's passes](writing-a-transform.md#the-plan) are given `plan` and `leaf`."""


def docstring(name):
    """Its own, and not one that it inherits or that `dataclass` made up."""
    text = "" if name.kind == "value" or name.found is None else inspect.cleandoc(name.found.__doc__ or "")
    return "" if text.startswith(f"{getattr(name.found, '__name__', '')}(") and isinstance(name.found, type) else text


def _markdown(text):
    return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)


def _members(owner, members):
    """A table of the methods and of the fields that have a docstring or a comment, and a list of the others."""
    source = "".join(inspect.getsource(base) for base in owner.found.__mro__ if base.__module__.startswith("colofunc"))
    rows, others = [], []
    for name in members:
        short = name.path.rpartition(".")[2]
        comment = re.search(rf"^    {short}: .*  # (?!type:|noqa)(.*)", source, re.MULTILINE)
        about = " ".join(docstring(name).partition("\n\n")[0].split()) or (comment[1] if comment else "")
        if about or name.signature:
            rows.append(f"| `{short}{name.signature}` | {about.replace('|', '&#124;')} |")
        elif not re.search(rf"\b{short}\b", owner.signature):
            others.append(f"`{short}`")
    table = "\n".join(["| Member | |", "|---|---|", *rows]) if rows else ""
    return [table, f"{'Other fields' if rows else 'Fields'}: {', '.join(others)}." if others else ""]


def page():
    names, parts = list(surface.names()), []
    members = [name for name in names if name.kind in ("method", "field")]
    for name in names:
        text, short = _markdown(docstring(name)), name.path.rpartition(".")[2]
        if name.kind == "module":
            parts += [f"## `{name.path}`", text]
        elif name not in members:
            parts += [HANDED] if name.kind == "handed" and HANDED not in parts else []
            parts += [f"### `{name.path}`", f"`{short}{name.signature}`" if name.signature else "", text]
            if own := [each for each in members if each.path.rpartition(".")[0] == name.path]:
                parts += _members(name, own) if name.kind in ("class", "handed") else []
    modules = [name.path for name in names if name.kind == "module"]
    contents = ", ".join(f"[`{path}`](#{path.replace('.', '')})" for path in modules)
    return "\n\n".join(filter(None, [INTRODUCTION, contents, *parts])) + "\n"
