"""Ranks compare what they are about to run, so that a difference is an error on all of them and not a hang."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping

import torch

from colofunc.core.errors import Error, listing
from colofunc.core.lazy import Lazy
from colofunc.core.mesh import world_size
from colofunc.runtime import world

_SAMPLES = 4096  # elements of each tensor that are compared


def fingerprint(tensor: torch.Tensor) -> str:
    if isinstance(tensor, Lazy):
        return tensor.origin
    if tensor.is_meta or not tensor.numel():
        return ""
    count = min(tensor.numel(), _SAMPLES)
    positions = torch.arange(count, device=tensor.device) * (tensor.numel() - 1) // max(count - 1, 1)
    sample = tensor.detach()[torch.unravel_index(positions, tensor.shape)] if tensor.dim() else tensor.detach()[None]
    return hashlib.sha256(sample.resolve_conj().cpu().view(torch.uint8).numpy().tobytes()).hexdigest()


@contextlib.contextmanager
def together(shared: bool = True) -> Iterator[None]:
    """If the block fails on any rank, as reading its own part of a file may, it fails on all of them."""
    if not shared or world_size() == 1:
        yield
        return
    try:
        yield
    except Exception as error:
        world.from_all(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(world.from_all(None)):
        if failure is not None:
            raise Error(f"On rank {rank}: {failure}")


def agree(
    caller: str,
    plan: str | Exception,
    arguments: Mapping[str, str] | None = None,
    wholes: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """`plan` is a digest, or the error that this rank is about to raise. `wholes` of one name must be equal."""
    failure = f"{type(plan).__name__}: {plan}" if isinstance(plan, Exception) else None
    contents = {path: fingerprint(tensor) for path, tensor in (wholes or {}).items()}
    reports = world.from_all((failure, None if failure else plan, dict(arguments or {}), contents))
    if failure:
        return
    for rank, report in enumerate(reports):
        if report[0]:
            raise Error(f"{caller}: rank {rank} could not make its plan. {report[0]}")
    _, first_plan, first_arguments, _ = reports[0]
    seen: dict[str, tuple[int, str]] = {}
    for rank, (_, its_plan, its_arguments, its_contents) in enumerate(reports):
        if its_plan != first_plan:
            paths = [
                path for path in first_arguments | its_arguments if first_arguments.get(path) != its_arguments.get(path)
            ]
            changes = [f"{path}  {first_arguments.get(path)} against {its_arguments.get(path)}" for path in paths]
            raise Error(
                f"{caller}: ranks 0 and {rank} made different plans{f' from:{listing(changes)}' if changes else '. '}"
                "Every rank must run the same function, with the same transforms and arguments of the same shapes."
            )
        if paths := [path for path, own in its_contents.items() if seen.setdefault(path, (rank, own))[1] != own]:
            raise Error(
                f"{caller}: these tensors must be equal on ranks {seen[paths[0]][0]} and {rank}, and are not:"
                f"{listing(paths)}Seed all ranks alike. Data that differs between ranks goes through "
                "cf.place(..., local=True), with a P that splits it over every axis on which it differs."
            )
