import pytest
import torch

import colofunc as cf
from colofunc.schedules import build, interpret, place
from colofunc.schedules.named import NAMED


def embed(params, batch):
    return {"x": params["table"][batch["tokens"]], "keep": batch["tokens"] > 0, "targets": batch["targets"], "gain": 2}


def layer(params, state):
    return {**state, "x": state["x"] + torch.tanh(state["x"] @ params["w"] * state["gain"])}


def head(params, state):
    losses = torch.nn.functional.cross_entropy(state["x"] @ params[0], state["targets"], reduction="none")
    return (losses * state["keep"]).sum()


def problem(count, microbatches):
    torch.manual_seed(0)
    weights = torch.randn(count, 4, 4, dtype=torch.float64)
    params = [{"table": weights[0]}, *({"w": w} for w in weights[1:-1]), [weights[-1]]]
    batches = [{"tokens": torch.randint(4, (6,)), "targets": torch.randint(4, (6,))} for _ in range(microbatches)]
    return [embed, *[layer] * (count - 2), head], params, batches


def plain(params, stages, batches):
    losses = []
    for x in batches:
        for stage, own in zip(stages, params):
            x = stage(own, x)
        losses.append(x)
    return sum(losses), losses


@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 5), (3, 2)])
@pytest.mark.parametrize("name", NAMED)
def test_every_schedule_means_the_plain_function(name, ranks, microbatches):
    schedule = build(name, ranks=ranks, microbatches=microbatches)
    stages, params, batches = problem(len(schedule.placement), microbatches)
    grads, losses = torch.func.grad(plain, has_aux=True)(params, stages, batches)
    wanted = losses, None if name == "forward-only" else grads
    torch.testing.assert_close(interpret(schedule, stages, params, batches), wanted, rtol=1e-12, atol=1e-12)


def test_forwards_run_once_each_in_the_order_of_the_schedule():
    schedule, calls = build("zb-v", ranks=2, microbatches=4), []

    def stage(number, x):
        calls.append(("F", number, x[0]))
        return x[1].sum() if number == 3 else x

    interpret(schedule, [stage] * 4, range(4), [(index, torch.ones(1)) for index in range(4)])
    for rank, row in enumerate(schedule.only("F").rows):
        assert tuple(call for call in calls if schedule.placement[call[1]] == rank) == row


def test_b_and_w_see_the_same_dropout_mask():
    stages = [torch.mul, lambda w, x: torch.nn.functional.dropout(w * x).sum()]
    params = [torch.ones(64), torch.ones(64)]
    (loss,), (first, second) = interpret(build("zb-h1", ranks=2, microbatches=1), stages, params, [torch.ones(64)])
    assert torch.equal(first, second)
    assert first.sum() == loss
    assert 0 < first.count_nonzero() < 64


def test_stages_with_nothing_to_differentiate():
    stages = [
        lambda _, x: x + 1,
        lambda w, x: (x * w).round().long(),
        lambda own, x: (own["w"][own["order"]] * x).sum(),
    ]
    params = [None, torch.ones(2), {"w": torch.ones(2), "order": torch.tensor([1, 0])}]
    _, grads = interpret(build("zb-h1", ranks=3, microbatches=1), stages, params, [torch.tensor([1, 2])])
    torch.testing.assert_close(grads, [None, torch.zeros(2), {"w": torch.tensor([3.0, 2.0]), "order": None}])


def test_it_composes_with_torch_func():
    schedule = build("zb-v", ranks=2, microbatches=3)
    stages, params, batches = problem(4, 3)

    def curvature(gradient):
        return torch.func.grad(lambda params: gradient(params)[1]["w"].square().sum())(params)

    found = curvature(lambda params: interpret(schedule, stages, params, batches)[1])
    wanted = curvature(lambda params: torch.func.grad(plain, has_aux=True)(params, stages, batches)[0])
    torch.testing.assert_close(found, wanted, rtol=1e-10, atol=1e-10)


def test_mistakes_are_refused():
    schedule, x = place([0], 1), torch.ones(2)
    with pytest.raises(cf.Error, match=r"the last stage gave float32\[2\]"):
        interpret(schedule, [torch.mul], [x], [x])
    with pytest.raises(cf.Error, match="stages has 2 entries"):
        interpret(schedule, [torch.mul] * 2, [x], [x])
    with pytest.raises(cf.Error, match="microbatches is a Tensor"):
        interpret(schedule, [torch.mul], [x], x)
    assert torch.equal(interpret(schedule.only("F"), [torch.add], [x], [x])[0][0], 2 * x)
