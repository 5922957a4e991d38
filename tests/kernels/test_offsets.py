"""Offsets past 2**31, in a file with holes, of which only the pages in use take memory."""

import colofunc_kernels as kernels
import pytest
import torch
from colofunc_kernels import activations, dropout, experts, losses, norms, rotary, softmax
from colofunc_kernels.gpu import optimizers
from harness import normal

STRIDE = 2**30 + 2**29  # an int32, but not twice over
KEY, INDEX, STATISTIC = torch.tensor(1), torch.tensor([2, 0, 2]), torch.ones(3, 1)

CALLS = {
    "layer norm": lambda x: norms.layer_norm_forward(x, None, None, 0.1, x),
    "its gradient": lambda x: norms.layer_norm_backward(x, x, None, STATISTIC, STATISTIC, x),
    "gelu": lambda x: (activations.bias_gelu_forward(x, None), activations.bias_gelu_backward(x, x, x[2])),
    "swiglu": lambda x: (activations.swiglu_forward(x, x), activations.swiglu_backward(x, x, x)),
    "dropout": lambda x: dropout.bias_dropout_add_forward(x, None, x, 0.5, KEY, 1),
    "rope": lambda x: [rotary.rope_forward(y, y, y) for y in (x, x[:, None], x[:, None, None])],
    "softmax": lambda x: (softmax.masked_softmax_forward(x, x), softmax.masked_softmax_backward(x, x)),
    "its mask": lambda x: softmax.masked_softmax_forward(x.T.contiguous(), x.T),
    "loss": lambda x: losses.cross_entropy_forward(x, INDEX),
    "loss, in place": lambda x: losses.cross_entropy_backward(
        x[:, 0].float(), x, INDEX, STATISTIC[:, 0], overwrite=True
    ),
    "fp8": lambda x: [part.float() for dim in (0, 1) for part in kernels.quantize_fp8(x, dim)],
    "dispatch": lambda x: (experts.dispatch_forward(x, INDEX), experts.dispatch_backward(x, INDEX, 3)),
    "combine": lambda x: experts.combine_backward(x, x, INDEX[:, None], STATISTIC),
}


@pytest.fixture
def holes(tmp_path):
    found = torch.from_file(str(path := tmp_path / "holes"), shared=True, size=2 * STRIDE + 10_000, dtype=torch.float16)
    path.unlink()
    return found


@pytest.mark.parametrize(("name", "width"), [*((name, 6) for name in CALLS), ("its gradient", 8200)])
def test_rows_that_lie_far_apart(name, width, holes, launched):
    near = normal(3, width).half()
    far = holes.as_strided(near.shape, (STRIDE, 1)).copy_(near)
    torch.testing.assert_close(CALLS[name](far), CALLS[name](near), rtol=0, atol=0)
    assert launched


def test_the_last_block_of_a_huge_leaf(holes, launched, monkeypatch):
    """The grid is cut to that block, and the table says that the leaf's first block came long before."""
    batches, far = optimizers._batches, 2**31

    def last_block(*lists):
        for batch in batches(*lists):
            batch.table[0, 0] = 1 - batch.blocks
            yield batch._replace(blocks=1)

    for kernel in kernels.overflowed, kernels.optimizers.adamw_update:
        assert kernel.works(holes.device, holes.dtype)
    monkeypatch.setattr(optimizers, "_batches", last_block)
    param, grad, mu, nu = (holes[start : start + far + 3] for start in (0, 8, 16, 24))
    grad[far:] = 2
    kernels.adamw_step([param], [grad], [mu], [nu], 1, 0.5)
    assert param[far:].tolist() == [-0.5] * 3 and not kernels.overflowed([grad])
    grad[-1] = torch.inf
    assert kernels.overflowed([grad])
