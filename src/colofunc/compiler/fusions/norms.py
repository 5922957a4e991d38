"""Layer and RMS norms, with the residual sum before them and the sum of gradients after."""

from typing import Any

import torch
from colofunc_kernels import norms

from colofunc.compiler.fusions.fusion import fuses
from colofunc.compiler.fusions.patterns import ANY, Output, Var, op
from colofunc.compiler.fusions.terms import column_sums, number, on_last, optional, statistic, tensor, vector

Tensor = torch.Tensor

_x, _grad, _other, _weight, _eps = tensor("x"), tensor("grad"), tensor("other"), vector("weight"), number("eps")
_rstd, _features = statistic("rstd"), (ANY,)
_sum = _x + _other
_total = _sum | _x
_layer = op("native_layer_norm", _total, _features, optional(_weight), optional(vector("bias")), _eps)


@fuses("layer_norm", *(Output(_layer, index) for index in range(3)), _sum, like=("x", "other"))
def layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, other: Any) -> Any:
    return norms.layer_norm_forward(x, weight, bias, eps, other)


_layer_back = op(
    "native_layer_norm_backward", _grad, _x, _features, statistic("mean"), _rstd, optional(_weight), ANY, ANY
)
_dx, _dweight, _dbias = (Output(_layer_back, index) for index in range(3))


@fuses("layer_norm", (_dx + _other) | _dx, _dweight, _dbias, like=("x",))
def layer_norm_backward(
    grad: Tensor, x: Tensor, weight: Any, mean: Tensor, rstd: Tensor, other: Any, wanted: Any
) -> Any:
    return norms.layer_norm_backward(grad, x, weight, mean, rstd, other, affine=any(wanted[1:]))


# `F.rms_norm` is one op on a GPU. On a CPU it is these, which Llama also writes by hand.
_fused = op("_fused_rms_norm", _total, _features, optional(_weight), _eps)
_factor = op("rsqrt", op("mean", _total**2, ANY, True, when=on_last) + _eps)
_normal = _total * _factor


@fuses("rms_norm", Output(_fused, 0), Output(_fused, 1), _sum, like=("x", "other"))
@fuses("rms_norm", (_normal * _weight) | _normal, _factor, _sum, like=("x", "other"))
def rms_norm(x: Tensor, weight: Any, eps: float, other: Any) -> Any:
    return norms.rms_norm_forward(x, weight, eps, other)


_fused_back = op("_fused_rms_norm_backward", _grad, _x, _features, _rstd, optional(_weight), ANY)
_whole = Output(_fused_back, 0)
_scaled, _width = (_grad * _weight) | _grad, Var("width", lambda width, result: width == result.shape[-1])
_along = op("sum", _scaled * _x, ANY, True, when=on_last)
_direct, _through = _scaled * _rstd, op("expand", _along * -0.5 * _rstd**3) / _width * (_x**1 * 2)
_terms = _direct + _through


@fuses("rms_norm", (_whole + _other) | _whole, Output(_fused_back, 1), like=("x",))
@fuses(
    "rms_norm",
    (_other + _direct + _through) | (_terms + _other) | _terms,
    column_sums(_grad * (_x * _rstd)),
    like=("x",),
)
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Any, rstd: Tensor, other: Any, wanted: Any) -> Any:
    return norms.rms_norm_backward(grad, x, weight, rstd, other, affine=wanted[1])
