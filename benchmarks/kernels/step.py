"""A whole training step of a Llama on one device: float32 weights, narrow matmuls, and AdamW."""

import contextlib
import functools
import importlib.util
import math
import statistics
from collections.abc import Callable
from typing import Any

import colofunc_kernels as ck
import torch
import torch.nn.functional as F
from torch import Tensor

import colofunc as cf
from benchmarks import meters
from benchmarks.kernels.case import Bench, Json, failure, liger, noting_kernels
from colofunc import nn
from colofunc.core import tree
from colofunc.models import llama
from colofunc.nn.self_attention import rope_angles

RATE, WARM_UP = 3e-4, 3
Step = Callable[[], Tensor]


def _liger_loss(params: Any, batch: Any, config: llama.Config) -> Tensor:
    """`llama.loss` with the four kernels that Liger patches into a Llama."""
    ops, x = liger(), llama.embed(params, batch["tokens"])
    positions = torch.arange(x.shape[1], device=x.device)[None]
    angles = rope_angles(positions, config.width // config.heads // 2, x.dtype, config.rope_base, None).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = ops.liger_rope(q, k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    for layer in params["layers"]:
        y = ops.liger_rms_norm(x, layer["attention_norm"]["weight"], config.eps)
        x = x + nn.attention(layer["attention"], y, heads=config.heads, attend=attend)
        y, mlp = ops.liger_rms_norm(x, layer["mlp_norm"]["weight"], config.eps), layer["mlp"]
        x = x + nn.linear(mlp["down"], ops.liger_swiglu(nn.linear(mlp["gate"], y), nn.linear(mlp["up"], y)))
    x = ops.liger_rms_norm(x, params["norm"]["weight"], config.eps).flatten(0, 1)
    return ops.liger_fused_linear_cross_entropy(x, params["head"], batch["targets"].flatten())


def _on_colofunc(loss: Any, bench: Bench, params: Any, batch: Any, kernels: bool = True, compile: bool = False) -> Step:
    mesh, scale = cf.Mesh(bench.device.type), _loss_scale(bench)
    loss = cf.precision(loss, compute=bench.dtype, loss_scale=None if scale == 1 else scale)
    step = cf.train_step(loss, cf.optim.adamw(RATE), mesh=mesh, compile=compile)
    with ck.set_enabled(kernels):
        state = step.init(params, batch)

    def run() -> Tensor:
        nonlocal state
        with ck.set_enabled(kernels):
            state, metrics = step(state, batch)
        return metrics["loss"]

    return run


def _on_torch(loss: Any, bench: Bench, params: Any, batch: Any) -> Step:
    params = tree.map_tensors(lambda x: x.to(bench.device, copy=True).requires_grad_(), params)
    optimizer = torch.optim.AdamW(tree.leaves(params), RATE, fused=True)
    scaler = torch.amp.GradScaler(bench.device.type, _loss_scale(bench), enabled=_loss_scale(bench) != 1)

    def run() -> Tensor:
        with torch.autocast(bench.device.type, bench.dtype):
            value = loss(params, batch)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return value.detach()

    return run


def _loss_scale(bench: Bench) -> float:
    return 1024.0 if bench.dtype == torch.float16 else 1.0


def _contenders(bench: Bench, config: llama.Config) -> dict[str, Callable[..., Step]]:
    loss = functools.partial(llama.loss, config=config)
    found: dict[str, Callable[..., Step]] = {
        "ours": functools.partial(_on_colofunc, loss),
        "kernels off": functools.partial(_on_colofunc, loss, kernels=False),
        "eager": functools.partial(_on_torch, loss),
    }
    if bench.compile:
        found["compile"] = functools.partial(_on_torch, bench.compiled(loss))
    if bench.compile and not bench.tiny:
        found["ours, compile=True"] = functools.partial(_on_colofunc, loss, compile=True)
    if importlib.util.find_spec("liger_kernel"):
        found["liger"] = functools.partial(_on_torch, functools.partial(_liger_loss, config=config))
    return found


def measure(bench: Bench) -> Json:
    """Times are the host's, from an idle device to an idle device. All contenders hold their state at once."""
    width, length, gpu = bench.size(2048, 16), bench.size(2048, 8), bench.device.type == "cuda"
    sizes = {"vocabulary": bench.size(32000, 32), "layers": bench.size(4, 1), "heads": bench.size(16, 2)}
    config = llama.Config(**sizes, kv_heads=bench.size(4, 1), width=width, hidden=11 * width // 4)  # type: ignore[arg-type]
    torch.manual_seed(0)
    params = llama.init(config)
    tokens = torch.randint(config.vocabulary, (bench.size(4, 1), length + 1), device=bench.device)
    batch = {"tokens": tokens[:, :-1].contiguous(), "targets": tokens[:, 1:].contiguous()}
    weights = sum(x.numel() for x in tree.leaves(params)) - params["embed"].numel()
    flops = 6 * batch["tokens"].numel() * (weights + config.layers * length * width)

    rows: dict[str, Json] = {}
    steps, kernels = {}, set[str]()
    for name, make in _contenders(bench, config).items():
        before = torch.cuda.memory_allocated() if gpu else 0
        try:
            with noting_kernels() if name == "ours" else contextlib.nullcontext(kernels) as kernels:
                run = make(bench, params, batch)
                losses = [run().item() for _ in range(bench.size(WARM_UP, 2))]
            if gpu:
                torch.cuda.reset_peak_memory_stats()
                run()
        except Exception as error:
            rows[name] = {"failure": failure(error), "right": False}
        else:
            steps[name] = run
            rows[name] = {"losses": losses, "peak_bytes": torch.cuda.max_memory_allocated() - before if gpu else None}
    rounds = [{name: _seconds(run, gpu) for name, run in steps.items()} for _ in range(bench.rounds)]
    expected = rows["eager"].get("losses", [math.nan] * WARM_UP)
    for name in steps:
        seconds = statistics.median(each[name] for each in rounds)
        gaps = [abs(found / wanted - 1) for found, wanted in zip(rows[name]["losses"], expected)]
        gap = max(gaps) if all(map(math.isfinite, gaps)) else 1.0
        rows[name] |= {
            "error": gap,
            "right": gap < 1e-2,
            "both": {"seconds": seconds, "flops_per_second": flops / seconds},
        }
    if not kernels and "failure" not in rows["ours"]:
        rows["ours"] |= {"failure": "no Triton kernel ran", "right": False}
    return {"kernels": sorted(kernels), "vendor": None, "contenders": rows}


def _seconds(run: Step, gpu: bool) -> float:
    return meters.timed(run, torch.device("cuda" if gpu else "cpu"))[0]
