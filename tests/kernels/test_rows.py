"""Each public function and its gradients against plain torch in float64: interpreted, and in its torch form."""

import math

import colofunc_kernels as kernels
import pytest
import torch
import torch.nn.functional as F
from colofunc_kernels import dropout
from colofunc_kernels.choice import Kernel
from harness import normal

from colofunc.graph.random import DRAW

DTYPES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # two roundings, in the narrow ones
KEY = torch.tensor(-(3**39))


def integers(end, *shape):
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(end))


def rms(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight


def layer(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, 0.01)


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = (table if table.shape[-1] == x.shape[-1] else torch.cat([table, table], -1) for table in (cos, sin))
    return x * cos + torch.cat([-second, first], -1) * sin


def softmax(x, seen):
    weights = x.exp() * seen
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-300)


def rows_of(x, indices):
    """By a matmul with one-hot rows."""
    return (indices[..., None] == torch.arange(x.shape[-2])).double() @ x


def cases(lead, width):
    """For each name: our function, the reference, and the shapes of the arguments that get a gradient."""
    x, vector, pairs = (*lead, width), (width,), (*lead, 2 * width)
    kept = DRAW.kernel(KEY, 5, x, 0.75, torch.bool)
    cos, sin, full = normal(lead[-1], width).float(), normal(lead[-1], width, seed=1).float(), normal(*pairs).float()
    seen, added, causal = normal(*lead[:-1], 1, width) > -0.5, normal(*x[-2:]).float(), torch.ones(x[-2:]).tril()
    seen[:1], added[:1] = False, -math.inf
    targets = integers(width, *lead).masked_fill(normal(*lead) > 0.7, -100)
    sources, slots = integers(lead[-1] + 2, *lead[:-1], 7) - 1, integers(lead[-1] + 2, *lead[:-1], 4, 3) - 1

    def loss(logits, reduction):
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction=reduction)

    return {
        "rms": (lambda x, w: kernels.rms_norm(x, w, 0.01), rms, x, vector),
        "rms, residual": (
            lambda x, r: kernels.rms_norm(x, None, 0.01, residual=r),
            lambda x, r: (rms(x + r, 1), x + r),
            x,
            x,
        ),
        "layer": (lambda x, w, b: kernels.layer_norm(x, w, b, 0.01), layer, x, vector, vector),
        "layer, residual": (
            lambda x, r, b: kernels.layer_norm(x, None, b, 0.01, residual=r),
            lambda x, r, b: (layer(x + r, None, b), x + r),
            x,
            x,
            vector,
        ),
        "gelu": (kernels.bias_gelu, lambda x, b: F.gelu(x + b), x, vector),
        "tanh gelu": (lambda x: kernels.bias_gelu(x, approximate="tanh"), lambda x: F.gelu(x, approximate="tanh"), x),
        "swiglu": (lambda x: kernels.swiglu(*x.chunk(2, -1)), lambda x: F.silu(x[..., :width]) * x[..., width:], pairs),
        "dropout": (
            lambda x, b, r: kernels.bias_dropout_add(x, b, r, 0.25, key=KEY, number=5),
            lambda x, b, r: (x + b) * kept / 0.75 + r,
            x,
            vector,
            x,
        ),
        "rope": (lambda x: kernels.rope(x, cos, sin), lambda x: turned(x, cos, sin), pairs),
        "rope, by feature": (lambda x: kernels.rope(x, full, -full), lambda x: turned(x, full, -full), pairs),
        "softmax": (
            lambda x: kernels.masked_softmax(x, seen, scale=0.7, causal=True),
            lambda x: softmax(x * 0.7, seen * causal),
            x,
        ),
        "softmax, added": (lambda x: kernels.masked_softmax(x, added), lambda x: softmax(x, added.double().exp()), x),
        "loss": (
            lambda x: kernels.cross_entropy(x, targets, reduction="none"),
            lambda x: loss(x, "none").view(lead),
            x,
        ),
        "mean loss": (lambda x: kernels.cross_entropy(x, targets), lambda x: loss(x, "mean"), x),
        "dispatch": (lambda x: kernels.dispatch(x, sources), lambda x: rows_of(x, sources), x),
        "combine": (
            lambda x, w: kernels.combine(x, slots, w),
            lambda x, w: (rows_of(x[..., None, :, :], slots) * w[..., None]).sum(-2),
            x,
            slots.shape,
        ),
    }


NAMES = list(cases((1, 1), 1))


def with_gradients(fn, inputs, dtype, lay):
    inputs = [lay(x).detach().requires_grad_() for x in inputs]
    results = found if isinstance(found := fn(*inputs), tuple) else (found,)
    grads = [lay(normal(*y.shape, seed=9 + index).to(dtype).to(y.dtype)) for index, y in enumerate(results)]
    return *results, *torch.autograd.grad(results, inputs, grads)


