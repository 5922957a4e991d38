"""Outside a runner, `remat` must change nothing but the memory. The oracle is the same code without it."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, normal, torch_value_and_grad
from peak import Peak
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import colofunc as cf
from colofunc import P

W, X = normal(3, 3), normal(2, 3)


def same(program):
    """`program(remat)` gives what it does with no remat, and leaves the generator where that does."""

    def run(remat):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return program(remat), torch.rand(1)

    assert_close(run(cf.remat), run(lambda fn: fn))


class Tripled(torch.autograd.Function):
    """Its gradient is not that of its forward."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x, w: x * w[0])
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: (3 * grad, grad.sum(0).expand(3, 3)))
    jvp = staticmethod(lambda ctx, x, w: 3 * x)


def closure(remat, w, x):
    squared = w @ w
    for factor in (w, squared):  # the name is bound to another tensor before the backward pass
        x = remat(lambda x: (x @ factor).tanh() @ w.T)(x)  # noqa: B023
    return x


def dropout(remat, w, x):
    return F.dropout(remat(lambda x: F.dropout(x @ w, 0.3).sin() + torch.rand(3) * w[0])(x), 0.3)


def nested(remat, w, x):
    inner = remat(lambda x: F.dropout((x @ w).tanh(), 0.3))
    return remat(lambda x: remat(lambda x: inner(x.sin()) * x)(inner(x) @ w).cos())(x)


def trees(remat, w, x):
    def block(layer, rows, *, scale, name):
        y = (rows[0][layer["order"]] @ layer["w"]).tanh() * scale
        return {name: y, "again": y, "given": layer["w"], "most": y.max(0), "rest": (None, 3), "unused": y.exp()}

    found = remat(block)({"w": w, "order": torch.tensor([1, 0]), "idle": x}, [x], scale=2.0, name="y")
    assert found["rest"] == (None, 3) and found["given"] is w
    return found["y"] * found["again"] + found["most"].values * found["most"].indices


def in_place(remat, w, x):
    def block(x):
        y = (x + 1).sin()
        x = F.relu(x, inplace=True) @ w  # on the argument
        total = x.new_zeros(2, 3)
        total[:, 1:] = x[:, 1:]
        row = total[0]
        row += x[1]
        return total.tanh() * y

    hidden = x @ w
    return remat(block)(hidden).mul_(2) + hidden


def custom(remat, w, x):
    return remat(lambda x: Tripled.apply(F.dropout(x @ w, 0.3).sin(), w).cos() + x @ w)(x)


def stopped(remat, w, x):
    def block(x):
        with torch.no_grad():
            scale = w.exp()
        return (x @ (w * scale)).tanh() * w.detach()[0]

    return remat(block)(x)


def inner_grad(remat, w, x):
    return remat(lambda x: func.grad(lambda y: (y @ w).sin().sum())(x @ w).tanh() @ w)(x)


def escaping(remat, w, x):
    kept = []
    y = remat(lambda x: kept.append((x @ w).sin()) or kept[-1].cos())(x)
    return y * torch.stack(kept).sum(0)


def attention(remat, w, x):
    def block(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*[(x @ w)[None, None]] * 3)[0, 0]

    return remat(block)(x)


def by_autograd(loss, order=1):
    w, x = W.clone().requires_grad_(), X.clone().requires_grad_()
    value = loss(w, x)
    for _ in range(order - 1):
        value = sum(grad.sin().sum() for grad in torch.autograd.grad(value, (w, x), create_graph=True))
    return torch.autograd.grad(value, (w, x), retain_graph=True), torch.autograd.grad(value, w)


def vmapped_by_autograd(loss):
    return by_autograd(lambda w, x: func.vmap(loss, (None, 0), randomness="different")(w, torch.stack([x, -x])).prod())


def dual(loss):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(W, W.T), X)).tangent


def over_rows(fn, randomness="different"):
    return lambda w: func.vmap(fn, (None, 1), randomness=randomness)(w, torch.stack([X, 2 * X], 1))


