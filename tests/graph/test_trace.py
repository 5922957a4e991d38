"""The tracer against eager torch."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from harness import assert_close, torch_value_and_grad

import colofunc as cf


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(4, 6, generator=generator, dtype=torch.float64) for _ in range(2)]


def check(fn):
    """`fn(x, y)` may change its arguments. Both, and all that it returns, enter the loss."""

    def loss(params):
        x, y = (leaf * 1 for leaf in params)
        found = fn(x, y)
        outputs = [x, y, *(found if isinstance(found, tuple | list) else [] if found is None else [found])]
        weights = [torch.arange(each.numel()).view(each.shape).double().cos() for each in outputs]
        return sum((each * weight).sum() for each, weight in zip(outputs, weights))

    assert_close(cf.value_and_grad(loss)(inputs()), torch_value_and_grad(loss, inputs()))


def cases(**named):
    return pytest.mark.parametrize("fn", named.values(), ids=named)


VIEWS = {
    "whole": lambda x: x,
    "view": lambda x: x.view(2, 3, 4),
    "transpose": lambda x: x.T,
    "permute": lambda x: x.view(2, 3, 4).permute(2, 0, 1),
    "movedim": lambda x: x.unflatten(1, (2, 3)).movedim(0, -1),
    "slice": lambda x: x[1:3, -4:],
    "strided slice": lambda x: x[::2, 1::3],
    "slice past the end": lambda x: x[2:99],
    "empty slice": lambda x: x[3:1],
    "select": lambda x: x[:, -2],
    "element": lambda x: x[1, 2],
    "narrow": lambda x: x.narrow(1, 1, 1).squeeze(1).unsqueeze(0),
    "diagonal": lambda x: x.diagonal(1),
    "unfold": lambda x: x.unfold(1, 2, 3),
    "expand": lambda x: x[:1].expand(1, 1, 6),
    "as_strided": lambda x: x.as_strided((2, 2), (7, 2), 3),
    "dense as_strided": lambda x: x.as_strided((3, 8), (1, 3)),
    "as_strided of a view": lambda x: x.T[1:].as_strided((2, 2), (6, 1)),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2))[1:]),
    "imaginary part": lambda x: torch.view_as_complex(x.view(4, 3, 2)).imag,
    "negated": lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj().imag,
    "chain": lambda x: x.T[1:].unsqueeze(1)[::2, 0, 1:].T[-1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view_reaches_the_base_and_the_other_views(view):
    def fn(x, y):
        row, column, before = x[1], x[:, 2], view(x) * 2
        view(x).mul_(3).add_(view(y))
        window = view(y)
        y.neg_()
        return row, column, before, window

    check(fn)


def swap_rows(x, y):
    x[[0, 1]] = x[[1, 0]]
    y[0], y[1] = y[1].clone(), y[0].clone()


def assign_by_mask(x, y):
    x[y > 0] = 2
    y[:, torch.tensor([True, False] * 3)] = x[:, :3]


def fill_in_a_loop(x, y):
    states = x.new_zeros(5, 6)
    for index in range(4):
        states[index + 1] = states[index].clone().tanh() + x[index]
    return states


@cases(
    arithmetic=lambda x, y: x.add_(y, alpha=2).sub_(1).div_(3).addcmul_(y, y, value=2).lerp_(y, 0.3),
    activations=lambda x, y: (F.relu(x, inplace=True), F.silu(y, inplace=True)),
    clamp=lambda x, y: x.clamp_(-0.5, 0.5).pow_(2),
    matmul=lambda x, y: x[:, :4].addmm_(y, y.T, beta=0.5),
    copy_and_broadcast=lambda x, y: x[1:].copy_(y[:1]),
    copy_and_cast=lambda x, y: x.copy_((y * 3).long()),
    promoted=lambda x, y: x.float().add_(y).double(),
    fills=lambda x, y: (x[0].zero_(), x[1].fill_(3), y[:, 1].fill_(x[2, 2]), y.fill_diagonal_(1)),
    masked_fill=lambda x, y: x.masked_fill_(y > 0, y[0, 0]),
    masked_scatter=lambda x, y: x.masked_scatter_(y > 0, y),
    triangle=lambda x, y: x.T.tril_().cumsum_(0),
    index_add=lambda x, y: x.index_add_(0, torch.tensor([1, 1, 0, 3]), y),
    index_copy=lambda x, y: x.index_copy_(1, torch.tensor([4, 0]), y[:, :2]),
    index_put=lambda x, y: x.index_put_((torch.tensor([1, -3]),), y[:2], accumulate=True),
    scatter=lambda x, y: x.scatter_(1, y.argsort(1), y).scatter_add_(0, y.argsort(0), y),
    transpose_=lambda x, y: x.t_().unsqueeze_(0).mul_(y.T).squeeze_(),
    other_memory_format=lambda x, y: x.view(1, 2, 3, 4).to(memory_format=torch.channels_last)[:, 1].add_(1),
    reshape_that_copies=lambda x, y: x.T.reshape(-1).add_(1),
    to_that_does_not_copy=lambda x, y: x.to(x.dtype).contiguous().add_(1),
    splits=lambda x, y: (*x.split([1, 5], 1), *x.chunk(3), *y.unbind(1), *y.tensor_split(3)),
    write_after_split=lambda x, y: x.detach().split(2, 1)[1].mul_(2),
    detached=lambda x, y: x.detach()[1].zero_(),
    data=lambda x, y: x.data.mul_(2),
    bits=lambda x, y: x.detach().view(torch.int64).bitwise_and_(2**63 - 1).view(torch.float64),
    overlapping_reads=lambda x, y: (x.unfold(1, 3, 1), x.as_strided((3, 3), (1, 1)), y[:, :1].expand(2, 4, 5)),
    swap_rows=swap_rows,
    assign_by_mask=assign_by_mask,
    fill_in_a_loop=fill_in_a_loop,
)
def test_in_place_ops(fn):
    check(fn)


def set_data(x, y):
    x.data = y.detach() * 2
    return x + 1


def set_storage(x, y):
    z = torch.empty(0, dtype=x.dtype).set_(y.detach())
    z.mul_(2)
    return z


@cases(
    whole=lambda x, y: torch.add(x, y, out=torch.empty_like(x)),
    over_an_input=lambda x, y: torch.mul(x, y, out=x),
    into_a_view=lambda x, y: torch.mm(y, y.T, out=x[:, 1:5]),
    resized=lambda x, y: torch.cat([x, y], out=x.new_empty(0)),
    resized_then_written=lambda x, y: torch.sin(x, out=x.new_empty(0))[1:].add_(1),
    cast=lambda x, y: torch.add(x.long(), 1, out=y),
    reduction=lambda x, y: torch.sum(y, 0, out=x[0]),
    two_results=lambda x, y: torch.max(y, 0, out=(x[0], torch.empty(6, dtype=torch.int64))),
    sort=lambda x, y: torch.sort(y, out=(x, torch.empty(0, dtype=torch.int64))),
    factories=lambda x, y: (torch.arange(6, out=x[0]), torch.ones(6, out=x[1]), torch.eye(4, 6, out=y)),
    linspace=lambda x, y: torch.linspace(0, 1, 6, out=x[0]),
    resize=lambda x, y: x.clone().resize_(3, 2),
    set_data=set_data,
    set_storage=set_storage,
    foreach=lambda x, y: torch._foreach_add(torch._foreach_mul([x, y], [2.0, 3.0]), [y, x], alpha=2),
    foreach_in_place=lambda x, y: (torch._foreach_mul_([x[0], y], 2), torch._foreach_lerp_([x], [y], 0.3))[:0],
    foreach_by_a_tensor=lambda x, y: torch._foreach_div([x, y], y[0, 0]),
    foreach_addcdiv=lambda x, y: torch._foreach_addcdiv_([x[0], x[1]], [y[0], y[1]], [y[2], y[3]], [2.0, 3.0]),
    foreach_norm=lambda x, y: (*torch._foreach_norm([x, y], 1), *torch._foreach_max([x, y])),
    foreach_clamp=lambda x, y: (*torch._foreach_maximum([x, y], 0.1), *torch._foreach_pow(2.0, [x, y])),
    foreach_copy=lambda x, y: (torch._foreach_copy_([x[0]], [y[1]]), torch._foreach_zero_([y[0]]))[:0],
    clip=lambda x, y: torch.nn.utils.get_total_norm([x, y], foreach=True),
)
def test_ops_that_autograd_does_not_see(fn):
    with_no_grad = torch.no_grad()(fn)
    check(lambda x, y: with_no_grad(x.detach(), y.detach()))


def test_foreach_ops_have_gradients():
    check(lambda x, y: torch._foreach_mul(torch._foreach_sin([x, y]), [y, x]))


class StraightThrough(torch.autograd.Function):
    """Its backward is not its derivative, and must be the one that runs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        return x.round(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.mark_non_differentiable(output[1])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0].cos() * ctx.scale, None


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, grad)


