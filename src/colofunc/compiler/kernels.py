"""The callable for each op, and its form that writes over its first argument."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from colofunc.core import compat
from colofunc.graph import ops
from colofunc.graph.ir import Op, Primitive, name_of

Kernel = Callable[..., Any]
aten = torch.ops.aten


def _log_softmax_in_place(x: torch.Tensor, *args: Any) -> torch.Tensor:
    """torch's kernel writes its result as if `out` were contiguous, whatever its strides are."""
    return aten._log_softmax.out(x, *args, out=x) if x.is_contiguous() else aten._log_softmax.default(x, *args)


# torch's own bindings parse arguments several times faster than the generic ones.
_BOUND: dict[Op, tuple[Kernel, Kernel | None]] = {
    aten.mm.default: (torch.mm, None),
    aten.bmm.default: (torch.bmm, None),
    aten.add.Tensor: (torch.add, torch.Tensor.add_),
    aten.sub.Tensor: (torch.sub, torch.Tensor.sub_),
    aten.mul.Tensor: (torch.mul, torch.Tensor.mul_),
    aten.native_layer_norm.default: (torch.native_layer_norm, None),
    aten._log_softmax.default: (aten._log_softmax.default, _log_softmax_in_place),
    ops.WRITE_SLICE: (ops.WRITE_SLICE.kernel, ops.write_slice),
    ops.ADD_AT: (ops.ADD_AT.kernel, ops.add_at),
    ops.LOGIT_GRADIENT: (ops.LOGIT_GRADIENT.kernel, ops.overwrite_with_logit_gradient),
}
_SCATTERS = ("index_put", "index_copy", "scatter", "scatter_add", "masked_fill")


def _product_through_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The rounding of a float16 matmul. Most CPUs have no kernel for one, and torch's loop is 20 times slower."""
    return (left.float() @ right.float()).half()


@functools.cache
def kernels_of(op: Op, cpu_half: bool = False) -> tuple[Kernel, Kernel | None]:
    if cpu_half and op in (aten.mm.default, aten.bmm.default):
        return _product_through_float32, None
    if op in _BOUND:
        return _BOUND[op]
    if isinstance(op, Primitive):
        return op.kernel, op.in_place
    return compat.direct(op), _in_place(op) if torch.Tag.pointwise in op.tags or name_of(op) in _SCATTERS else None


def _in_place(op: compat.OpOverload) -> Kernel | None:
    def signature(op: compat.OpOverload) -> list[tuple[str, str]]:
        return [(item.name, str(item.type)) for item in compat.schema(op).arguments if not item.is_out]

    if op.namespace != "aten" or op is aten.clone.default:
        return None
    twin = getattr(getattr(aten, name_of(op) + "_", None), compat.schema(op).overload_name or "default", None)
    if twin is not None and signature(twin) == signature(op):
        return compat.direct(twin)
    out = getattr(op.overloadpacket, "grad_input", None)
    if out is not None and signature(out) == signature(op):
        return lambda x, *args, **kwargs: out(x, *args, **kwargs, grad_input=x)
    return None
