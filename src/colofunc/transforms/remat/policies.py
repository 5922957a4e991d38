"""What a scope keeps from its forward pass. A policy takes the nodes that compute, and gives those to keep."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from colofunc.core.errors import Error
from colofunc.graph.cost import flops
from colofunc.graph.ir import Keeps, Node, name_of, viewed
from colofunc.graph.sparse_attention import ANY_ATTENTION

_SOFTMAXES = ("_softmax", "_safe_softmax", "amax")


class Op(NamedTuple):
    """What a user's predicate sees of an op. The shape is that of its first result on one device."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    flops: int
    names: tuple[str, ...]
    source: str


def _matmuls(nodes: Sequence[Node]) -> Iterable[Node]:
    return filter(flops, nodes)


def _all_but_attention(nodes: Sequence[Node]) -> Iterable[Node]:
    """Attention that is written out is a softmax over a matmul's result, and all else of that size around it."""
    scores: dict[Node, set[Node]] = {}  # the nodes of one size that follow from one batched matmul
    for node in nodes:
        sources = [viewed(value).node for value in node.inputs if value.numel == node.outputs[0].numel]
        if flops(node):
            scores.update({node: {node}} if name_of(node.op) == "bmm" else {})
        elif family := next((scores[source] for source in sources if source in scores), None):
            scores[node] = family
            family.update([node, *(source for source in sources if source and not flops(source))])
    families = {id(family): family for family in scores.values()}.values()
    written = {node for family in families if any(name_of(x.op) in _SOFTMAXES for x in family) for node in family}
    return (node for node in nodes if node.op not in ANY_ATTENTION and node not in written)


@dataclass(frozen=True)
class _Named:
    names: frozenset[str]

    def __call__(self, nodes: Sequence[Node]) -> Iterable[Node]:
        return (node for node in nodes if not self.names.isdisjoint(node.origin.names))


@dataclass(frozen=True)
class _Asked:
    keeps: Callable[[Op], Any]

    def __call__(self, nodes: Sequence[Node]) -> Iterable[Node]:
        for node in nodes:
            name, out = name_of(node.op).removeprefix("colofunc::"), node.outputs[0]
            if self.keeps(Op(name, out.shape, out.dtype, flops(node), node.origin.names, node.origin.source)):
                yield node


_BY_NAME: dict[Any, Keeps | None] = {
    None: None,
    "everything": None,
    "keep_matmuls": _matmuls,
    "attention": _all_but_attention,
    "nothing": iter,
}


def names_in(policy: Any) -> frozenset[str]:
    return frozenset(policy) if isinstance(policy, list | tuple | set | frozenset) else frozenset()


def keeps_for(policy: Any) -> Keeps | None:
    if isinstance(policy, list | tuple | set | frozenset) and all(isinstance(name, str) for name in policy):
        return _Named(frozenset(policy))
    if callable(policy):
        return _Asked(policy)
    if not isinstance(policy, str | None) or policy not in _BY_NAME:
        raise Error(
            f"remat(): policy must be one of {[*filter(None, _BY_NAME)]}, a list of the names that cf.named gave to "
            f"the values to keep, or a function that says of an op whether to keep its result. Got {policy!r}."
        )
    return _BY_NAME[policy]
