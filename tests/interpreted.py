"""Runs the Triton kernels on CPU tensors, for the length of a block. Ranks started in the block run them too."""

import contextlib
import importlib
import os
import pkgutil
import warnings
from unittest import mock

from colofunc_kernels import FallbackWarning, gpu
from colofunc_kernels.gpu import interpreter

# Imported under TRITON_INTERPRET, a module's kernels could never run on a GPU in the same process.
for _module in pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}."):
    importlib.import_module(_module.name)


@contextlib.contextmanager
def interpreted():
    """Yields the names of the kernels launched in this process so far. To fall back to torch is an error."""
    names, interpret = [], interpreter.interpret

    def noted(kernel, *rest):
        names.append(kernel.fn.__name__)
        interpret(kernel, *rest)

    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1", COLOFUNC_KERNELS="1"),
        mock.patch.object(interpreter, "interpret", noted),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", FallbackWarning)
        yield names
