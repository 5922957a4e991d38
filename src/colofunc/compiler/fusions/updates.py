"""The optimizer's kernels: LAMB, the division by a loss scale, and the check for overflow."""

import math
from collections import defaultdict
from typing import Any

import torch
from colofunc_kernels import optimizers

from colofunc.compiler.fusions.editor import Editor
from colofunc.compiler.fusions.fusion import Fusion, Match, register
from colofunc.compiler.fusions.patterns import Var, op
from colofunc.compiler.fusions.terms import number, tensor, zeros
from colofunc.graph import adamw, ops, table
from colofunc.graph.ir import Node, Primitive, Value, name_of
from colofunc.partition.route import move_of

Tensor = torch.Tensor
aten = torch.ops.aten


def _scalar(name: str) -> Var:
    return Var(name, lambda x, _: isinstance(x, Value) and not x.shape)


_param, _grad, _mu, _nu = map(tensor, ("param", "grad", "mu", "nu"))
_b1, _b2, _step, _condition = number("b1"), number("b2"), _scalar("step"), _scalar("condition")
_new_mu = op("lerp", _mu, _grad, number("rest1"))
_new_nu = op("addcmul", _nu * _b2, _grad, _grad, number("rest2"))
_first, _second = (op("rsub", op("pow", b, op("cast", _step)), 1) for b in (_b1, _b2))
_adam = _new_mu / _first / (op("sqrt", _new_nu / _second) + number("eps"))
_decay = _scalar("decay")
_direction = op("add", _adam, _param, number("decay")) | (_adam + _param * _decay) | _adam
# A leaf that is split has an all-reduce between each sum and its root, and so keeps its own ops.
_size, _length = (op("sqrt", op("square_sum", x)) for x in (_param, _direction))
_either = op("bitwise_or", op("eq", _size, 0), op("eq", _length, 0))
_ratio = op("where", _either, op("full", (), 1), _size * 1 / (_length + 0))
_update = _direction * _ratio * (number("descent") | op("neg", _scalar("rate")))


def _is_lamb(match: Match) -> bool:
    leaves = {
        (x.dtype, x.layout) for x in (match["param"], match["grad"], match["mu"], match["nu"], match.results[0]) if x
    }
    rests = all(math.isclose(match[f"rest{number}"], 1 - match[f"b{number}"]) for number in (1, 2))
    return all(match.results) and len(leaves) == 1 and rests


def _lamb(editor: Editor, match: Match) -> list[Node]:
    rate = -match["descent"] if match["rate"] is None else match["rate"]
    conditions = (match["condition"],) if match["condition"] else ()
    settings = (
        match["step"],
        rate,
        match["b1"],
        match["b2"],
        match["eps"],
        match["decay"] or 0.0,
        conditions,
        None,
        True,
    )
    leaf = tuple(match[name] for name in ("param", "mu", "nu", "grad"))
    return [Node(adamw.STEP, (leaf, *settings), {}, tuple(match.results), match.makers[0].origin)]


_guarded = [op("where", _condition, *pair) for pair in ((_update, zeros()), (_new_mu, _mu), (_new_nu, _nu))]
register(Fusion("lamb", (_param + _update, _new_mu, _new_nu), _lamb, when=_is_lamb))
register(Fusion("lamb", (_param + _guarded[0], *_guarded[1:]), _lamb, when=_is_lamb))


def _taints(*tensors: Tensor) -> tuple[Tensor, ...]:
    return torch.where(optimizers.overflowed(tensors), math.nan, 0.0).float().repeat(len(tensors)).unbind()


_TAINTS = Primitive("taints", _taints)  # for each tensor, NaN if any of them overflowed, else 0


def _is_taint(node: Node | None) -> bool:
    return node is not None and name_of(node.op) == "colofunc::taint"


def unscale_in_step(editor: Editor, step: Node) -> None:
    """Our step divides the gradient by the loss scale itself, and the check reads it as it was."""
    (*state, grad), settings = step.args[0], adamw.Settings(*step.args[1:])
    if not settings.trusted and not table.ours("adamw", editor.device, grad.dtype, editor.local(grad)):
        return
    division, others = grad.made_by(aten.div.Tensor), [node for node in editor.readers[grad] if node is not step]
    if division is None or len(division.inputs) != 2 or not all(map(_is_taint, others)):
        return
    scaled, scale = division.inputs
    if scale.shape or scaled.dtype != grad.dtype:
        return
    while scale.node and move_of(scale.node) == "keep":  # so that all leaves name one scale, and share a bucket
        scale = scale.node.inputs[0]
    if others and scale.node:  # no loss scale, which is state. It may be 0 or NaN, and the check must see what follows.
        return
    for node in filter(None, others):
        editor.replace([node], [Node(node.op, (scaled,), {}, node.result, node.origin)])
    args = ((*state, scaled), *settings._replace(loss_scale=scale))
    editor.replace([step], [Node(adamw.STEP, args, {}, step.result, step.origin)])


def check_together(editor: Editor) -> None:
    """The leaves whose taints are summed, and lie alike, are checked in one launch."""
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in filter(_is_taint, editor.nodes()):
        x, reader = node.inputs[0], editor.only_reader(node.outputs[0])
        while reader and (reader.op is ops.RESHAPE or move_of(reader) == "spread"):
            reader = editor.only_reader(reader.outputs[0])
        total = reader and name_of(reader.op) == "cat" and editor.only_reader(reader.outputs[0])
        # A rank skips a node if one of its operands is empty there.
        if total and total.op is aten.sum.default and table.ours("overflow", editor.device, x.dtype, editor.least(x)):
            groups[total, node.outputs[0].layout].append(node)
    for nodes in groups.values():
        tensors, results = tuple(node.inputs[0] for node in nodes), tuple(node.outputs[0] for node in nodes)
        editor.replace(nodes, [Node(_TAINTS, tensors, {}, results, nodes[0].origin)], editor.downstream(*results))
