import copy

import pytest
import torch
from harness import assert_close, normal, stack, train
from simulator import simulate
from torch import nn

import colofunc as cf


def network():
    """With statistics, a frozen leaf, a tied weight, and a submodule that is used twice."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        twice = nn.Linear(4, 4)
        module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), twice, nn.Tanh(), twice, nn.Linear(4, 4)).double()
    module[5].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    return module


@pytest.mark.parametrize("sizes", [{"dp": 2, "pp": 1}, {"dp": 1, "pp": 2}])
def test_a_module_trains_as_it_does_in_torch(sizes):
    module, batches = network(), [normal(5, 4, seed=seed) for seed in range(2)]
    optimizer = torch.optim.AdamW(module.parameters(), 1e-2)
    for batch in batches:
        optimizer.zero_grad()
        module(batch).square().mean().backward()
        optimizer.step()

    def work(mesh):
        params, apply = cf.from_module(own := network(), wrap={"[12]": cf.remat})
        loss = stack(lambda params, x: apply(params, x).square().mean(), cf.zero(), cf.pipeline(microbatches=1))
        found = train(cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh), params, batches)[1]
        assert_close(own.state_dict(), network().state_dict())
        return found

    expected = {name: x for name, x in module.state_dict().items() if name not in ("4.weight", "4.bias", "5.weight")}
    assert_close(simulate(sizes, work), [expected] * 2)


def test_apply_pins_the_mode_and_leaves_the_module_as_it_was():
    module, x = network(), normal(5, 4)
    (params, evaluating), (_, training) = cf.from_module(module, training=False), cf.from_module(module)
    assert_close(evaluating(params, x), copy.deepcopy(module).eval()(x).detach())
    assert module.training
    assert_close(training(copy.deepcopy(params), x), copy.deepcopy(module.eval()).train()(x).detach())
    assert not module.training and module[5].weight is module[0].weight
    assert_close(module.state_dict(), network().state_dict())


def test_wrap_takes_the_outermost_matches():
    seen, module = [], nn.ModuleDict({"layers": nn.ModuleList([nn.Sequential(nn.Linear(2, 2)) for _ in range(2)])})
    module.forward = lambda x: module["layers"][1](module["layers"][0](x))
    params, apply = cf.from_module(module, wrap={"layers*": lambda fn: seen.append(fn.__self__) or fn})
    apply(params, torch.ones(2))
    assert seen == list(module["layers"])


def test_mistakes_are_named():
    params, apply = cf.from_module(network())
    for attempt, message in [
        (lambda: cf.from_module(params), "nn.Module"),
        (lambda: cf.from_module(network(), wrap={"blocks.*": cf.remat}), "blocks"),
        (lambda: apply({**params, "extra": normal(1)}, normal(2, 4)), "extra"),
    ]:
        with pytest.raises(cf.Error, match=message):
            attempt()