def without_gradient(x, y):
    with torch.no_grad():
        scale = x.norm()
        with torch.enable_grad():
            kept = y.sin()
    with torch.inference_mode():
        frozen = (x @ y.T).softmax(0)
    return x / scale, kept, frozen.clone() @ torch.ones_like(y)


def hooked(x, y):
    z = x.sin()
    z.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return z


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().view(-1).numpy() ** 3).view(x.shape)  # so it needs a contiguous tensor


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tests::bump", mutates_args=("x",))
def bump(by: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    x += by
    return x.sum()


bump.register_fake(lambda by, x: x.new_empty(()))


@torch.library.custom_op("tests::halve_all", mutates_args=("tensors",))
def halve_all(tensors: list[torch.Tensor]) -> None:
    for x in tensors:
        x /= 2


@cases(
    function=lambda x, y: StraightThrough.apply(x * y, 2.0),
    function_in_place=lambda x, y: DoubledInPlace.apply(x[1:]),
    function_that_returns_a_view=lambda x, y: Reversed.apply(x) * y,
    function_that_differentiates=lambda x, y: Reentrant.apply(x),
    no_grad=without_gradient,
    hook=hooked,
    distribution=lambda x, y: torch.distributions.Normal(x, y.exp()).log_prob(y),
    bilinear=lambda x, y: F.bilinear(x[:, :3], x[:, 4:], y.view(4, 3, 2), y[:, 0]),
    copies_of_views=lambda x, y: (
        torch.slice_copy(x, 1, 2, 5),
        torch.narrow_copy(x.detach(), 1, 2, 3),
        torch.permute_copy(x, (1, 0)),
        *torch.unbind_copy(y),
    ),
    custom_op=lambda x, y: cube(x.new_empty(6, 4).copy_(x.T)),
    op_that_needs_contiguous_input=lambda x, y: F.pdist(x.new_empty(6, 4).copy_(x.T)),
    custom_op_that_writes=lambda x, y: bump(y.detach()[0], x.detach()[1:]),
    custom_op_that_writes_a_list=lambda x, y: halve_all([x.detach()[0], y.detach()]),
    compiled=torch.compile(lambda x, y: x.sin() * y, backend="eager"),
)
def test_users_own_derivatives_and_ops(fn):
    check(fn)


def energy(x, y):
    return (x.sin() @ y.mT).logsumexp(-1).sum()


def attend(x, y):
    return F.scaled_dot_product_attention(*(each.view(1, 2, 4, 3) for each in (x, y, y)), is_causal=True).square().sum()


def penalty(fn, x, y):
    return torch.autograd.grad(fn(x, y), x, create_graph=True)[0].square()


def normed(x, y):
    return F.cross_entropy(F.layer_norm(F.gelu(x), [6], y[0], y[1]), torch.tensor([0, 5, -100, 2]))


def convolved(x, y):
    z = F.batch_norm(F.conv1d(x.view(2, 2, 6), y.view(4, 2, 3)), None, None, y[:, 0], training=True)
    return F.max_pool1d(z, 2).pow(3).sum() + F.embedding(torch.tensor([1, 1, 3]), x).pow(3).sum()


def with_a_tangent(x, y):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, y).sin()))


