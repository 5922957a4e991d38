"""Each region against plain torch on whole tensors, through the one-process interpreter and compiled."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_close, count_collectives, gradient_programs, normal, on_mesh, stack, starts
from simulator import simulate

import colofunc as cf
from colofunc import P

SIZES = {"a": 2, "b": 3}
MESH = cf.Mesh("cpu", **SIZES)
BOTH = ("a", "b")


def inner_gradient(x, w):
    return torch.func.grad(lambda w: cf.psum((x * w).sin().sum(), "b"))(w)


def written_in_place(x, w):
    out = torch.zeros(2, 6, dtype=x.dtype) + 0 * x
    out[1] = x[0] * w
    return out


# name: (body, in_specs, out_specs, the same on whole tensors). x is [6, 6], and w is [6].
CASES = {
    "psum": (lambda x, w: cf.psum(x * w, "b"), (P("b"), P()), P(), lambda x, w: (x * w).view(3, 2, 6).sum(0)),
    "psum of a replica": (lambda x, w: cf.psum(w * w, BOTH), (P("b"), P()), P(), lambda x, w: 6 * w * w),
    "psum, then more": (
        lambda x, w: x * cf.psum(x * w, "a"),
        (P("a"), P()),
        P("a"),
        lambda x, w: x * (x * w).view(2, 3, 6).sum(0).repeat(2, 1),
    ),
    "pmean": (lambda x, w: cf.pmean((x * w).mean(), BOTH), (P("a", "b"), P("b")), P(), lambda x, w: (x * w).mean()),
    "pmax": (lambda x, w: cf.pmax(x * w, BOTH), (P(BOTH), P()), P(), lambda x, w: (x * w).amax(0, keepdim=True)),
    "all_gather": (
        lambda x, w: cf.all_gather(x, "b", axis=1) * w,
        (P("b"), P()),
        P(),
        lambda x, w: x.view(3, 2, 6).transpose(0, 1) * w,
    ),
    "all_gather tiled": (
        lambda x, w: x @ cf.all_gather(w, ("b", "a"), tiled=True),
        (P("b"), P(("b", "a"))),
        P("b"),
        lambda x, w: x @ w,
    ),
    "psum_scatter": (
        lambda x, w: cf.psum_scatter(x @ w, "b", tiled=True),
        (P(None, "b"), P("b")),
        P("b"),
        lambda x, w: x @ w,
    ),
    "psum_scatter untiled": (
        lambda x, w: cf.psum_scatter(x * w, BOTH, scatter_dimension=1),
        (P(BOTH), P()),
        P(BOTH),
        lambda x, w: x.sum(0) * w,
    ),
    "all_to_all": (
        lambda x, w: cf.all_to_all(x * w, "b", 1, 0, tiled=True),
        (P("b"), P()),
        P(None, "b"),
        lambda x, w: x * w,
    ),
    "all_to_all on one dim": (
        lambda x, w: cf.all_to_all((x * w)[0], BOTH, 0, 0)[None],
        (P(BOTH), P()),
        P(BOTH),
        lambda x, w: (x * w).T,
    ),
    "ppermute": (
        lambda x, w: cf.ppermute(x * w, "b", [(0, 1), (1, 2), (2, 0)]),
        (P("b"), P()),
        P("b"),
        lambda x, w: (x * w).roll(2, 0),
    ),
    "ppermute with a gap": (
        lambda x, w: cf.ppermute(x * w, ("b", "a"), [(rank, rank + 1) for rank in range(5)]),
        (P(("b", "a")), P()),
        P(("b", "a")),
        lambda x, w: F.pad((x * w)[:5], (0, 0, 1, 0)),
    ),
    "axis_index": (
        lambda x, w: x * w * cf.axis_index(BOTH) / cf.axis_size("b"),
        (P(BOTH), P()),
        P(BOTH),
        lambda x, w: x * w * torch.arange(6)[:, None] / 3,
    ),
    "a replica handed out in pieces": (lambda x, w: w * w, (P(), P()), P("a"), lambda x, w: (w * w).repeat(2)),
    "grad inside": (inner_gradient, (P("b"), P()), P(), lambda x, w: ((x * w).cos() * x).sum(0)),
    "in place": (
        written_in_place,
        (P("b"), P()),
        P("b"),
        lambda x, w: torch.stack([torch.zeros_like(x[::2]), x[::2] * w], 1).flatten(0, 1),
    ),
}


def arguments():
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((6, 6), (6,)))


def derivatives(fn):
    """The value, a jvp and a vmap of `fn`, and a loss whose gradient needs its second derivative."""

    def loss(args, batch):
        tangents = tuple(x.cos() for x in args)
        first = torch.func.grad(lambda args: fn(*args).sin().sum())(args)
        found = {
            "value": fn(*args),
            "jvp": torch.func.jvp(fn, args, tangents)[1],
            "vmap": torch.func.vmap(fn, in_dims=(1, None))(torch.stack([args[0], tangents[0]], 1), args[1]),
            "grad": first,
        }
        return found["value"].cos().sum() + sum(x.square().sum() for x in first), found

    return loss


def region(name, mesh=None):
    body, in_specs, out_specs, _ = CASES[name]
    return cf.shard_map(body, in_specs=in_specs, out_specs=out_specs, mesh=mesh)


@functools.cache
def expected(name):
    return torch.func.grad(derivatives(CASES[name][3]), has_aux=True)(arguments(), {})


@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_equals_plain_torch(name):
    assert_close(torch.func.grad(derivatives(region(name, MESH)), has_aux=True)(arguments(), {}), expected(name))


@pytest.mark.parametrize("name", CASES)
def test_the_compiled_region_equals_plain_torch(name):
    def work(mesh):
        return cf.unshard(cf.grad(derivatives(region(name)), mesh=mesh, has_aux=True)(arguments(), {}))

    for found in simulate(SIZES, work, alike=True):
        assert_close(found, expected(name))


def test_every_collective_on_real_ranks():
    def work(mesh):
        regions = {name: cf.shard_map(case[0], in_specs=case[1], out_specs=case[2]) for name, case in cases.items()}
        return cf.unshard(cf.jit(lambda *args: {name: fn(*args) for name, fn in regions.items()}, mesh=mesh)(*args))

    cases, args = {name: case for name, case in CASES.items() if case[0].__name__ == "<lambda>"}, arguments()
    for found in on_mesh(SIZES, work):
        assert_close(found, {name: case[3](*args) for name, case in cases.items()})


def megatron(params, batch):
    """One weight is closed over, and the other is an argument."""

    def block(x, down):
        columns = params["up"].unflatten(1, (2, -1)).movedim(1, 0)
        return cf.psum(F.gelu(x @ columns.index_select(0, cf.axis_index("tp")[None])[0]) @ down, "tp")

    x = cf.shard_map(block, in_specs=(P(), P("tp")), out_specs=P())(batch @ params["first"], params["down"])
    return (x @ params["last"]).square().mean()


def test_a_region_composes_with_every_transform():
    torch.manual_seed(0)
    params = {name: torch.randn(6, 6, dtype=torch.float64) for name in ("first", "up", "down", "last")}
    batch = torch.randn(8, 6, dtype=torch.float64)
    loss = stack(megatron, cf.remat, cf.zero(), cf.pipeline(microbatches=2))

    def plain(params):
        return (F.gelu(batch @ params["first"] @ params["up"]) @ params["down"] @ params["last"]).square().mean()

    work = lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh)(params, batch))  # noqa: E731
    for found in simulate({"pp": 2, "dp": 2, "tp": 2}, work, alike=True):
        assert_close(found, torch.func.grad(plain)(params))


@pytest.mark.parametrize(
    ("name", "collectives"),
    [
        ("psum", {"all_reduce": 1}),
        ("psum of a replica", {}),
        ("psum_scatter", {"reduce_scatter": 1}),
        ("all_gather", {"all_gather": 1}),
        ("all_to_all", {"all_to_all": 1}),
    ],
)
def test_each_collective_is_one_of_the_backend(name, collectives):
    def loss(unused, batch, x, w):
        spec = CASES[name][2]
        return unused.sum() + cf.constrain(region(name)(x, w), spec).sum()

    (program,) = gradient_programs(SIZES, loss, torch.ones(()), {}, *arguments(), ranks=[0])
    assert count_collectives(program, least_bytes=16) == collectives


def test_all_to_all_over_two_axes_is_one_exchange_within_each():
    def loss(unused, batch, x, w):
        return unused.sum() + region("all_to_all on one dim")(x, w).sum()

    (program,) = gradient_programs(SIZES, loss, torch.ones(()), {}, *arguments(), ranks=[0])
    assert [each.call.group for each in starts(program, "all_to_all")] == [(0, 3), (0, 1, 2)]


def test_placed_arguments_run_on_their_mesh():
    def work(mesh):
        x, w = arguments()
        return cf.unshard(region("all_to_all")(cf.place(x, P("b"), mesh=mesh), w))

    for found in simulate(SIZES, work):
        assert_close(found, torch.mul(*arguments()))


def test_dropout_differs_between_ranks_only_where_its_input_does():
    body = lambda x, w: (F.dropout(x), F.dropout(w))  # noqa: E731
    dropped = cf.shard_map(body, in_specs=(P("a"), P()), out_specs=(P("a"), P("a")), mesh=cf.Mesh(a=2))
    work = lambda mesh: cf.unshard(cf.jit(dropped, mesh=mesh)(torch.ones(2, 64), torch.ones(1, 64), seed=0))  # noqa: E731
    for x, w in (simulate({"a": 2}, work)[0], dropped(torch.ones(2, 64), torch.ones(1, 64))):
        assert not torch.equal(*x)
        assert torch.equal(*w)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, (grad * x).sum(0)


def test_an_autograd_function_needs_pvary_and_says_so():
    def gradient(mesh, mark):
        scaled = cf.shard_map(lambda x, w: Scale.apply(x, mark(w)), in_specs=(P("a"), P()), out_specs=P("a"))
        return cf.unshard(cf.grad(lambda w, x: scaled(x, w).sum(), mesh=mesh)(*arguments()[::-1]))

    assert_close(simulate({"a": 2}, gradient, lambda w: cf.pvary(w, "a"))[0], arguments()[0].sum(0))
    with pytest.raises(cf.Error, match="pvary"):
        simulate({"a": 2}, gradient, lambda w: w)


@pytest.mark.parametrize(
    ("body", "in_specs", "message"),
    [
        (lambda x: x, P("a"), r"declared the same on all ranks of \['a'\]"),
        (lambda x: cf.psum(x, "c"), P("a"), "no axis 'c'"),
        (lambda x: cf.psum_scatter(x, "a"), P(), "must be 2"),
        (lambda x: cf.psum(x, "a"), P(None, "a"), "does not divide"),
        (lambda x: cf.ppermute(x, "a", [(0, 1), (1, 1)]), P(), "distinct"),
        (lambda x: x, (P(), P()), "not a prefix"),
        (lambda x: cf.shard_map(torch.neg, in_specs=P(), out_specs=P())(x), P(), "inside another"),
    ],
)
def test_a_mistake_is_named_in_both_interpreters(body, in_specs, message):
    fn, x = cf.shard_map(body, in_specs=in_specs, out_specs=P(), mesh=cf.Mesh(a=2)), torch.ones(4, 3)
    with pytest.raises(cf.Error, match=message):
        fn(x)
    with pytest.raises(cf.Error, match=message):
        gradient_programs({"a": 2}, lambda x: fn(x).sum(), x)


def test_a_collective_outside_a_region_is_refused():
    with pytest.raises(cf.Error, match=r"test_shard_map.py.*outside cf.shard_map"):
        cf.psum(torch.ones(1), "a")


def test_torch_distributed_inside_a_loss_is_refused():
    def work(mesh):
        def loss(w):
            dist.all_reduce(total := w.sum())
            return total

        cf.jit(loss, mesh=mesh)(torch.ones(2))

    with pytest.raises(cf.Error, match=r"cf\.psum"):
        on_mesh({"a": 2}, work)


def ring_matmul(x, w):
    count = cf.psum(1, "b")
    out = cf.pvary(torch.zeros(2, count, 2, dtype=x.dtype), "b")
    for turn in range(count):
        out[..., (cf.axis_index("b") - turn) % count, :] = x @ w.T
        w = cf.ppermute(w, "b", [(rank, (rank + 1) % count) for rank in range(count)])
    return out.flatten(1)


def picks(x, w):
    own = cf.axis_index("b")
    return x * w[own] + w.narrow(0, 2 * own, 2) + w[None, 1:3, own].T + w.select(-1, -1 - own) + w[own, own + 1]


def plain_picks(x, w):
    own = torch.arange(6) // 2
    return x * w[own] + w + w[1:3, :3].T.reshape(6, 1) + w.T[-1 - own] + w[own, own + 1, None]


@pytest.mark.parametrize(
    ("body", "spec", "plain"), [(ring_matmul, P("b"), lambda x, w: x @ w.T), (picks, P(), plain_picks)]
)
def test_a_rank_indexes_by_its_own_number(body, spec, plain):
    def loss(fn):
        return lambda args: fn(*args).sin().sum()

    fn = cf.shard_map(body, in_specs=(P("b"), spec), out_specs=P("b"), mesh=cf.Mesh(b=3))
    args = arguments()[0], arguments()[0].cos()
    compiled = simulate({"b": 3}, lambda mesh: cf.unshard(cf.grad(loss(fn), mesh=mesh)(args)), alike=True)
    assert_close([torch.func.grad(loss(fn))(args), *compiled], [torch.func.grad(loss(plain))(args)] * 4)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x if cf.axis_index("a") == 0 else -x,
        lambda x: x[cf.axis_index("a") :],
        lambda x: x * float(cf.ppermute(torch.ones(()), "a", [(0, 1)])),
    ],
)
def test_a_python_value_that_depends_on_the_rank_is_refused(body):
    fn, x = cf.shard_map(body, in_specs=P("a"), out_specs=P("a"), mesh=cf.Mesh(a=2)), torch.ones(4, 3)
    with pytest.raises(cf.Error, match=r"test_shard_map.py.*depends on the rank"):
        fn(x)
    with pytest.raises(cf.Error, match=r"test_shard_map.py.*depends on the rank"):
        gradient_programs({"a": 2}, lambda x: fn(x).sum(), x)


@pytest.mark.parametrize("write", [torch.Tensor.add_, operator.ior])
def test_the_interpreter_names_pvary_for_a_write_that_it_cannot_make(write):
    fn = cf.shard_map(lambda x: write(torch.arange(2), x), in_specs=P("a"), out_specs=P("a"), mesh=cf.Mesh(a=2))
    with pytest.raises(cf.Error, match="pvary"):
        fn(torch.arange(4))


@pytest.mark.parametrize("rows", [8, 10])
def test_microbatches_pass_through_a_region_that_splits_the_batch(rows):
    def plain(params, x):
        return (torch.tanh(x @ params[0]) @ params[1]).square().mean()

    @cf.accumulate(microbatches=4)
    def loss(params, x):
        body = lambda x: cf.pmean((x @ params[1]).square().mean(), "a")  # noqa: E731
        return cf.shard_map(body, in_specs=P("a"), out_specs=P())(torch.tanh(x @ params[0]))

    args = [normal(3, 4), normal(4, 2)], normal(rows, 3)
    for found in simulate({"a": 2}, lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh)(*args)), alike=True):
        assert_close(found, torch.func.grad(plain)(*args))
