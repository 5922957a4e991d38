"""What each transform promises beyond keeping the numbers, which the random programs check."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, gradient_programs, mlp_batch, mlp_loss, mlp_params, normal, stack, torch_train, train
from simulator import on_ranks

import colofunc as cf
from colofunc import P


def test_any_order_gives_the_same_program():
    transforms = [
        cf.shard(params={"up": P(None, "tp")}),
        cf.shard(params={"down": P("tp")}),
        cf.zero(),
        cf.pipeline(microbatches=2),
        cf.accumulate(microbatches=2),
        cf.remat,
    ]
    sizes, args = {"pp": 2, "dp": 2, "tp": 2}, (mlp_params(), mlp_batch(rows=8))
    orders = itertools.islice(itertools.permutations(transforms), 0, None, 101)
    assert len({gradient_programs(sizes, stack(mlp_loss, *order), *args, ranks=[0])[0].digest for order in orders}) == 1


def _pieces(loss, mesh, params, batch):
    state = cf.train_step(loss, cf.optim.adamw(1), mesh=mesh).init(params, batch)
    found = state.params, cf.grad(loss)(state.params, batch), state.opt_state.mu
    return [{name: x.numel() for name, x in tree.items()} for tree in cf.local(found)]


@pytest.mark.parametrize(("stage", "sizes"), [(1, [24, 24, 12]), (2, [24, 12, 12]), (3, [12, 12, 12])])
@on_ranks(dp=2)
def test_each_stage_of_zero_splits_one_more_thing(mesh, stage, sizes):
    loss = cf.zero(lambda params, x: (x @ params["w"]).square().sum(), stage=stage)
    assert _pieces(loss, mesh, {"w": normal(3, 8)}, normal(2, 3)) == [{"w": size} for size in sizes]


@on_ranks(tp=2)
def test_the_first_glob_wins_and_other_leaves_are_replicated(mesh):
    params = {"a.w": normal(2, 4), "b.w": normal(2, 4), "c": normal(2, 4)}

    def shapes(specs):
        loss = cf.shard(lambda params, _: sum(params.values()).square().sum(), params=specs)
        return [tuple(x.shape) for x in cf.local(cf.grad(loss, mesh=mesh)(params, {})).values()]

    assert shapes({"a/w": P("tp"), "*.w": P(None, "tp")}) == [(1, 4), (2, 2), (2, 4)]
    assert shapes(lambda path, leaf: P(None, "tp") if path == "c" and leaf.dim() == 2 else P()) == [
        (2, 4),
        (2, 4),
        (2, 2),
    ]


def _chain(params, x, marks=()):
    for name, w in params.items():
        x = (x @ w).tanh()
        x = cf.stage_boundary(x) if name in marks else x
    return x.square().mean()


@pytest.mark.parametrize(("marks", "first"), [("", "ab"), ("a", "a"), ("c", "abc"), ("abc", "ab")])
@on_ranks(pp=2)
def test_a_pipeline_cuts_among_the_marks_or_else_by_cost(mesh, marks, first):
    loss = cf.pipeline(lambda params, x: _chain(params, x, marks), microbatches=2)
    for sizes in _pieces(loss, mesh, {name: normal(64, 64) for name in "abcd"}, normal(32, 64)):
        assert sizes == {name: 64 * 64 * ((name in first) == (cf.rank() == 0)) for name in "abcd"}


def _normed(params, batch):
    hidden = F.batch_norm(batch["x"] @ params["up"], params["mean"].detach(), params["var"].detach(), training=True)
    params["seen"] += len(hidden)
    return (hidden.tanh() @ params["down"] - batch["y"]).square().mean()


@pytest.mark.parametrize(
    ("chunks", "transforms"),
    [
        (1, [cf.zero(), cf.remat]),
        (1, [cf.zero(), cf.pipeline(microbatches=1)]),
        (3, [cf.zero(), cf.accumulate(microbatches=3, per_microbatch=True)]),
        (3, [cf.shard(batch=P("dp")), cf.remat, cf.pipeline(microbatches=3, per_microbatch=True)]),
    ],
)
@on_ranks(pp=2, dp=2)
def test_statistics_are_carried_and_updated_once_for_each_chunk(mesh, chunks, transforms):
    def plain(params, batch):
        parts = zip(batch["x"].chunk(chunks), batch["y"].chunk(chunks))
        return sum(_normed(params, {"x": x, "y": y}) for x, y in parts) / chunks

    params = {**mlp_params(), "mean": normal(5), "var": normal(5).exp(), "seen": torch.tensor(0)}
    batches = [mlp_batch(seed, rows=9) for seed in range(2)]
    step = cf.train_step(stack(_normed, *transforms), cf.optim.adamw(1e-2), mesh=mesh)
    assert_close(train(step, params, batches), torch_train(plain, params, batches))


def test_per_microbatch_is_the_mean_of_the_chunks_losses_when_called_eagerly():
    loss, x = cf.accumulate(lambda w, x: (w * x).max(), microbatches=2, per_microbatch=True), torch.arange(4.0)
    assert loss(torch.tensor(2.0), x) == (2 + 6) / 2 and torch.func.grad(loss)(torch.tensor(2.0), x) == (1 + 3) / 2


def _contrastive(params, batch):
    hidden = batch["x"] @ params["up"]
    return F.cross_entropy(hidden @ hidden.T, torch.arange(len(hidden)))


def _centred(params, batch):
    hidden = batch["x"] @ params["up"]
    return (hidden - hidden.mean(0)).square().mean()


IN_TWO = cf.accumulate(microbatches=2)
MISTAKES = {
    "test_transforms.py.*per_microbatch=True": lambda: IN_TWO(_centred),
    "test_transforms.py.*contrastive": lambda: cf.pipeline(_contrastive, microbatches=2),
    "combines samples": lambda: IN_TWO(lambda *args: mlp_loss(*args).sqrt()),
    r"equal chunks.*\n  x  float64\[5, 3\]": lambda: cf.accumulate(mlp_loss, microbatches=2, per_microbatch=True),
    "applied twice": lambda: IN_TWO(IN_TWO(mlp_loss)),
    "positive integer": lambda: cf.accumulate(microbatches=0),
    "no schedule 'fast'": lambda: cf.pipeline(microbatches=2, schedule="fast"),
    "need 2 stage_boundary": lambda: cf.pipeline(lambda p, b: _chain({"u": p["up"]}, b["x"], "u"), microbatches=1),
    "stages need for themselves": lambda: cf.pipeline(cf.zero(mlp_loss, axis="pp"), microbatches=2),
    "stage must be": lambda: cf.zero(stage=0),
    "no axis 'data'": lambda: cf.zero(mlp_loss, axis="data"),
    "match nothing:\n  'upp'(.|\n)*nearest paths are:\n  up": lambda: cf.shard(mlp_loss, params={"upp": P("dp")}),
    r"bias  float64\[5\].*pattern '\*'": lambda: cf.shard(mlp_loss, params={"*": P(None, "dp")}),
    "not a P": lambda: cf.shard(params={"up": "dp"}),
    "only one dim": lambda: cf.shard(cf.shard(mlp_loss, batch=P("dp")), batch=P(None, "dp")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(cf.Error, match=message):
        gradient_programs({"pp": 3, "dp": 2}, MISTAKES[message](), mlp_params(), mlp_batch())
