"""Matmuls, factorizations and convolutions."""

import functools
from typing import Any

import torch

from colofunc.core import compat
from colofunc.graph import ops, routed, trace
from colofunc.graph.decompose.registry import defines

Tensor = torch.Tensor
aten = torch.ops.aten


defines("mv")(lambda out, self, vec: (self @ vec[:, None])[:, 0])
defines("addmv")(lambda out, self, mat, vec, **scales: torch.addmm(self[..., None], mat, vec[:, None], **scales)[:, 0])
defines("dot")(lambda out, self, tensor: (self * tensor).sum())
defines("bmm")(routed.product)


@defines("mm")
def _product(out: Tensor, self: Tensor, mat2: Tensor, **options: Any) -> Any:
    """Under mixed precision, an `autograd.Function`'s own backward meets a narrow gradient and a wide saved tensor."""
    if self.dtype == mat2.dtype or trace.current().role != "backward" or options:
        return NotImplemented
    narrow = min(self.dtype, mat2.dtype, key=lambda dtype: dtype.itemsize)
    return self.to(narrow) @ mat2.to(narrow)


@defines("addmm baddbmm")
def _add_product(out: Tensor, self: Tensor, beta: float, alpha: float, **factors: Tensor) -> Tensor:
    """A split contraction must be summed before the bias is added. The compiler joins the two again where it can."""
    product = torch.matmul(*factors.values())
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, self, alpha=beta)


def _factorize(op: compat.OpOverload, out: Any, A: Tensor, B: Tensor | None = None, **options: Any) -> Any:
    others, results = () if B is None else (B,), tuple(map(torch.empty_like, out))
    return trace.current().apply(ops.FACTORIZE, A, op, A.is_contiguous(), *others, out=results, **options)


for _name in ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex"):
    defines(_name)(functools.partial(_factorize, getattr(aten, _name).default))


@defines("convolution_backward")
def _convolution_backward(out: Any, output_mask: list[bool], **named: Any) -> Any:
    """The input's gradient apart from the weights', which a schedule may put off."""
    if not output_mask[0] or not any(output_mask[1:]):
        return NotImplemented
    masks = [True, False, False], [False, *output_mask[1:]]
    first, second = (aten.convolution_backward(*named.values(), mask) for mask in masks)
    return first[0], *second[1:]
