"""Settings as an optimizer, a stack of transforms, and loaders. The defaults are nanoGPT's recipe for CPUs."""

import functools
from collections.abc import Callable
from typing import Any

import optree
import torch

import colofunc as cf
from colofunc import optim
from colofunc.cli.model import Description
from colofunc.cli.settings import Settings

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
_TABLES = ("embed", "head", "positions", "segments", "wte", "wpe")


def learning_rate(settings: Settings) -> Callable[[Any], Any]:
    peak, end, warmup, steps = settings.lr, settings.min_lr, settings.warmup, settings.decay_steps
    assert peak is not None and end is not None and warmup is not None and steps is not None
    start, cooldown = peak / (warmup + 1), max((steps - warmup) // 5, 1)
    match settings.lr_schedule:
        case "cosine":
            return optim.warmup_cosine_decay_schedule(start, peak, warmup, steps, end)
        case "constant":
            return optim.warmup_constant_schedule(start, peak, warmup)
        case "inverse-sqrt":
            return optim.warmup_inverse_sqrt_schedule(start, peak, warmup, end)
        case "linear":
            cooldown = steps - warmup
    return optim.warmup_stable_decay_schedule(start, peak, warmup, steps - warmup - cooldown, cooldown, end)


def optimizer(settings: Settings) -> optim.GradientTransformation:
    rate, betas = learning_rate(settings), (settings.beta1, settings.beta2)

    def matrices(params: Any) -> Any:
        return optree.tree_map(lambda leaf: leaf.dim() > 1, params)

    def hidden_matrices(params: Any) -> Any:
        def label(path: tuple[Any, ...], leaf: torch.Tensor) -> str:
            return "muon" if leaf.dim() == 2 and not any(table in str(path) for table in _TABLES) else "adamw"

        return optree.tree_map_with_path(label, params)

    decay: dict[str, Any] = {"weight_decay": settings.weight_decay, "mask": matrices}
    match settings.optimizer:
        case "sgd":
            update = optim.sgd(rate, settings.beta1, **decay)
        case "lars":
            update = optim.lars(rate, settings.weight_decay, matrices, trust_ratio_mask=matrices, momentum=betas[0])
        case "muon":
            muon = optim.muon(rate, beta=betas[0], weight_decay=settings.weight_decay, adjust_lr_fn="match_rms_adamw")
            update = optim.partition({"muon": muon, "adamw": optim.adamw(rate, *betas, **decay)}, hidden_matrices)
        case "onebit-adam":
            update = optim.onebit_adam(rate, *betas, warmup_steps=settings.onebit_after or 1, **decay)
        case name:
            update = getattr(optim, name)(rate, *betas, **decay)
    return optim.chain(optim.clip_by_global_norm(settings.clip), update) if settings.clip else update


def metrics(settings: Settings) -> Callable[[Any, Any, Any], dict[str, Any]] | None:
    """The gradient's norm. It would send all that 1-bit Adam saves, and in a skipped step it is a harmless NaN."""
    if settings.onebit_after or (settings.debug_nans and (settings.loss_scale or settings.precision == "fp16")):
        return None
    return lambda grads, updates, params: {"grad_norm": optim.global_norm(grads)}


def batch_spec(mesh: cf.Mesh) -> cf.P:
    return cf.P(("dp", "ep") if "ep" in mesh.shape else "dp", "cp" if "cp" in mesh.shape else None)


def transformed(loss: Callable[..., Any], layouts: dict[str, cf.P], settings: Settings, mesh: cf.Mesh) -> Any:
    """The loss under each transform that the settings and the mesh ask for."""
    loss = cf.shard(loss, params=layouts or None, batch=batch_spec(mesh), attention=settings.attention)
    if settings.zero:
        folder = settings.offload_folder if settings.offload == "disk" else None
        offload: dict[str, Any] = {"offload": settings.offload, "folder": folder, "budget": settings.offload_budget}
        loss = cf.zero(
            loss, axis="dp", stage=settings.zero, keep=settings.zero_keep, **offload if settings.offload else {}
        )
    if "pp" in mesh.shape:
        stages: dict[str, Any] = {"schedule": settings.schedule, "chunks": settings.chunks}
        loss = cf.pipeline(loss, axis="pp", microbatches=settings.microbatches or 3, **stages)
    if settings.accumulate > 1:
        loss = cf.accumulate(loss, microbatches=settings.accumulate)
    # For "everything" the model marks each block: to compute all of them again at once would save nothing.
    policy = None if settings.remat == "everything" else settings.remat
    if policy or settings.remat_budget or settings.remat_offload:
        folder = settings.offload_folder if settings.remat_offload == "disk" else None
        policy = policy or (None if settings.remat_budget else "nothing")
        loss = cf.remat(
            loss, policy=policy, budget=settings.remat_budget, offload=settings.remat_offload, folder=folder
        )
    if scale := settings.loss_scale or ("dynamic" if settings.precision == "fp16" else None):
        loss = cf.precision(loss, compute=_DTYPES.get(settings.precision, torch.float32), loss_scale=scale)
    elif settings.precision != "fp32":
        loss = cf.precision(loss, compute=_DTYPES[settings.precision])
    if settings.freeze or settings.unfreeze:
        loss = cf.freeze(loss, params=settings.freeze or ["*"], keep=settings.unfreeze)
    if settings.compress or settings.compress_embeddings:
        dtype = _DTYPES.get(settings.compress or "")
        loss = cf.compress(loss, dtype=dtype, only=settings.compress_only, embeddings=settings.compress_embeddings)
    return loss


def batch_size(settings: Settings) -> Callable[[int], int]:
    first = -(-settings.batch // 4) if settings.ramp_up else settings.batch
    return cf.data.ramp_up(first, settings.batch, steps=settings.ramp_up or 1)


def loader(settings: Settings, model: Description, tokenizer: cf.data.Tokenizer | None, mesh: cf.Mesh) -> Any:
    """`cf.data.Loader`, with the options that training and validation share."""
    masking = None
    if model.masked:  # with a tokenizer that has no mask, the model has one more token for it
        mask = model.vocabulary - 1 if tokenizer is None or tokenizer.mask is None else tokenizer.mask
        special = tokenizer.special.values() if tokenizer else ()
        masking = cf.data.bert_masking(mask=mask, vocabulary=model.vocabulary, special=special)
    return functools.partial(cf.data.Loader, mesh=mesh, spec=batch_spec(mesh), seed=settings.seed, transform=masking)
