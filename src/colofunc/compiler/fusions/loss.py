"""Finds a linear layer whose logits serve only a cross-entropy, and makes one op of the two and of their gradients.

If the gradient of each row's loss is known beforehand, as it is for a sum or a weighted mean, that op runs once, in the
backward pass, and gives the losses too. Otherwise it runs in both passes, and so computes the logits twice.
"""

import dataclasses
from dataclasses import dataclass, field

import torch

from colofunc.compiler.chunked import LINEAR_LOSS
from colofunc.compiler.fusions import rows
from colofunc.compiler.fusions.editor import Editor, one_stage, same
from colofunc.compiler.fusions.entropy import normalized
from colofunc.compiler.fusions.rows import Step
from colofunc.core.layout import Layout, Partial
from colofunc.graph import microbatch, ops, table
from colofunc.graph.ir import Node, Value
from colofunc.partition.route import RESHARD

aten = torch.ops.aten


@dataclass
class _Head:
    """`pick(late(log_softmax(early(product + bias))))`, where `early` and `late` rearrange rows."""

    pick: Node
    product: Node
    bias: Value | None
    early: list[Step]
    log_probs: Value
    dim: int  # of the classes in those
    late: list[Step]


@dataclass
class _Gradients:
    """The nodes that take the logits' gradient on to the input, the weight and the bias."""

    grad: Value  # of each row's loss
    logits: Value  # the gradient itself
    ends: dict[str, Node] = field(default_factory=dict)
    back: list[Step] = field(default_factory=list)  # from the loss's rows to those of the input's gradient
    by_class: bool = True  # whether the weight's is [classes, width]


def fuse_linear_loss(editor: Editor, pick: Node) -> bool:
    if (head := _head(pick)) is None:
        return False
    found, logits = _gradients(editor, head), head.product.outputs[0]
    ends = [*found.ends.values()] if found else []
    if not (going := ends + [pick] * (pick in editor)):
        return False
    if not editor.only_for([logits, *([found.logits] if found else [])], going):
        return False
    if not one_stage([pick, head.product, *ends]) or pick.origin.role != "forward":
        return False
    later = editor.downstream(pick.outputs[0])
    once = found is None or all(_can_wait(editor, each, pick) for each in later)
    height, classes = editor.local(pick.args[0])
    if not editor.least(logits)[1] or not (
        chunks := table.loss_chunks(editor.device, height, classes, logits.dtype, once)
    ):
        return False

    x, nodes = head.product.args[0], list[Node]()
    if not (plain := _keeps_rows(head)):
        x, nodes = rows.repeated([*head.early, *head.late], x, x.shape[1])
    operands = (x, head.product.args[1], head.bias, *pick.args[1:], chunks)
    losses, origin = pick.outputs[0], head.product.origin
    if found is None or not once:
        forward = Node(LINEAR_LOSS, (*operands, None, True), {}, (losses, None, None, None), origin, pick.stage)
        editor.replace([pick], [*nodes, forward])
        losses, nodes, later = dataclasses.replace(losses), [], []
    elif pick in editor:
        ends.append(pick)
    if found and ends:
        dx, after = _input_gradient(found, x, logits, plain)
        dw = _weight_gradient(editor, found, ends)
        results = (losses, dx, dw, found.ends["bias"].outputs[0] if "bias" in found.ends else None)
        origin = dataclasses.replace(origin, role="backward")
        backward = Node(LINEAR_LOSS, (*operands, found.grad, found.by_class), {}, results, origin, pick.stage)
        editor.replace(ends, [*nodes, backward, *after], later)
    return True


def _can_wait(editor: Editor, node: Node, pick: Node) -> bool:
    """Whether a node that needs the losses can do without them until the backward pass."""
    differentiates = node.origin.role == "backward" and node not in editor.delayed
    return not differentiates and node.stage in (None, pick.stage) and node.op is not microbatch.CARRY


def _head(pick: Node) -> _Head | None:
    log_probs, dim, late = rows.above(pick.args[0], 1)
    if (logits := normalized(log_probs, dim)) is None:
        return None
    top, at, early = rows.above(logits, dim)
    bias = None
    if (add := top.made_by(aten.add.Tensor)) and len(add.inputs) == 2 and add.arg("alpha") == 1:
        bias, top = sorted(add.inputs, key=lambda value: value.numel)
        if top.shape != add.outputs[0].shape or at != len(top.shape) - 1 or bias.shape[-1:] != (bias.numel,):
            return None
        top, at, first = rows.above(top, at)
        early = first + early
    if (product := top.made_by(aten.mm.default)) is None or at != 1 or len(product.args) + len(product.kwargs) > 2:
        return None
    wide = (top.dtype == torch.float64) == (pick.outputs[0].dtype == torch.float64)
    exact = top.dtype.is_floating_point and wide and _no_narrower([*early, *late], top.dtype)
    whole = not any(isinstance(placement, Partial) for _, placement in top.layout.items)
    padded = any(step.node.op is ops.WRITE_SLICE for step in (*early, *late))  # with rows that the layer did not make
    if not exact or not whole or padded or (bias and bias.numel != top.shape[1]):
        return None
    return _Head(pick, product, bias, early, log_probs, dim, late)


def _no_narrower(steps: list[Step], dtype: torch.dtype) -> bool:
    """A cast that rounds the logits further is the user's own arithmetic."""
    found = {step.node.outputs[0].dtype for step in steps}
    return all(each == dtype or each.itemsize > dtype.itemsize for each in found)


