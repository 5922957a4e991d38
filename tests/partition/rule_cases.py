"""Small calls that between them reach every partitioning rule. A tuple is the shape of a random fp64 input."""

import math

import torch
import torch.nn.functional as F

from colofunc import nn
from colofunc.graph import adamw, ops, scaled, trace
from colofunc.inference import attention as paged
from colofunc.optim import finite, orthogonal

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def ints(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=_generator)


def positive(*shape):
    return torch.rand(shape, generator=_generator, dtype=torch.float64) + 0.5


def tensors(inputs):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(x, generator=generator, dtype=torch.float64) if isinstance(x, tuple) else x for x in inputs]


def written(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def square_sum(x):
    if tracer := trace.active():
        return tracer.apply(ops.SQUARE_SUM, x, out=x.new_empty(()))
    return x.detach().square().sum()


def dense(x):
    if tracer := trace.active():
        return tracer.apply(ops.DENSE, x, out=torch.empty_like(x))
    return x.detach()


def paged_attention(*floats):
    """Two lanes, with a chunk of two tokens in one, and a token and padding in the other."""
    cache, q, k, v, cos, sin = (x.detach() for x in floats)
    slots, *where = map(torch.tensor, ([[3, 0], [1, -1]], [[[1, 0]], [[0, 0]]], [[0, 2], [0, 1]], [[3], [2]]))
    if trace.active():
        cache, pages = cache.clone(), (slots, *where, cos, sin)
        return paged.attend(cache, pages, *(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2), cache
    cache = paged.WRITE.kernel(cache, k, v, slots, cos, sin)
    return paged.ATTEND.kernel(q, cache, *where, cos, sin), cache


def adamw_update(*leaf):
    settings, leaf = (0.1, 0.9, 0.99, 1e-8, 0.1, ()), [x.detach() for x in leaf]
    if tracer := trace.active():
        return tracer.apply(adamw.ADAMW, *leaf, *settings, out=tuple(map(torch.empty_like, leaf[:3])))
    return adamw.adamw(*leaf, *settings)


def scaled_product(*operands):
    """Of small integers, whose sums bfloat16 holds exactly in any order."""
    operands = [x.detach().round().clamp(-2, 2).float() for x in operands]
    if tracer := trace.active():
        return tracer.apply(scaled.SCALED_MM, *operands, out=torch.empty(4, 4, dtype=torch.bfloat16)).double()
    return scaled.emulated(*operands).double()


def batch_norm(x, weight, bias, training):
    mean, variance = torch.full_like(bias, 0.1), torch.full_like(bias, 2)
    return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance


M, T, ROW = (4, 4), (4, 2, 4), (4,)
MASK = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4, [False, True, False, False]])
TARGETS = torch.tensor([3, -100, 0, 3])
QKV = [(2, 4, 3, 2)] * 3

