"""A linear layer with its cross-entropy, for one run of rows after another, so that all the logits never exist.

Its matmuls are tasks like any other. Where the classes are split, the ranks exchange one number for each row of a run,
while they compute the next run.
"""

import math
from typing import Any

import torch

from colofunc.compiler import entropy
from colofunc.compiler.emitter import Emitter
from colofunc.compiler.kernels import kernels_of
from colofunc.core.layout import At, Cut, Shape, share
from colofunc.core.program import Part, Register, Start
from colofunc.graph.ir import Node, Primitive

Tensor = torch.Tensor


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _definition(x: Tensor, weight: Tensor, bias: Any, targets: Tensor, ignore: int, _: int, *backward: Any) -> Any:
    """Each row's loss for `x @ weight + bias`. Given the losses' gradient, also those of the three."""
    (grad, by_class), columns = backward, entropy.columns(targets, ignore, None, weight.shape[1])
    logits = x @ weight if bias is None else x @ weight + bias.view(-1)
    lse, picked = entropy.statistics(logits, columns)
    losses = entropy.row_losses(lse, picked, columns, lse.dtype)
    if grad is None:
        return losses, None, None, None
    logits = entropy.gradient(logits, grad, lse, columns).to(x.dtype)
    return losses, logits @ weight.T, logits.T @ x if by_class else x.T @ logits, logits.sum(0)


def _flops(node: Node) -> int:
    matmuls = 1 + sum(value is not None for value in node.result[1:3])  # type: ignore[index]
    return 2 * node.args[0].numel * node.args[1].shape[1] * matmuls


def _scratch(node: Node, sizes: dict[str, int]) -> int:
    """A run's logits, those of a run that is computed ahead, and the parts of the input's gradient."""
    (height, width), (_, classes) = (value.layout.local_shape(value.shape, sizes, {}) for value in node.args[:2])
    dtype = max((x.dtype for x in node.args[:3] if x), key=lambda dtype: dtype.itemsize)
    return (
        math.ceil(height / node.args[5]) * classes * (2 if class_axes(node) else 1) + height * width
    ) * dtype.itemsize


LINEAR_LOSS = Primitive("linear_loss", _definition, flops=_flops, scratch=_scratch)


def class_axes(node: Node) -> list[str]:
    """The axes over which a linear loss's classes are split."""
    return [*node.args[1].layout.splits(1)] if node.op is LINEAR_LOSS else []


def _joined(parts: tuple[Tensor, ...], shape: Shape, dtype: torch.dtype) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(shape).to(dtype)


class Chunked:
    """Lowers one node. `args` are its own, in registers, and the table of this rank's classes.

    Every rank gets equally many tasks, whatever share of the rows it has.
    """

    def __init__(self, to: Emitter, node: Node, args: tuple[Any, ...]) -> None:
        self._to, self._node, self._wide = to, node, _wide(node.outputs[0].dtype)
        self._x, self._weight, self._bias, targets, ignore, count, self._grad, self._by_class, table = args
        self._group = tuple(sorted(to.line(*class_axes(node))))
        self._runs = [share(self._x.shape[0], count, index) for index in range(count)]
        args = (targets, ignore, table, node.args[1].shape[1])
        self._columns = to.emit(entropy.columns, args, Register(targets.shape, torch.int64))
        if self._bias and len(self._bias.shape) > 1:
            self._bias = to.emit(
                torch.flatten, (self._bias,), Register(self._weight.shape[1:], self._bias.dtype), view="plain"
            )

    def lower(self, at: At) -> list[Register]:
        results: Any = self._node.result
        parts: list[list[Register]] = [[], [], [], []]  # of the losses and the three gradients
        emit, ahead, ready = self._to.emit, len(self._group) > 1, list[Any]()
        for index, run in enumerate(self._runs):
            ready += map(self._scores, self._runs[len(ready) : index + 1 + ahead])
            x, logits, columns, lse, picked = ready[index]
            if ahead:
                lse = emit(torch.logsumexp, (lse, 0), Register(picked.shape, self._wide))
            parts[0].append(
                emit(entropy.row_losses, (lse, picked, columns, self._wide), Register(lse.shape, self._wide))
            )
            if self._grad is None:
                continue
            args, result = (logits, self._rows(self._grad, run), lse, columns), Register(logits.shape, logits.dtype)
            logits = emit(entropy.gradient, args, result, in_place=entropy.overwrite_with_gradient)
            if results[3]:
                self._add(
                    parts[3],
                    emit(torch.sum, (logits, 0), Register(logits.shape[1:], self._wide), {"dtype": self._wide}),
                )
            logits = self._join([logits], Register(logits.shape, x.dtype))
            if results[1]:
                parts[1].append(self._product(logits, self._turned(self._weight)))
            if results[2]:
                left, right = (logits, x) if self._by_class else (x, logits)
                self._add(parts[2], self._product(self._turned(left), right))
        return [self._join(own, self._to.register(value, at)) for own, value in zip(parts, results) if value]

    def _scores(self, run: tuple[int, int]) -> tuple[Register, ...]:
        emit, length, count = self._to.emit, run[1], len(self._group)
        x, columns = self._rows(self._x, run), self._rows(self._columns, run)
        logits = self._product(x, self._weight)
        if self._bias:
            biased = Register(logits.shape, torch.promote_types(self._x.dtype, self._bias.dtype))
            logits = emit(torch.add, (logits, self._bias), biased, in_place=Tensor.add_)
        lse, picked = emit(entropy.statistics, (logits, columns), [Register((length,), self._wide) for _ in range(2)])
        if count > 1:
            part = Part(self._wide, (count, length), gather=Cut(1, (1,) * count, length))
            (lse,) = emit(Start("all_gather", self._group, (part,)), (lse,), [Register(part.shape, self._wide)])
        return x, logits, columns, lse, picked

    def _rows(self, x: Register, run: tuple[int, int]) -> Register:
        return self._to.emit(torch.narrow, (x, 0, *run), Register((run[1], *x.shape[1:]), x.dtype), view="plain")

    def _turned(self, x: Register) -> Register:
        return self._to.emit(torch.t, (x,), Register(x.shape[::-1], x.dtype), view="plain")

    def _product(self, left: Register, right: Register) -> Register:
        call, _ = kernels_of(torch.ops.aten.mm.default, self._to.device.type == "cpu" and left.dtype == torch.float16)
        return self._to.emit(call, (left, right), Register((left.shape[0], right.shape[1]), left.dtype))

    def _add(self, total: list[Register], term: Register) -> None:
        """Sums are kept in float32 at least."""
        result = Register(term.shape, self._wide)
        if total:
            total[0] = self._to.emit(torch.add, (total[0], term), result, in_place=Tensor.add_)
        else:
            total.append(self._join([term], result))

    def _join(self, parts: list[Register], result: Register) -> Register:
        if len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (result.shape, result.dtype):
            return parts[0]
        return self._to.emit(_joined, (tuple(parts), result.shape, result.dtype), result)
