"""What `colofunc doctor` checks: collectives, kernels and transforms on the job's devices, against plain torch."""

import dataclasses
import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import colofunc_kernels
import optree
import torch
from colofunc_kernels.choice import Kernel
from torch import Tensor

import colofunc as cf
from colofunc import P
from colofunc.core import tree
from colofunc.models import llama

# A backend picks its algorithm by the size of a message, so a rank sends both a few numbers and megabytes.
_LENGTHS = (3, 2**20)
_EXACT, _ROUNDED, _COARSE = 1e-3, 0.1, 0.35  # relative errors in fp32, in 16 bits and in 8
# With a large epsilon, Adam's update grows with the gradient, and so shows a sum that is scaled wrongly.
_RATE, _EPSILON, _STEPS = 0.5, 1.0, 2
_ROWS = P("dp")


class Check(NamedTuple):
    name: str
    error: Callable[[], float | None]  # on this rank, relative to what one device gives; None if it judges itself
    tolerance: float


def _distance(found: Any, expected: Any) -> float:
    """The largest relative error of a leaf. It is NaN if any is."""
    pairs = zip(optree.tree_leaves(found), optree.tree_leaves(expected), strict=True)
    return torch.stack([(x.cpu().double() - y).norm() / y.double().norm().clamp(1e-30) for x, y in pairs]).max().item()


def collectives(device: torch.device, ranks: int) -> Iterator[Check]:
    """Each takes `[ranks, ranks, length]` small integers, so that every result is exact. A rank has one row."""
    ring = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    cases: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Callable[[int], Tensor], int], Tensor]]] = {
        "psum": (lambda x: cf.psum(x, "x"), lambda of, own: functools.reduce(torch.add, map(of, range(ranks)))),
        "pmax": (lambda x: cf.pmax(x, "x"), lambda of, own: functools.reduce(torch.maximum, map(of, range(ranks)))),
        "all_gather": (
            lambda x: cf.all_gather(x[0], "x"),
            lambda of, own: torch.stack([of(rank)[0].clone() for rank in range(ranks)]),
        ),
        "psum_scatter": (
            lambda x: cf.psum_scatter(x, "x"),
            lambda of, own: functools.reduce(torch.add, (of(rank)[own] for rank in range(ranks))),
        ),
        "all_to_all": (
            lambda x: cf.all_to_all(x, "x", 0, 0),
            lambda of, own: torch.stack([of(rank)[own].clone() for rank in range(ranks)]),
        ),
        "ppermute": (lambda x: cf.ppermute(x, "x", ring), lambda of, own: of((own - 1) % ranks)),
    }
    for name, case in cases.items():
        yield Check(f"collective {name}", functools.partial(_collective, cf.Mesh(device, x=ranks), *case), 0)


