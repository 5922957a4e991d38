"""Matrix products on the CPUs where `torch.mm` is not torch's fastest form.

MKL leaves AVX-512 unused on AMD's chips, and oneDNN, which torch also ships, does not. On AMD's and Intel's alike, MKL
repacks a whole weight to multiply a few rows by it, as decoding does, unless it is asked in another way. The choice
rests on the chip and the shapes, never on a timing, so that replicas keep equal bits.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_LEAST_WORK = 1 << 23  # multiplications, below which a longer call costs more than it gains
_THIN = 16  # rows. With fewer, as in decoding, the time goes into reading the other matrix, which oneDNN does faster.
_FEW = 32  # rows. With more, MKL is as fast as oneDNN on AMD's chips without AVX-512.
_MOST_COPIED = 1 << 25  # bytes
_INTERLEAVED, _SWAPPED = range(4, 9), range(9, 49)  # rows. MKL is quick with fewer, and more are worth its packing.
_RUNS = 8  # of memory, that an interleaved product reads at once
_LARGE_WEIGHT = 1 << 23  # elements, from which oneDNN is faster at a swapped product whose rows fill whole vectors


@functools.cache
def _chip() -> tuple[str, str]:
    """Its maker and its widest vectors. Either is empty if no form here is known to suit it."""
    chip = torch.cpu.get_capabilities()
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return "", ""
    maker = next((name for name in ("AMD", "Intel") if name in chip.get("cpu_name", "")), "")
    return maker, next((name for name in ("avx512_f", "avx2") if chip.get(name)), "")


def faster(
    rows: int, inner: int, columns: int, dtype: torch.dtype | None, device: torch.device
) -> Callable[..., Tensor] | None:
    """The function here that beats `torch.mm` for a product of these sizes, if one does."""
    if device.type != "cpu" or dtype != torch.float32 or not rows:
        return None
    if _chip() == ("AMD", "avx512_f") or (_chip() == ("AMD", "avx2") and rows <= _FEW):
        pays = torch.backends.mkldnn.enabled and max(rows, _THIN) * inner * columns >= _LEAST_WORK
        return through_onednn if pays else None
    if _chip() == ("Intel", "avx512_f") and rows * inner * columns >= _LEAST_WORK:
        return interleaved if rows in _INTERLEAVED else swapped if rows in _SWAPPED else None
    return None


def _plain(left: Tensor, right: Tensor, start: Tensor | None) -> Tensor:
    return torch.mm(left, right) if start is None else torch.addmm(start, left, right)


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
        return _plain(left, right, start)
    if start is None or (start.shape == right.shape[1:] and start.is_contiguous()):
        return linear.default(dense, weight, start, "none", [], "")
    if start.shape == (len(left), len(weight)) and start.is_contiguous():
        return linear.binary(dense, start, weight, None, "add")
    return linear.default(dense, weight, None, "none", [], "").add_(start)


def swapped(left: Tensor, right: Tensor, start: Tensor | None = None) -> Tensor:
    """`start + left @ right` in new memory, with no autograd, through its transpose if `right` is a linear's weight."""
    if not (weight := right.T).is_contiguous():
        return _plain(left, right, start)
    large = weight.numel() >= _LARGE_WEIGHT and len(left) % 16 == 0
    found = (through_onednn if large and torch.backends.mkldnn.enabled else torch.mm)(weight, left.T).T
    if start is not None:
        return torch.add(found, start, out=found.new_empty(found.shape))
    return found.contiguous() if (dense := _by_rows(found)) is None else dense


def interleaved(left: Tensor, right: Tensor, start: Tensor | None = None) -> Tensor:
    """Likewise, as many products that are too small to be repacked.

    Each takes the next row of several distant parts of the weight: a core fetches such runs faster than a single one.
    """
    (rows, inner), columns = left.shape, right.shape[1]
    if not (weight := right.T).is_contiguous() or not (count := columns // _RUNS):
        return _plain(left, right, start)
    whole, found = count * _RUNS, left.new_empty(rows, columns)
    parts = torch.bmm(left.expand(count, rows, inner), weight[:whole].view(_RUNS, count, inner).permute(1, 2, 0))
    found[:, :whole].view(rows, _RUNS, count).copy_(parts.permute(1, 2, 0))
    if whole < columns:
        found[:, whole:] = left @ right[:, whole:]
    return found if start is None else found.add_(start)
