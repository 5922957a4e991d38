"""`init` from a builder or from a module on the meta device: the values, and the bytes that a rank holds."""

import math
import warnings

import peft
import pytest
import torch
import transformers as hf
from harness import assert_close, stack
from peak import Peak
from simulator import simulate
from torch import nn

import colofunc as cf

WIDTH, LAYERS = 256, 12
SGD, ROWS = cf.optim.sgd(0.1), torch.ones(4, WIDTH)
TOKENS = torch.zeros(2, 4, dtype=torch.long)


def chain(params, x):
    for weight in params.values() if isinstance(params, dict) else params:
        x = (x @ weight if weight.dim() == 2 else x + weight).tanh()
    return x.sum()


def initial(params, mesh=None, seed=0):
    """The params of a first state, whatever they are."""
    loss = cf.zero(lambda params, x: sum(leaf.sum() for leaf in cf.core.tree.leaves(params)) * x.sum())
    return cf.unshard(cf.train_step(loss, SGD, mesh=mesh).init(params, torch.ones(4), seed=seed).params)


def each(fill):
    return lambda: [fill(torch.empty(WIDTH, WIDTH)) for _ in range(LAYERS)]


def own_generator():
    generator = torch.Generator().manual_seed(3)
    return [0.1 * torch.randn(WIDTH, WIDTH, generator=generator) for _ in range(LAYERS)]


def linear_module():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def linear_layers():
    return cf.from_module(linear_module())[0]


def hollow(make):
    with torch.device("meta"):
        return make()


SOURCES = {
    "modules": lambda: linear_layers,
    "meta": lambda: hollow(linear_layers),
    "to_empty": lambda: lambda: [nn.init.normal_(x) for x in hollow(linear_module).to_empty(device="cpu").parameters()],
    "own generator": lambda: own_generator,
    "truncated": lambda: each(nn.init.trunc_normal_),
    "orthogonal": lambda: each(nn.init.orthogonal_),
    "padded": lambda: lambda: [nn.Embedding(WIDTH, WIDTH, padding_idx=1).weight for _ in range(LAYERS)],
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_rank_holds_its_share_and_the_making_of_one_leaf(name, monkeypatch):
    monkeypatch.setattr("colofunc_kernels.hashing._CPU_BLOCK", 1 << 12)

    def work(mesh):
        step = cf.train_step(stack(chain, cf.zero(), cf.pipeline(microbatches=2)), SGD, mesh=mesh)
        with Peak() as peak:
            params = step.init(SOURCES[name](), ROWS).params
        return peak.bytes, sum(x.nbytes for x in cf.core.tree.leaves(cf.local(params))), cf.unshard(params)

    alone, leaf = cf.unshard(cf.train_step(chain, SGD).init(SOURCES[name](), ROWS).params), 4 * WIDTH**2
    notes = LAYERS * 8192  # for each leaf a generator's state, and the positions of a piece
    for peak, share, params in simulate({"pp": 2, "dp": 2}, work, alike=True):
        assert share < 3.6 * leaf
        assert peak < share + notes + (3 if name == "orthogonal" else 1) * leaf  # QR holds its input and two results
        torch.testing.assert_close(params, alone, rtol=0, atol=0)


def test_pieces_on_two_axes_are_the_same_weights():
    def work(mesh):
        loss = stack(chain, cf.shard(params={"*": cf.P(None, "tp")}), cf.zero())
        return cf.unshard(cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh).init(own_generator, ROWS).params)

    torch.testing.assert_close(simulate({"dp": 2, "tp": 2}, work, alike=True), [own_generator()] * 4, rtol=0, atol=0)


def varied():
    own = torch.Generator().manual_seed(1)
    return [
        torch.empty(20, 7).T.normal_(1, 2, generator=own),
        nn.init.trunc_normal_(torch.empty(5, 6), generator=own),
        torch.rand(3, generator=own),  # after draws that nothing keeps
        nn.init.kaiming_uniform_(torch.empty(5, 3, dtype=torch.float64), generator=own),
        torch.randperm(9, generator=own).float(),
        torch.randint(3, 9, (5,), generator=own),
        torch.randn(4, generator=own, out=torch.empty(4, dtype=torch.float64)),
        torch.normal(0.0, 2.0, (17,), generator=own),
        nn.init.orthogonal_(torch.empty(3, 5), generator=own),
        torch.empty(6).bernoulli_(0.5, generator=own),
    ]


def test_own_generators_keep_their_values():
    assert cf.api.building.run_builder(varied, 0, cf.Mesh("cpu"))[0] is not None
    torch.testing.assert_close(simulate({"dp": 2}, lambda mesh: initial(varied, mesh)), [varied()] * 2)


@pytest.mark.parametrize("looks", [False, True])
def test_a_closed_over_generator_advances_once(looks):
    def build(own):
        x = torch.randn(4, generator=own)
        return x * float(x[0]) if looks else x

    ours, theirs = torch.Generator(), torch.Generator()
    assert_close(initial(lambda: build(ours)), build(theirs))
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_ranks_whose_generators_differ_are_refused():
    with pytest.raises(cf.Error, match="different plans"):
        simulate({"dp": 2}, lambda mesh: initial(lambda: torch.rand(4, generator=seeded(cf.rank())), mesh))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_a_large_builder_that_cannot_be_traced_says_why(monkeypatch):
    monkeypatch.setattr("colofunc.api.building._WARN_BYTES", 16)
    with pytest.warns(UserWarning, match="ran whole.*test_building.py"):
        simulate({"dp": 2}, lambda mesh: initial(lambda: torch.ones(4) * torch.rand(()).gt(2).item(), mesh))


