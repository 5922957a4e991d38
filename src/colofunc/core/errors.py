"""The one error class, and the helpers that make its messages precise."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTERNAL = (_PACKAGE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__, "<")
_USERS = (_PACKAGE + "models", _PACKAGE + "cli", "<stdin", "<string", "<ipython", "<python-input")
_LISTED = 12


class Error(Exception):
    """A mistake in what colofunc was asked to do. The message names its cause and the remedy."""

    __module__ = "colofunc"


def user_line(error: BaseException | None = None) -> str:
    """The innermost `file:line` that is model code and not machinery, on the stack or in an error's traceback."""
    frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe(1))
    if error is not None:
        frames = [*traceback.walk_tb(error.__traceback__)][::-1]
    for frame, line in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_INTERNAL) or file.startswith(_USERS):
            return f"{file}:{line}"
    return "an unknown line"


def describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    """For example `float32[8, 384]`."""
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def listing(offenders: Iterable[str]) -> str:
    """One indented line an offender, with a long tail counted and not shown."""
    lines = list(offenders)
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"... and {len(lines) - _LISTED} more"]
    return "".join(f"\n  {line}" for line in lines) + "\n"


def check_count(caller: str, name: str, count: Any) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise Error(f"{caller}: {name} must be a positive integer, not {count!r}.")
