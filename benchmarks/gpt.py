"""The built-in workloads: one pre-LN GPT, written as a function for colofunc and as modules for the peers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from benchmarks.workload import NotApplicable, Stages, Workload
from colofunc import P

Tensors = dict[str, Tensor]

_COLUMNS, _ROWS = ("attention.q", "attention.k", "attention.v", "up"), ("attention.o", "down")


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int
    batch: int = 8


def small() -> Workload:
    return workload(Config(layers=4, width=128, heads=4, length=64, vocabulary=2048))


def medium() -> Workload:
    return workload(Config(layers=6, width=384, heads=6, length=128, vocabulary=8192))


def workload(config: Config) -> Workload:
    params = Gpt(config).state_dict()
    # A few batches, repeated, are learnt quickly. A falling loss shows a wrong update that a flat one would hide.
    texts = torch.randint(config.vocabulary, (4, config.batch, config.length + 1))

    def filled(kind: type[nn.Module], *args: int) -> nn.Module:
        with torch.device("meta"):
            module = kind(config, *args)
        module.load_state_dict({name: params[name].clone() for name in module.state_dict()}, assign=True)
        return module

    return Workload(
        params=dict(params),
        loss=partial(loss, config),
        batches=[{"tokens": text[:, :-1].clone(), "targets": text[:, 1:].clone()} for text in texts],
        tp_specs={
            f"*.{name}.weight": P("tp", None) if name in _COLUMNS else P(None, "tp") for name in _COLUMNS + _ROWS
        },
        vocabulary_specs={"embed.weight": P("tp"), "head.weight": P("tp")},
        module=partial(filled, Gpt),
        blocks=lambda gpt: list(gpt.blocks.values()),
        tp_plan=partial(tp_plan, config),
        vocabulary_plan=vocabulary_plan,
        jax_loss=partial(jax_loss, config),
        stages=Stages(partial(filled, Stage), lambda batch: (batch["tokens"], batch["targets"]), cross_entropy),
    )


def attend(config: Config, *qkv: Tensor) -> Tensor:
    # The number of heads is left open, because DTensor hands each rank only its own.
    q, k, v = (x.unflatten(-1, (-1, config.width // config.heads)).transpose(1, 2) for x in qkv)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss(config: Config, params: Tensors, batch: Tensors) -> Tensor:
    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, params[f"{name}.weight"])

    def norm(name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, (config.width,), params[f"{name}.weight"], params[f"{name}.bias"])

    x = F.embedding(batch["tokens"], params["embed.weight"]) + params["positions"]
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        y = norm(f"{block}.norm1", x)
        y = attend(config, *(linear(f"{block}.attention.{name}", y) for name in "qkv"))
        x = x + linear(f"{block}.attention.o", y)
        x = x + linear(f"{block}.down", F.gelu(linear(f"{block}.up", norm(f"{block}.norm2", x))))
    return cross_entropy(linear("head", norm("norm", x)), batch["targets"])


def jax_loss(config: Config, params: dict[str, Any], batch: dict[str, Any]) -> Any:
    import jax
    import optax

    def linear(name: str, x: Any) -> Any:
        return x @ params[f"{name}.weight"].T

    def norm(name: str, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["embed.weight"][batch["tokens"]] + params["positions"]
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        y = norm(f"{block}.norm1", x)
        q, k, v = (linear(f"{block}.attention.{name}", y).reshape(*x.shape[:2], config.heads, -1) for name in "qkv")
        x += linear(f"{block}.attention.o", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        x += linear(f"{block}.down", jax.nn.gelu(linear(f"{block}.up", norm(f"{block}.norm2", x)), approximate=False))
    return optax.softmax_cross_entropy_with_integer_labels(linear("head", norm("norm", x)), batch["targets"]).mean()


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.q, self.k, self.v, self.o = (nn.Linear(config.width, config.width, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        return self.o(attend(self.config, self.q(x), self.k(x), self.v(x)))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = (
            nn.LayerNorm(config.width),
            Attention(config),
            nn.LayerNorm(config.width),
        )
        self.up = nn.Linear(config.width, 4 * config.width, bias=False)
        self.down = nn.Linear(4 * config.width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Stage(nn.Module):
    """One of `count` consecutive parts of the model."""

    def __init__(self, config: Config, index: int = 0, count: int = 1) -> None:
        super().__init__()
        self.first, self.last = index == 0, index == count - 1
        if self.first:
            self.embed = nn.Embedding(config.vocabulary, config.width)
            self.positions = nn.Parameter(torch.randn(config.length, config.width))
        self.blocks = nn.ModuleDict({str(layer): Block(config) for layer in balance(config, count)[index]})
        if self.last:
            self.norm, self.head = nn.LayerNorm(config.width), nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, x: Any) -> Tensor:
        if self.first:
            x = self.embed(x) + self.positions
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x)) if self.last else x


class Gpt(Stage):
    def forward(self, batch: Any) -> Tensor:
        return cross_entropy(super().forward(batch["tokens"]), batch["targets"])


def balance(config: Config, count: int) -> list[list[int]]:
    """Each stage's blocks, such that the slowest stage has the fewest FLOPs. The last stage also runs the head."""
    if count > config.layers + 1:
        raise NotApplicable(f"{config.layers} blocks and a head do not fill {count} stages")
    head = config.vocabulary / (12 * config.width + 2 * config.length)  # in blocks
    sizes = [1] * (count - 1) + [0]
    for _ in range(config.layers - sum(sizes)):
        sizes[min(range(count), key=lambda index: sizes[index] + head * (index == count - 1))] += 1
    return [part.tolist() for part in torch.arange(config.layers, device="cpu").split(sizes)]


def tp_plan(config: Config, ranks: int) -> dict[str, Any]:
    if config.heads % ranks:
        raise NotApplicable(f"{config.heads} heads do not divide among {ranks} ranks")
    return {
        # Entering DTensor once for q, k and v makes their input gradients share one all-reduce.
        "blocks.*.attention": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
        **{f"blocks.*.{name}": ColwiseParallel() for name in _COLUMNS},
        **{f"blocks.*.{name}": RowwiseParallel() for name in _ROWS},
    }


def vocabulary_plan() -> dict[str, Any]:
    return {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
