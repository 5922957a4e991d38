"""The one place where kernels are launched: on a GPU, in Triton's interpreter, or into a record."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]  # arguments by name, `num_warps` and `num_stages`


_records: list[tuple[list[Launch], tuple[int, int]]] = []


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def is_recording() -> bool:
    return bool(_records)


@contextlib.contextmanager
def recording(capability: tuple[int, int] = (9, 0)) -> Iterator[list[Launch]]:
    """In the block, meta tensors stand for those of a GPU of that capability, and launches are listed, not run."""
    _records.append(([], capability))
    try:
        yield _records[-1][0]
    finally:
        _records.pop()


def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability to choose block sizes for."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    return _records[-1][1] if _records else (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, on the device of the first tensor in `args`. An empty grid does nothing."""
    if 0 in grid:
        return
    device = next(x for x in args if isinstance(x, Tensor)).device
    options.setdefault("enable_fp_fusion", True)  # Triton's default is about to change, and it warns of that
    if device.type == "meta":
        _records[-1][0].append(Launch(kernel, grid, args, options))
    elif device.type == "cpu":
        from colofunc_kernels.gpu.interpreter import interpret

        interpret(kernel, grid, args, options)
    else:
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
