import optree
import pytest
import torch
from harness import assert_close, mlp_batch, mlp_loss, mlp_params, normal, stack, torch_train, train
from simulator import simulate

import colofunc as cf
from colofunc import P, optim

BATCHES = [mlp_batch(seed) for seed in range(4)]


def _warming(optimizer):
    """A rate of 0.1 * (step + 1)."""
    rates = iter(range(1, 100))
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.1 * next(rates)))
    return optimizer


def _decaying_matrices(leaves):
    groups = [{"params": [x], "weight_decay": 0.5 * (x.dim() > 1)} for x in leaves]
    return torch.optim.AdamW(groups, 0.1)


def _masked(mask):
    return optim.adamw(0.1, weight_decay=0.5, mask=mask), _decaying_matrices, None


# name: (ours, torch's, the norm to clip to)
PAIRS = {
    "sgd": (optim.sgd(0.1), lambda x: torch.optim.SGD(x, 0.1), None),
    "momentum": (optim.sgd(0.1, 0.9), lambda x: torch.optim.SGD(x, 0.1, 0.9), None),
    "nesterov": (optim.sgd(0.1, 0.9, nesterov=True), lambda x: torch.optim.SGD(x, 0.1, 0.9, nesterov=True), None),
    "sgd with a schedule": (optim.sgd(lambda n: 0.1 * (n + 1)), lambda x: _warming(torch.optim.SGD(x)), None),
    "adamw": (
        optim.adamw(0.1, 0.8, 0.9, 1e-3, weight_decay=0.2),
        lambda x: torch.optim.AdamW(x, 0.1, (0.8, 0.9), 1e-3, 0.2),
        None,
    ),
    "adamw with a schedule": (optim.adamw(lambda n: 0.1 * (n + 1)), lambda x: _warming(torch.optim.AdamW(x)), None),
    "mask as a function": _masked(lambda params: optree.tree_map(lambda x: x.dim() > 1, params)),
    "mask as a tree": _masked({"up": True, "bias": False, "down": True}),
    "mask as globs": _masked({"b*": False, "*": True}),
    "adam": (optim.adam(0.1), lambda x: torch.optim.Adam(x, 0.1), None),
    "clipped": (optim.chain(optim.clip_by_global_norm(0.3), optim.sgd(0.1)), lambda x: torch.optim.SGD(x, 0.1), 0.3),
    "not clipped": (optim.chain(optim.clip_by_global_norm(99), optim.sgd(0.1)), lambda x: torch.optim.SGD(x, 0.1), 99),
}


def by_hand(optimizer, params, loss=mlp_loss):
    state = optimizer.init(params)
    for batch in BATCHES:
        updates, state = optimizer.update(torch.func.grad(loss)(params, batch), state, params)
        params = optim.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", PAIRS)
def test_an_optimizer_equals_torchs_eagerly_and_in_a_step(name):
    ours, theirs, clip = PAIRS[name]
    expected = torch_train(mlp_loss, mlp_params(), BATCHES, theirs, clip)
    assert_close(by_hand(ours, mlp_params()), expected[1])

    def work(mesh):
        return train(cf.train_step(cf.zero(mlp_loss, stage=1), ours, mesh=mesh), mlp_params(), BATCHES)

    assert_close(simulate({"dp": 3}, work, alike=True), [expected] * 3)


def test_an_optimizer_runs_eagerly_on_placed_leaves():
    def work(mesh):
        optimizer = optim.chain(optim.clip_by_global_norm(0.3), optim.adamw(1e-2))
        return cf.unshard(by_hand(optimizer, cf.place(mlp_params(), P("dp"), mesh=mesh), cf.zero(mlp_loss)))

    assert_close(simulate({"dp": 2}, work), [torch_train(mlp_loss, mlp_params(), BATCHES, clip=0.3)[1]] * 2)


def _whole_leaves():
    """Wrong on pieces: it has a factored state, a norm, a matrix product, and no update for one leaf."""

    def init(params):
        return {name: x.new_zeros(x.shape[-1]) for name, x in params.items()}

    def update(grads, state, params):
        state = {name: state[name] / 2 + g.reshape(-1, g.shape[-1]).square().mean(0) for name, g in grads.items()}
        updates = {name: -0.1 * g * params[name].norm() / (1 + state[name]) for name, g in grads.items()}
        return {**updates, "up": updates["up"] @ grads["up"].T @ grads["up"], "down": None}, state

    return optim.GradientTransformation(init, update)


def test_a_users_optimizer_sees_whole_leaves_on_any_layout():
    def work(mesh):
        loss = stack(mlp_loss, cf.shard(params={"up": P(None, "tp")}), cf.zero(), cf.pipeline(microbatches=2))
        return train(cf.train_step(loss, _whole_leaves(), mesh=mesh), mlp_params(), BATCHES)[1]

    assert_close(simulate({"pp": 2, "dp": 2, "tp": 2}, work, alike=True), [by_hand(_whole_leaves(), mlp_params())] * 8)


def test_leaves_of_several_dtypes_keep_them():
    def loss(params, batch):
        return sum((x.double() * batch).square().sum() for x in params)

    params = [normal(4).to(dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16)] + [normal().float()]
    step = cf.train_step(loss, optim.chain(optim.clip_by_global_norm(1e3), optim.adamw(lambda step: 0.1 + 0 * step)))
    expected = torch_train(loss, params, [normal(4)], lambda x: torch.optim.AdamW(x, 0.1))[1]
    for found, x in zip(train(step, params, [normal(4)])[1], expected):
        torch.testing.assert_close(found, x)


def test_adams_direction_survives_float16():
    optimizer, grad = optim.scale_by_adam(), torch.tensor([0, 1e-4], dtype=torch.float16)
    assert optimizer.update(grad, optimizer.init(grad))[0].tolist() == [0, 1]


MISTAKES = {
    "learning_rate": lambda: optim.sgd(-1),
    "needs a momentum": lambda: optim.sgd(1, nesterov=True),
    "b2": lambda: optim.adamw(1, b2=1),
    "max_norm": lambda: optim.clip_by_global_norm("1"),
    "norm_type": lambda: optim.clip_by_global_norm(1, norm_type=1),
    "needs init and update": lambda: optim.chain([optim.sgd(1)]),
    r"bias  float64\[5\]\nGive them another": lambda: optim.muon(1).init(mlp_params()),
    "three numbers": lambda: optim.muon(1, 0.95),
    "'b' for the leaf up": lambda: optim.partition({"a": optim.sgd(1)}, {"up": "b", "*": "a"}).init(mlp_params()),
    "match nothing": lambda: by_hand(optim.adamw(1, mask={"*/gain": False, "*": True}), mlp_params()),
    "has no average": lambda: optim.averaged_params(optim.sgd(1).init(mlp_params()), mlp_params()),
    "needs the params": lambda: optim.adamw(1).update(mlp_params(), optim.adamw(1).init(mlp_params())),
    "for the leaf bias": lambda: by_hand(optim.adamw(1, mask={"up": True}), mlp_params()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(cf.Error, match=message):
        MISTAKES[message]()