@cases(
    vmap=lambda x, y: torch.func.vmap(torch.outer, (0, 1))(x, y[:, :4]),
    vmap_of_a_function=lambda x, y: torch.func.vmap(StraightThrough.apply, (0, None))(x, 2.0),
    grad=torch.func.grad(energy),
    per_sample_gradients=lambda x, y: torch.func.vmap(torch.func.grad(energy, 1), (0, None))(x, y),
    jacrev=lambda x, y: torch.func.jacrev(lambda row: (y @ row).tanh())(x[0]),
    jacfwd=lambda x, y: torch.func.jacfwd(lambda row: (y @ row).tanh())(x[0]),
    jvp=lambda x, y: torch.func.jvp(lambda z: energy(z * 2 + 1, y), (x,), (y,)),
    hessian=lambda x, y: torch.func.hessian(energy)(x[0], y),
    forward_ad=with_a_tangent,
    double_backward=lambda x, y: penalty(energy, x, y),
    double_backward_of_a_loss=lambda x, y: penalty(normed, x, y),
    double_backward_of_a_convolution=lambda x, y: penalty(convolved, x, y),
)
def test_transforms_inside_the_loss(fn):
    check(fn)


@cases(grad=torch.func.grad(attend), double_backward=lambda x, y: penalty(attend, x, y))
def test_attention_has_second_derivatives(fn):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # torch's fused kernel has none
        check(fn)


