"""Keyed random ops: their distributions, their independence, and their pieces."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close
from simulator import simulate

import colofunc as cf
from colofunc import P

COUNT = 20_000
distributions = torch.distributions


def blank(dtype=torch.float64):
    return torch.empty(COUNT, dtype=dtype)


def full(value):
    return torch.full((COUNT,), value, dtype=torch.float64)


DRAWS = {
    "rand": lambda: torch.rand(COUNT),
    "rand in half precision": lambda: torch.rand(COUNT, dtype=torch.float16),
    "rand_like": lambda: torch.rand_like(blank()),
    "rand with out": lambda: torch.rand(COUNT, out=blank()),
    "uniform_": lambda: blank().uniform_(-2, 3),
    "uniform_ of a view": lambda: torch.zeros(COUNT, 2)[:, 1].uniform_(),
    "randn": lambda: torch.randn(COUNT),
    "randn_like": lambda: torch.randn_like(blank()),
    "normal_": lambda: blank().normal_(1, 2),
    "normal of numbers": lambda: torch.normal(1.0, 2.0, (COUNT,)),
    "normal of tensors": lambda: torch.normal(full(1), full(3)),
    "log_normal_": lambda: blank().log_normal_(0.5, 2),
    "exponential_": lambda: blank().exponential_(3),
    "cauchy_": lambda: blank().cauchy_(1, 2),
    "geometric_": lambda: blank().geometric_(0.3),
    "randint": lambda: torch.randint(-3, 4, (COUNT,)),
    "large randint": lambda: torch.randint(2**50, (COUNT,)),
    "randint_like": lambda: torch.randint_like(blank(), 5),
    "random_ to a bound": lambda: blank(torch.int64).random_(7),
    "random_": lambda: blank(torch.int32).random_(),
    "random_ of floats": lambda: blank(torch.float32).random_(),
    "random_ from a bound": lambda: blank(torch.uint8).random_(200, None),
    "bernoulli": lambda: torch.bernoulli(full(0.2)),
    "bernoulli_": lambda: blank().bernoulli_(0.7),
    "bernoulli_ of a tensor": lambda: blank().bernoulli_(full(0.7)),
    "randperm": lambda: torch.randperm(COUNT)[: COUNT // 2],
    "multinomial": lambda: torch.multinomial(torch.tensor([1.0, 0, 5, 2]), COUNT, replacement=True),
    "multinomial of rows": lambda: torch.multinomial(torch.tensor([1.0, 0, 5, 2]).expand(COUNT, 4), 1),
    "multinomial without replacement": lambda: torch.tensor([1.0, 0, 5, 2]).expand(COUNT, 4).multinomial(2)[:, 1],
    "dropout": lambda: F.dropout(full(1), 0.3),
    "dropout in place": lambda: F.dropout(full(1), 0.5, inplace=True),
    "dropout of everything": lambda: F.dropout(full(1), 1.0),
    "dropout1d": lambda: F.dropout1d(torch.ones(COUNT, 1, 2), 0.25).sum(-1),
    "alpha_dropout": lambda: F.alpha_dropout(full(1), 0.3, training=True).round(decimals=6),
    "gumbel_softmax": lambda: F.gumbel_softmax(torch.tensor([0.0, 1]).expand(COUNT, 2))[:, 0],
    "rrelu": lambda: F.rrelu(full(-1), training=True),
    "categorical": lambda: distributions.Categorical(logits=torch.tensor([0.0, 1, 2])).sample((COUNT,)),
    "laplace": lambda: distributions.Laplace(full(1), 2).rsample(),
    "gamma": lambda: distributions.Gamma(full(2.5), 2).rsample(),
    "small gamma": lambda: distributions.Gamma(full(0.1), 1).rsample(),
    "beta": lambda: distributions.Beta(full(0.4), 2).rsample(),
    "under vmap": lambda: torch.func.vmap(lambda x: x + torch.randn(()), randomness="different")(full(0)),
}


def distance(a, b):
    """Between two samples' distribution functions, in units of its usual size (Kolmogorov and Smirnov's statistic)."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    below = [torch.searchsorted(x, torch.cat([a, b]), right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max() * math.sqrt(len(a) / 2)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_distribution_is_torchs(draw):
    torch.manual_seed(0)
    found, expected = cf.jit(draw)(seed=1), draw()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert distance(found, expected) < 2.2  # one in ten thousand honest samples would exceed it


