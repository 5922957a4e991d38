import functools
import math
from collections import Counter

import optree
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, count_collectives, gradient_programs, on_mesh, stack, starts, torch_value_and_grad

import colofunc as cf
from colofunc import P, nn
from colofunc.core.program import registers

WIDTH, HIDDEN = 6, 10


def layer(experts=4, gated=False):
    """Inputs have a positive mean, so the last expert gets no token."""
    torch.manual_seed(0)
    params = optree.tree_map(torch.Tensor.double, nn.init_moe(WIDTH, HIDDEN, experts, gated=gated, std=0.4))
    params["router"]["weight"][-1] = -3
    return params


def inputs(groups=8, tokens=7):
    return torch.randn(groups, tokens, WIDTH, generator=torch.Generator().manual_seed(1), dtype=torch.float64) + 2


def token_by_token(params, x, top_k, capacity_factor):
    weights, experts = params["experts"], len(params["router"]["weight"])
    capacity = math.inf if capacity_factor is None else math.ceil(top_k * capacity_factor * x.shape[1] / experts)
    logits = x @ params["router"]["weight"].T
    y, balance, dropped = torch.zeros_like(x), 0, 0
    for group, probabilities in enumerate(logits.softmax(-1)):
        asked = Counter()
        for place, (token, own) in enumerate(zip(x[group], probabilities)):
            chosen = own.argsort(descending=True)[:top_k].tolist()
            for expert in chosen:
                asked[expert] += 1
                dropped += asked[expert] > capacity
                hidden = weights["up"][expert] @ token
                hidden = F.gelu(weights["gate"][expert] @ token) * hidden if "gate" in weights else F.gelu(hidden)
                share = own[expert] / (own[chosen].sum() if top_k > 1 else 1)
                y[group, place] += (asked[expert] <= capacity) * share * (weights["down"][expert] @ hidden)
        balance += experts * sum(probabilities[:, e].mean() * count / asked.total() for e, count in asked.items())
    return y, {
        "balance_loss": balance / len(x),
        "dropped": x.new_tensor(dropped / (top_k * x[..., 0].numel())),
        "z_loss": logits.exp().sum(-1).log().square().mean(),
    }


def objective(moe, layers, x):
    total = 0
    for params in layers:
        y, routing = moe(params, x)
        x, total = x + y.tanh(), total + routing["balance_loss"] + 0.1 * routing["z_loss"]
    return x.square().mean() + total


@pytest.mark.parametrize(
    ("top_k", "capacity_factor", "gated"), [(1, 1.25, False), (2, 1.25, True), (3, 0.3, False), (2, None, True)]
)
def test_routing_equals_a_loop_over_tokens(top_k, capacity_factor, gated):
    params, x = layer(gated=gated), inputs(3)
    ours, loop = (
        functools.partial(fn, top_k=top_k, capacity_factor=capacity_factor) for fn in (nn.moe, token_by_token)
    )
    assert_close(ours(params, x), loop(params, x))
    assert (ours(params, x)[1]["dropped"] > 0) == (capacity_factor is not None)
    found = cf.value_and_grad(functools.partial(objective, ours), mesh=cf.Mesh("cpu"))([params], x)
    assert_close(found, torch_value_and_grad(functools.partial(objective, loop), [params], x))
    up = found[1][0]["experts"]["up"]
    assert up[0].any() and not up[-1].any()


def test_no_token_depends_on_a_later_one():
    moe, x = functools.partial(nn.moe, layer(), capacity_factor=0.5), inputs()
    assert_close(moe(torch.cat([x[:, :4], x[:, 4:].flip(0)], 1))[0][:, :4], moe(x)[0][:, :4])


def split(expert_axis, batch_axes=(), tp=None, *transforms):
    moe = functools.partial(nn.moe, expert_axis=expert_axis, batch_axes=batch_axes)
    params = {"*/down": P(expert_axis, None, tp), "*/experts/*": P(expert_axis, tp)}
    sharded = cf.shard(functools.partial(objective, moe), params=params, batch=P(batch_axes or expert_axis))
    return stack(sharded, *transforms)


