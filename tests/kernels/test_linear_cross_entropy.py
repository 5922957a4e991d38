from unittest import mock

import colofunc_kernels as kernels
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from colofunc_kernels.gpu import interpreter
from harness import assert_close, normal
from peak import Peak
from torch.utils.flop_counter import FlopCounterMode

import colofunc as cf

REDUCTIONS = ["mean", "sum", "none"]


def problem(lead=(2, 5), classes=129, dtype=torch.float64):
    """The weight is a transpose."""
    targets = torch.randint(classes, lead, generator=torch.Generator().manual_seed(0))
    inputs = normal(*lead, 6), normal(6, classes).T / 2, normal(classes)
    return [x.to(dtype) for x in inputs], targets.masked_fill(normal(*lead) > 0.7, -100)


def plain(x, weight, targets, bias=None, reduction="mean"):
    found = F.cross_entropy(F.linear(x, weight, bias).flatten(0, -2), targets.flatten(), reduction=reduction)
    return found.view(targets.shape) if reduction == "none" else found


def run(fn, inputs, targets, **options):
    x, weight, bias = inputs = [x.detach().requires_grad_() for x in inputs]
    loss = fn(x, weight, targets, bias=bias, **options)
    return loss.detach(), *torch.autograd.grad(loss, inputs, normal(*loss.shape, seed=1).to(loss.dtype))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("lead", "chunk"), [((2, 5), 3), ((2, 5), None), ((1,), 1), ((600,), None)], ids=str)
def test_the_torch_form_equals_the_plain_one(lead, chunk, reduction):
    found = run(kernels.linear_cross_entropy, *problem(lead), reduction=reduction, chunk=chunk)
    assert_close(found, run(plain, *problem(lead), reduction=reduction))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("classes", "dtype", "tolerance"),
    [(1, torch.float32, 1e-5), (127, torch.float32, 1e-5), (129, torch.float16, 4e-3), (129, torch.bfloat16, 3e-2)],
)
def test_the_kernels_equal_it(classes, dtype, tolerance, reduction, launched):
    inputs, targets = problem(classes=classes, dtype=dtype)
    found = run(kernels.linear_cross_entropy, inputs, targets, reduction=reduction, chunk=4)
    expected = run(plain, [x.double() for x in inputs], targets, reduction=reduction)
    assert [x.dtype for x in found] == [torch.float32, dtype, dtype, dtype]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert {"_cross_entropy", "_cross_entropy_gradient"} == set(launched)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [0, 3])
def test_with_no_target_the_gradients_are_zero(rows, reduction):
    inputs, targets = problem((rows,))
    found, expected = (
        run(fn, inputs, targets * 0 - 100, reduction=reduction) for fn in (kernels.linear_cross_entropy, plain)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_holds_a_fraction_of_the_memory(reduction):
    inputs, targets = problem((1024,), 999, torch.float32)
    peaks = []
    for fn in kernels.linear_cross_entropy, plain:
        with Peak() as peak:
            run(fn, inputs, targets, reduction=reduction)
        peaks.append(peak.bytes)
    assert peaks[0] < peaks[1] / 8


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True), (False, False)], ids=str)
def test_a_mean_costs_no_extra_matmul(trained):
    (x, weight, _), targets = problem()
    inplace = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=inplace) as counter:
        loss = kernels.linear_cross_entropy(
            x.requires_grad_(trained[0]), weight.requires_grad_(trained[1]), targets, chunk=3
        )
        if any(trained):
            loss.backward()
    assert counter.get_total_flops() == (1 + sum(trained)) * 2 * x.numel() * len(weight)


def test_torch_compile_keeps_the_saving():
    inputs, targets = problem()
    with mock.patch.object(kernels.losses, "unfused", None):
        found = run(torch.compile(kernels.linear_cross_entropy, backend="eager"), inputs, targets)
    assert_close(found, run(plain, inputs, targets))


def test_a_second_backward_gives_the_same():
    (x, weight, _), targets = problem()
    loss = kernels.linear_cross_entropy(x, weight.requires_grad_(), targets)
    assert_close(*(torch.autograd.grad(loss, weight, retain_graph=True) for _ in range(2)))


def test_a_loss_scale_saves_small_float16_gradients_under_autocast():
    (x, weight, _), targets = problem((4096,), 3, torch.float32)
    x, weight = x.requires_grad_(), weight / 1000
    with torch.autocast("cpu", torch.float16):
        loss = kernels.linear_cross_entropy(x, weight, targets)
    found, expected = (torch.autograd.grad(each * 2**16, x)[0] for each in (loss, plain(x, weight, targets)))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-5)


def test_ranks_with_uneven_slices_get_the_whole_loss(launched):
    """One of them has no class at all. Each counts its own launches."""

    def work():
        (x, weight, bias), targets = problem(dtype=torch.float32)
        own, count, interpret = [slice(0, 100), slice(100, 129), slice(129, 129)][cf.rank()], [], interpreter.interpret
        interpreter.interpret = lambda *args: count.append(interpret(*args))
        options = {"start": own.start, "group": dist.group.WORLD}

        def on_logits(x, weight, targets, bias, **options):
            return kernels.cross_entropy(F.linear(x, weight, bias), targets, **options)

        for reduction in REDUCTIONS:
            loss, of_x, of_weight, of_bias = run(plain, (x, weight, bias), targets, reduction=reduction)
            args, options["reduction"] = ((x, weight[own], bias[own]), targets), reduction
            expected = loss, of_x, of_weight[own], of_bias[own]
            torch.testing.assert_close(run(kernels.linear_cross_entropy, *args, chunk=4, **options), expected)
            found = run(on_logits, *args, **options)
            dist.all_reduce(found[1])
            torch.testing.assert_close(found, expected)
        launches = len(count)
        assert kernels.cross_entropy(x, targets * 0, start=0, group=dist.group.WORLD).isnan()  # the slices overlap
        return launches > 0

    assert cf.launch(work, 3) == [True, True, False]
