"""Defines ops by simpler ones, so that few need a partitioning rule and no false dependency enters the graph.

A definition takes the op's fake result, then the op's arguments by their names in its schema.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from colofunc.core import compat
from colofunc.graph import ops, random, routed, trace
from colofunc.graph.ir import name_of

Tensor = torch.Tensor
Definition = Callable[..., Any]
aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # reductions of a loss
_definitions: dict[str, Definition] = {}


def _defines(names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        _definitions.update(dict.fromkeys(names.split(), definition))
        return definition

    return register


@functools.cache
def rewriter(has_rule: Callable[[compat.OpOverload], bool]) -> trace.Rewrite:
    """Our definition of an op if we have one, else torch's if the op has no rule."""

    @functools.cache
    def rewrite(op: compat.OpOverload) -> Definition | None:
        name = name_of(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return random.definition(name)
        if any(argument.is_out for argument in compat.schema(op).arguments):
            return None
        if name in _definitions:
            return _definitions[name]
        if name.endswith("_") or has_rule(op):
            return None
        if torch.Tag.view_copy in op.tags and name.endswith("_copy") and hasattr(aten, name[:-5]):
            return _by_position(op, getattr(aten, name[:-5]))
        if name.startswith("_foreach_"):
            renamed = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
            single = getattr(aten, renamed.get(name[9:], name[9:]), None)
            return single and _by_position(op, functools.partial(_for_each, single))
        return _by_position(op, compat.decompositions()[op]) if op in compat.decompositions() else trace.opaque

    return rewrite


def _by_position(op: compat.OpOverload, fn: Callable[..., Any]) -> Definition:
    count = sum(not argument.kwarg_only for argument in compat.schema(op).arguments)
    return lambda _, /, **named: fn(*list(named.values())[:count], **dict(list(named.items())[count:]))


def _either(named: dict[str, Any], first: str, second: str) -> Any:
    """An argument that two ops name differently."""
    return named[first] if first in named else named[second]


def _for_each(op: Any, *given: Any, **kwargs: Any) -> list[Tensor]:
    args = list(given)
    if op in (aten.addcmul, aten.addcdiv):
        op = functools.partial(lambda op, a, b, c, value: op(a, b, c, value=value), op)
    elif op in (aten.add, aten.sub) and len(args) == 3:
        args, kwargs = args[:2], {"alpha": args[2]}
    elif op is aten.linalg_vector_norm:
        kwargs, args = {"dtype": args[2]}, args[:2]
    count = len(next(arg for arg in args if isinstance(arg, list)))
    return [op(*(arg[index] if isinstance(arg, list) else arg for arg in args), **kwargs) for index in range(count)]


def _filled(fill: Any, follows: bool, out: Tensor, /, **named: Any) -> Tensor:
    """In a loss, `ones_like(x)` must not wait for `x`, which may be a sum over microbatches still to come."""
    tracer, fill = trace.current(), named.get(fill, fill)
    if isinstance(fill, Tensor):
        return fill
    result = tracer.tensor(tracer.builder.full(tuple(out.shape), fill, out.dtype))
    if follows and tracer.role == "update":
        return tracer.apply(ops.FULL_LIKE, named["self"], fill, dtype=out.dtype, out=result)
    return result


for _fill, _plain, _like in [
    (0, "empty empty_strided empty_permuted new_empty new_empty_strided", "empty_like"),
    (0, "zeros new_zeros _efficientzerotensor", "zeros_like zero zero_"),
    (1, "ones new_ones", "ones_like"),
    ("fill_value", "full new_full", "full_like"),
    ("value", "", "fill fill_"),
    ("s", "scalar_tensor", ""),
]:
    _defines(_plain)(functools.partial(_filled, _fill, False))
    _defines(_like)(functools.partial(_filled, _fill, True))

# The tracer casts and broadcasts a definition's result to the op's.
_defines("_to_copy lift_fresh_copy _unsafe_view")(
    lambda out, self, **_: self.reshape(out.shape) if isinstance(self, Tensor) else out.new_full((), self)
)
_defines("copy copy_")(lambda out, src, **_: src)
_defines("mv")(lambda out, self, vec: (self @ vec[:, None])[:, 0])
_defines("addmv")(lambda out, self, mat, vec, **scales: torch.addmm(self[..., None], mat, vec[:, None], **scales)[:, 0])
_defines("dist")(lambda out, self, other, p: torch.linalg.vector_norm(self - other, p))
_defines("dot")(lambda out, self, tensor: (self * tensor).sum())
_defines("max")(lambda out, self, **named: NotImplemented if named else self.amax())
_defines("min")(lambda out, self, **named: NotImplemented if named else self.amin())
_defines("stack")(lambda out, tensors, dim: torch.cat([x.unsqueeze(dim) for x in tensors], dim))
_defines("bmm")(routed.product)


@_defines("mm")
def _product(out: Tensor, self: Tensor, mat2: Tensor, **options: Any) -> Any:
    """Under mixed precision, an `autograd.Function`'s own backward meets a narrow gradient and a wide saved tensor."""
    if self.dtype == mat2.dtype or trace.current().role != "backward" or options:
        return NotImplemented
    narrow = min(self.dtype, mat2.dtype, key=lambda dtype: dtype.itemsize)
    return self.to(narrow) @ mat2.to(narrow)


@_defines("cat")
def _cat(out: Tensor, tensors: list[Tensor], dim: int) -> Any:
    kept = [x for x in tensors if x.numel()]
    return kept[0] if len(kept) == 1 else NotImplemented if len(kept) == len(tensors) else torch.cat(kept, dim)


@_defines("lt")
def _less(out: Tensor, self: Tensor, other: Any) -> Any:
    """Many models branch on `torch.rand(()) < rate` to skip a layer, with a rate of zero."""
    draw = trace.current().value(self).made_by(random.DRAW)
    never = draw is not None and draw.args[3] == "uniform" and not isinstance(other, Tensor) and other <= 0
    return None if never else NotImplemented


@_defines("addmm baddbmm")
def _add_product(out: Tensor, self: Tensor, beta: float, alpha: float, **factors: Tensor) -> Tensor:
    """A split contraction must be summed before the bias is added. The compiler joins the two again where it can."""
    product = torch.matmul(*factors.values())
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, self, alpha=beta)


