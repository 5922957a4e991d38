"""Writes to slices, lookups and scatters."""

from typing import Any

import torch

from colofunc.graph import ops, routed, trace
from colofunc.graph.decompose.registry import defines, either

Tensor = torch.Tensor


@defines("slice_backward select_backward slice_scatter select_scatter")
def _write_slice(out: Tensor, dim: int, **named: Any) -> Tensor:
    whole = named["self"] if "self" in named else torch.zeros(out.shape, dtype=out.dtype)
    part, dim = either(named, "src", "grad_output"), dim % out.dim()
    if "index" in named:
        start = named["index"] % out.shape[dim]
        part, bounds = part.unsqueeze(dim), (start, start + 1, 1)
    else:
        bounds = slice(named["start"], named["end"], named["step"]).indices(out.shape[dim])
    if part.numel() in (0, out.numel()):
        return part if part.numel() else whole
    return trace.current().apply(ops.WRITE_SLICE, whole, part, dim, *bounds, out=torch.empty_like(out))


def _take(out: Tensor, x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.dim():
        return NotImplemented
    dim %= x.dim()
    taken = x.new_empty((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
    return trace.current().apply(ops.TAKE, x, dim, index, out=taken).reshape(out.shape)


def _add_at(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    values = values.expand((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
    if dim == 0 and (total := routed.summed(len(x), index, values)) is not None:
        return total if ops.is_zeros(trace.current().value(x)) else x + total
    return trace.current().apply(ops.ADD_AT, x, dim, index, values, out=torch.empty_like(x))


def _from_start(index: Tensor, length: int) -> Tensor:
    return torch.where(index < 0, index + length, index)


defines("embedding")(lambda out, weight, indices, **_: _take(out, weight, 0, indices))
defines("index_select")(lambda out, self, dim, index: _take(out, self, dim, index))


@defines("embedding_dense_backward")
def _embedding_backward(out: Tensor, grad_output: Tensor, indices: Tensor, padding_idx: int, **named: Any) -> Tensor:
    if named["scale_grad_by_freq"]:
        counts = _add_at(out.new_zeros(len(out)), 0, indices, out.new_ones(()))
        grad_output = grad_output / counts[indices][..., None]
    if padding_idx >= 0:
        grad_output = grad_output.masked_fill((indices == padding_idx)[..., None], 0)
    return _add_at(out.new_zeros(out.shape), 0, indices, grad_output)


@defines("index_add")
def _index_add(out: Tensor, self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Any:
    if not self.dim():
        return NotImplemented
    return _add_at(self, dim % self.dim(), index.reshape(-1), source if alpha == 1 else source * alpha)


@defines("index _unsafe_index")
def _index(out: Tensor, self: Tensor, indices: list[Any]) -> Any:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if len(dims) > 1:
        return NotImplemented
    return _take(out, self, dims[0], _from_start(indices[dims[0]], self.shape[dims[0]]))


@defines("index_put _unsafe_index_put _index_put_impl")
def _index_put(out: Tensor, self: Tensor, indices: list[Any], values: Tensor, accumulate: bool, **_: Any) -> Any:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    dim, index = dims[0], indices[dims[0]]
    if len(dims) == 1 and index.dtype == torch.bool and values.numel() == 1:  # `x[mask] = number` has a static shape
        mask, values = index[(..., *[None] * (self.dim() - dim - index.dim()))], values.reshape(())
        return torch.where(mask, self + values if accumulate else values, self)
    if len(dims) == 1 and index.dtype != torch.bool and accumulate:
        return _add_at(self, dim, _from_start(index, self.shape[dim]), values)
    return NotImplemented