PIPELINE = cf.pipeline(microbatches=2)
STACKS = {
    "alone": ({"ep": 4}, split("ep")),
    "tensor": ({"ep": 2, "tp": 2}, split("ep", (), "tp")),
    "zero on its axis": ({"dp": 4}, split("dp", (), None, cf.zero(stage=3))),
    "zero on another": ({"dp": 2, "ep": 2}, split("ep", ("dp", "ep"), None, cf.zero(stage=3))),
    "pipeline": ({"pp": 2, "ep": 2}, split("ep", (), None, PIPELINE)),
    "all": ({"pp": 2, "dp": 2, "tp": 2}, split("dp", (), "tp", cf.zero(stage=3), PIPELINE)),
}


@pytest.mark.parametrize("ranks", [4, 8])
def test_split_experts_have_the_gradients_of_one_device(ranks):
    cases = {
        # In the second, neither the experts nor the groups divide, and one rank has no expert.
        4: [(*STACKS["zero on another"], [layer(gated=True)], inputs()), (*STACKS["alone"], [layer(3)], inputs(7))],
        8: [(*STACKS["all"], [layer(gated=True), layer()], inputs())],
    }[ranks]

    def work(_):
        return [cf.unshard(cf.value_and_grad(fn, mesh=cf.Mesh("cpu", **sizes))(*args)) for sizes, fn, *args in cases]

    loop = functools.partial(objective, functools.partial(token_by_token, top_k=2, capacity_factor=1.25))
    expected = [torch_value_and_grad(loop, *case[2:]) for case in cases]
    for found in on_mesh({"all": ranks}, work):
        assert_close(found, expected)


def sizes_in(program):
    return [math.prod(x.shape) for each in program.instructions for x in registers([each.args, each.results])]


@pytest.mark.parametrize("name", STACKS)
def test_tokens_move_by_all_to_all_and_experts_stay_split(name):
    """The experts are far larger than anything else here, so the largest tensor is a rank's share of them."""
    sizes, loss = STACKS[name]
    with torch.device("meta"):
        layers, x = [nn.init_moe(256, 1024, 8) for _ in range(2)], torch.empty(16, 8, 256)
    for program in gradient_programs(sizes, loss, layers, x, ranks=[0, math.prod(sizes.values()) - 1]):
        assert max(sizes_in(program)) == 8 * 256 * 1024 // (sizes.get("ep") or sizes["dp"]) // sizes.get("tp", 1)
        # There and back, forward and backward, for each layer and microbatch. The batch needs no gradient.
        assert count_collectives(program)["all_to_all"] in ((6, 8) if "pp" in sizes else (7,))
        gathered = [part for each in starts(program, "all_gather") for part in each.call.parts]
        assert all(len(part.shape) == 2 or name == "zero on another" for part in gathered)  # routers, under ZeRO


def test_dispatch_makes_no_tensor_of_tokens_by_experts_by_capacity():
    tokens, experts, width = 1024, 8, 8
    with torch.device("meta"):
        layers, x = [nn.init_moe(width, width, experts)], torch.empty(1, tokens, width)
    (program,) = gradient_programs({"ep": 1}, split("ep"), layers, x)
    assert max(sizes_in(program)) == 2 * 1.25 * tokens * width  # the slots; the dense form has 128 times as many


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (inputs(), {"top_k": 5}, "only 4 experts"),
        (inputs(), {"top_k": 0}, "top_k must be a positive integer"),
        (inputs(), {"capacity_factor": 0}, "capacity_factor must be positive"),
        (inputs()[0], {}, r"\[groups, tokens, width\]"),
    ],
)
def test_mistakes_are_named(x, options, message):
    with pytest.raises(cf.Error, match=message):
        nn.moe(layer(), x, **options)
