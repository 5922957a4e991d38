"""Runs a kernel in Triton's interpreter, on CPU tensors, with a GPU's numerics.

Triton reads TRITON_INTERPRET as it decorates a function, its own `tl.sum` included, so setting it after torch has
imported Triton is too late. Here it counts at each launch. The interpreter also cuts off bfloat16 where a GPU rounds,
misrounds fp8, and multiplies bfloat16 matrices as integers. All is mended for the length of one launch.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  (the interpreter patches the modules that a function can see)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_lock = threading.Lock()  # the interpreter's state is global
_dot = interpreter.InterpreterBuilder.create_dot
_patch_tensor = interpreter._patch_lang_tensor


@functools.cache
def _interpreted(fn: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(fn)


def _call(helper: Any, *args: Any, **options: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **options)


def _convert(data: Any, source: Any, target: Any, rounding: Any = None) -> Any:
    x = torch.from_numpy(numpy.array(data).reshape(-1).view(numpy.uint8)).view(_FLOATS[source.name])
    converted = x.to(_FLOATS[target.name]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _wide_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    a, b = (builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
    return _dot(builder, a, b, *rest)


def _patch_index(tensor: Any, scope: Any) -> None:
    """Triton 3.6 takes a loop's bound from an array in a way that numpy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def interpret(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    with _lock, contextlib.ExitStack() as stack, numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about NaNs
        warnings.simplefilter("ignore", DeprecationWarning)
        for owner, name, mended in [
            (JITFunction, "__call__", _call),
            (interpreter.InterpretedFunction, "__call__", _call),
            (interpreter, "_convert_float", _convert),
            (interpreter, "_patch_lang_tensor", _patch_index),
            (interpreter.InterpreterBuilder, "create_dot", _wide_dot),
        ]:
            stack.enter_context(mock.patch.object(owner, name, mended))
        stack.callback(interpreter._patch_lang(_call).restore)
        _interpreted(kernel.fn)[grid](*args, **options)