def test_a_sparse_embedding_has_a_dense_gradient():
    found = cf.grad(lambda table: F.embedding(torch.tensor([1, 1]), table, sparse=True).sum())(torch.ones(2, 1))
    assert found.tolist() == [[0], [2]]


def test_autocast_inside_the_loss():
    def loss(params):
        x, y = params
        with torch.autocast("cpu", torch.bfloat16):
            scores = F.linear(x, y) + x @ y.T
            with torch.autocast("cpu", enabled=False):
                exact = x @ y.T
            return F.cross_entropy(scores, torch.arange(4)) + exact.sum(), (scores, exact)

    params = [x.float() for x in inputs()]
    (value, aux), grads = cf.value_and_grad(loss, has_aux=True)(params)
    assert [x.dtype for x in aux] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(aux, loss(params)[1])
    torch.testing.assert_close((value, grads), torch_value_and_grad(lambda params: loss(params)[0], params))


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_that_pick_their_matrix_under_autocast(transposed):
    def loss(params):
        x, stack = params[0], params[1].view(2, 6, 2)
        with torch.autocast("cpu", torch.bfloat16):
            chosen = stack[torch.tensor([1, 0, -1, 1])]
            return (chosen.mT @ x[..., None] if transposed else x[:, None] @ chosen).float().square().sum()

    params = [x.mul(2).round().float() for x in inputs()]  # small integers, which bfloat16 holds exactly
    assert_close(cf.value_and_grad(loss)(params), torch_value_and_grad(loss, params))


TABLE = torch.arange(24, dtype=torch.float64).view(4, 6).sqrt()


def branches_on_constants(x, y):
    lengths = torch.arange(4) + TABLE[0, 1].long()
    if lengths.max() > 3 and torch.equal(lengths, lengths.abs()):
        x = x[:, : lengths[2].item()]
    return x.repeat_interleave(lengths, 0), y[TABLE > 3], *y.split(lengths[::2].tolist())


def changes_a_literal(x, y):
    total = torch.tensor([1.0, 2.0], dtype=x.dtype)
    total += x[0, :2]
    return total


@cases(
    closed_over=lambda x, y: x * TABLE + TABLE.T[1, :, None],
    parameter=lambda x, y, weight=torch.nn.Parameter(TABLE): x * weight,  # noqa: B008
    literals=lambda x, y: x * torch.tensor(2.5) + x.new_tensor([1, 2, 3, 4, 5, 6]),
    numpy=lambda x, y: x * torch.from_numpy(TABLE.numpy(force=True) + 1) + torch.as_tensor(TABLE.numpy()),
    numpy_of_a_constant=lambda x, y: x * float(torch.arange(3).numpy().sum()),
    list_of_tensors=lambda x, y: torch.tensor([x[0, 0].detach(), y[1, 1].detach()]),
    changes_a_literal=changes_a_literal,
    branches_on_constants=branches_on_constants,
    shapes=lambda x, y: x / math.sqrt(x.size(-1)) + len(y) + y.numel(),
)
def test_constants(fn):
    check(fn)


