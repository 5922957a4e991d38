"""Calls at real sizes, whose launches `test_compile.py` compiles. It reads `CASES` from every `cases_*.py` here.

A case takes `make(*shape, dtype=torch.bfloat16)`, which gives a meta tensor, and calls kernels on such tensors.
These take the largest tile of each kernel, and rows that are wider still.
"""

import torch
from colofunc_kernels import activations, dropout, experts, losses, norms, optimizers, quantize, rotary, softmax

TOKENS = 16384
F32, F16, I64 = torch.float32, torch.float16, torch.int64


def rms_norm(make):
    x, weight = make(TOKENS, 8192), make(8192)
    _, rstd, _ = norms.rms_norm_forward(x, weight, 1e-5, x)
    norms.rms_norm_backward(x, x, weight, rstd, x)


def wide_layer_norm(make):
    x, weight = make(TOKENS, 12288, dtype=F16), make(12288, dtype=F32)
    _, mean, rstd, _ = norms.layer_norm_forward(x, weight, weight, 1e-5)
    norms.layer_norm_backward(x, x, weight, mean, rstd)


def gelu_and_swiglu(make):
    x, bias = make(TOKENS, 14336), make(14336)
    activations.bias_gelu_forward(x, bias)
    activations.bias_gelu_backward(x, x, bias, "tanh")
    activations.swiglu_backward(activations.swiglu_forward(x, x), x, x)


def bias_dropout_add(make):
    x, key = make(TOKENS, 4096), make(dtype=I64)
    dropout.bias_dropout_add_forward(x, make(4096), x, 0.9, key, 1, (2 * TOKENS, 4096), (make(TOKENS, dtype=I64), None))
    dropout.bias_dropout_add_backward(x, 0.9, key, 1)
    dropout.dropout_mask(0.9, key, 1, x.shape)


def rope(make):
    x, table = make(4, 4096, 32, 128).transpose(1, 2), make(4096, 64, dtype=F32)
    rotary.rope_backward(rotary.rope_forward(x, table, table), table, table)


def masked_softmax(make):
    x = make(2, 8, 2048, 2048)
    softmax.masked_softmax_forward(x, make(2, 1, 1, 2048, dtype=torch.bool), 0.1, True)
    x = make(2, 8, 128, 16384, dtype=F16)
    softmax.masked_softmax_backward(softmax.masked_softmax_forward(x, make(128, 16384, dtype=F16)), x)


def cross_entropy(make):
    logits, targets = make(TOKENS, 128256), make(TOKENS, dtype=I64)
    lse, _ = losses.cross_entropy_forward(logits, targets)
    losses.cross_entropy_backward(lse, logits, targets, lse)


def adamw_and_lamb(make):
    params, grads = [make(128256, 8192, dtype=F32), make(8192, dtype=F32)], [make(128256, 8192), make(8192)]
    optimizers.adamw_step(params, grads, params, params, 1, 1e-3, loss_scale=1024.0)
    optimizers.lamb_step(params, grads, params, params, 1, 1e-3)
    optimizers.adamw_step(*[[make(50257, dtype=F16)]] * 4, 1, 1e-3)


def fp8_and_bits(make):
    quantize.quantize_fp8(make(TOKENS, 4096), 1)
    quantize.quantize_fp8(make(4096, 14336), 0, dtype=torch.float8_e5m2)
    quantize.unpack_bits(quantize.pack_bits(make(2**32, dtype=torch.bool)), 2**32)


def dispatch_and_combine(make):
    x, outputs, slots = make(4, 4096, 4096), make(4, 10240, 4096), make(4, 4096, 2, dtype=I64)
    experts.dispatch_forward(x, make(4, 10240, dtype=I64))
    experts.combine_backward(
        experts.combine_forward(outputs, slots, make(4, 4096, 2)), outputs, slots, make(4, 4096, 2)
    )


CASES = [
    rms_norm,
    wide_layer_norm,
    gelu_and_swiglu,
    bias_dropout_add,
    rope,
    masked_softmax,
    cross_entropy,
    adamw_and_lamb,
    fp8_and_bits,
    dispatch_and_combine,
]
