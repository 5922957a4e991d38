"""Calls of torch functions that can be made again, with the same settings and the same random numbers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.attention import sdpa_kernel

from colofunc.core import compat
from colofunc.core.arguments import found_in, mapped

Tensor = torch.Tensor


class Slot(int):
    """Stands for a tensor."""


def random_states(generators: Sequence[torch.Generator]) -> dict[torch.Generator, Tensor]:
    with compat.no_torch_func():
        return {generator: generator.get_state() for generator in generators}


def _set_states(states: dict[torch.Generator, Tensor]) -> None:
    with compat.no_torch_func():
        for generator, state in states.items():
            generator.set_state(state)


class Settings(NamedTuple):
    """What a torch function reads besides its arguments."""

    grad: bool
    autocast: tuple[torch.dtype | None, ...]  # on the CPU and on CUDA
    attention: Any  # the kernels allowed, if it is attention

    @staticmethod
    def now(attends: bool) -> "Settings":
        autocast = [torch.get_autocast_dtype(on) if torch.is_autocast_enabled(on) else None for on in ("cpu", "cuda")]
        return Settings(torch.is_grad_enabled(), tuple(autocast), compat.attention_backends() if attends else None)


@dataclass
class Step:
    fn: Callable[..., Any]
    arguments: Any  # args and kwargs, with a Slot for each tensor
    results: list[Slot]
    writes: bool  # in place
    settings: Settings
    states: dict[torch.Generator, Tensor]  # of the generators that it drew from
    device: torch.device | None  # where it made a tensor from nothing

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        then, now = self.settings, Settings.now(False)
        with contextlib.ExitStack() as stack:
            if not then.grad:
                stack.enter_context(torch.no_grad())
            for device, dtype, current in zip(("cpu", "cuda"), then.autocast, now.autocast):
                if dtype != current:
                    stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
            if then.attention is not None:
                stack.enter_context(sdpa_kernel(then.attention))
            if self.device:
                stack.enter_context(self.device)
            stack.callback(_set_states, random_states(list(self.states)))
            _set_states(self.states)
            yield


class Replay:
    """The steps that `outputs` need, as a pure function of the tensors in the slots `inputs`."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Slot]) -> None:
        self.outputs = outputs
        self.functional = compat.under_torch_func()  # there dropout has other kernels, which draw other masks
        self.steps: list[tuple[Step, list[Slot]]] = []  # each with the slots that are dead after it
        needed = dict.fromkeys(outputs)
        for step in reversed(steps):
            if step.writes or any(slot in needed for slot in step.results):
                used = dict.fromkeys([*found_in(step.arguments, Slot), *step.results])
                self.steps.append((step, [slot for slot in used if slot not in needed]))
                needed.update(used)
        self.steps.reverse()
        self.made = {slot for step, _ in self.steps for slot in step.results}
        self.inputs = [slot for slot in needed if slot not in self.made]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        held = dict(zip(self.inputs, tensors))
        for step, dead in self.steps:
            args, kwargs = mapped(step.arguments, held.__getitem__, Slot)
            with step.as_before():
                held.update(zip(step.results, found_in(step.fn(*args, **kwargs)), strict=True))
            for slot in dead:
                del held[slot]
        return tuple(held[slot] for slot in self.outputs)