CASES = {
    # Each element alone.
    "arithmetic": (lambda x, y: (x + y, x - y, x * y, x / y, -x, 1 - x), M, M),
    "broadcast": (lambda x, y, z: torch.where(x > 0, x * y, z), T, (2, 1), ROW),
    "scaled sum": (lambda x, y: (x.detach() * 2 - y.detach().clone()) / 3, ROW, ROW),
    "cast": (lambda x: (x.long(), x.detach().bool(), x.to(torch.complex128)), ROW),
    "masked_fill": (lambda x, mask: x.masked_fill(mask, 2), M, MASK[0]),
    "integers": (lambda a, b: (a // b, a & b, a | b, a ^ b, a << b, a >> b), ints(99, 4), ints(4, 4, low=1)),
    "activations": (
        lambda x: [
            activation(x * 3)
            for activation in (
                *(F.hardswish, F.hardsigmoid, F.hardtanh, F.elu, F.leaky_relu, F.softplus, F.mish, F.hardshrink),
                *(F.softshrink, F.gelu, F.silu, F.relu, F.logsigmoid),
            )
        ],
        ROW,
    ),
    "prelu": (F.prelu, T, (2,)),
    "complex": (lambda x, y: torch.complex(x, y).conj() * torch.polar(x.abs(), y), M, ROW),
    "rotary": (lambda x: torch.view_as_real(torch.view_as_complex(x) * 1j), (4, 4, 2)),
    "imaginary part": (lambda x: (x * 1j).conj().imag * 2, ROW),
    "bits": (lambda x: x.view(torch.int32), ints(99, 4, 2)),
    "dense": (dense, M),
    "full": (lambda x: x + torch.full_like(x, 2), M),
    "scaled_mm": (scaled_product, M, M, (4, 1), (1, 4)),
    "adamw": (adamw_update, M, M, M, positive(4, 4), torch.tensor(3)),
    "orthogonalize": (lambda x: orthogonal.orthogonalize(x.detach(), (3.0, -4.0, 2.0), 2, 1e-7), M),
    "paged": (paged_attention, (2,) * 6, (2, 2, 4, 2), *[(2,) * 4] * 2, *[(2, 2, 1)] * 2),
    "taint": (lambda x: (finite.all_finite(x.detach()), finite.all_finite(x.detach().log())), M),
    # Moving elements.
    "flatten": (lambda x: (x.flatten(), x.flatten(1), x.view(2, 16), x.view(2, 2, 2, 2, 2)), T),
    "odd reshape": (lambda x: (x.reshape(4, 3), x.reshape(2, 6), x.flatten()), (3, 4)),
    "permute": (lambda x: x.permute(2, 0, 1).flatten(1), T),
    "expand": (lambda x: x.expand(2, 4, 3, 4), (4, 1, 4)),
    "slice": (lambda x: (x[1:3], x[:, ::2], x[:, 2:], x[-1], x[:, :0]), M),
    "chunk": (lambda x: math.prod(x.chunk(2, 1)), (2, 8)),
    "write slice": (lambda x, y: written(x, (slice(None), slice(2, 4)), y), M, (4, 2)),
    "cat": (lambda x, y: (torch.cat([x, y, x[:0]]), torch.stack([x, x], 1)), M, (2, 4)),
    "pad": (lambda x: (F.pad(x, (1, 2), value=3), F.pad(x, (0, 0, -1, 1))), M),
    "flip and roll": (lambda x: (x.flip(0), x.roll(1, 1), x.roll(3)), M),
    "triangles": (lambda x: (x.tril(), x.triu(1)), (2, 4, 3)),
    "repeat": (lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0)), M),
    "diagonal": (lambda x: (x.diagonal(1, 0, 2), torch.diag_embed(x)), T),
    "search": (
        lambda x, edges: (torch.bucketize(x, edges[0]), torch.searchsorted(edges, x)),
        *(M, positive(4, 3).cumsum(1) - 2),
    ),
    "unfold": (lambda x: x.unfold(1, 2, 1), M),
    # Reductions.
    "sum": (lambda x: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True)), T),
    "count": (lambda mask: (mask.sum(), mask.any(1), mask.all(0), mask.amax(1), mask.sum(0, dtype=torch.bool)), MASK),
    "extremes": (lambda x: (x.amax(0), x.amin(1), x.max(), x.min()), M),
    "extremes with indices": (lambda x: (x.max(1), x.min(0, keepdim=True), x.argmax(), x.argmin(1)), M),
    "ties": (lambda x: (x.argmax(1), x.min(0)), ints(2, 4, 4)),
    "moments": (lambda x: (x.mean(), x.mean(1), x.var(0), x.std(1), torch.var_mean(x, 1, correction=0)), M),
    "in a given dtype": (
        lambda x, counts: (x.float().norm(dim=1, dtype=torch.float64), counts.mean(1, dtype=torch.float64)),
        *(M, 10**9 + torch.arange(16).view(4, 4)),
    ),
    "complex reductions": (lambda *parts: ((z := torch.complex(*parts)).var(1), z.logsumexp(0).exp().imag), M, M),
    "norms": (lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf, -math.inf)], M),
    "square sum": (square_sum, M),
    "logsumexp": (lambda x: (x * 300).logsumexp(1), M),
    "order statistics": (lambda x: (x.median(1), x.median(), x.kthvalue(2, 0), x.sort(1), x.topk(2, 0)), M),
    "products": (lambda x: (x.prod(1), x.cumprod(1)), positive(4, 4)),
    "scans": (lambda x: (x.cumsum(0), x.cummax(1), x.cummin(1), x.logcumsumexp(1)), M),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(0)), M),
    "masked softmax": (lambda x, mask: aten._safe_softmax(x.masked_fill(~mask, -math.inf), 1), M, MASK),
    "mode": (lambda x: x.mode(1)[0], ints(2, 4, 3)),
    "fourier": (lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x), dim=1)), T),
    "glu": (F.glu, M),
    # Lookups.
    "embedding": (lambda table, ids: F.embedding(ids, table, padding_idx=1), M, ints(4, 4, 2)),
    "index_select": (lambda x, ids: (x.index_select(1, ids), x[-ids]), M, ints(4, 4)),
    "index_add": (lambda x, ids, y: x.index_add(1, ids, y, alpha=2), M, ints(4, 3), (4, 3)),
    "gather": (lambda x, ids: (x.gather(1, ids), x.gather(0, ids)), M, ints(4, 4, 3)),
    "scatter": (lambda x, ids, y: (x.scatter(1, ids, y), x.scatter(1, ids, 2.0)), M, ints(4, 4, 1), (4, 1)),
    "scatter_add": (
        lambda x, ids, y: (x.scatter_add(1, ids, y), torch.zeros_like(x).scatter_add(0, ids, y)),
        *(M, ints(4, 4, 4), M),
    ),
    "scatter_reduce": (lambda x, ids, y: x.scatter_reduce(1, ids, y, "amax"), M, ints(4, 4, 3), (4, 3)),
    "two indices": (lambda x, i, j: (x[i, :, j], x[:, i % 2, j]), T, ints(4, 4, 1), ints(4, 3)),
    "one of each row": (lambda x, ids: x[torch.arange(4), ids], (4, 3, 2), ints(3, 4)),
    "index_put": (lambda x, ids, y: written(x, (torch.arange(4), ids), y), (4, 3, 2), ints(3, 4), (4, 2)),
    "index_put of rows": (lambda x, y: written(x, torch.tensor([2, 0]), y), M, (2, 4)),
    "unsafe index": (lambda x, ids: aten._unsafe_index(x, [None, ids % 2, ids]), T, ints(4, 3)),
    "unsafe index_put": (lambda x, y: aten._unsafe_index_put(x, [torch.tensor([2, 0])], y), M, (2, 4)),
    "masked write": (lambda x, mask: written(x, mask, 2), M, MASK),
    "index_copy": (
        lambda x, ids, y: (x.index_copy(0, ids, y), x.index_fill(1, ids, 2)),
        *(M, torch.tensor([3, 1]), (2, 4)),
    ),
    "one_hot": (lambda ids: F.one_hot(ids, 4), ints(4, 4)),
    "routed": (lambda x, stack, ids: torch.bmm(x[:, None], stack[ids]), M, (2, 4, 2), ints(2, 4)),
    "routed, transposed": (lambda x, stack, ids: torch.bmm(stack[ids], x[..., None]), M, (3, 2, 4), ints(2, 4)),
    # Losses.
    "cross_entropy": (F.cross_entropy, M, TARGETS),
    "nll_loss": (lambda x, target: F.nll_loss(x, target, reduction="none"), M, TARGETS),
    "cross_entropy of images": (F.cross_entropy, (2, 4, 2, 2), ints(4, 2, 2, 2)),
    "soft targets": (lambda x, y: F.cross_entropy(x, y.softmax(1)), M, M),
    "regression": (
        lambda x, y: [loss(x, y) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)],
        *(ROW, ROW),
    ),
    "binary": (
        lambda x, y: (F.binary_cross_entropy_with_logits(x, y / 2), F.binary_cross_entropy(x.sigmoid(), y / 2)),
        *(ROW, positive(4)),
    ),
    # Layers.
    "linear": (F.linear, M, (3, 4), (3,)),
    "bmm": (torch.baddbmm, (2,), T, (4, 4, 2)),
    "vectors": (lambda x, y: (x @ y, y @ y, torch.addmv(y, x, y, beta=2), torch.dist(x, y)), M, ROW),
    "determinants": (lambda x: (torch.linalg.det(x), torch.linalg.slogdet(x.mT)), (4, 2, 2)),
    "solve": (
        lambda x, y: (torch.linalg.solve(x.mT, y), torch.linalg.solve(x, y[..., 0]), torch.linalg.solve(x[0], y)),
        *((4, 2, 2), (4, 2, 3)),
    ),
    "inverses": (lambda x: (torch.linalg.inv(x), torch.linalg.solve_triangular(x, x.mT, upper=True)), (4, 2, 2)),
    "factorizations": (
        lambda x: [
            factorize(x @ x.mT)
            for factorize in (torch.linalg.cholesky, torch.linalg.qr, torch.linalg.svdvals, torch.linalg.eigvalsh)
        ],
        (4, 2, 3),
    ),
    "convolution": (lambda x, w, b: F.conv1d(x, w, b, padding=1), (4, 4, 3), (4, 4, 2), ROW),
    "convolution with no bias": (lambda x, w: F.conv2d(x, w, stride=2), (2, 4, 3, 3), (4, 4, 2, 2)),
    "grouped convolution": (lambda x, w, b: F.conv1d(x, w, b, groups=2), (2, 4, 3), (4, 2, 2), ROW),
    "transposed convolution": (F.conv_transpose1d, (2, 4, 3), (4, 3, 2), (3,)),
    "1d resampling": (
        lambda x: (
            [F.interpolate(x, 5, mode=mode) for mode in ("nearest", "linear")]
            + [F.pad(x, (1, 1), mode) for mode in ("reflect", "replicate")]
        ),
        (4, 2, 3),
    ),
    "2d resampling": (
        lambda x: (
            [F.interpolate(x, (4, 5), mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
            + [F.pad(x, (1, 1, 0, 1), mode) for mode in ("reflect", "replicate")]
        ),
        (4, 2, 2, 3),
    ),
    "3d resampling": (
        lambda x: [F.interpolate(x, 3, mode=mode) for mode in ("nearest", "trilinear")],
        (4, 2, 1, 2, 2),
    ),
    "2d pooling": (
        lambda x: [pool(x, 2) for pool in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d)],
        (4, 2, 3, 3),
    ),
    "3d pooling": (
        lambda x: [pool(x, 2) for pool in (F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d)],
        (4, 2, 2, 2, 3),
    ),
    "careful resampling": (
        lambda x: [
            F.interpolate(x, 2, mode=mode, antialias="bi" in mode) for mode in ("nearest-exact", "bilinear", "bicubic")
        ],
        (4, 2, 3, 3),
    ),
    "2d grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=True), (4, 1, 2, 2), (4, 1, 3, 2)),
    "3d grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=True), (4, 1, 2, 2, 2), (4, 1, 1, 1, 3)),
    "distances": (torch.cdist, (2, 4, 2), (2, 3, 2)),
    "global pooling": (lambda x: F.adaptive_avg_pool1d(x.mT, 1), T),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), T, (2, 4), (2, 4)),
    "bare layer_norm": (lambda x: F.layer_norm(x, [4]), M),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w), M, ROW),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (4, 4, 2), ROW, ROW),
    "batch_norm": (lambda *inputs: batch_norm(*inputs, training=True), (4, 4, 2), ROW, ROW),
    "batch_norm in eval mode": (lambda *inputs: batch_norm(*inputs, training=False), M, ROW, ROW),
    "instance_norm": (F.instance_norm, T),
    "attention": (F.scaled_dot_product_attention, *QKV, MASK[:2, None, None, :3] | MASK[0, :3]),
    "causal attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *QKV),
    "grouped attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        *((1, 4, 3, 2), (1, 2, 3, 2)),
    ),
    "sparse attention": (
        lambda q, k: nn.sparse_attention(q, k, k, nn.patterns.Fixed(block=1, window_blocks=3, layouts=3), causal=True),
        *((2, 4, 5, 2), (2, 2, 5, 2)),
    ),
    "attention with one key head": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        *((1, 4, 3, 2), (1, 1, 3, 2)),
    ),
    "attention with a learned bias": (
        lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias),
        *((2, 2, 3, 2), (2, 3, 3)),
    ),
    "the CPU's attention kernel": (
        lambda q, mask: aten._scaled_dot_product_flash_attention_for_cpu(q, q * 2, q + 1, attn_mask=mask.detach())[0],
        *((2, 4, 3, 2), (2, 1, 3, 3)),
    ),
}