def _collective(mesh: cf.Mesh, ours: Callable[[Tensor], Tensor], plain: Callable[..., Tensor]) -> float:
    def piece(length: int, rank: int) -> Tensor:
        shape = (mesh.size, -(-length // mesh.size))
        return torch.randint(1, 100, shape, generator=torch.Generator().manual_seed(rank), dtype=torch.float32)

    run = cf.jit(cf.shard_map(lambda x: ours(x[0])[None], in_specs=P("x"), out_specs=P("x")), mesh=mesh)
    pieces = [functools.partial(piece, length) for length in _LENGTHS]
    found = [cf.local(run(cf.place(of(cf.rank())[None], P("x"), mesh=mesh, local=True)))[0] for of in pieces]
    return _distance(found, [plain(of, cf.rank()) for of in pieces])


def kernels(device: torch.device) -> Iterator[Check]:
    """Each Triton kernel's own check against its torch form, which it would otherwise make at its first use."""
    names = [found.name for found in pkgutil.iter_modules(colofunc_kernels.__path__) if not found.ispkg]
    modules = [importlib.import_module(f"colofunc_kernels.{name}") for name in names]
    every = {x.__name__: x for module in modules for x in vars(module).values() if isinstance(x, Kernel)}
    for name, kernel in every.items():
        yield Check(f"kernel {name}", functools.partial(_kernel, kernel, device), 0)


def _kernel(kernel: Kernel, device: torch.device) -> None:
    # Triton's interpreter and older GPUs have no bfloat16.
    halves = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * halves):
        with warnings.catch_warnings(record=True, action="always", category=colofunc_kernels.FallbackWarning) as said:
            works = kernel.works(device, dtype)
        if not works:
            raise cf.Error(said[-1].message if said else f"It does not work for {dtype} on {device}.")


def transforms(device: torch.device, ranks: int) -> Iterator[Check]:
    """Each trains a small Llama. Its axis has up to four of the ranks, and the others share the batch."""
    ways = next((count for count in (4, 3, 2) if ranks % count == 0), ranks)
    small = llama.Config(vocabulary=96, layers=1, heads=2 * ways, kv_heads=ways, width=32, head_width=16, hidden=48)
    deep = dataclasses.replace(small, layers=2 * ways)
    sparse = dataclasses.replace(small, experts=2 * ways, capacity_factor=None)
    tensor = cf.shard(params=llama.layouts(small))

    def check(
        name: str,
        *stack: Any,
        model: llama.Config = small,
        tolerance: float = _EXACT,
        batch: P = _ROWS,
        frozen: str | None = None,
        **axes: int,
    ) -> Check:
        mesh = cf.Mesh(device, **axes, dp=-1)  # the named axis comes first, so that it crosses hosts
        run = functools.partial(_training, mesh, model, (*stack, cf.shard(batch=batch)), 8 * ways, frozen)
        return Check(f"transform {name}", run, tolerance)

    yield check("shard, data")
    yield check("shard, tensor", tensor, tp=ways)
    for kind in ("ring", "ulysses"):
        yield check(f"shard, {kind} attention", cf.shard(attention=kind), batch=P("dp", "cp"), cp=ways)
    routed = dataclasses.replace(sparse, expert_axis="ep", batch_axes=("dp", "ep"))
    yield check(
        "shard, experts", cf.shard(params=llama.layouts(routed, None)), model=routed, batch=P(("dp", "ep")), ep=ways
    )
    for stage in (1, 2, 3):
        yield check(f"zero, stage {stage}", cf.zero(stage=stage))
    for place in ("cpu", "disk"):
        yield check(f"zero, offload to {place}", cf.zero(stage=3, offload=place))
    for schedule in ("1f1b", "zb-v"):
        yield check(f"pipeline, {schedule}", cf.pipeline(microbatches=2, schedule=schedule), model=deep, pp=ways)
    yield check("accumulate", cf.accumulate(microbatches=2))
    yield check("remat", cf.remat(policy="attention"))
    yield check("remat, offload to cpu", cf.remat(policy="nothing", offload="cpu"))
    yield check("freeze", cf.freeze(params=["embed"]), frozen="embed")
    yield check("precision, bf16", cf.precision(compute=torch.bfloat16), tolerance=_ROUNDED)
    yield check("precision, fp16", cf.precision(compute=torch.float16, loss_scale=256.0), tolerance=_ROUNDED)
    yield check("precision, fp8", cf.precision(compute=torch.float8_e4m3fn), tolerance=_COARSE)
    yield check("compress, bf16", cf.compress(dtype=torch.bfloat16), tolerance=_ROUNDED)
    stages, halves = (2 if ranks % count == 0 else 1 for count in (2, 4))
    stack = (tensor, cf.remat(policy="attention"), cf.pipeline(microbatches=2), cf.zero(stage=3))
    yield check("all four together", *stack, model=dataclasses.replace(small, layers=stages), pp=stages, tp=halves)


def _training(mesh: cf.Mesh, config: llama.Config, stack: Sequence[Any], length: int, frozen: str | None) -> float:
    """Compares the losses, and how far each weight has moved."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # Small first weights would give some gradients that rounding hides.
        first = tree.map_tensors(lambda x: x * 6 if x.dim() > 1 else x, llama.init(config))
        text = torch.randint(config.vocabulary, (_STEPS, 2 * mesh.size, length + 1))
    batches = [{"tokens": rows[:, :-1], "targets": rows[:, 1:]} for rows in text]

    loss = functools.reduce(lambda fn, transform: transform(fn), stack, functools.partial(_loss, config))
    step = cf.train_step(loss, cf.optim.adamw(_RATE, eps=_EPSILON, weight_decay=0), mesh=mesh)
    state, losses = step.init(first, batches[0]), []
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append(metrics["loss"])
    trained = cf.unshard(state.params)

    params, expected = tree.map_tensors(lambda x: x.double().requires_grad_(), first), []
    if frozen:
        params[frozen].requires_grad_(False)
    optimizer = torch.optim.AdamW(optree.tree_leaves(params), _RATE, eps=_EPSILON, weight_decay=0)
    for batch in batches:
        optimizer.zero_grad()
        (value := _loss(dataclasses.replace(config, expert_axis=None, batch_axes=()), params, batch)).backward()
        optimizer.step()
        expected.append(value.detach())

    def moves(last: Any) -> Any:
        return optree.tree_map(lambda new, old: new.detach().cpu().double() - old, last, first)

    return _distance((losses, moves(trained)), (expected, moves(params)))


def _loss(config: llama.Config, params: Any, batch: dict[str, Tensor]) -> Tensor:
    return llama.loss(params, batch, config, training=False)