def _keeps_rows(head: _Head) -> bool:
    count = head.product.outputs[0].shape[0]
    found = rows.numbers([*head.early, *head.late], count)
    return len(found) == count and bool((found.diff(dim=0) == 1).all())


def _start(editor: Editor, head: _Head) -> tuple[Node, Node, int, list[Step]] | None:
    """The node with each row's gradient, the one that gives the logits', its classes' dim, and the steps between."""
    for node in filter(None, editor.readers[head.log_probs] + editor.readers[head.pick.args[0]]):
        if node.op is ops.LOGIT_GRADIENT and node.args[0] is head.log_probs is head.pick.args[0]:
            return node, node, 1, []
        if node.op is aten._log_softmax_backward_data.default and node.args[1] is head.log_probs:
            top, dim, steps = rows.above(node.args[0], head.dim)
            if (
                (first := top.made_by(ops.PICK_BACKWARD))
                and dim == 1
                and node.args[2] % len(node.args[0].shape) == head.dim
            ):
                count = head.product.outputs[0].shape[0]
                paired = torch.equal(*(rows.numbers(head.early + rest, count) for rest in ([], head.late + steps)))
                return (first, node, head.dim, steps) if paired else None
    return None


def _gradients(editor: Editor, head: _Head) -> _Gradients | None:
    if (start := _start(editor, head)) is None:
        return None
    first, last, dim, steps = start
    if (
        not same(first.args[2], head.pick.args[1])
        or first.args[3] != head.pick.args[2]
        or last.origin.role != "backward"
    ):
        return None
    found = _Gradients(first.args[first.op is ops.LOGIT_GRADIENT], last.outputs[0])
    stack = [(found.logits, dim, steps)]
    while stack:  # a reader that is not understood is left out, and so keeps the logits alive
        value, dim, steps = stack.pop()
        for node in filter(None, editor.readers[value]):
            if (after := rows.carried(node, dim, back=False)) is not None and rows.source_of(node) is value:
                stack.append((node.outputs[0], after, [*steps, Step(node, after)]))
            elif _restores(head, steps, node.op is aten.mm.default):
                _note_end(found, head, node, value, dim, steps)
    return found


def _restores(head: _Head, back: list[Step], in_place: bool) -> bool:
    """Whether these steps keep each of the loss's rows and, if asked, return it to where the product has it."""
    logits, there = head.product.outputs[0], [*head.early, *head.late]
    taken, found = (rows.numbers(steps, logits.shape[0]).flatten() for steps in (there, there + back))
    places = found.nonzero().flatten()
    home = len(found) == logits.shape[0] and torch.equal(found[places], places + 1)
    return _no_narrower(back, logits.dtype) and len(places) == len(taken) and (home or not in_place)


def _note_end(found: _Gradients, head: _Head, node: Node, value: Value, dim: int, steps: list[Step]) -> None:
    if node.op is aten.sum.dim_IntList and node.outputs[0].shape[-1:] == (value.shape[dim],):
        if {at % len(value.shape) for at in node.args[1] or ()} == set(range(len(value.shape))) - {dim}:
            found.ends.setdefault("bias", node)
    elif node.op is aten.mm.default and node.outputs[0].dtype == head.product.outputs[0].dtype:
        left = node.args[0] is value
        by_class = dim == (1 if left else 0)  # whether the classes are what is summed
        (other, turned), (operand, was) = _matrix(node.args[left]), _matrix(head.product.args[by_class])
        if not same(other, operand) or (turned != was) != (left == by_class) or node.outputs[0].layout.splits(left):
            return
        if found.ends.setdefault("input" if by_class else "weight", node) is not node:
            return
        if by_class:
            found.back = steps
        else:
            found.by_class = left


def _matrix(value: Value) -> tuple[Value, bool]:
    """The matrix that this is, in any layout, and whether it is its transpose."""
    turned = False
    while node := value.made_by(ops.PERMUTE) or value.made_by(RESHARD):
        value, turned = node.args[0], turned != (node.op is ops.PERMUTE)
    return value, turned


def _input_gradient(found: _Gradients, x: Value, logits: Value, plain: bool) -> tuple[Value | None, list[Node]]:
    """That of the loss's rows, and the nodes that make the wanted one of it."""
    if (end := found.ends.get("input")) is None:
        return None, []
    wanted = end.outputs[0]
    if plain and (not found.back or found.back[-1].dim == 1):
        return wanted, []
    pending = dict.fromkeys(logits.layout.splits(1), Partial())
    own = Value(x.shape, x.dtype, Layout.of({**dict(x.layout.items), **pending}))
    last, nodes = rows.repeated(found.back, own, x.shape[1], Partial())
    return own, [*nodes, Node(ops.PLACE, (last,), {}, wanted, end.origin, end.stage)]


def _weight_gradient(editor: Editor, found: _Gradients, ends: list[Node]) -> Value | None:
    """The chunks' terms are summed in float32 at least, so a cast to that is taken in. It joins `ends`."""
    if (end := found.ends.get("weight")) is None:
        return None
    value = end.outputs[0]
    while (node := editor.only_reader(value)) and node.op in (ops.PERMUTE, ops.CAST):
        if node.outputs[0].dtype not in (value.dtype, torch.float32) or value.dtype == torch.float64:
            break
        ends.append(node)
        value, found.by_class = node.outputs[0], found.by_class != (node.op is ops.PERMUTE)
    return value
