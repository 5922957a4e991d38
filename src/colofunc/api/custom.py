"""`register_rule`: how a user's own op may be split."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from colofunc.core import compat
from colofunc.core.errors import Error
from colofunc.graph.ir import Node, Value, name_of, replace_values
from colofunc.partition.rule import Rule, makers

Labels = Sequence[Sequence[Hashable]]


def register_rule(op: Any, rule: tuple[Labels, Labels] | Callable[..., tuple[Labels, Labels]]) -> None:
    """Says which dims of a custom op's tensors correspond, so that it runs on pieces and nothing is gathered.

    >>> @torch.library.custom_op("example::scale_rows", mutates_args=())
    ... def scale_rows(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    ...     return x * scales[:, None]
    >>> register_rule(scale_rows, (["rc", "r"], ["rc"]))

    The rule is `(inputs, outputs)`: for each tensor, a label for each dim, as in an einsum. Dims with one label are
    split together, and None keeps a dim whole. An output that lacks a label is summed over it. The rule may also be a
    function that takes the op's arguments, with meta tensors, and gives that pair.
    """
    if (overload := compat.overload_of(op)) is None or overload.namespace == "aten":
        raise Error(
            f"register_rule(): expected an op from torch.library.custom_op or torch.ops, of your own, not {op!r}."
        )

    def make(node: Node) -> Rule:
        kwargs = {name: replace_values(item, _meta) for name, item in node.kwargs.items()}
        inputs, outputs = rule(*replace_values(node.args, _meta), **kwargs) if callable(rule) else rule
        lengths = _label_lengths(node, inputs, outputs)

        def dims(value: Value, labels: Sequence[Hashable]) -> list[Hashable]:
            """A dim of length 1 is broadcast."""
            return [label if length == lengths.get(label) else None for label, length in zip(labels, value.shape)]

        given = iter(map(dims, node.outputs, outputs))
        # The op cannot know which piece to make of a dim that only its outputs have.
        known = {label for labels in inputs for label in labels}
        made = [[label if label in known else None for label in next(given)] if x else [] for x in node.results]
        return Rule(list(map(dims, node.inputs, inputs)), made)

    makers[name_of(overload)] = make


def _meta(value: Value) -> torch.Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _label_lengths(node: Node, inputs: Labels, outputs: Labels) -> dict[Hashable, int]:
    problem = f"The rule for {name_of(node.op)} does not fit its call at {node.origin.source}"
    found = f"it labels {list(inputs)} -> {list(outputs)}, and the tensors are {node.inputs} -> {node.outputs}"
    lengths: dict[Hashable, set[int]] = {}
    for values, labelled in ((node.inputs, inputs), (node.outputs, outputs)):
        if [len(value.shape) for value in values] != list(map(len, labelled)):
            raise Error(f"{problem}: {found}. Give each dim of each tensor one label.")
        for value, labels in zip(values, labelled):
            named = [label for label in labels if label is not None]
            if len(set(named)) < len(named):
                raise Error(f"{problem}: {found}. A tensor can have a label only once.")
            for label, length in zip(labels, value.shape):
                lengths.setdefault(label, set()).add(length)
    lengths.pop(None, None)
    if unequal := [label for label, seen in lengths.items() if len(seen - {1}) > 1]:
        raise Error(f"{problem}: {found}. The dims labelled {unequal[0]!r} must have one length.")
    return {label: max(seen) for label, seen in lengths.items()}
