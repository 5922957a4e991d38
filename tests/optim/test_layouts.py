"""Every optimizer against torch's, or its paper's, on a model with tied weights and no even size."""

import math
import warnings

import optree
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, normal, peak_bytes, stack, step_programs, torch_train, train
from simulator import simulate
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import colofunc as cf
from colofunc import P, optim

BATCHES = [torch.randint(7, (2, 9), generator=torch.Generator().manual_seed(seed)).T for seed in range(3)]
TP = cf.shard(params={"up": P(None, "tp"), "bias": P("tp"), "down": P("tp"), "embed": P("tp")})
LAYOUTS = [
    ({"dp": 3}, [cf.zero(stage=1)]),
    ({"dp": 2, "tp": 2}, [TP, cf.zero(stage=3)]),
    ({"pp": 2, "dp": 2}, [cf.zero(stage=2), cf.pipeline(microbatches=2)]),
]


def make_params():
    weights = {"embed": normal(7, 5), "up": normal(5, 9), "down": normal(9, 5, seed=1), "gain": normal()}
    return {**weights, "bias": torch.zeros(9).double()}


def loss(params, batch):
    x = cf.stage_boundary((params["embed"][batch[:, 0]] @ params["up"] + params["bias"]).tanh())
    return F.cross_entropy(params["gain"] * (x @ params["down"]) @ params["embed"].T, batch[:, 1])


def rising(step):
    return 0.1 * (step + 1)


def matrices(params):
    return optree.tree_map(lambda x: x.dim() == 2, params)


class Plain:
    """A torch optimizer from `rule(step, weight, grad, state)`, which gives what to subtract."""

    def __init__(self, leaves, rule):
        self.states, self.rule, self.count = {x: {} for x in leaves}, rule, 0

    def zero_grad(self):
        for x in self.states:
            x.grad = None

    def step(self):
        for x, state in self.states.items():
            x.data -= self.rule(self.count, x.data, x.grad, state)
        self.count += 1


def lamb(step, w, g, state):
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    u = m / (1 - 0.9 ** (step + 1)) / ((v / (1 - 0.999 ** (step + 1))).sqrt() + 1e-6) + 0.2 * (w.dim() == 2) * w
    return rising(step) * (w.norm() / u.norm() if w.norm() and u.norm() else 1) * u


def lars(step, w, g, state):
    ratio = 0.5 * w.norm() / (g.norm() + 0.2 * w.norm() + 1e-3) if w.norm() and g.norm() and w.dim() else 1
    state["v"] = 0.9 * state.get("v", 0) + rising(step) * ratio * (g + 0.2 * w)
    return state["v"]


def hooked(optimizer, before):
    """Calls `before(step, group)` ahead of each step."""
    steps = iter(range(99))
    optimizer.register_step_pre_hook(lambda *_: before(next(steps), optimizer.param_groups[0]) and None)
    return optimizer


class MuonAndAdam:
    def __init__(self, leaves, **options):
        others = torch.optim.Adam([x for x in leaves if x.dim() != 2], 0.1)
        self.both = torch.optim.Muon([x for x in leaves if x.dim() == 2], 0.1, **options), others

    def __getattr__(self, name):
        return lambda: [getattr(each, name)() for each in self.both]


def muon_and_adam(labels, **options):
    return optim.partition({True: optim.muon(0.1, **options), False: optim.adam(0.1)}, labels)


def clipped(clip, *args):
    return lambda x: hooked(torch.optim.SGD(x, 0.5), lambda step, group: clip(group["params"], *args))


