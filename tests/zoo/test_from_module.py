import copy

import torch
from harness import assert_close, gradient_programs, peak_bytes
from torch import nn

import colofunc as cf


def network():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3)).double()
    module[3].weight = module[0].weight
    module[4].bias.requires_grad_(False)
    return module


def rows(seed=0):
    return torch.randn(5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_trains_as_torch_does(module):
    params, apply = cf.from_module(copy.deepcopy(module))
    step = cf.train_step(lambda params, x: apply(params, x).square().mean(), cf.optim.adamw(0.1))
    state, optimizer = step.init(params, rows()), torch.optim.AdamW(module.parameters(), 0.1)
    for seed in range(2):
        state, _ = step(state, rows(seed))
        optimizer.zero_grad()
        module(rows(seed)).square().mean().backward()
        optimizer.step()
    expected = {name: module.state_dict()[name] for name in params}
    torch.testing.assert_close(dict(cf.unshard(state.params)), expected, rtol=1e-6, atol=1e-6)


def test_a_tied_weight_is_one_leaf():
    params, _ = cf.from_module(module := network())
    assert set(module.state_dict()) - set(params) == {"3.weight"}


def test_tied_and_frozen_weights_and_statistics_train_as_in_torch():
    assert_trains_as_torch_does(network())


class Centred(nn.Linear):
    """Assigns to its buffer, and caches a table on itself."""

    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.register_buffer("mean", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("offset", torch.ones(3, dtype=torch.float64), persistent=False)
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3).double().cos()
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.penalty = self.weight.square().sum()
        return super().forward(x - self.mean) * self.table + self.offset


def test_a_buffer_that_the_module_assigns_to_is_carried():
    assert_trains_as_torch_does(Centred())


def test_spectral_norm_keeps_its_vectors():
    assert_trains_as_torch_does(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3).double()))


def test_what_a_module_sets_on_itself_lasts_for_the_trace():
    params, apply = cf.from_module(module := Centred())
    loss = cf.jit(lambda params, x: apply(params, x).sum() * 0 + module.penalty)
    for count in (5, 4):
        assert_close(loss(params, rows()[:count]), module.weight.detach().square().sum())
    assert module.table is None and not module.mean.any()


def test_torch_func_works_on_apply():
    params, apply = cf.from_module(module := network()[2:])
    module(rows()).sum().backward()
    assert_close(torch.func.grad(lambda params: apply(params, rows()).sum())(params)["3.weight"], module[1].weight.grad)


def test_wrap_takes_the_outermost_modules_that_run():
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(4))

        def forward(self, x):
            return nn.Sequential(*self.layers)(x).sum()

    def peak(wrap):
        params, apply = cf.from_module(Deep(), wrap=wrap)
        return peak_bytes(gradient_programs({}, apply, params, torch.ones(512, 8))[0])

    wrapped = []
    assert peak({"layers*": lambda fn: wrapped.append(fn.__self__) or cf.remat(fn)}) < 0.6 * peak(None)
    assert [type(part) for part in wrapped] == [nn.Sequential] * 4
