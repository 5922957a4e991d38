"""Layers as pure functions. `init_x` builds a dict of tensors, and `x(params, ...)` uses it.

Weights have torch's shapes, so a linear's is `[outputs, inputs]`. Initialisers draw from torch's default generator,
which `step.init` keys by its seed.
"""

from colofunc.nn import patterns
from colofunc.nn.experts import init_moe, moe
from colofunc.nn.initializers import normal, truncated_normal
from colofunc.nn.layers import init_linear, init_mlp, init_norm, layer_norm, linear, mlp, rms_norm
from colofunc.nn.self_attention import attention, init_attention, rope
from colofunc.nn.sparse import sparse_attention

__all__ = [
    "attention",
    "init_attention",
    "init_linear",
    "init_mlp",
    "init_moe",
    "init_norm",
    "layer_norm",
    "linear",
    "mlp",
    "moe",
    "normal",
    "patterns",
    "rms_norm",
    "rope",
    "sparse_attention",
    "truncated_normal",
]
