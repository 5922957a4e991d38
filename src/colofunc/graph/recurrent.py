"""torch's recurrent layers in plain ops. Its own are fused kernels, one for each device, that hide their dropout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from colofunc.core.errors import Error, user_line

Tensor = torch.Tensor
State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # from the projections of the input and of the last output


def _lstm(given: Tensor, kept: Tensor, state: State) -> State:
    write, forget, content, read = (given + kept).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + write.sigmoid() * content.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, kept: Tensor, state: State) -> State:
    given_parts, kept_parts = given.chunk(3, -1), kept.chunk(3, -1)
    reset, keep = ((a + b).sigmoid() for a, b in zip(given_parts[:2], kept_parts[:2]))
    content = (given_parts[2] + reset * kept_parts[2]).tanh()
    return (content + keep * (state[0] - content),)


def _step(cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _sweep(cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], biased: bool) -> tuple[Tensor, State]:
    """One layer in one direction, along the first dim. A weight after the biases projects the output."""
    biases, outputs = weights[2:4] if biased else (None, None), []
    for given in F.linear(x, weights[0], biases[0]).unbind():
        state = cell(given, F.linear(state[0], weights[1], biases[1]), state)
        if len(weights) % 2:
            state = (F.linear(state[0], weights[-1]), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs), state


def _layers(cell: Cell, x: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    if not isinstance(options[0], bool):
        raise Error(f"{user_line()} uses a PackedSequence, whose shapes depend on data. Pass the padded tensor.")
    biased, layers, dropout, training, both_ways, batch_first = options
    first, finals = (hx,) if isinstance(hx, Tensor) else hx, list[State]()
    count, x = len(weights) // len(first[0]), x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, outputs = torch.native_dropout(x, dropout, True)[0] if layer and training and dropout else x, []
        for backwards in range(1 + both_ways):
            own, state = weights[len(finals) * count :][:count], tuple(each[len(finals)] for each in first)
            y, state = _sweep(cell, x.flip(0) if backwards else x, state, own, biased)
            outputs.append(y.flip(0) if backwards else y)
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, kept, _: ((given + kept).tanh(),),
    "rnn_relu": lambda given, kept, _: ((given + kept).relu(),),
}
RECURRENT = {
    getattr(torch, name + suffix): functools.partial(run, cell)
    for name, cell in _CELLS.items()
    for suffix, run in (("", _layers), ("_cell", _step))
}
