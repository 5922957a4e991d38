"""The primitives that stand for whole families of ATen ops, and the few that torch lacks."""

from typing import Any

import torch
from colofunc_kernels.common import wide_dtype

from colofunc.core import compat
from colofunc.core.arguments import listed
from colofunc.core.layout import Shape
from colofunc.graph.ir import Primitive, Value

Tensor = torch.Tensor
aten = torch.ops.aten


def identity(x: Tensor, *_: Any) -> Tensor:
    return x


def is_zeros(value: Value) -> bool:
    node = value.made_by(FULL) or value.made_by(FULL_LIKE)
    return node is not None and node.args[1] == 0


def _slice(x: Tensor, dim: int, start: int, stop: int, step: int) -> Tensor:
    return x.narrow(dim, start, stop - start) if step == 1 else aten.slice(x, dim, start, stop, step)


def write_slice(x: Tensor, part: Tensor, *bounds: int) -> Tensor:
    _slice(x, *bounds).copy_(part)
    return x


def _restride(x: Tensor, strides: Shape) -> Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _strided(x: Tensor, strides: Shape, *window: Any) -> Tensor:
    return _restride(x, strides).as_strided(*window)


def _write_view(x: Tensor, part: Tensor, op: Any, args: tuple[Any, ...]) -> Tensor:
    x, op, args = (_restride(x, args[0]), Tensor.as_strided, args[1:]) if op is STRIDED else (x.clone(), op, args)
    op(x, *args).copy_(part)
    return x


def _mutate(op: compat.OpOverload, written: tuple[str, ...], **arguments: Any) -> tuple[Any, ...]:
    copies = {name: [x.clone() for x in listed(arguments[name])] for name in written}
    result = op(**arguments | {name: x[0] if isinstance(arguments[name], Tensor) else x for name, x in copies.items()})
    return (*(x for each in copies.values() for x in each), *listed(result))


def _retype(x: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    ratio = dtype.itemsize // x.element_size()
    if ratio > 1 and x.storage_offset() % ratio:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(dtype) if dtype.itemsize == x.element_size() else _flat(x).view(dtype).view(shape)


def _flat(x: Tensor) -> Tensor:
    return x.contiguous().as_strided((x.numel(),), (1,))


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index.reshape(-1)).view(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


def add_at(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    index, values = index.reshape(-1), values.reshape(*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    if x.is_cpu:
        return x.index_add_(dim, index, values)
    return aten.index_put_(x, [*[None] * dim, index], values, True)  # no atomics, so that replicas keep equal bits


def _pick(log_probs: Tensor, target: Tensor, ignore: int) -> Tensor:
    return aten.nll_loss_forward(log_probs, target, None, 0, ignore)[0]


def _pick_backward(grad: Tensor, log_probs: Tensor, target: Tensor, ignore: int) -> Tensor:
    return aten.nll_loss_backward(grad, log_probs, target, None, 0, ignore, grad.new_zeros(()))


def overwrite_with_logit_gradient(log_probs: Tensor, grad: Tensor, target: Tensor, ignore: int) -> Tensor:
    grad, target = grad[:, None], target[:, None]
    skipped = target == ignore
    return log_probs.exp_().mul_(grad).scatter_add_(1, target.masked_fill(skipped, 0), -grad.masked_fill(skipped, 0))


def _factorize(matrices: Tensor, op: compat.OpOverload, by_rows: bool, *args: Any, **kwargs: Any) -> Any:
    return op(matrices.contiguous() if by_rows else matrices.mT.contiguous().mT, *args, **kwargs)


def _square_sum(x: Tensor) -> Tensor:
    if x.dtype in (torch.float32, torch.float64) and x.is_contiguous() and x.numel() < 2**31:
        return torch.dot(x.view(-1), x.view(-1))
    return torch.linalg.vector_norm(x, dtype=wide_dtype(x)).square()


# Views. A value has no strides, so `view`, `squeeze` and the like are all RESHAPE, and `select` is a SLICE and one.
RESHAPE = Primitive("reshape", torch.reshape, view=True)
PERMUTE = Primitive("permute", torch.permute, view=True)
EXPAND = Primitive("expand", Tensor.expand, view=True)
SLICE = Primitive("slice", _slice, view=True)
RETYPE = Primitive("retype", _retype, view=True)  # the same bytes: `view(dtype)`, `view_as_real` and its inverse
STRIDED = Primitive("as_strided", _strided, view=True)

# What remains of mutation.
WRITE_SLICE = Primitive("write_slice", lambda x, *args: write_slice(x.clone(), *args))
WRITE_VIEW = Primitive("write_view", _write_view)
MUTATE = Primitive("mutate", _mutate)  # an op with no functional twin, on copies of what it writes

DENSE = Primitive("dense", Tensor.contiguous, view=True)
CAST = Primitive("cast", Tensor.to)
FULL = Primitive("full", torch.full)
FULL_LIKE = Primitive("full_like", torch.full_like)  # keeps its argument's layout, as optimizer state must
SQUARE_SUM = Primitive("square_sum", _square_sum)
# torch factorizes the transpose of a contiguous matrix, and its backward counts on that. This keeps the trace's order.
FACTORIZE = Primitive("factorize", _factorize)

# Looks up an index of any shape along one dim, as an embedding does; and its transpose.
TAKE = Primitive("take", take)
ADD_AT = Primitive("add_at", lambda x, *args: add_at(x.clone(), *args))

# The negative log-likelihood of each row, its gradient, and that gradient taken on through the log-softmax.
PICK = Primitive("pick", _pick)
PICK_BACKWARD = Primitive("pick_backward", _pick_backward)
LOGIT_GRADIENT = Primitive("logit_gradient", lambda x, *args: overwrite_with_logit_gradient(x.clone(), *args))

# (x, pairs, axes): each rank's own x, sent along (source, target) pairs. Only the compiler can carry it out.
PPERMUTE = Primitive("ppermute", torch.zeros_like, per_rank=True)
PER_RANK = (
    "{line} needs, for a branch, a number or a shape, the contents of a tensor that depends on the rank. All ranks run "
    "one trace, so use torch.where, index with it as in x[i], or take a run of entries with x.narrow(dim, i, length)."
)
UNSUMMED = (
    "Inside shard_map, a tensor that is the same on all ranks of {axis!r} gets a gradient that varies over them. An "
    "autograd.Function has mixed it with varying tensors: pass it through cf.pvary(x, {axis!r}) first."
)

STOW = Primitive("stow", identity, view=True)  # (x, store): x, which waits there between its uses

# The same value, in the layout that the plan fixes for it,
PLACE = Primitive("place", identity, view=True)
CONSTRAIN = Primitive("constrain", identity, view=True)  # or that a P gives it

# (x, axis, dims): the same value, split over the axis on the most even of `dims`, or with none whole on it.
DEAL = Primitive("deal", identity, view=True)
# (x, axis, its size): the terms of a pending sum, along a new first dim. Each rank has its own, so nothing moves.
TERMS = Primitive("terms", lambda x, *_: x[None], view=True, per_rank=True)
