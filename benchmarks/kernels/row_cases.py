"""The kernels that work a row or an element at a time, at the sizes of an 8B model's step."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import colofunc_kernels as ck
import torch
import torch.nn.functional as F
from colofunc_kernels.dropout import dropout_mask
from torch import Tensor

from benchmarks.kernels.case import Bench, Case, Json
from colofunc.core import compat


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE as Hugging Face writes it, with angles at the full width."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _dropout_on_torch(x: Tensor, bias: Tensor, residual: Tensor, key: Tensor) -> Tensor:
    with ck.set_enabled(False):
        return ck.bias_dropout_add(x, bias, residual, 0.1, key=key)


def layers(bench: Bench) -> Iterator[Case]:
    rows, width, normal = bench.size(16384, 4), bench.size(4096, 24), bench.normal
    yield Case(
        "rms_norm",
        lambda: [normal(rows, width), normal(width)],
        lambda x, w: ck.rms_norm(x, w, 1e-6),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        trained=2,
        liger=lambda liger, x, w: liger.liger_rms_norm(x, w, 1e-6),
    )
    yield Case(
        "rms_norm with a residual",
        lambda: [normal(rows, width), normal(rows, width), normal(width)],
        lambda x, residual, w: ck.rms_norm(x, w, 1e-6, residual=residual),
        lambda x, residual, w: (F.rms_norm(total := x + residual, w.shape, w, 1e-6), total),
        trained=3,
        liger=lambda liger, x, residual, w: liger.liger_fused_add_rms_norm(x, residual, w, 1e-6),
    )
    yield Case(
        "layer_norm",
        lambda: [normal(rows, width), normal(width), normal(width)],
        lambda x, w, b: ck.layer_norm(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-5),
        trained=3,
        liger=lambda liger, x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
    )
    yield Case(
        "bias_gelu", lambda: [normal(rows, 2 * width), normal(2 * width)], ck.bias_gelu, lambda x, b: F.gelu(x + b), 2
    )
    yield Case(
        "swiglu",
        lambda: [normal(rows // 2, 7 * width // 2), normal(rows // 2, 7 * width // 2)],
        ck.swiglu,
        lambda gate, up: F.silu(gate) * up,
        trained=2,
        liger=lambda liger, gate, up: liger.liger_swiglu(gate, up),
    )
    yield Case(
        "bias_dropout_add",
        lambda: [normal(rows, width), normal(width), normal(rows, width), torch.tensor(7, device=bench.device)],
        lambda x, bias, residual, key: ck.bias_dropout_add(x, bias, residual, 0.1, key=key),
        lambda x, bias, residual, key: F.dropout(x + bias, 0.1) + residual,
        trained=3,
        reference=_dropout_on_torch,
    )
    yield Case(
        "dropout's mask",
        lambda: [torch.tensor(7, device=bench.device)],
        lambda key: dropout_mask(0.9, key, 0, (rows, width)),
        lambda key: torch.empty(rows, width, dtype=torch.bool, device=key.device).bernoulli_(0.9),
        reference=lambda key: dropout_mask.torch(0.9, key, 0, (rows, width)),
    )

    length, heads, dim = bench.size(4096, 4), bench.size(32, 4), bench.size(128, 8)

    def rope_inputs() -> list[Tensor]:
        angles = normal(1, length, dim // 2).repeat(1, 1, 2)
        q, k = (normal(rows // length, length, count, dim).transpose(1, 2) for count in (heads, heads // 4))
        return [q, k, angles.cos(), angles.sin()]

    yield Case(
        "rope",
        rope_inputs,
        lambda q, k, cos, sin: (ck.rope(q, cos, sin), ck.rope(k, cos, sin)),
        lambda q, k, cos, sin: (turned(q, cos, sin), turned(k, cos, sin)),
        trained=2,
        liger=lambda liger, *args: liger.liger_rope(*args),
    )
    side = bench.size(2048, 5)
    yield Case(
        "masked_softmax",
        lambda: [
            normal(2, heads, side, side),
            torch.arange(side, device=bench.device) % 8 != 1,
        ],
        lambda x, mask: ck.masked_softmax(x, mask, scale=0.5),
        lambda x, mask: (x * 0.5).masked_fill(~mask, -math.inf).softmax(-1),
        trained=1,
    )


def losses(bench: Bench) -> Iterator[Case]:
    rows, width, classes = bench.size(8192, 4), bench.size(4096, 8), bench.size(50257, 37)

    def targets() -> Tensor:
        found = torch.randint(classes, (rows,), device=bench.device)
        found[::64] = -100
        return found

    # No means, since the gradients of one over this many rows would vanish in float16.
    yield Case(
        "cross_entropy",
        lambda: [bench.normal(rows, classes), targets()],
        lambda logits, targets: ck.cross_entropy(logits, targets, reduction="none"),
        lambda logits, targets: F.cross_entropy(logits.float(), targets, reduction="none"),
        trained=1,
        liger=lambda liger, logits, targets: liger.liger_cross_entropy(logits, targets, reduction="none"),
    )
    yield Case(
        "linear_cross_entropy",
        lambda: [bench.normal(rows, width), bench.normal(classes, width) * width**-0.5, targets()],
        lambda x, w, targets: ck.linear_cross_entropy(x, w, targets, reduction="sum"),
        lambda x, w, targets: F.cross_entropy(F.linear(x, w).float(), targets, reduction="sum"),
        trained=2,
        liger=lambda liger, *args: liger.liger_fused_linear_cross_entropy(*args, reduction="sum"),
        flops=(2 * rows * width * classes, 4 * rows * width * classes),
    )


_RATE, _B1, _B2, _EPS, _DECAY = 0.1, 0.9, 0.999, 1e-3, 0.01


def _plain_step(params: Any, grads: Any, mus: Any, nus: Any, step: Tensor, trusted: bool = False) -> None:
    for param, grad, mu, nu in zip(params, grads, mus, nus):
        mu.lerp_(grad, 1 - _B1), nu.lerp_(grad * grad, 1 - _B2)
        direction = mu / (1 - _B1**step) / ((nu / (1 - _B2**step)).sqrt() + _EPS) + _DECAY * param
        param.sub_(direction * (_RATE * param.norm() / direction.norm()) if trusted else direction * _RATE)


def _fused_step(params: Any, grads: Any, mus: Any, nus: Any, step: Tensor) -> None:
    options = {"lr": _RATE, "beta1": _B1, "beta2": _B2, "weight_decay": _DECAY, "eps": _EPS}
    compat.fused_adamw(params, grads, mus, nus, [], [step] * len(params), amsgrad=False, maximize=False, **options)


def optimizers(bench: Bench) -> Iterator[Case]:
    width = bench.size(2048, 5)
    shapes = [(width, width), (width,), (4 * width, width), (4 * width,)] * bench.size(8, 1)
    size, options = 4 * sum(map(math.prod, shapes)), dict[str, Any](b1=_B1, b2=_B2, eps=_EPS, weight_decay=_DECAY)

    def leaves() -> list[Tensor]:
        return [bench.normal(*shape, dtype=torch.float32) for shape in shapes]

    def state() -> list[Any]:
        return [leaves(), leaves(), leaves(), [x.abs() + 0.1 for x in leaves()], torch.tensor(9.0, device=bench.device)]

    shared: Json = {"traffic": 7 * size, "compared": lambda _, args: args, "tolerance": 1e-4}
    ours = functools.partial(ck.adamw_step, learning_rate=_RATE, **options)
    yield Case("adamw", state, ours, _plain_step, peers={"fused": _fused_step}, vendor="fused", **shared)
    yield Case(
        "lamb",
        state,
        functools.partial(ck.lamb_step, learning_rate=_RATE, **options),
        functools.partial(_plain_step, trusted=True),
        **shared,
    )
    yield Case(
        "the overflow check",
        lambda: [[*leaves(), torch.full((1,), math.inf, device=bench.device)]],
        ck.overflowed,
        lambda grads: ~torch.stack([x.isfinite().all() for x in grads]).all(),
    )


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    factors = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / factors).to(torch.float8_e4m3fn), factors


def _places(x: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=x.device)


def movers(bench: Bench) -> Iterator[Case]:
    rows, width, normal = bench.size(16384, 4), bench.size(4096, 24), bench.normal
    yield Case(
        "quantize_fp8",
        lambda: [normal(rows, width)],
        ck.quantize_fp8,
        _to_fp8,
        compared=lambda results, _: results[0].float() * results[1],
        tolerance=0.08,  # a tie may round to the next code, which is up to 32 away in 448
    )
    yield Case(
        "pack_bits",
        lambda: [normal(rows * width) > 0],
        ck.pack_bits,
        lambda x: (x.view(-1, 8).to(torch.uint8) << _places(x)).sum(1, dtype=torch.uint8),
    )
    yield Case(
        "unpack_bits",
        lambda: [torch.randint(256, (rows * width // 8,), dtype=torch.uint8, device=bench.device)],
        lambda x: ck.unpack_bits(x, rows * width),
        lambda x: (x[:, None] >> _places(x) & 1).bool().flatten(),
    )

    def slots() -> Tensor:
        """Two for each token."""
        return torch.randperm(2 * rows, device=bench.device)

    yield Case("expert dispatch", lambda: [normal(rows, width), slots() // 2], ck.dispatch, lambda x, at: x[at], 1)
    yield Case(
        "expert combine",
        lambda: [normal(2 * rows, width), normal(rows, 2), slots().view(rows, 2)],
        lambda outputs, weights, at: ck.combine(outputs, at, weights),
        lambda outputs, weights, at: (outputs[at] * weights[..., None]).sum(1),
        trained=2,
    )