def assert_independent(rows):
    """No two rows are correlated, nor are their sizes."""
    for each in (rows, rows.abs()):
        assert torch.corrcoef(each).fill_diagonal_(0).abs().max() < 5.5 / math.sqrt(rows.shape[1])


def test_sites_and_seeds_are_independent():
    draw = cf.jit(lambda: torch.stack([torch.randn(4096) for _ in range(8)]))
    assert_independent(torch.cat([draw(seed=seed) for seed in (0, 1, 2, -1, 2**32, 2**40)]))
    assert torch.equal(draw(seed=5), draw(seed=5))


def test_rows_columns_and_neighbours_are_independent():
    noise = cf.jit(lambda: torch.randn(8, 64, 512))(seed=0)
    assert_independent(noise.flatten(0, 1))
    assert_independent(noise.flatten(0, 1).T)
    assert_independent(torch.stack([noise.flatten().roll(shift) for shift in (0, 1, 2, 512, 513, 64 * 512)]))


def test_steps_and_chunks_are_independent():
    def loss(w, x):
        return w.sum(), torch.randn_like(x)

    found, x = [], torch.zeros(2, 4096)
    step = cf.train_step(cf.accumulate(loss, microbatches=2, per_microbatch=True), cf.optim.sgd(0.1), has_aux=True)
    for seed in (0, 1):
        state = step.init(torch.ones(2), x, seed=seed)
        for _ in range(3):
            state, metrics = step(state, x)
            found.append(cf.unshard(metrics["aux"]))
    assert_independent(torch.cat(found))


@pytest.mark.parametrize("spec", [P("a", "b"), P(None, None, ("a", "b")), P("b", None, "a")])
def test_any_piece_equals_that_of_the_whole(spec):
    def draw(x):
        noise = torch.randn_like(x), torch.rand_like(x), torch.randint_like(x, 9), F.dropout(x), x.div(2).bernoulli()
        return [x * each for each in noise]

    x = torch.ones(2, 5, 7, dtype=torch.float64)
    sharded = cf.shard(draw, params=spec)
    found = simulate({"a": 3, "b": 2}, lambda mesh: cf.unshard(cf.jit(sharded, mesh=mesh)(x, seed=3)), alike=True)
    torch.testing.assert_close(found[-1], cf.jit(draw)(x, seed=3), rtol=1e-14, atol=0)


@pytest.mark.parametrize("drop", [F.dropout, F.dropout1d, lambda x: F.rrelu(-x, training=True)])
def test_the_backward_pass_has_the_forwards_mask(drop):
    def loss(x):
        return (y := cf.remat(drop)(x)).sum(), y

    x = torch.ones(4, 8, 2, dtype=torch.float64)
    grad, y = cf.grad(loss, has_aux=True)(x, seed=0)
    assert y.unique().numel() > 1
    assert_close(grad, y)


@pytest.mark.parametrize(
    ("draw", "seed", "message"),
    [
        (lambda: torch.rand(2), None, "has no seed"),
        (lambda: torch.rand(2, generator=torch.Generator()), 0, "torch.Generator"),
        (lambda: torch.poisson(torch.ones(2)), 0, "poisson, which has no keyed form"),
    ],
)
def test_refusals(draw, seed, message):
    with pytest.raises(cf.Error, match=f"test_random.py.*{message}"):
        cf.jit(draw)(seed=seed)