@_defines("slice_backward select_backward slice_scatter select_scatter")
def _write_slice(out: Tensor, dim: int, **named: Any) -> Tensor:
    whole = named["self"] if "self" in named else torch.zeros(out.shape, dtype=out.dtype)
    part, dim = _either(named, "src", "grad_output"), dim % out.dim()
    if "index" in named:
        start = named["index"] % out.shape[dim]
        part, bounds = part.unsqueeze(dim), (start, start + 1, 1)
    else:
        bounds = slice(named["start"], named["end"], named["step"]).indices(out.shape[dim])
    if part.numel() in (0, out.numel()):
        return part if part.numel() else whole
    return trace.current().apply(ops.WRITE_SLICE, whole, part, dim, *bounds, out=torch.empty_like(out))


def _factorize(op: compat.OpOverload, out: Any, A: Tensor, B: Tensor | None = None, **options: Any) -> Any:
    others, results = () if B is None else (B,), tuple(map(torch.empty_like, out))
    return trace.current().apply(ops.FACTORIZE, A, op, A.is_contiguous(), *others, out=results, **options)


for _name in ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex"):
    _defines(_name)(functools.partial(_factorize, getattr(aten, _name).default))


def _take(out: Tensor, x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.dim():
        return NotImplemented
    dim %= x.dim()
    taken = x.new_empty((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
    return trace.current().apply(ops.TAKE, x, dim, index, out=taken).reshape(out.shape)


def _add_at(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    values = values.expand((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
    if dim == 0 and (total := routed.summed(len(x), index, values)) is not None:
        filled = trace.current().value(x).made_by(ops.FULL)
        return total if filled and filled.args[1] == 0 else x + total
    return trace.current().apply(ops.ADD_AT, x, dim, index, values, out=torch.empty_like(x))


def _from_start(index: Tensor, length: int) -> Tensor:
    return torch.where(index < 0, index + length, index)


_defines("embedding")(lambda out, weight, indices, **_: _take(out, weight, 0, indices))
_defines("index_select")(lambda out, self, dim, index: _take(out, self, dim, index))


@_defines("embedding_dense_backward")
def _embedding_backward(out: Tensor, grad_output: Tensor, indices: Tensor, padding_idx: int, **named: Any) -> Tensor:
    if named["scale_grad_by_freq"]:
        counts = _add_at(out.new_zeros(len(out)), 0, indices, out.new_ones(()))
        grad_output = grad_output / counts[indices][..., None]
    if padding_idx >= 0:
        grad_output = grad_output.masked_fill((indices == padding_idx)[..., None], 0)
    return _add_at(out.new_zeros(out.shape), 0, indices, grad_output)


@_defines("index_add")
def _index_add(out: Tensor, self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Any:
    if not self.dim():
        return NotImplemented
    return _add_at(self, dim % self.dim(), index.reshape(-1), source if alpha == 1 else source * alpha)


@_defines("index _unsafe_index")
def _index(out: Tensor, self: Tensor, indices: list[Any]) -> Any:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if len(dims) > 1:
        return NotImplemented
    return _take(out, self, dims[0], _from_start(indices[dims[0]], self.shape[dims[0]]))


@_defines("index_put _unsafe_index_put _index_put_impl")
def _index_put(out: Tensor, self: Tensor, indices: list[Any], values: Tensor, accumulate: bool, **_: Any) -> Any:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    dim, index = dims[0], indices[dims[0]]
    if len(dims) == 1 and index.dtype == torch.bool and values.numel() == 1:  # `x[mask] = number` has a static shape
        mask, values = index[(..., *[None] * (self.dim() - dim - index.dim()))], values.reshape(())
        return torch.where(mask, self + values if accumulate else values, self)
    if len(dims) == 1 and index.dtype != torch.bool and accumulate:
        return _add_at(self, dim, _from_start(index, self.shape[dim]), values)
    return NotImplemented


def _rows(log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> tuple[Tensor, Tensor, Any, Any]:
    """The inputs of a likelihood loss as rows, which of the rows count, and their weights."""
    rows, target = log_probs.movedim(min(1, log_probs.dim() - 1), -1), target.reshape(-1)
    counted = target != ignore
    weights = None if weight is None else weight[target * counted] * counted
    return rows.reshape(-1, rows.shape[-1]), target, counted, weights


@_defines("nll_loss_forward nll_loss2d_forward")
def _nll(out: Any, self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    """The count comes from the targets alone, so it is known before any microbatch runs."""
    rows, target, counted, weights = _rows(self, target, weight, ignore_index)
    losses = trace.current().apply(ops.PICK, rows, target, ignore_index, out=rows.new_empty(len(rows)))
    losses = losses if weights is None else losses * weights
    if reduction == _NONE:
        return losses.reshape(out[0].shape), None
    wide = torch.promote_types(self.dtype, torch.float32)
    total, count = losses.sum(dtype=wide), (counted if weights is None else weights).sum(dtype=wide)
    return total / count if reduction == _MEAN else total, count


@_defines("nll_loss_backward nll_loss2d_backward")
def _nll_backward(
    out: Tensor, grad_output: Tensor, self: Tensor, target: Tensor, weight: Any, reduction: int, **named: Any
) -> Tensor:
    ignore = named["ignore_index"]
    rows, target, counted, weights = _rows(self, target, weight, ignore)
    grad = grad_output / named["total_weight"] if reduction == _MEAN else grad_output.reshape(-1)
    grad = torch.where(counted, grad if weights is None else grad * weights, 0)
    grad = trace.current().apply(ops.PICK_BACKWARD, grad, rows, target, ignore, out=rows.new_empty(rows.shape))
    classes = min(1, self.dim() - 1)
    return grad.reshape(self.movedim(classes, -1).shape).movedim(-1, classes)


@_defines("_log_softmax_backward_data")
def _log_softmax_backward(out: Tensor, grad_output: Tensor, output: Tensor, dim: int, **_: Any) -> Any:
    """Straight after a likelihood loss it is softmax minus one-hot: no dense one-hot, and no sum over classes."""
    tracer = trace.current()
    picked = tracer.value(grad_output).made_by(ops.PICK_BACKWARD)
    if picked is None or dim % 2 != 1 or picked.args[1] is not tracer.value(output):
        return NotImplemented
    grad, log_probs, target, ignore = picked.args
    return tracer.apply(ops.LOGIT_GRADIENT, log_probs, grad, target, ignore, out=torch.empty_like(output))


@_defines("convolution_backward")
def _convolution_backward(out: Any, output_mask: list[bool], **named: Any) -> Any:
    """The input's gradient apart from the weights', which a schedule may put off."""
    if not output_mask[0] or not any(output_mask[1:]):
        return NotImplemented
    masks = [True, False, False], [False, *output_mask[1:]]
    first, second = (aten.convolution_backward(*named.values(), mask) for mask in masks)
    return first[0], *second[1:]


def _channels(x: Tensor) -> tuple[Tensor, list[int], Callable[[Tensor], Tensor]]:
    dims, wide = [0, *range(2, x.dim())], x.to(torch.promote_types(x.dtype, torch.float32))
    return wide, dims, lambda stat: stat.reshape(-1, *[1] * (x.dim() - 2))


@_defines("native_batch_norm _native_batch_norm_legit cudnn_batch_norm")
def _batch_norm(out: Any, input: Tensor, weight: Any, bias: Any, training: bool, **named: Any) -> Any:
    """In plain sums its statistics are global on any layout, and its hidden writes to the buffers are seen."""
    x, dims, spread = _channels(input)
    mean, variance = running = named.get("running_mean"), named.get("running_var")
    momentum, eps = (
        _either(named, "momentum", "exponential_average_factor"),
        _either(named, "eps", "epsilon"),
    )
    if training:
        mean, count = x.mean(dims), math.prod(x.shape[dim] for dim in dims)
        variance = (x - spread(mean)).square().mean(dims)
        for buffer, found in zip(running, (mean, variance * (count / max(count - 1, 1)))):
            if buffer is not None:
                buffer.copy_((1 - momentum) * buffer + momentum * found)
    assert mean is not None and variance is not None
    inverse = torch.rsqrt(variance + eps)
    y = (x - spread(mean)) * spread(inverse if weight is None else inverse * weight)
    return y if bias is None else y + spread(bias), *((mean, inverse) if training else (None, None)), None


@_defines("native_batch_norm_backward cudnn_batch_norm_backward")
def _batch_norm_backward(out: Any, input: Tensor, weight: Any, train: bool = True, **named: Any) -> Any:
    x, dims, spread = _channels(input)
    grad = _either(named, "grad_out", "grad_output").to(x.dtype)
    mean, inverse = named["save_mean"], _either(named, "save_invstd", "save_var")
    if not train:
        mean, inverse = named["running_mean"], torch.rsqrt(named["running_var"] + named["eps"])
    normal = (x - spread(mean)) * spread(inverse)
    grad_weight, grad_bias = (grad * normal).sum(dims), grad.sum(dims)
    if train:
        count = math.prod(x.shape[dim] for dim in dims)
        grad = grad - spread(grad_bias / count) - normal * spread(grad_weight / count)
    return grad * spread(inverse if weight is None else inverse * weight), grad_weight, grad_bias