PAIRS = {
    "sgd": (
        optim.sgd(0.1, rising, True, weight_decay=0.2),
        lambda x: hooked(torch.optim.SGD(x, 0.1, 1, 0, 0.2, True), lambda n, group: group.update(momentum=rising(n))),
    ),
    "adam": (optim.adam(0.1, weight_decay=0.2), lambda x: torch.optim.Adam(x, 0.1, weight_decay=0.2)),
    "adamw": (
        optim.adamw(0.1, weight_decay=rising),
        lambda x: hooked(torch.optim.AdamW(x, 0.1), lambda n, group: group.update(weight_decay=rising(n))),
    ),
    "adamw in parts": (
        optim.chain(optim.scale_by_adam(), optim.add_decayed_weights(rising), optim.scale(-0.1)),
        lambda x: hooked(torch.optim.AdamW(x, 0.1), lambda n, group: group.update(weight_decay=rising(n))),
    ),
    "lamb": (optim.lamb(rising, weight_decay=0.2, mask=matrices), lambda x: Plain(x, lamb)),
    "lars": (optim.lars(rising, 0.2, True, 0.5, 1e-3, {"g*": False, "*": True}), lambda x: Plain(x, lars)),
    "muon": (muon_and_adam(matrices), MuonAndAdam),
    "muon with options": (
        muon_and_adam({"[bg]*": False, "*": True}, beta=0.5, nesterov=False, adjust_lr_fn="match_rms_adamw"),
        lambda x: MuonAndAdam(x, momentum=0.5, nesterov=False, adjust_lr_fn="match_rms_adamw"),
    ),
    "largest element": (
        optim.chain(optim.clip_by_global_norm(0.05, norm_type=math.inf), optim.sgd(0.5)),
        clipped(torch.nn.utils.clip_grad_norm_, 0.05, math.inf),
    ),
    "each element": (optim.chain(optim.clip(0.05), optim.sgd(0.5)), clipped(torch.nn.utils.clip_grad_value_, 0.05)),
    "masked": (
        optim.chain(optim.masked(optim.set_to_zero(), matrices), optim.sgd(0.1)),
        lambda x: Plain(x, lambda step, w, g, state: 0.1 * g * (w.dim() != 2)),
    ),
}


def elements(tree):
    return sum(x.numel() for x in optree.tree_leaves(tree) if x.dim())


@pytest.mark.parametrize("name", PAIRS)
def test_an_optimizer_is_the_same_eagerly_and_on_every_layout(name):
    ours, theirs = PAIRS[name]
    expected = torch_train(loss, make_params(), BATCHES, theirs)[1]
    state = ours.init(params := make_params())
    for batch in BATCHES:
        updates, state = ours.update(torch.func.grad(loss)(params, batch), state, params)
        params = optim.apply_updates(params, updates)
    assert_close(params, expected)

    def work(mesh, transforms):
        step = cf.train_step(stack(loss, *transforms), ours, mesh=mesh)
        state = step.init(make_params(), BATCHES[0])
        for batch in BATCHES:
            state, _ = step(state, batch)
        return cf.unshard(state.params), elements(cf.local(state.opt_state))

    reads_whole_leaves = name in ("lamb", "lars", "muon", "largest element")
    for sizes, transforms in LAYOUTS if reads_whole_leaves else [LAYOUTS[list(PAIRS).index(name) % len(LAYOUTS)]]:
        with warnings.catch_warnings(action="error"):  # as an op with no rule would give
            found, held = zip(*simulate(sizes, work, transforms, alike=True))
        assert_close(found, [expected] * len(found))
        assert sum(held) <= elements(state) * (1.3 if "pp" in sizes else 1)  # two stages hold the tied leaf


def test_muon_rounds_alike_when_it_runs_eagerly_on_placed_leaves():
    def work(mesh):
        grad = cf.place(normal(5, 9), P(None, "dp"), mesh=mesh)
        return cf.unshard(direction(grad))

    def direction(grad):
        optimizer = optim.apply_if_finite(optim.scale_by_muon())
        return optimizer.update(grad, optimizer.init(grad))[0]

    with warnings.catch_warnings(action="error"):
        assert_close(simulate({"dp": 2}, work), [direction(normal(5, 9))] * 2)


def test_muon_can_be_differentiated_inside_a_loss():
    def inner_step(w, x):
        optimizer = optim.muon(0.1, dtype=torch.float64)
        return (optimizer.update(w * x, optimizer.init(w), w)[0] * x).sum()

    assert torch.autograd.gradcheck(inner_step, (normal(2, 3).requires_grad_(), normal(2, 3, seed=1)))
    args = normal(2, 3), normal(2, 3, seed=1)
    assert_close(cf.grad(inner_step)(*args), torch.func.grad(inner_step)(*args))


@pytest.mark.parametrize("decay", [0.7, None])
def test_the_average_of_weights_equals_torchs(decay):
    model = torch.nn.ParameterDict(make_params())
    model["up"].requires_grad_(False)
    average = AveragedModel(model, multi_avg_fn=decay and get_ema_multi_avg_fn(decay))
    theirs = torch.optim.AdamW(model.parameters(), 0.1)
    for batch in BATCHES:
        theirs.zero_grad()
        loss(model, batch).backward()
        theirs.step()
        average.update_parameters(model)

    def work(mesh):
        optimizer = optim.apply_if_finite(optim.chain(optim.adamw(0.1), optim.track_average(decay)))
        step = cf.train_step(stack(loss, *LAYOUTS[2][1], cf.freeze(params="up")), optimizer, mesh=mesh)
        state = step.init(make_params(), BATCHES[0])
        assert_close(cf.unshard(optim.averaged_params(state.opt_state, state.params)), make_params())
        for batch in BATCHES:
            state, _ = step(state, batch)
        return cf.unshard(optim.averaged_params(state.opt_state, state.params))

    assert_close(simulate(LAYOUTS[2][0], work), [dict(average.module.items())] * 4)