TRANSFORMS = {
    "autograd": by_autograd,
    "third order": lambda loss: by_autograd(loss, 3),
    "autograd of vmap": vmapped_by_autograd,
    "autograd of grad": lambda loss: by_autograd(lambda w, x: func.grad(loss)(w, x).square().sum()),
    "grad": lambda loss: func.grad(loss, (0, 1))(W, X),
    "grad of grad": lambda loss: func.grad(lambda x: func.grad(loss)(W, x).square().sum())(X),
    "vjp": lambda loss: func.vjp(loss, W, X)[1](normal()),
    "vjp of vjp": lambda loss: func.vjp(lambda w: func.vjp(loss, w, X)[1](w.sum())[1], W)[1](X),
    "jvp of a pullback": lambda loss: func.jvp(func.vjp(loss, W, X)[1], (normal(),), (normal(seed=1),)),
    "dual": dual,
    "jvp of grad": lambda loss: func.jvp(func.grad(loss), (W, X), (W.T, X)),
    "grad of jvp": lambda loss: func.grad(lambda w: func.jvp(loss, (w, X), (W.T, X))[1])(W),
    "vmap of grad": lambda loss: over_rows(func.grad(loss))(W),
    "same draws": lambda loss: over_rows(func.grad(loss), "same")(W),
    "grad of vmap": lambda loss: func.grad(lambda w: over_rows(loss)(w).prod())(W),
    "jacrev of vmap": lambda loss: func.jacrev(over_rows(loss))(W),
    "vmap of jacrev": lambda loss: over_rows(func.jacrev(loss))(W),
    "jacrev of jacrev": lambda loss: func.jacrev(func.jacrev(loss))(W, X),
    "hessian": lambda loss: func.jacfwd(func.jacrev(loss), randomness="same")(W, X),
}
MODELS = [closure, dropout, nested, trees, in_place, custom, stopped, inner_grad, escaping, attention]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_are_unchanged(name, model):
    same(lambda remat: TRANSFORMS[name](lambda w, x: model(remat, w, x).square().sum()))


def test_a_vmap_that_batches_only_the_draws():
    def loss(remat, w):
        return remat(lambda w: (w * torch.randn(3, dtype=w.dtype)).sin())(w).sum()

    same(lambda remat: func.vmap(lambda _: func.grad(lambda w: loss(remat, w))(W), randomness="different")(X))


def test_batched_cotangents_under_autograd():
    same(lambda remat: torch.autograd.functional.jacobian(lambda w: closure(remat, w, X), W, vectorize=True))


def test_own_generators_repeat():
    def program(remat):
        own = torch.Generator().manual_seed(1)
        loss = remat(lambda w, x: (x @ w * torch.rand(3, generator=own)).sin().sum())
        return by_autograd(loss), torch.rand(1, generator=own)

    same(program)


def test_a_module_gets_its_gradients_and_changes_its_state_once():
    def program(remat):
        norm = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(True), nn.Dropout(), norm).double()
        module.idle = nn.Parameter(W.clone())
        calls = []
        module.register_forward_hook(lambda *_: calls.append(1))
        loss = remat(module)(remat(module)(normal(5, 3))).square().sum()
        module.eval()
        loss.backward()
        return module.state_dict(), [x.grad for x in module.parameters()], len(calls)

    same(program)


@pytest.mark.parametrize("differentiate", [torch_value_and_grad, lambda *args: func.grad(args[0])(*args[1:])])
def test_wrapped_submodules_use_the_given_weights_and_mode(differentiate):
    def program(remat):
        module = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8), nn.Flatten(), nn.BatchNorm1d(8)).double().eval()
        params, apply = cf.from_module(module, training=True, wrap={"[02]": remat})
        params = {name: x + 1 for name, x in params.items()}
        counts = {"2.num_batches_tracked": params.pop("2.num_batches_tracked")}
        return differentiate(lambda p: apply(p | {k: x.clone() for k, x in counts.items()}, x).sin().sum(), params)

    x = normal(3, 2, 4)
    same(program)