def test_a_literal_starts_afresh_in_each_call():
    compiled = cf.jit(changes_a_literal)
    assert_close(compiled(*inputs()), compiled(*inputs()))


def line_of(fn):
    return f"test_trace.py:{inspect.getsourcelines(fn)[1]}"


@cases(
    branch=lambda x: x if x.sum() > 0 else -x,
    item=lambda x: x * x.max().item(),
    tolist=lambda x: x[0].tolist(),
    numpy=lambda x: x.detach().numpy(),
    size=lambda x: x[: x.argmax()],
    mask=lambda x: x[x > 0],
    nonzero=lambda x: x.nonzero(),
    unique=lambda x: x.detach().unique(),
    equal=lambda x: torch.equal(x, -x),
    repeats=lambda x: x.repeat_interleave(x.argmax(1), 0),
    sections=lambda x: x.tensor_split(x.argmax(1)),
    random=lambda x: x if torch.rand(()) < 0.5 else -x,
)
def test_what_depends_on_data_is_refused_at_the_users_line(fn):
    with pytest.raises(cf.Error, match=f"{line_of(fn)} needs the contents"):
        cf.jit(fn)(inputs()[0], seed=0)


def test_a_layer_drop_rate_of_zero_is_no_branch_on_data():
    x = inputs()[0]
    assert_close(cf.jit(lambda x: -x if torch.rand(()) < 0.0 else x)(x, seed=0), x)


@cases(
    plain=lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False).sum(),
    reentrant=lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True).sum(),
)
def test_torchs_checkpoint_is_refused(fn):
    with pytest.raises(cf.Error, match=f"{line_of(fn)}.*cf.remat"):
        cf.grad(fn)(inputs()[0])


def test_a_write_to_a_closed_over_tensor_is_refused():
    counter = torch.zeros(2)
    with pytest.raises(cf.Error, match="changes a closed-over tensor"):
        cf.jit(lambda x: counter[0].add_(1) * x)(torch.ones(2))
    assert not counter.any()


def test_a_tensor_from_an_earlier_trace_is_refused():
    kept = []
    cf.jit(lambda x: kept.append(x * 2) or x)(torch.ones(2))
    with pytest.raises(cf.Error, match="an earlier trace"):
        cf.jit(lambda x: x + kept[0])(torch.ones(2))


def test_a_loop_op_is_refused():
    from torch._higher_order_ops import while_loop

    with pytest.raises(cf.Error, match="while_loop, which cannot be traced"):
        cf.jit(lambda x: while_loop(lambda x: x.sum() < 9, lambda x: (x * 2,), (x,)))(torch.ones(2))


def test_printing_a_traced_tensor_works():
    shown = []
    cf.jit(lambda x: shown.append(f"{x} {x.sum()} {x!r}") or x)(torch.ones(2))
    assert "size=(2,)" in shown[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        ("LSTM", {"bias": False, "batch_first": True}),
        ("GRU", {"num_layers": 2}),
        ("RNN", {"nonlinearity": "relu", "bias": False}),
        ("RNN", {}),
        ("LSTMCell", {}),
        ("GRUCell", {}),
        ("RNNCell", {}),
    ],
)
def test_recurrent_layers(kind, options):
    torch.manual_seed(0)
    params, apply = cf.from_module(getattr(torch.nn, kind)(6, 3, **options).double())
    x = inputs()[0] if "Cell" in kind else inputs()[0].view(2, 2, 6)

    def loss(params, x):
        return sum(each.cumsum(0).sin().sum() for each in cf.core.tree.leaves(apply(params, x)))

    assert_close(cf.value_and_grad(loss)(params, x), torch_value_and_grad(loss, params, x))
