"""Measures one stage's part of a scope as a chain of links."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy
import torch

from colofunc.compiler import rotor
from colofunc.compiler.kernels import kernels_of
from colofunc.compiler.planning import Planned
from colofunc.compiler.ring import ring_axis
from colofunc.compiler.saved import activations
from colofunc.core import compat
from colofunc.core.program import Register
from colofunc.graph import ops
from colofunc.graph.cost import PER_BYTE_SENT, cost, flops
from colofunc.graph.ir import Graph, Node, Primitive, Scope, Value, name_of, viewed
from colofunc.graph.sparse_attention import ANY_ATTENTION
from colofunc.partition.route import LOCAL, move_of

_MOST_LINKS = 100  # the search is cubic in them


class Sizes:
    """The bytes of activations and of their gradients, for one microbatch on the fullest rank."""

    def __init__(self, graph: Graph, planned: Planned) -> None:
        self._sizes = planned.problem.space.sizes
        self._bases, self._counted = _bases(graph), activations(graph, planned)
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        working = set[Value]()  # as against the terms of a weight's gradient
        for node in reversed(graph.nodes):
            sums = node.origin.role == "update" or _passes_on(node)
            if node.origin.role == "forward" or not sums or not working.isdisjoint(node.outputs):
                working.update(node.inputs)
            for value in node.inputs:
                self.readers[self.base(value)].append(node)
        self._counted &= working

    def base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def local(self, value: Value) -> int:
        return Register(value.layout.local_shape(value.shape, self._sizes, {}), value.dtype).bytes

    def __call__(self, value: Value) -> int:
        return self.local(value) if value in self._counted and value not in self._bases else 0

    def total(self, values: Iterable[Value]) -> int:
        return sum(map(self, set(map(self.base, values))))

    def overwrites(self, node: Node, value: Value) -> bool:
        """Whether the node's result can take the memory of a value that nothing reads later."""
        operands = node.inputs[: 2 if name_of(node.op) in ("add", "mul") else 1]
        able = move_of(node) == "all_reduce" or (not move_of(node) and kernels_of(node.op)[1] is not None)
        return able and value.bytes == node.outputs[0].bytes and value in map(self.base, operands)

    def scratch(self, node: Node) -> int:
        """What a node holds beside its operands and results. In a ring, keys and values visit, and gradients follow."""
        if isinstance(node.op, Primitive) and node.op.scratch:
            return node.op.scratch(node, self._sizes)
        return 2 * sum(map(self.local, node.args[-5:-3])) if ring_axis(node) else 0

    def time(self, node: Node) -> float:
        out = node.outputs[0]
        if move_of(node):
            return 0 if move_of(node) in LOCAL else PER_BYTE_SENT * self.local(out)
        return cost(node) * self.local(out) / max(out.bytes, 1)


def _passes_on(node: Node) -> bool:
    if move_of(node):
        return move_of(node) != "send"
    return name_of(node.op) == "add" or node.op is ops.CAST or viewed(node.outputs[0]) is not node.outputs[0]


