"""Draws from a builder's own `torch.Generator`, which no key can reproduce.

The trace notes the generator's state, makes the draw to advance it, and drops the result. A rank that needs a piece
makes the draw again from that state, and keeps only the piece.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.core import compat, heap
from colofunc.core.errors import Error, user_line
from colofunc.graph import trace
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor
Fill = Callable[[Callable[[], Tensor], torch.Generator], Tensor]  # may ask its first argument for a blank tensor

_first_states: ContextVar[list[tuple[torch.Generator, Tensor]] | None] = ContextVar("first states", default=None)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For a function that runs once. If its trace fails, its generators are put back, so that it can run eagerly."""
    token = _first_states.set(states := list[tuple[torch.Generator, Tensor]]())
    try:
        yield
    except Exception:
        for generator, state in reversed(states):
            generator.set_state(state)
        raise
    finally:
        _first_states.reset(token)


@dataclass(frozen=True, eq=False)
class _Draw:
    fill: Fill
    like: Tensor  # on the meta device. The values depend on its strides too
    device: torch.device
    state: Tensor

    def make(self, generator: torch.Generator) -> Tensor:
        like = self.like
        return self.fill(lambda: like.new_empty_strided(like.shape, like.stride(), device=self.device), generator)

    def __repr__(self) -> str:
        return hashlib.sha256(self.state.numpy().tobytes()).hexdigest()  # ranks compare this


def _redraw(key: Tensor, draw: _Draw, positions: Sequence[Tensor | None] = ()) -> Tensor:
    x = draw.like if key.is_meta else draw.make(torch.Generator(draw.device).set_state(draw.state))
    for dim, index in enumerate(positions):
        x = x if index is None else x.index_select(dim, index.to(x.device))
    return x.to(key.device)


REDRAW = Primitive("redraw", _redraw)


def recorded(out: Tensor, generator: torch.Generator, fill: Fill) -> Tensor:
    """What `fill` gives, whose blank tensor is like `out`."""
    tracer, states = trace.current(), _first_states.get()
    if states is None:
        raise Error(f"{user_line()} draws from a torch.Generator. Drop it: seed= keys random ops.")
    shape, strides, dtype = out.shape, out.stride(), out.dtype
    with compat.outside_trace():
        like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        draw = _Draw(fill, like, generator.device, generator.get_state())
        states.append((generator, draw.state))
        if tracer.device.type != "meta":
            heap.trim(draw.make(generator).nbytes)
    return tracer.apply(REDRAW, tracer.key, draw, out=torch.empty(shape, dtype=dtype))


def of_op(name: str, out: Tensor, named: dict[str, Any]) -> Tensor:
    """One of torch's seeded ops, from its arguments by name."""
    blank = "out" if "out" in named else "self" if name.endswith(("_", "_like")) else None
    options = {key: item for key, item in named.items() if key not in (blank, "generator")}
    if any(isinstance(item, Tensor) for item in options.values()):
        raise Error(f"{user_line()} gives {name} a tensor and a torch.Generator. Drop that: seed= keys random ops.")
    known = {"dtype": out.dtype, "device": named["generator"].device}
    options |= {key: item for key, item in known.items() if key in options}
    return recorded(out, named["generator"], functools.partial(_call, name, blank, options))


def _call(name: str, blank: str | None, options: dict[str, Any], make: Any, generator: torch.Generator) -> Tensor:
    return getattr(torch.ops.aten, name)(**options, **({blank: make()} if blank else {}), generator=generator)
