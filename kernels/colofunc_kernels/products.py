"""Matrix products on the CPUs where torch's default library is not its fastest.

MKL leaves AVX-512 unused on AMD's chips, and oneDNN, which torch also ships, does not. The choice rests on the chip and
the shapes, never on a timing, so that replicas keep equal bits.
"""

import functools

import torch
from torch import Tensor

_LEAST_WORK = 1 << 23  # multiplications, below which oneDNN's longer call costs more than it gains
_THIN = 16  # rows. With fewer, as in decoding, the time goes into reading the other matrix, which oneDNN does faster.
_MOST_COPIED = 1 << 25  # bytes


@functools.cache
def _suits_chip() -> bool:
    chip = torch.cpu.get_capabilities()
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(libraries and chip.get("avx512_f") and "AMD" in chip.get("cpu_name", ""))


def pays(rows: int, inner: int, columns: int, dtype: torch.dtype | None, device: torch.device) -> bool:
    """Whether `through_onednn` beats `torch.mm` for a product of these sizes."""
    suits = (
        device.type == "cpu"
        and dtype == torch.float32
        and rows > 0
        and max(rows, _THIN) * inner * columns >= _LEAST_WORK
    )
    return suits and bool(torch.backends.mkldnn.enabled) and _suits_chip()


def _by_rows(x: Tensor) -> Tensor | None:
    """`x`, dense, if that is cheap. A channel shuffle is torch's one vectorized transposition."""
    if x.is_contiguous():
        return x
    if x.nbytes > _MOST_COPIED or not x.T.is_contiguous():
        return None
    return torch.native_channel_shuffle(x.T.view(1, 1, 1, -1).permute(0, 3, 1, 2), x.shape[1]).view(x.shape)


def through_onednn(left: Tensor, right: Tensor, start: Tensor | None = None) -> Tensor:
    """`start + left @ right` in new memory, with no autograd. It may hold a copy of `left` meanwhile."""
    weight, linear = right.T, torch.ops.mkldnn._linear_pointwise
    if not (weight.is_contiguous() or right.is_contiguous()) or (dense := _by_rows(left)) is None:
        return torch.mm(left, right) if start is None else torch.addmm(start, left, right)
    if start is None or (start.shape == right.shape[1:] and start.is_contiguous()):
        return linear.default(dense, weight, start, "none", [], "")
    if start.shape == (len(left), len(weight)) and start.is_contiguous():
        return linear.binary(dense, start, weight, None, "add")
    return linear.default(dense, weight, None, "none", [], "").add_(start)
