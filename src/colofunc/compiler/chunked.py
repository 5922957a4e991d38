"""A linear layer with its cross-entropy, for one run of rows after another, so that all the logits never exist.

Its matmuls are tasks like any other. Where the classes are split, the ranks exchange one number for each row of a run,
while they compute the next run.
"""

import math
from typing import Any

import torch

from colofunc.compiler.emitter import Emitter
from colofunc.compiler.kernels import kernels_of
from colofunc.core.layout import At, Cut, Shape, share
from colofunc.core.program import Part, Register, Start
from colofunc.graph import ops
from colofunc.graph.ir import Node, Primitive

Tensor = torch.Tensor


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _columns(targets: Tensor, ignore: int, table: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's column among this rank's logits, and whether it has none. `table` has the column of each class."""
    absent = targets == ignore
    columns = targets.masked_fill(absent, 0)
    if table is None:
        return columns, absent
    columns = ops.take(table, 0, columns)
    return columns.clamp(min=0), absent | (columns < 0)


def _exponentials(logits: Tensor, bias: Tensor | None, columns: Tensor, rows: slice, wide: torch.dtype) -> Any:
    """`exp(logits - peak)`, written over them. For each row: that peak, the log-sum-exp, and the target's logit."""
    logits = logits.to(wide) if bias is None else logits.to(wide).add_(bias.reshape(-1))
    picked, peak = logits.gather(1, columns[rows, None])[:, 0], logits.amax(1).nan_to_num_(math.nan, 0, 0)
    return logits, peak, logits.sub_(peak[:, None]).exp_().sum(1).log_().add_(peak), picked


def _losses(lse: Tensor, picked: Tensor, absent: Tensor, rows: slice) -> Tensor:
    return (lse - picked).masked_fill_(absent[rows], 0)


def _gradient(weights: Tensor, peak: Tensor, lse: Tensor, grad: Tensor, classes: Any, rows: slice, dtype: Any) -> Any:
    """That of the logits, written over their exponentials."""
    grad, (columns, absent) = grad[rows].to(weights.dtype), classes
    weights.mul_((grad * (peak - lse).exp_())[:, None])
    return weights.scatter_add_(1, columns[rows, None], -grad.masked_fill(absent[rows], 0)[:, None]).to(dtype)


def _definition(x: Tensor, weight: Tensor, bias: Any, targets: Tensor, ignore: int, _: int, *backward: Any) -> Any:
    """Each row's loss for `x @ weight + bias`. Given the losses' gradient, also those of the three."""
    (grad, by_class), classes, rows = backward, _columns(targets, ignore, None), slice(None)
    weights, peak, lse, picked = _exponentials(x @ weight, bias, classes[0], rows, _wide(x.dtype))
    losses = _losses(lse, picked, classes[1], rows)
    if grad is None:
        return losses, None, None, None
    logits = _gradient(weights, peak, lse, grad, classes, rows, x.dtype)
    return losses, logits @ weight.T, logits.T @ x if by_class else x.T @ logits, logits.sum(0)


def _flops(node: Node) -> int:
    matmuls = 1 + sum(value is not None for value in node.result[1:3])  # type: ignore[index]
    return 2 * node.args[0].numel * node.args[1].shape[1] * matmuls


def _scratch(node: Node, sizes: dict[str, int]) -> int:
    """A run's logits, in two dtypes if they are narrow; those of a run computed ahead; and the parts of `dx`."""
    (height, width), (_, classes) = (value.layout.local_shape(value.shape, sizes, {}) for value in node.args[:2])
    dtype, wide = node.args[0].dtype, _wide(node.outputs[0].dtype)
    each = wide.itemsize * (2 if class_axes(node) else 1) + dtype.itemsize * (dtype != wide)
    return math.ceil(height / node.args[5]) * classes * each + height * width * dtype.itemsize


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
        runs = (share(self._x.shape[0], count, index) for index in range(count))
        self._runs = [slice(start, start + length) for start, length in runs]
        classes = [Register(targets.shape, dtype) for dtype in (torch.int64, torch.bool)]
        self._classes = tuple(to.emit(_columns, (targets, ignore, table), classes))

    def lower(self, at: At) -> list[Register]:
        results: Any = self._node.result
        parts: list[list[Register]] = [[], [], [], []]  # of the losses and the three gradients
        ahead, ready = len(self._group) > 1, list[Any]()
        for index, rows in enumerate(self._runs):
            ready += map(self._scores, self._runs[len(ready) : index + 1 + ahead])
            x, weights, peak, lse, picked = ready[index]
            if ahead:
                lse = self._to.emit(torch.logsumexp, (lse, 0), Register(peak.shape, self._wide))
            parts[0].append(
                self._to.emit(_losses, (lse, picked, self._classes[1], rows), Register(lse.shape, lse.dtype))
            )
            if self._grad is None:
                continue
            args = (weights, peak, lse, self._grad, self._classes, rows, x.dtype)
            (logits,) = self._over(_gradient, args, [Register(weights.shape, x.dtype)])
            if results[1]:
                parts[1].append(self._product(logits, self._turned(self._weight)))
            if results[3]:
                term = Register(logits.shape[1:], self._wide)
                self._add(parts[3], self._to.emit(torch.sum, (logits, 0), term, {"dtype": self._wide}))
            if results[2]:
                left, right = (logits, x) if self._by_class else (x, logits)
                self._add(parts[2], self._product(self._turned(left), right))
        return [self._join(own, self._to.register(value, at)) for own, value in zip(parts, results) if value]

    def _scores(self, rows: slice) -> tuple[Register, ...]:
        length, count = rows.stop - rows.start, len(self._group)
        x = Register((length, self._x.shape[1]), self._x.dtype)
        logits = self._product(
            self._to.emit(torch.narrow, (self._x, 0, rows.start, length), x, view="plain"), self._weight
        )
        found = [Register(shape, self._wide) for shape in (logits.shape, *[(length,)] * 3)]
        weights, peak, lse, picked = self._over(
            _exponentials, (logits, self._bias, self._classes[0], rows, self._wide), found
        )
        if count > 1:
            part = Part(self._wide, (count, length), gather=Cut(1, (1,) * count, length))
            (lse,) = self._to.emit(
                Start("all_gather", self._group, (part,)), (lse,), [Register(part.shape, self._wide)]
            )
        return x, weights, peak, lse, picked

    def _over(self, call: Any, args: tuple[Any, ...], results: list[Register]) -> list[Register]:
        """A call that may write its first result over its first argument."""
        overwrites = [(args[0], results[0])] if args[0].dtype == results[0].dtype else []
        self._to.emit(call, args, results if len(results) > 1 else results[0], overwrites=overwrites)
        return results

    def _turned(self, x: Register) -> Register:
        return self._to.emit(torch.t, (x,), Register(x.shape[::-1], x.dtype), view="plain")

    def _product(self, left: Register, right: Register) -> Register:
        call, _ = kernels_of(torch.ops.aten.mm.default, self._to.device.type == "cpu" and left.dtype == torch.float16)
        return self._to.emit(call, (left, right), Register((left.shape[0], right.shape[1]), left.dtype))

    def _add(self, total: list[Register], term: Register) -> None:
        """Sums are kept in float32 at least."""
        result = Register(term.shape, _wide(term.dtype or self._wide))
        if total:
            total[0] = self._to.emit(torch.add, (total[0], term), result, in_place=Tensor.add_)
        else:
            total.append(self._join([term], result))

    def _join(self, parts: list[Register], result: Register) -> Register:
        if len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (result.shape, result.dtype):
            return parts[0]
        return self._to.emit(_joined, (tuple(parts), result.shape, result.dtype), result)
