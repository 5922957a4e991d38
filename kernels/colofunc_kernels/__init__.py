"""Fused Triton kernels with autograd, each with a plain torch form. This package imports nothing from colofunc."""

from colofunc_kernels import patterns
from colofunc_kernels.activations import bias_gelu, swiglu
from colofunc_kernels.choice import FallbackWarning, available, is_enabled, set_enabled
from colofunc_kernels.dropout import bias_dropout_add
from colofunc_kernels.experts import combine, dispatch
from colofunc_kernels.flash import attention
from colofunc_kernels.linear_loss import linear_cross_entropy
from colofunc_kernels.losses import cross_entropy
from colofunc_kernels.norms import layer_norm, rms_norm
from colofunc_kernels.optimizers import adamw_step, lamb_step, overflowed
from colofunc_kernels.quantize import pack_bits, quantize_fp8, unpack_bits
from colofunc_kernels.rotary import rope
from colofunc_kernels.softmax import masked_softmax
from colofunc_kernels.sparse import sparse_attention

__all__ = [
    "FallbackWarning",
    "adamw_step",
    "attention",
    "available",
    "bias_dropout_add",
    "bias_gelu",
    "combine",
    "cross_entropy",
    "dispatch",
    "is_enabled",
    "lamb_step",
    "layer_norm",
    "linear_cross_entropy",
    "masked_softmax",
    "overflowed",
    "pack_bits",
    "patterns",
    "quantize_fp8",
    "rms_norm",
    "rope",
    "set_enabled",
    "sparse_attention",
    "swiglu",
    "unpack_bits",
]
