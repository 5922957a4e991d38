"""From flags and a TOML file to checked values of `Settings`' fields."""

import argparse
import contextlib
import dataclasses
import difflib
import json
import math
import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import colofunc as cf
from colofunc.cli.settings import GROUPS, OUR_MODELS, Settings
from colofunc.data.text import read_text

FIELDS = {field.name: field for field in dataclasses.fields(Settings)}

_KINDS = {int: "an integer", float: "a number", str: "a string", bool: "true or false", dict: "a table"}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that ends with a space, or nothing."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, 1, 0.65) or [x for x in known if len(x) > 4 and x in word]
    return f"Did you mean {close[0]}? " if close else ""


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    """The type of a flag that takes a finite number from `least` to `most`."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most and abs(value) != math.inf:
                return value
        limits = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise argparse.ArgumentTypeError(f"expected {_KINDS[kind]} {limits}, not {text!r}")

    return parse


def _kind(name: str) -> tuple[Any, bool]:
    """The type of a field's values, and whether it has a list of them."""
    outer, inner = typing.get_origin(whole := FIELDS[name].type), typing.get_args(whole)
    return dict if outer is dict else inner[0] if inner else whole, outer is list


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", type=Path, help="a TOML file of these settings; flags override it")
    for name, field in FIELDS.items():
        if name in GROUPS:
            group = parser.add_argument_group(GROUPS[name])
        (kind, many), value = _kind(name), field.metadata["value"]
        how: dict[str, Any] = {"choices" if isinstance(value, tuple) else "metavar": value, "type": kind}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif many or kind is dict:
            how |= {"nargs": "+", "action": "extend", "type": _assignment if kind is dict else kind}
        shown = f" (default: {field.default})" if type(field.default) in (int, float, str) else ""
        group.add_argument(flag(name), default=argparse.SUPPRESS, help=field.metadata["help"] + shown, **how)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def given(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that the user named. Paths are made absolute, so that a run can resume from anywhere."""
    found = _from_file(options.config) if options.config else {}
    for name, value in vars(options).items():
        if name in FIELDS:
            value = found.get(name, {}) | dict(value) if _kind(name)[0] is dict else value
            found[name] = _checked(name, value, flag(name))
    for name in {"data", "val_data"} & set(found):
        found[name] = [os.path.abspath(os.path.expanduser(path)) for path in found[name]]
    for name in {"out", "offload_folder"} & set(found):
        found[name] = os.path.expanduser(found[name])
    for name in {"model", "tokenizer"} & set(found):
        path = os.path.expanduser(found[name])
        if found[name] not in (*OUR_MODELS, "bytes", "characters") and os.path.exists(path):
            found[name] = os.path.abspath(path)
    return found


def _from_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise cf.Error(f"{path} is not valid TOML: {error}.") from error
    found: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in FIELDS:
            hint = "Settings are in no table. " if isinstance(value, dict) else ""
            hint = suggestion(name, FIELDS) or hint
            raise cf.Error(
                f"{path} has the unknown key {key!r}. {hint}The keys are the flags of `colofunc train --help`."
            )
        if name in found:
            raise cf.Error(f"{path} has {name} twice, with - and with _. Keep one.")
        if name == "mesh" and isinstance(value, dict):
            value = ",".join(f"{axis}={size}" for axis, size in value.items())
        if FIELDS[name].metadata["value"] in ("TIME", "BYTES") and not isinstance(value, bool):
            value = str(value)
        found[name] = _checked(name, value, f"{path}: {key}")
    return found


def _checked(name: str, value: Any, where: str) -> Any:
    kind, many = _kind(name)
    items = [_item(kind, FIELDS[name].metadata, x, where) for x in (value if many and type(value) is list else [value])]
    return items if many else items[0]


def _item(kind: Any, about: Mapping[str, Any], value: Any, where: str) -> Any:
    if {kind, type(value)} == {int, float} and math.isfinite(value) and kind(value) == value:
        value = kind(value)  # TOML's 1e4 is a float, and its 0 an integer
    if type(value) is not kind or value == "" or (kind is float and not math.isfinite(value)):
        raise cf.Error(
            f"{where} must be {_KINDS[kind]}{' that is not empty' * (value == '' and kind is str)}, not {value!r}."
        )
    if isinstance(choices := about["value"], tuple) and value not in choices:
        raise cf.Error(f"{where} must be one of {', '.join(map(str, choices))}, not {value!r}.")
    least, most = (*about["limits"], math.inf)[:2] if about["limits"] else (value, value)
    if about["limits"] and not least <= value <= most:
        low = "above 0" if 0 < least < 1 else f"at least {least}"
        high = "" if most == math.inf else " and below 1" if most < 1 else f" and at most {most}"
        raise cf.Error(f"{where} must be {low}{high}, not {value}.")
    return value


def seconds_in(text: str) -> float:
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", text):
        return float(found[1]) * _SECONDS[found[2]]
    if found := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3])
    raise cf.Error(f"--time-limit: {text!r} is not a time. Give seconds, or write it as in 90m, 4h or 3:55:00.")