# These have no eager equal: they must give what they give unsplit.
RANDOM = {
    "dropout": (lambda x: torch.native_dropout(x, 0.5, True), T),
    "noise": (lambda x: x + torch.randn_like(x) * torch.rand(4), T),
    "gamma": (
        lambda x: (torch.distributions.Gamma(x, 1).rsample(), torch.distributions.Dirichlet(x).rsample()),
        positive(4, 2),
    ),
    "sampling": (lambda x: (torch.multinomial(x, 2), x.div(2).bernoulli()), positive(4, 4)),
}


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def cudnn_batch_norm(x, weight):
    return aten.cudnn_batch_norm(x, weight.float(), weight.float(), torch.zeros(4), torch.ones(4), True, 0.1, 1e-5)[0]


class FusedRmsNorm(torch.autograd.Function):
    """The two ops that `F.rms_norm` is on CUDA. On any other device torch takes them apart before a trace sees them."""

    @staticmethod
    def forward(ctx, x, weight):
        out = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        y, rstd = trace.current().apply(aten._fused_rms_norm.default, x, (4,), weight, 1e-6, out=out)
        ctx.save_for_backward(x, rstd, weight)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, rstd, weight = ctx.saved_tensors
        return aten._fused_rms_norm_backward(grad, x, [4], rstd, weight, [True, True])


# Kernels that only CUDA has, on meta tensors.
HEADS, BIAS = [half(4, 4, 16, 8)] * 3, half(4, 1, 16, 16)
ON_META = {
    "flash": (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv)[0], HEADS[0], *[half(4, 2, 16, 8)] * 2),
    "efficient": (
        lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias.expand(4, 4, 16, 16), True)[0],
        *(*HEADS, BIAS),
    ),
    "cudnn": (
        lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k, v, bias.detach(), True)[0],
        *(*HEADS, BIAS),
    ),
    "native_dropout": (lambda x: aten.native_dropout(x, 0.5, True)[0], half(4, 4)),
    "_fused_rms_norm": (FusedRmsNorm.apply, half(4, 2, 4), half(4)),
    "cudnn_batch_norm": (cudnn_batch_norm, half(4, 4, 2, 2), half(4)),
}