def compare(name, lead, width, dtype=torch.float32, lay=torch.clone):
    ours, reference, *shapes = cases(lead, width)[name]
    inputs = [normal(*shape, seed=index).to(dtype) for index, shape in enumerate(shapes)]
    wanted = with_gradients(reference, [x.double() for x in inputs], dtype, torch.clone)
    for found, expected in zip(with_gradients(ours, inputs, dtype, lay), wanted, strict=True):
        assert found.dtype == dtype or "loss" in name
        tolerance = DTYPES.get(dtype, 1e-12)
        torch.testing.assert_close(
            found.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=not math.prod(lead)
        )


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, torch.float32), (127, torch.float32), *((129, dtype) for dtype in DTYPES)], ids=str
)
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_equals_torch(name, width, dtype, launched):
    compare(name, (2, 5), width, dtype)
    assert len(launched) >= 2


@pytest.mark.parametrize(("lead", "width"), [((2,), 8192 + 130), ((3, 50), 129), ((2, 1, 2, 3), 5)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_many_tiles_and_dims(name, lead, width, launched):
    compare(name, lead, width)
    assert len(launched) >= 2


def padded(x):
    return F.pad(x, (3, 2), value=math.nan)[..., 3:-2] if x.dim() else x


def reversed_in_memory(x):
    order = list(range(x.dim()))[::-1]
    return torch.stack([x.permute(order), x.permute(order) * math.nan], -1)[..., 0].permute(order)


def heads_apart(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() == 4 else x


@pytest.mark.parametrize("lay", [padded, reversed_in_memory, heads_apart])
@pytest.mark.parametrize("name", NAMES)
def test_strided_inputs_and_gradients(name, lay, launched):
    compare(name, (2, 2, 3), 7, lay=lay)
    assert len(launched) >= 2


@pytest.mark.parametrize("lead", [(0, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_empty_inputs(name, lead, launched):
    compare(name, lead, 5)


@pytest.mark.parametrize("name", NAMES)
def test_the_torch_forms(name, launched, monkeypatch):
    """Float64 takes them under torch's own autograd. Then they stand in for the kernels, backward ones too."""
    compare(name, (2, 5), 9, torch.float64)
    monkeypatch.setattr(Kernel, "triton", property(lambda self: self.torch))
    monkeypatch.setattr(Kernel, "works", lambda *_: True)
    compare(name, (2, 5), 9, torch.bfloat16)
    assert not launched


@pytest.mark.parametrize("name", NAMES)
def test_a_result_may_be_changed_in_place_and_a_sum_differentiated(name, launched):
    ours, reference, *shapes = cases((2, 3), 4)[name]
    inputs, grads = [normal(*shape).float().requires_grad_() for shape in shapes], []
    for fn, args in (ours, inputs), (reference, [x.double() for x in inputs]):
        y = found[0] if isinstance(found := fn(*args), tuple) else found
        grads.append(torch.autograd.grad((y if "softmax" in name else y.add_(1)).sum(), inputs))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", NAMES)
def test_torch_func_gets_the_torch_form(name, launched):
    ours, reference, first, *shapes = cases((2, 3), 4)[name]

    def twice(fn, dtype):
        others = [normal(*shape).to(dtype) for shape in shapes]

        def total(x):
            found = fn(x, *others)
            return (found[0] if isinstance(found, tuple) else found).sin().sum()

        return torch.func.vmap(torch.func.grad(lambda x: torch.func.grad(total)(x).sin().sum()))(
            normal(2, *first).to(dtype)
        )

    torch.testing.assert_close(
        twice(ours, torch.float32).double(), twice(reference, torch.float64), rtol=1e-3, atol=1e-3
    )
    assert not launched


def test_a_norm_keeps_its_digits_far_from_zero_and_takes_wide_weights_and_residuals(launched):
    x, residual, weight = normal(3, 129).bfloat16(), normal(3, 129, seed=1).float() + 1000, normal(129).float()
    y, total = kernels.layer_norm(x, weight, None, 0.01, residual=residual)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(y.double(), layer(total.double(), weight.double(), None), rtol=0, atol=5e-4)
    large = (normal(3, 129) * 1e4).half()  # their squares overflow float16
    torch.testing.assert_close(kernels.rms_norm(large, weight, 0.01), rms(large.double(), weight).half())


@pytest.mark.parametrize("enabled", [True, False])
def test_masked_classes_and_ignored_rows_stay_out_of_a_loss(enabled, launched):
    logits, targets = normal(3, 4100).float() * 30, torch.tensor([4099, -100, 4097])
    logits[:, :4096], logits[1] = -math.inf, math.nan
    kernels.set_enabled(enabled)
    lse, picked = kernels.losses.cross_entropy_forward(logits, targets)
    grad = kernels.losses.cross_entropy_backward(torch.ones(3), logits, targets, lse)
    torch.testing.assert_close((lse - picked)[::2], F.cross_entropy(logits[::2], targets[::2], reduction="none"))
    torch.testing.assert_close(grad[::2], logits[::2].softmax(1) - F.one_hot(targets[::2], 4100))
    assert not grad[1].any()
    assert kernels.losses.cross_entropy_forward(logits[:1, :9], targets[:1], start=0) == (-math.inf, 0)
    assert kernels.losses.cross_entropy_forward(logits[:1, -9:], targets[:1])[1].isnan()  # out of range


@pytest.mark.parametrize("keep", [0.0, 1e-10, 0.5, 0.9, 1 - 1e-12, 1.0])
def test_a_piece_of_a_mask_is_that_piece_of_the_compilers_draw(keep, launched):
    shape, far = (3, 2**33, 2**32 + 50), torch.tensor([2**32 + 7, 0, 2**31 + 1])
    for whole, positions in (
        (shape, (None, far, far)),
        ((4, 5, 131), (integers(4, 2), None, None)),
        ((7,), ()),
        ((), ()),
    ):
        expected = DRAW.kernel(KEY, 1, whole, keep, torch.bool, positions)
        assert torch.equal(dropout.dropout_mask(keep, KEY, 1, whole, positions), expected)
        ones, piece = torch.ones(expected.shape), (keep, KEY, 1, whole, positions)
        assert torch.equal(dropout.bias_dropout_add_forward(ones, None, None, *piece) != 0, expected)
        assert torch.equal(dropout.bias_dropout_add_backward(ones, *piece, biased=False)[0] != 0, expected)
    assert launched


def test_masks_stay_as_they_were_when_checkpoints_were_written(launched):
    rows = [[1, 1, 0, 0, 1, 0, 1, 0, 1, 1, 0, 1], [1, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1, 1]]
    assert (kernels.bias_dropout_add(torch.ones(2, 12), None, None, 0.5, key=7, number=3) / 2).tolist() == rows


X, INDEX = torch.ones(2, 4), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.rms_norm(X, torch.ones(3)), r"weight must have the shape \[4\], but it is float32\[3\]"),
        (lambda: kernels.rms_norm(X.long()), "x must be a tensor of floats"),
        (lambda: kernels.layer_norm(X, residual=X[:1]), "residual must have the shape"),
        (lambda: kernels.layer_norm(X, eps=-1.0), "eps"),
        (lambda: kernels.bias_gelu(X, approximate="erf"), "'none' or 'tanh'"),
        (lambda: kernels.swiglu(X, X.T), "up must have the shape"),
        (lambda: kernels.bias_dropout_add(X, None, None, 1.5, key=0), "from 0 to 1"),
        (lambda: kernels.bias_dropout_add(X, None, None, 0.5, key=INDEX), "key must be"),
        (lambda: kernels.rope(X[:, :3], X, X), "odd number"),
        (lambda: kernels.rope(X, X[:, :3], X[:, :3]), "ends in 2 or 4"),
        (lambda: kernels.rope(X[:1], X, X), "cos must broadcast"),
        (lambda: kernels.masked_softmax(X, X.long()), "bools or floats"),
        (lambda: kernels.masked_softmax(X, X.T), "mask must broadcast"),
        (lambda: kernels.cross_entropy(X, INDEX + 4), "the target 4 is not one of the 4 classes"),
        (lambda: kernels.cross_entropy(X, X), "targets must be a tensor of int64"),
        (lambda: kernels.cross_entropy(X, INDEX, reduction="max"), "reduction"),
        (lambda: kernels.cross_entropy(X, INDEX, start=4), "both start"),
        (lambda: kernels.linear_cross_entropy(X, X.T, INDEX), "weight must have the shape"),
        (lambda: kernels.linear_cross_entropy(X, X.half(), INDEX), "one dtype"),
        (lambda: kernels.linear_cross_entropy(X, X, INDEX, chunk=0), "chunk"),
        (lambda: kernels.linear_cross_entropy(X, X, INDEX - 1), "the target -1"),
        (lambda: kernels.dispatch(X[None], INDEX), "sources must have the groups"),
        (lambda: kernels.combine(X, INDEX[None], X), "weights must have the shape"),
        (lambda: kernels.adamw_step([X], [], [X], [X], 1, 0.1), "equally long"),
        (lambda: kernels.adamw_step([X], [X], [X[0]], [X], 1, 0.1), r"mus\[0\] must have the shape"),
        (lambda: kernels.lamb_step([X], [X], [X], [X], 0, 0.1), "counts from 1"),
        (lambda: kernels.quantize_fp8(X, 2), "no dim 2"),
        (lambda: kernels.quantize_fp8(X, dtype=torch.int8), "dtype must be"),
        (lambda: kernels.pack_bits(X), "must hold bools"),
        (lambda: kernels.unpack_bits(INDEX.byte(), 17), "17 bits"),
    ],
)
def test_bad_arguments_are_refused_before_a_launch(call, message, launched):
    with pytest.raises(ValueError, match=message):
        call()
    assert not launched
