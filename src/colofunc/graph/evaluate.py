"""Computes the values of a graph that is not partitioned."""

from collections.abc import Sequence
from typing import Any

import torch

from colofunc.core import compat
from colofunc.core.arguments import listed
from colofunc.core.errors import Error, user_line
from colofunc.graph import ops
from colofunc.graph.ir import Graph, Node, Primitive, Value, replace_values

Tensor = torch.Tensor

CONTENTS = (
    "needs the contents of a tensor ({}) for a branch, a number or a shape. "
    "A function is traced once for each shape, so use torch.where, a mask, or a static argument."
)


def interpret(graph: Graph, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    known: dict[Value, Any] = {value: tensor.detach().to(device) for value, tensor in graph.constants.items()}
    known.update(zip(graph.inputs, inputs))
    for node in graph.nodes:
        _run(node, known, device)
    return [known[value] for value in graph.outputs]


def _run(node: Node, known: dict[Any, Any], device: torch.device) -> None:
    kwargs = {key: replace_values(item, known.get) for key, item in node.kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = device
    kernel = node.op.kernel if isinstance(node.op, Primitive) else node.op
    known.update(zip(node.results, listed(kernel(*replace_values(node.args, known.get), **kwargs))))


class Constants:
    """The values of a graph that depend on none of its inputs. Each is computed once, on the CPU."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Value, Tensor] = {}

    def contents(self, value: Value, reader: str) -> Tensor:
        """Any other value is refused, in the name of `reader`."""
        stack, known = [value], self._known
        with compat.outside_trace():
            while stack:
                if (node := stack[-1].node) is None and stack[-1] not in known:
                    if stack[-1] not in self._graph.constants:
                        raise Error(f"{user_line()} {CONTENTS.format(reader)}") from None
                    known[stack[-1]] = self._graph.constants[stack[-1]].detach().cpu()
                if node is None or stack[-1] in known:
                    stack.pop()
                elif missing := [source for source in node.inputs if source not in known]:
                    stack += missing
                elif isinstance(node.op, Primitive) and node.op.per_rank:
                    raise Error(ops.PER_RANK.format(line=user_line()))
                else:
                    _run(node, known, torch.device("cpu"))
        return known[value]