@pytest.mark.parametrize("transform", [by_autograd, TRANSFORMS["grad"]])
def test_autocast_is_as_it_was_in_the_forward_pass(transform):
    def loss(remat, w, x):
        def block(x):
            y = (x @ w.float()).sin()
            with torch.autocast("cpu", enabled=False):
                return (y.float() @ w.float()).sin()

        with torch.autocast("cpu", torch.bfloat16):
            return remat(block)(x.float()).sum()

    same(lambda remat: transform(lambda w, x: loss(remat, w, x)))


def test_hooks_and_gradients_inside_still_work():
    def block(w, x):
        hidden = (x @ w).sin()
        (slope,) = torch.autograd.grad(hidden.cos().sum(), hidden, create_graph=True)
        return slope * hidden

    def hooked(w, x):
        (hidden := (x @ w).sin()).register_hook(lambda grad: 2 * grad)
        return hidden.exp()

    same(lambda remat: by_autograd(lambda w, x: (remat(block)(w, x) + remat(hooked)(w, x)).sum()))


def test_a_gradient_that_would_be_missed_is_refused():
    def block(w):
        hidden = (X @ w).sin()
        return torch.autograd.grad((Tripled.apply(hidden.cos(), w) + hidden).sum(), hidden)

    with pytest.raises(cf.Error, match="already dropped"):
        cf.remat(block)(W.clone().requires_grad_())


def test_an_input_that_changes_before_the_backward_pass_is_refused():
    x = X.clone()
    y = cf.remat(lambda w: (x + w[0]).sin())(W.clone().requires_grad_())
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["autograd", "grad", "grad of grad"])
@pytest.mark.parametrize("place", ["inside", "around", "under grad"])
def test_in_an_eager_shard_map(place, name):
    def loss(remat, w, x):
        def block(w, x):
            y = F.dropout((x @ F.dropout(w, 0.3)).sin(), 0.3)
            return (cf.psum(y, "dp").cos() * y * (1 + cf.axis_index("dp"))) @ w

        def body(w, x):
            if place == "under grad":
                return x @ func.grad(lambda w: cf.psum(remat(block)(w, x).sum(), "dp"))(w)
            return (remat(block) if place == "inside" else block)(w, x)

        run = cf.shard_map(body, in_specs=(P(), P("dp")), out_specs=P("dp"), mesh=cf.Mesh(dp=2))
        return (remat(lambda *args: run(*args).sin()) if place == "around" else lambda *a: run(*a).sin())(w, x).sum()

    same(lambda remat: TRANSFORMS[name](lambda w, x: loss(remat, w, x)))


@pytest.mark.parametrize("model", [closure, dropout, nested, trees, custom, inner_grad])
def test_traced_under_a_gradient_inside_the_loss(model):
    def loss(remat):
        return lambda w, x: remat(func.grad(lambda w: model(remat, w, x).square().sum()))(w).sin().sum()

    assert_close(cf.value_and_grad(loss(cf.remat))(W, X, seed=0), cf.value_and_grad(loss(lambda fn: fn))(W, X, seed=0))
    if model not in (dropout, nested, custom):  # a runner draws other masks
        assert_close(cf.value_and_grad(loss(cf.remat))(W, X), torch_value_and_grad(loss(lambda fn: fn), W, X))


WAYS = {
    "autograd": lambda loss, w, x: loss(w.requires_grad_(), x).backward(),
    "grad": lambda loss, w, x: func.grad(loss)(w, x),
    "grad of a parameter": lambda loss, w, x: func.grad(loss)(nn.Parameter(w), x),
    "vmap of grad": lambda loss, w, x: func.vmap(func.grad(loss), (None, 0), randomness="different")(
        w, x.view(2, -1, 3)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", ["plain", "nested", "custom"])
def test_memory_is_saved(form, way):
    def peak(remat):
        def loss(w, x):
            def block(x):
                y = F.dropout(F.gelu(x @ w), 0.1).sin() @ w.T
                return x + (Tripled.apply(y, w[:, :3]) if form == "custom" else y)

            for _ in range(16):
                x = remat(block)(x)
            return x.sum()

        w, x = normal(3, 96) / 10, normal(128, 3)
        with Peak() as found:
            WAYS[way](remat(loss) if form == "nested" else loss, w, x)
        return found.bytes

    assert peak(cf.remat) < peak(lambda fn: fn) / 5