class Chain:
    """`links` has the sizes that Rotor needs, and `parts` the nodes of each."""

    def __init__(self, nodes: list[Node], scope: Scope, sizes: Sizes) -> None:
        self._sizes = sizes
        forward = sorted((node for node in nodes if node.origin.role == "forward"), key=lambda node: node.origin.step)
        backward = [node for node in nodes if node.origin.role == "backward"]
        made = {value: index for index, node in enumerate(forward) for value in node.outputs}
        saved = {sizes.base(value) for node in backward for value in node.inputs}
        saved -= {value for node in backward for value in node.outputs}
        saved = {value for value in saved if value.node and value.node.origin.role == "forward"}
        inside = set(forward)
        leaving = {
            value
            for value in made
            if any(node.origin.role == "forward" and node not in inside for node in sizes.readers[value])
        }
        alive, crossing = self._liveness(forward, leaving, set())
        cuts = _cuts(forward, scope, [sizes.total(values) for values in crossing])

        steps = [forward[cut].origin.step for cut in cuts[1:-1]]
        self.parts: list[list[Node]] = [[] for _ in cuts[1:]]
        for node in nodes:
            self.parts[bisect.bisect_right(steps, node.origin.step)].append(node)
        backward = [node for part in reversed(self.parts) for node in part if node.origin.role == "backward"]
        flowing, gradients = self._liveness(backward, set(), saved)

        self.links, done = list[rotor.Link](), 0
        for part, (start, stop) in reversed(list(zip(self.parts, itertools.pairwise(cuts)))):
            own = [node for node in part if node.origin.role == "backward"]
            kept = {value for node in forward[start:stop] for value in node.outputs if value in saved}
            last = {sizes.base(value): index for index, node in enumerate(own) for value in node.inputs}
            peaks = [
                flowing[done + index]
                + sizes.total(value for value in kept if last.get(value, -1) >= index + sizes.overwrites(node, value))
                for index, node in enumerate(own)
            ]
            gradient = sizes.total(gradients[done]) if done < len(gradients) else 0
            entering = crossing[start]
            link = rotor.Link(
                time=sum(map(sizes.time, forward[start:stop])),
                saved=sizes.total(kept),
                saved_input=sizes.total(entering & saved),
                other_input=sizes.total(entering - saved),
                forward=max(alive[start:stop]),
                backward=max([sizes.total(kept) + gradient, *peaks]),
                gradient=gradient,
            )
            self.links.insert(0, link)
            done += len(own)
        self.entering = sizes.total(crossing[0])
        held = list(itertools.accumulate((link.saved for link in self.links), initial=self.links[0].saved_input))
        self.saved = held[-1]  # with nothing computed again; and how much more is then alive at the peak:
        self.working = max(0, *(x + max(link.backward, link.forward) - self.saved for x, link in zip(held, self.links)))

    def _liveness(
        self, nodes: list[Node], lasting: set[Value], ignored: set[Value]
    ) -> tuple[list[int], list[set[Value]]]:
        """For each node, the bytes alive while it runs, and the values alive before it."""
        live, during, before = set(lasting), [], []
        for node in reversed(nodes):
            reads = set(filter(self._sizes, map(self._sizes.base, node.inputs))) - ignored
            reused = {value for value in reads - live if self._sizes.overwrites(node, value)}
            held = (live | reads | set(node.outputs)) - ignored - set([*reused][:1])
            during.append(self._sizes.total(held) + self._sizes.scratch(node))
            live = live.difference(node.outputs) | reads
            before.append(live)
        return during[::-1], before[::-1]


def _cuts(forward: Sequence[Node], scope: Scope, crossing: list[int]) -> list[int]:
    """The narrowest place between each two heavy nodes. One op, or one inner scope, is never cut."""

    def inner(node: Node) -> object:
        scopes = node.origin.scopes[node.origin.scopes.index(scope) + 1 :]
        return scopes[0] if scopes else node.origin.step

    allowed = [index for index in range(1, len(forward)) if inner(forward[index]) != inner(forward[index - 1])]
    heavy = numpy.cumsum([0, *(bool(flops(node)) for node in forward)])
    if heavy[-1] > _MOST_LINKS // 4:
        groups = itertools.groupby(allowed, key=heavy.__getitem__)
        allowed = [min(group, key=crossing.__getitem__) for _, group in groups]
    width = max(1, -(-len(allowed) // _MOST_LINKS))
    places = [min(allowed[at : at + width], key=crossing.__getitem__) for at in range(0, len(allowed), width)]
    return [0, *places, len(forward)]


def _bases(graph: Graph) -> dict[Value, Value]:
    """For each view, the value whose memory it shares. A reshape of a permuted tensor may well be a copy."""
    bases: dict[Value, Value] = {}
    strided: dict[Value, torch.Tensor] = {}
    with compat.outside_trace():
        for node in graph.nodes:
            out = node.outputs[0]
            if node.op in ANY_ATTENTION:  # its kernels put positions before heads
                strided[out] = torch.empty_permuted(out.shape, (0, 2, 1, 3), device="meta")
            if viewed(out) is out:
                continue
            x = node.inputs[0]
            if node.op in (ops.RESHAPE, ops.PERMUTE, ops.EXPAND, ops.SLICE):
                before = strided[x] if x in strided else torch.empty(x.shape, device="meta")
                strided[out] = node.op.kernel(before, *node.args[1:])
                if compat.storage_id(strided[out]) != compat.storage_id(before):
                    continue
            bases.update(dict.fromkeys(node.outputs, bases.get(x, x)))
    return bases
