"""How a call chooses between a Triton kernel and its torch form."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from colofunc_kernels.launching import interpreting, is_recording

_SWITCH = "COLOFUNC_KERNELS"
# The dtypes that the kernels take, and how far one may be from its torch form, as a share of the largest result.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class FallbackWarning(UserWarning):
    """A Triton kernel failed on a device, and its torch form runs there instead."""


def is_enabled() -> bool:
    """Whether the Triton kernels may run. `COLOFUNC_KERNELS=0` and `set_enabled(False)` turn them off."""
    return os.environ.get(_SWITCH, "1").lower() not in ("0", "false", "off", "no")


class set_enabled:
    """Turns the Triton kernels on or off, here and in processes started later: for good, or for a `with` block.

    >>> with set_enabled(False):
    ...     is_enabled()
    False
    """

    def __init__(self, enabled: bool) -> None:
        self._before = os.environ.get(_SWITCH)
        os.environ[_SWITCH] = "1" if enabled else "0"

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._before is None:
            os.environ.pop(_SWITCH, None)
        else:
            os.environ[_SWITCH] = self._before


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def available(device: torch.device | str, dtype: torch.dtype = torch.float32) -> bool:
    """Whether the Triton kernels are on, and take that dtype there: on a GPU, or a CPU under `TRITON_INTERPRET=1`.

    >>> available("cpu", torch.float64)
    False
    """
    wanted = "meta" if is_recording() else "cpu" if interpreting() else "cuda"
    return torch.device(device).type == wanted and dtype in _TOLERANCES and is_enabled() and _has_triton()


class Maker:
    """Makes a check's inputs, the same each time, and leaves the user's generator alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        x = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return x.to(self.device, dtype or self.dtype)

    def integers(self, end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, device="cpu").to(self.device, dtype)


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, tuple | list):
        for each in item:
            yield from _tensors(each)


def is_plain(x: Tensor) -> bool:
    """Whether it has memory to point at: it is no subclass, and neither `torch.func` nor `torch.compile` is at work."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    if type(x) not in (Tensor, torch.nn.Parameter):
        return False
    try:
        x.data_ptr()
    except RuntimeError:  # a sparse tensor, or a batch of gradients
        return False
    return True


class Kernel:
    """A function with no autograd and two forms, `.torch` and `.triton`. A call picks one. See `kernel`."""

    def __init__(
        self, plain: Callable[..., Any], source: str, example: Callable[..., Any], takes: Callable[..., bool] | None
    ) -> None:
        self.torch, self.example, self._source, self._takes = plain, example, source, takes
        self._passed: dict[tuple[torch.device, torch.dtype], bool] = {}
        self.__name__ = self.__qualname__ = plain.__name__
        functools.update_wrapper(self, plain)

    @functools.cached_property
    def triton(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"colofunc_kernels.gpu.{self._source}"), self.__name__)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __call__(self, *args: Any, **options: Any) -> Any:
        return (self.triton if self.chosen(*args, **options) else self.torch)(*args, **options)

    def chosen(self, *args: Any, **options: Any) -> bool:
        """Whether this call would run the Triton form."""
        if torch.compiler.is_compiling():
            return False
        found = _tensors((*args, *options.values()))
        if (first := next(found, None)) is None or not available(device := first.device):
            return False
        tensors = [first, *found]
        dtypes = [x.dtype for x in tensors if x.is_floating_point() or x.is_complex()] or [torch.float32]
        return (
            all(x.device == device and is_plain(x) for x in tensors)
            and all(dtype in _TOLERANCES for dtype in dtypes)
            and (self._takes is None or self._takes(*args, **options))
            and self.works(device, min(dtypes, key=lambda dtype: dtype.itemsize))  # statistics are wide in any call
        )

    def works(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the two forms agree on the example. It is tried once."""
        if (device, dtype) not in self._passed:
            if device.type == "meta":
                return True
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the check waits for the device
                return False
            fault = self._fault(device, dtype)
            self._passed[device, dtype] = fault is None
            if fault:
                message = f"The Triton kernel {self.__name__} {fault} for {dtype} on {device}, so torch runs instead."
                warnings.warn(message, FallbackWarning, stacklevel=4)
        return self._passed[device, dtype]

    def _fault(self, device: torch.device, dtype: torch.dtype) -> str | None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            expected = list(_tensors(self.example(self.torch, Maker(device, dtype))))
            try:
                found = list(_tensors(self.example(self.triton, Maker(device, dtype))))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a missing C compiler, an old driver, a chip that Triton does not know
                return f"failed ({type(error).__name__}: {str(error).strip()[-300:]})"
            agree = len(found) == len(expected) and all(_close(*pair, dtype) for pair in zip(found, expected))
        return None if agree else "disagrees with torch"


def _close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not found.is_floating_point() or not found.numel():
        return torch.equal(found, expected)
    tolerance = 0.1 if found.element_size() == 1 else _TOLERANCES[dtype]  # fp8 may round the other way
    found, expected = found.float(), expected.float()
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def kernel(
    source: str, example: Callable[[Callable[..., Any], Maker], Any], takes: Callable[..., bool] | None = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """Decorates a torch form. The Triton form is the function of the same name in `colofunc_kernels.gpu.<source>`.

    `example(run, make)` calls `run`, which is either form, on small inputs from `make`, and returns the tensors to
    compare. `takes` gets a call's arguments, and says whether the Triton form handles them.
    """
    return lambda plain: Kernel(plain, source, example, takes)
