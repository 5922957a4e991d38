"""The system's peak resident memory above imports, for ZeRO and FSDP2 on Linux: `python -m benchmarks.resident`."""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import colofunc as cf
from benchmarks import gpt

RANKS, STEPS = 4, 3
MODEL = gpt.Config(layers=8, width=1024, heads=16, length=32, vocabulary=2048, batch=RANKS)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _mailboxes() -> int:
    """No process maps them, so the system counts them for none. A rank answers for half of each that it holds."""
    files = [link for link in Path("/proc/self/fd").iterdir() if "colofunc mailbox" in str(link.resolve())]
    return sum(link.stat().st_size for link in files) // 2


def _batch() -> dict[str, torch.Tensor]:
    text = torch.randint(MODEL.vocabulary, (MODEL.batch, MODEL.length + 1), generator=torch.Generator())
    return {"tokens": text[:, :-1], "targets": text[:, 1:]}


def _ours(**options: Any) -> list[float]:
    loss, batch = cf.zero(functools.partial(gpt.loss, MODEL), **options), _batch()
    step, losses = cf.train_step(loss, cf.optim.adamw(1e-4), mesh=cf.Mesh("cpu", dp=RANKS)), []
    state = step.init(lambda: cf.from_module(gpt.Gpt(MODEL))[0], batch)
    for _ in range(STEPS):
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    return losses


def _fsdp2() -> list[float]:
    """Its leanest way to start: split on the meta device, and then filled."""
    with torch.device("meta"):
        module = gpt.Gpt(MODEL)
    for unit in (*module.blocks.values(), module):
        fully_shard(unit, mesh=init_device_mesh("cpu", (RANKS,)), reshard_after_forward=True)
    for leaf in module.to_empty(device="cpu").parameters():
        leaf.detach().to_local().normal_(std=0.02)  # type: ignore[attr-defined]
    optimizer, losses = torch.optim.AdamW(module.parameters(), 1e-4, fused=True), []
    for _ in range(STEPS):
        (loss := module({name: x.chunk(RANKS)[cf.rank()] for name, x in _batch().items()})).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(loss.detach()))
    return losses


# With the bytes that a rank keeps for each parameter, by the formula.
CONTENDERS: dict[str, tuple[Callable[[], list[float]], float]] = {
    "zero1": (functools.partial(_ours, stage=1), 8 + 8 / RANKS),
    "zero2": (functools.partial(_ours, stage=2), 4 + 12 / RANKS),
    "zero3": (functools.partial(_ours, stage=3), 16 / RANKS),
    "FSDP2": (_fsdp2, 16 / RANKS),
    "disk": (functools.partial(_ours, stage=3, offload="disk"), 16 / RANKS),
}


def _measure(name: str) -> tuple[int, list[float]]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    losses = CONTENDERS[name][0]()
    return resident("VmHWM") + _mailboxes() - before, losses


def main(names: list[str]) -> None:
    with torch.device("meta"):
        count = sum(leaf.numel() for leaf in gpt.Gpt(MODEL).parameters())
    print(f"{count / 1e6:.1f}M parameters on {RANKS} ranks. Weights and moments take {12 * count / 1e6:.0f} MB.")
    for name in names or CONTENDERS:
        peak, losses = max(cf.launch(_measure, RANKS, name))
        formula = CONTENDERS[name][1] * count
        print(
            f"{name}: {peak / 1e6:.0f} MB, {peak / formula:.2f} of the formula's {formula / 1e6:.0f} MB; "
            f"the state is {12 * count / peak:.1f} times that; loss {losses[0]:.3f} to {losses[-1]:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
