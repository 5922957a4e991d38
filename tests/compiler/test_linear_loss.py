"""A linear layer and its cross-entropy become one op, which never holds all the logits."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import (
    MEGATRON,
    assert_close,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    normal,
    peak_bytes,
    stack,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.graph import table

CLASSES = 11


@pytest.fixture
def chunked(monkeypatch):
    """Fuses at any size. For each fusion, lists whether the logits are computed once."""
    found = []
    monkeypatch.setattr(table, "loss_chunks", lambda *args: found.append(args[-1]) or 3)
    return found


def head_params():
    shapes = {"embed": (CLASSES, 4), "head": (CLASSES, 4), "turned": (4, CLASSES), "bias": (CLASSES,)}
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def flat(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def each(p, x, y):
    return flat(x @ p["head"].T, y, reduction="none")


ONCE = {
    "tied": lambda p, x, y: flat(x @ p["embed"].T, y),
    "bias": lambda p, x, y: flat(F.linear(x, p["head"], p["bias"]), y, reduction="sum"),
    "turned, with a late bias": lambda p, x, y: flat(x @ p["turned"] + p["bias"], y),
    "class weights": lambda p, x, y: flat(x @ p["head"].T, y, weight=torch.arange(1.0, CLASSES + 1).double()),
    "ignored class": lambda p, x, y: flat(x @ p["head"].T, y.clamp(min=0), ignore_index=3),
    "weighted rows": lambda p, x, y: (each(p, x, y) * (y.flatten() % 3)).sum() / (y % 3).sum(),
    "shifted": lambda p, x, y: flat(F.linear(x, p["head"], p["bias"])[:, :-1].contiguous(), y[:, 1:]),
    "positions first": lambda p, x, y: flat((x @ p["head"].T).transpose(0, 1), y.T),
    "frozen head": lambda p, x, y: flat(x @ p["head"].detach().T, y),
    "frozen body": lambda p, x, y: flat(x.detach() @ p["head"].T, y),
    "two heads": lambda p, x, y: flat(x @ p["head"].T, y) + flat(x @ p["turned"], y) / 2,
}
WHOLE_CLASSES = {"classes second": lambda p, x, y: F.cross_entropy((x @ p["head"].T)[:, 1:].mT, y[:, :-1])}
TWICE = {
    "focal": lambda p, x, y: ((1 - (-(found := each(p, x, y))).exp()) ** 2 * found).mean(),
    "learned weights": lambda p, x, y: (each(p, x, y) * x.sum(-1).flatten()).mean(),
}
APART = {
    "z-loss": lambda p, x, y: flat(z := x @ p["head"].T, y) + z.logsumexp(-1).square().mean(),
    "smoothing": lambda p, x, y: flat(x @ p["head"].T, y, label_smoothing=0.1),
    "rounded": lambda p, x, y: flat((x @ p["head"].T).bfloat16().double(), y),
    "some classes": lambda p, x, y: flat((x @ p["head"].T)[..., :6], y.clamp(max=5)),
    "softmax over rows": lambda p, x, y: F.nll_loss((x @ p["head"].T).flatten(0, 1).log_softmax(0), y.flatten()),
    "hook": lambda p, x, y: flat((z := x @ p["head"].T, z.register_hook(lambda grad: 2 * grad))[0], y),
}


def headed(head, params, batch):
    return head(params, F.embedding(batch["tokens"], params["embed"]).tanh(), batch["targets"])


def check(sizes, plain, transforms, *args):
    def work(mesh):
        return cf.unshard(cf.value_and_grad(stack(plain, *transforms), mesh=mesh)(*args))

    expected = torch_value_and_grad(plain, *args)
    for found in simulate(sizes, work, alike=True):
        assert_close(found, expected)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", [*ONCE, *TWICE, *WHOLE_CLASSES, *APART])
def test_heads(chunked, name, split):
    loss = functools.partial(headed, (ONCE | TWICE | WHOLE_CLASSES | APART)[name])
    layouts = cf.shard(params={"turned": P(None, "tp"), "*": P("tp")})
    check({"tp": 2 if split else 1}, loss, [layouts], head_params(), gpt_batch())
    assert set(chunked) == (set() if name in APART or (split and name in WHOLE_CLASSES) else {name not in TWICE})


VOCABULARY = cf.shard(params={"embed": P("tp"), **MEGATRON})
PLANS = {
    "zero": ({"dp": 3}, cf.zero(stage=3), cf.accumulate(microbatches=2)),
    "ranks with no rows": ({"dp": 4, "tp": 2}, VOCABULARY, cf.zero(stage=2), cf.accumulate(microbatches=2)),
    "two class axes": ({"dp": 2, "tp": 2}, cf.shard(params={"embed": P(("dp", "tp"))})),
    "sequence": ({"sp": 2}, cf.shard(batch=P(None, "sp"))),
    "remat": ({"tp": 2}, VOCABULARY, cf.remat()),
    "budget": ({}, cf.remat(budget=60_000)),
    "offload": ({"dp": 2}, cf.zero(offload="cpu"), cf.remat(offload="cpu")),
    "gpipe": ({"pp": 2}, cf.remat(), cf.pipeline(microbatches=3, schedule="gpipe")),
    "zb-v": ({"pp": 2, "tp": 2}, VOCABULARY, cf.pipeline(microbatches=4, schedule="zb-v")),
    "zb-h1": ({"pp": 2, "dp": 2}, cf.zero(stage=1), cf.pipeline(microbatches=2, schedule="zb-h1")),
}


@pytest.mark.parametrize("name", PLANS)
def test_under_transforms(chunked, name):
    check(PLANS[name][0] or {"dp": 1}, gpt_loss, PLANS[name][1:], gpt_params(2), gpt_batch())
    assert set(chunked) == {True}


def test_a_loss_that_a_later_stage_reads_is_computed_in_the_forward_pass(chunked):
    def loss(params, batch):
        x = F.embedding(batch["tokens"], params["embed"]) + params["position"]
        early = flat(x @ params["embed"].T, batch["targets"], reduction="none").view(-1, 5, 1)
        x = gpt_block(params["layers"][0], cf.stage_boundary(x)) + early.detach()
        return flat(x @ params["embed"].T, batch["targets"]) + early.mean()

    check({"pp": 2}, loss, [cf.pipeline(microbatches=2)], gpt_params(1), gpt_batch())
    assert set(chunked) == {False, True}


def test_training_with_metrics_and_evaluation(chunked):
    def work(mesh):
        loss = stack(gpt_loss, VOCABULARY, cf.accumulate(microbatches=2))
        step = cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh)
        return train(step, params, batches), cf.jit(loss, mesh=mesh)(params, batches[0])

    params, batches = gpt_params(1), [gpt_batch(seed) for seed in range(2)]
    expected = torch_train(gpt_loss, params, batches)
    assert_close(simulate({"tp": 2}, work, alike=True)[1], (expected, expected[0][0]))
    assert chunked


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, None), (torch.float16, 1024.0)])
def test_narrow_dtypes_round_no_worse(monkeypatch, dtype, scale):
    plain = functools.partial(headed, lambda p, x, y: flat(F.linear(x, p["head"], p["bias"]).float(), y))
    params, batch, errors = {name: x.float() for name, x in head_params().items()}, gpt_batch(rows=64), []
    expected = torch_value_and_grad(plain, params, batch)[1]
    for chunks in (0, 8):
        monkeypatch.setattr(table, "loss_chunks", lambda *_, chunks=chunks: chunks)
        found = cf.grad(cf.precision(plain, compute=dtype, loss_scale=scale))(params, batch)
        errors.append(sum((found[name] - x).norm() for name, x in expected.items()))
    assert errors[1] != errors[0]
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("name", ["shifted", "classes second"])
def test_gradients_alone(chunked, name):
    loss, args = functools.partial(headed, (ONCE | WHOLE_CLASSES)[name]), (head_params(), gpt_batch())
    assert_close(cf.grad(loss)(*args), torch_value_and_grad(loss, *args)[1])
    assert chunked == [True]


def test_logits_that_are_returned_stay_whole(chunked):
    def loss(params, batch):
        logits = F.embedding(batch["tokens"], params["embed"]) @ params["head"].T
        return flat(logits, batch["targets"]), logits

    found, _ = cf.value_and_grad(loss, has_aux=True)(head_params(), gpt_batch())
    assert_close(found, loss(head_params(), gpt_batch()))
    assert not chunked


@pytest.mark.parametrize("bias", [False, True])
def test_rows_of_zeros_among_the_logits(chunked, bias):
    def head(p, x, y):
        logits = F.linear(x.flatten(0, 1), p["head"], p["bias"] if bias else None)
        late = logits.new_zeros(logits.shape)
        late[1:] = logits[:-1]
        return F.cross_entropy(late, y.flatten())

    loss, args = functools.partial(headed, head), (head_params(), gpt_batch())
    assert_close(cf.jit(loss)(*args), loss(*args))


def test_each_gather_of_a_split_vocabulary_travels_during_a_matmul(chunked):
    loss = cf.shard(functools.partial(headed, ONCE["frozen body"]), params={"head": P("tp")})
    program = gradient_programs({"tp": 2}, loss, head_params(), gpt_batch(), ranks=[0])[0]
    steps = program.instructions
    starts = [at for at, each in enumerate(steps) if getattr(each.call, "kind", "") == "all_gather"]
    assert len(starts) == 3
    for start in starts:
        wait = next(at for at, each in enumerate(steps) if each.args == (steps[start].results,))
        assert any("mm" in getattr(each.call, "__name__", "") for each in steps[start:wait])


def test_a_target_out_of_range_is_an_error(chunked):
    batch = gpt_batch()
    batch["targets"][0, 0] = CLASSES
    with pytest.raises(RuntimeError, match="out of bounds"):
        cf.grad(functools.partial(headed, ONCE["tied"]))(head_params(), batch)


@pytest.mark.parametrize("sizes", [{"tp": 1}, {"tp": 2}])
def test_a_real_size_holds_few_logits_and_takes_three_matmuls(monkeypatch, sizes):
    def program():
        loss = cf.shard(lambda p, b: F.cross_entropy(p["x"] @ p["w"].T, b["y"]), params={"w": P("tp")})
        return gradient_programs(sizes, loss, params, batch, ranks=[0])[0]

    def flops(program):
        pairs = [each.args[-2:] for each in program.instructions if "mm" in getattr(each.call, "__name__", "")]
        return sum(left.shape[0] * left.shape[1] * right.shape[1] for left, right in pairs)

    params = {"w": torch.empty(50257, 64, device="meta"), "x": torch.empty(4096, 64, device="meta")}
    batch = {"y": torch.zeros(4096, dtype=torch.int64)}
    fused = program()
    monkeypatch.setattr(table, "loss_chunks", lambda *_: 0)
    assert peak_bytes(fused) < peak_bytes(apart := program()) / 6
    assert flops(fused) == flops(apart) > 0