def test_an_average_of_bfloat16_weights_keeps_small_terms():
    optimizer, params = optim.track_average(0.999), torch.ones(1, dtype=torch.bfloat16)
    state = optimizer.update(0 * params, optimizer.init(params), params)[1]
    assert optimizer.update(params, state, params)[1].average.item() == pytest.approx(1.001)


@pytest.mark.parametrize(("sizes", "transforms"), LAYOUTS)
def test_metrics_count_each_element_once(sizes, transforms):
    def metrics(grads, updates, params):
        norms = {"two": optim.global_norm(grads), "largest": optim.global_norm(grads, norm_type=math.inf)}
        return {**norms, "weights": optim.global_norm(params), "zeros": optim.count_zeros(grads)}

    def work(mesh):
        step = cf.train_step(stack(fn, *transforms), optim.adamw(1), mesh=mesh, metrics=metrics)
        return step(step.init(params, BATCHES[0]), BATCHES[0])[1]

    fn, params = cf.freeze(loss, params="bias"), make_params()
    params["down"][2] = 0  # so that a column of another gradient is zero
    flat, weights = (
        torch.cat([x.flatten() for x in each.values()]) for each in (torch.func.grad(fn)(params, BATCHES[0]), params)
    )
    expected = {
        "two": flat.norm(),
        "largest": flat.abs().max(),
        "weights": weights.norm(),
        "zeros": torch.tensor(9 + 5),
    }
    for found in simulate(sizes, work, alike=True):
        assert_close(found, {**expected, "loss": fn(params, BATCHES[0])})


def lion():
    def update(grads, state, params):
        updates = optree.tree_map(lambda m, g, w: -0.1 * ((0.9 * m + 0.1 * g).sign() + w), state, grads, params)
        return updates, optree.tree_map(lambda m, g: 0.01 * g + 0.99 * m, state, grads)

    return optim.GradientTransformation(lambda params: optree.tree_map(torch.zeros_like, params), update)


@pytest.mark.parametrize(("sizes", "transforms"), LAYOUTS)
def test_a_users_optimizer_writes_over_its_state(sizes, transforms):
    def rule(step, w, g, state):
        m = state.get("m", 0)
        state["m"] = 0.99 * m + 0.01 * g
        return 0.1 * ((0.9 * m + 0.1 * g).sign() + w)

    def addresses(state):
        return [x.data_ptr() for x in optree.tree_leaves(cf.local(state[:2])) if x.dim() and x.numel()]

    def work(mesh):
        step = cf.train_step(stack(loss, *transforms), lion(), mesh=mesh)
        state = step.init(make_params(), BATCHES[0])
        before, kept = addresses(state), cf.local(state[:2])  # kept, so that no address is freed and given again
        assert addresses(step(state, BATCHES[0])[0]) == before and kept
        return train(step, make_params(), BATCHES)[1]

    for found in simulate(sizes, work, alike=True):
        assert_close(found, torch_train(loss, make_params(), BATCHES, lambda x: Plain(x, rule))[1])


def norms(grads, updates, params):
    return {"updates": optim.global_norm(updates), "params": optim.global_norm(params)}


@pytest.mark.parametrize(
    ("optimizer", "copies", "metrics"),
    [
        (lion(), 1, None),
        (optim.apply_if_finite(optim.lamb(0.1)), 2, None),
        (optim.muon(0.1), 1, None),
        (optim.chain(optim.adamw(0.1, weight_decay=rising), optim.track_average()), 3, None),
        (optim.adamw(0.1), 2, norms),
    ],
    ids=["own", "skipping", "muon", "average", "metrics"],
)
def test_a_step_needs_its_state_its_gradients_and_a_few_leaves(optimizer, copies, metrics):
    def layers(params, x):
        for w in params:
            x = x @ w
        return x.sum()

    params = [torch.empty(1024, 1024, device="meta") for _ in range(16)]
    step = cf.train_step(layers, optimizer, metrics=metrics)
    program = step_programs({}, step, params, params[0][:2])[0]
    assert peak_bytes(program) < ((copies + 2) * len(params) + 5) * params[0].nbytes
