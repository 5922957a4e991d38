"""Matmuls in which each row picks one of a stack of matrices, as tokens pick experts.

`bmm(x[:, None], weights[choice])` says that with static shapes, but copies a matrix for every row, and its gradient
makes another. The tracer turns both into these ops, which sort the rows instead. A negative choice picks zeros.
"""

from typing import Any

import torch

from colofunc.graph import ops, trace
from colofunc.graph.ir import Primitive, Value

Tensor = torch.Tensor


def _groups(choice: Tensor, count: int) -> list[Tensor]:
    """The rows that chose each matrix. Their numbers must come to the host."""
    if choice.is_meta:
        return list(torch.empty_like(choice).tensor_split(count))
    ordered, rows = choice.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, device=choice.device)).tolist()
    if starts[-1] < len(choice):
        raise IndexError(f"index {int(ordered[-1])} is out of range for a stack of {count} matrices")
    return list(rows.tensor_split(starts[:-1])[1:])


def _product(x: Tensor, weights: Tensor, choice: Tensor) -> Tensor:
    out = x.new_zeros(len(x), weights.shape[2])
    for rows, weight in zip(_groups(choice, len(weights)), weights):
        out.index_copy_(0, rows, x.index_select(0, rows) @ weight)
    return out


def _outer(left: Tensor, right: Tensor, choice: Tensor, count: int) -> Tensor:
    out = left.new_empty(count, left.shape[1], right.shape[1])
    for rows, total in zip(_groups(choice, count), out):
        torch.mm(left.index_select(0, rows).T, right.index_select(0, rows), out=total)
    return out


ROUTED_MM = Primitive("routed_mm", _product)
ROUTED_OUTER = Primitive("routed_outer", _outer)  # its gradient by the weights


def _uncast(value: Value) -> Value:
    """Mixed precision puts a cast between the lookup and the matmul."""
    return cast.args[0] if (cast := value.made_by(ops.CAST)) else value


def _looked_up(value: Value) -> tuple[Tensor, Tensor] | None:
    """`(weights, choice)`, if the value is `weights[choice]` with more rows than matrices, or its transpose."""
    turned = _uncast(value).made_by(ops.PERMUTE)
    taken = _uncast(turned.args[0] if turned and turned.args[1] == (0, 2, 1) else value).made_by(ops.TAKE)
    if taken is None or taken.args[1] != 0 or len(taken.args[2].shape) != 1 or taken.args[0].shape[0] >= value.shape[0]:
        return None
    weights, choice = map(trace.current().tensor, taken.inputs)
    return (weights.mT if turned else weights).to(value.dtype), choice


def product(out: Tensor, self: Tensor, mat2: Tensor, **options: Any) -> Any:
    """`bmm`, where it is a routed one."""
    tracer = trace.current()
    if not options and self.shape[1] == 1 and (found := _looked_up(tracer.value(mat2))):
        x, weights = self[:, 0], found[0]
    elif not options and mat2.shape[2] == 1 and (found := _looked_up(tracer.value(self))):
        x, weights = mat2[:, :, 0], found[0].mT
    else:
        return NotImplemented
    return tracer.apply(ROUTED_MM, x, weights, found[1], out=x.new_empty(len(x), weights.shape[2])).view(out.shape)


def summed(count: int, choice: Tensor, values: Tensor) -> Tensor | None:
    """The sum of the rows of `values` that made each choice, if those rows are outer products."""
    tracer = trace.current()
    node = _uncast(tracer.value(values)).made_by(torch.ops.aten.bmm.default)
    if node is None or node.args[0].shape[2] != 1 or choice.dim() != 1 or count >= len(choice):
        return None
    left, right = (tracer.tensor(value).flatten(1) for value in node.inputs)
    out = left.new_empty(count, *values.shape[1:])
    return tracer.apply(ROUTED_OUTER, left, right, choice, count, out=out).to(values.dtype)