@pytest.mark.parametrize("bounds", [(0, 0.02, -2, 2), (1, 2, -1, 4), (0, 1, 0.5, 0.7), (0, 1, 1.5, 9), (0, 1, -3, -1)])
def test_truncated_normals_have_torchs_distribution(bounds):
    found = initial(lambda: nn.init.trunc_normal_(torch.empty(20_000), *bounds))
    expected = nn.init.trunc_normal_(torch.empty(20_000), *bounds, generator=seeded(0))
    assert bounds[2] <= found.min() and found.max() <= bounds[3]
    levels = torch.linspace(0.1, 0.9, 9)
    assert (found.quantile(levels) - expected.quantile(levels)).abs().max() < 0.08 * expected.std()


def assert_alike(found, expected):
    """Equal where `expected` is constant, and otherwise spread alike."""
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert torch.equal(found[name] == 0, x == 0), name
        if x.unique().numel() == 1:
            assert torch.equal(found[name], x), name
        else:
            assert abs(math.log(found[name].std() / x.std())) < 4 / math.sqrt(x.numel()), name


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16, padding_idx=3), nn.Linear(16, 40)
        self.body = nn.Sequential(nn.Conv1d(16, 16, 3), nn.BatchNorm1d(16), nn.GRU(16, 16))
        self.attention = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
        self.gates = nn.Parameter(torch.empty(2, 64))
        self.head.weight = self.embed.weight
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.gates[0])
        self.gates.data[1].normal_(std=3)


class Applied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 16), nn.LayerNorm(16))
        self.apply(self._init_weights)

    def _init_weights(self, part):
        if isinstance(part, nn.Linear):
            nn.init.trunc_normal_(part.weight, std=0.01)
            nn.init.zeros_(part.bias)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=40, pad_token_id=0, tie_word_embeddings=True, **sizes))


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=40, n_embd=16, n_head=2, n_layer=2, n_positions=8, bos_token_id=0, eos_token_id=0)
    )


def lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens"]))


@pytest.mark.filterwarnings("error:These tensors", "ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("make", [Network, Applied, lambda: llama().double(), gpt2, lambda: lora(llama())])
def test_a_module_on_meta_starts_as_a_real_one_does(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = cf.from_module(make())[0]
    module = hollow(make)
    assert_alike(initial(cf.from_module(module)[0]), expected)
    assert all(x.is_meta for x in module.state_dict().values())
    assert_alike(initial(lambda: cf.from_module(make())[0]), expected)
    assert_alike(initial(lambda: cf.from_module(hollow(make))[0]), expected)
    assert cf.api.building.run_builder(lambda: cf.from_module(make())[0], 0, cf.Mesh("cpu"))[0] is not None


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_real_and_lazy_leaves_stay_and_the_rest_trains_alike_on_any_mesh(tmp_path):
    base = {f"base_model.model.{name}": x for name, x in cf.from_module(llama())[0].items() if "mlp" in name}
    cf.checkpoint.save(tmp_path / "base", {name: x for name, x in base.items() if "up_proj" in name})

    def work(mesh, seed=0):
        params, apply = cf.from_module(lora(hollow(llama)))
        step = cf.train_step(cf.zero(lambda p, x: apply(p, input_ids=x, labels=x).loss), SGD, mesh=mesh)
        params |= base | cf.checkpoint.load(tmp_path / "base", lazy=True)
        state, metrics = step(step.init(params, TOKENS + 1, seed=seed), TOKENS + 1)
        return cf.unshard(state.params), metrics["loss"]

    params, loss = work(None)
    assert_close({name: params[name] for name in base}, base)
    assert abs(loss - math.log(40)) < 0.5 and loss != work(None, 1)[1]
    torch.testing.assert_close(simulate({"dp": 2}, work), [(params, loss)] * 2)


class Forgetful(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scale, self.half_set = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.register_buffer("table", torch.arange(4.0), persistent=False)

    def _reset_parameters(self):
        raise AssertionError

    def init_weights(self):
        nn.init.zeros_(self.half_set[:2])
        self.scale.data.mul_(2)

    def forward(self, x):
        return super().forward(x * self.table)


def test_what_nothing_initialises_is_refused_by_name():
    params, apply = cf.from_module(hollow(Forgetful))
    with pytest.raises(cf.Error, match=r"them:\n  half_set  float32\[4\]\n  scale  float32\[4\]\nSet them in a reset"):
        initial(params)
    params = initial(params | dict.fromkeys(["scale", "half_set"], torch.ones(4)))
    for run in (apply, cf.jit(apply)):
        with pytest.raises(cf.Error, match="not in params:\n  table\nAssign"):
            run(params, torch.ones(4))


def test_a_write_that_cannot_be_repeated_is_reported():
    module = hollow(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    with warnings.catch_warnings(action="error"):
        initial(cf.from_module(module)[0])
    nn.init.zeros_(module[1].weight)
    with pytest.warns(UserWarning, match=r"do:\n  1.weight\nWhat"):
        initial(cf.from_module(module)[0])


def test_only_init_gives_values_to_meta_leaves():
    params, apply = cf.from_module(hollow(lambda: nn.Linear(2, 2)))
    with pytest.raises(cf.Error, match=r"(?s)meta device.*weight"):
        cf.jit(apply, mesh=cf.Mesh("cpu"))(params, torch.ones(2))
    with pytest.raises(cf.Error, match=r"(?s)meta device.*weight"):
        initial({name: x.double() for name, x in params.items()})
