"""The oracle of the attention kernels: every score written out, in fp64."""

import math

import torch

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def inputs(queries, keys=None, width=8, value_width=None, batch=1, heads=2, key_heads=1, dtype=torch.float32):
    """No dim of any of them is where a contiguous tensor has it, and the last has gaps."""
    generator, keys = torch.Generator().manual_seed(0), queries if keys is None else keys
    shapes = [(heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width or width)]
    made = [torch.randn(length, batch, count, size, 2, generator=generator) for count, length, size in shapes]
    return [x.to(dtype)[..., 0].permute(1, 2, 0, 3) for x in made]


def dense(q, k, v, seen=None, bias=0, scale=None):
    """The output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + bias
    seen = (scores > -math.inf) & (True if seen is None else seen)
    some = seen.any(3, keepdim=True)
    scores = scores.masked_fill(~seen, -math.inf).masked_fill(~some, 0)
    return (scores.softmax(3) * some) @ v, scores.logsumexp(3).masked_fill(~some[..., 0], -math.inf)


def results(fn, tensors):
    """What `fn` gives, and then its gradients."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    found = fn(*tensors)
    found = [*found] if isinstance(found, tuple) else [found]
    cotangents = [torch.arange(x.numel()).cos().bfloat16().to(x.dtype).view(x.shape) for x in found]
    return [*found, *torch.autograd.grad(found, tensors, cotangents)]


def assert_near(found, expected, dtype):
    scale = max(1, expected.nan_to_num(0, 0, 0).abs().max().item()) if expected.numel() else 1
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=TOLERANCES[dtype] * scale)


def assert_same(fn, reference, tensors):
    found, expected = results(fn, tensors), results(reference, [x.double() for x in tensors])
    assert found[0].dtype == tensors[0].dtype
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, tensors[0].dtype)
