"""Reads a partitioned graph as a model: the part that each node belongs to, and each value's kind of memory."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from colofunc.compiler.chunked import LINEAR_LOSS
from colofunc.core.layout import Sizes, Varying
from colofunc.graph.attention import ATTENTION_BACKWARD
from colofunc.graph.cost import flops
from colofunc.graph.ir import Graph, Node, Value, name_of
from colofunc.graph.sparse_attention import SPARSE_ATTENTION_BACKWARD
from colofunc.partition.route import move_of
from colofunc.planner.blueprint import Blueprint

KINDS = ("parameters", "optimizer", "gradients", "weight copies", "activations", "inputs", "temporary")


class Part(NamedTuple):
    """An op belongs to the leaf that it reads, else to the last that went into its operands."""

    path: str
    op: str = ""  # for a heavy op that reads no leaf, such as attention

    def __str__(self) -> str:
        return f"{self.path} ({self.op})".strip() if self.op else self.path


def prefixes(path: str) -> list[str]:
    """
    >>> prefixes("layers.0/up")
    ['layers', 'layers.0', 'layers.0/up']
    """
    return [path[: found.start()] for found in re.finditer(r"[./]|\Z", path)]


def pattern(path: str) -> str:
    """What a layer's leaves have in common with those of the other layers.

    >>> pattern("layers/12/norm1")
    'layers/*/norm1'
    """
    return re.sub(r"(?<![^./])\d+(?![^./ ])", "*", path)


def layer_of(path: str) -> str:
    """
    >>> layer_of("model.layers.3.mlp.weight"), layer_of("head/weight")
    ('model.layers.3', 'head/weight')
    """
    return next((prefix for prefix in prefixes(path) if pattern(prefix) != prefix), path)


def phase_of(node: Node) -> str:
    return "recompute" if node.origin.again else node.origin.role


def global_flops(node: Node, sizes: Sizes) -> int:
    """For all ranks and microbatches. Inside `shard_map`, a node has the shapes of one rank's piece."""
    copies = [sizes[axis] for axis, placement in node.outputs[0].layout.items if isinstance(placement, Varying)]
    return flops(node) * math.prod(copies)


def _common(paths: Iterable[str]) -> str:
    first, *others = map(prefixes, paths)
    return next((prefix for prefix in reversed(first) if all(prefix in other for other in others)), first[-1])


class Anatomy:
    def __init__(self, plan: Blueprint, graph: Graph) -> None:
        planned = plan.job.planned
        inputs = dict(zip(planned.problem.graph.inputs, graph.inputs))
        self.paths = {inputs[value]: leaf.path or "params" for value, leaf in zip(planned.params, planned.leaves)}
        data = [x for old, x in inputs.items() if x.shape and x not in self.paths and old not in (plan.moments or ())]
        self._fed = graph.downstream(x for old, x in inputs.items() if old in planned.batch) or graph.downstream(data)
        self.parts: dict[Node, Part] = {}
        self.lines: dict[str, str] = {}  # at which each leaf first meets the data
        self._find_parts(graph)
        self._scored = {
            node.origin.step for node in graph.nodes if node.op is LINEAR_LOSS and node.origin.role == "forward"
        }

        self.kinds: dict[Value, str] = dict.fromkeys((*graph.inputs, *graph.constants), "inputs")
        self.kinds |= dict.fromkeys(self.paths, "parameters")
        self.kinds |= {inputs[value]: "optimizer" for value in plan.moments or ()}
        self._find_kinds(graph)
        self._name_gradients(graph)

    def repeated_share(self, node: Node) -> float:
        """How much of a node's FLOPs the model would not need if memory were free."""
        if node.op in (ATTENTION_BACKWARD, SPARSE_ATTENTION_BACKWARD):  # one of its five matmuls gives the scores again
            return 1 / 5
        if node.op is LINEAR_LOSS and phase_of(node) == "backward" and node.origin.step in self._scored:
            return 2 * node.args[0].numel * node.args[1].shape[1] / flops(node)  # the logits, likewise
        return float(node.origin.again)

    def _find_parts(self, graph: Graph) -> None:
        latest = {value: (-1, path) for value, path in self.paths.items()}  # the leaf, and when it met the data
        forward: dict[tuple[int, str], Part] = {}
        for index, node in enumerate(graph.nodes):
            sources, key = [latest[x] for x in node.inputs if x in latest], (node.origin.step, node.origin.source)
            if phase_of(node) == "backward" and key in forward:
                self.parts[node] = forward[key]
                latest.update(dict.fromkeys(node.outputs, (index, forward[key].path)))
            if node in self.parts or not sources:
                continue
            weights = [latest[x][1] for x in node.inputs if x in latest and x.shape and x not in self._fed]
            found = (index, weights[0]) if weights and node.outputs[0] in self._fed else max(sources)
            part = Part(found[1])
            if node.origin.source and node.origin.role != "update" and node.outputs[0] in self._fed:
                self.lines.update((path, node.origin.source) for path in weights if path not in self.lines)
            if flops(node) and not weights:
                part = Part(_common(path for _, path in sources), name_of(node.op).removeprefix("colofunc::"))
            if phase_of(node) == "forward" and not move_of(node) and (flops(node) or key not in forward):
                forward[key] = part
            self.parts[node] = part
            latest.update(dict.fromkeys(node.outputs, found))

    def _find_kinds(self, graph: Graph) -> None:
        weighted = graph.downstream(self.paths)
        gradients = set(graph.outputs)
        for node in reversed(graph.nodes):
            phase = phase_of(node)
            if phase == "update":
                gradients.update(node.inputs)
            for value in node.outputs:
                if value in weighted and value not in self._fed and phase != "update":
                    kind = "weight copies"
                elif phase in ("forward", "recompute"):
                    kind = "activations"
                elif value in gradients and (phase == "backward" or move_of(node)) and value in self._fed:
                    kind = "gradients"
                    gradients.update(x for x in node.inputs if x.numel == value.numel and not flops(node))
                else:
                    kind = "temporary"
                self.kinds[value] = kind

    def _name_gradients(self, graph: Graph) -> None:
        """One op may give several leaves' gradients. The update that each goes into shows whose it is."""
        owners: dict[Value, Part] = {}
        weights = graph.downstream(self.paths) - self._fed
        for node in reversed(graph.nodes):
            owner = owners.get(node.outputs[0])
            if phase_of(node) == "update" and any(x.shape and x in weights for x in node.inputs):
                owner = self.parts[node]
            if owner and not flops(node) and (phase_of(node) == "update" or self.kinds[node.outputs[0]] == "gradients"):
                self.parts[node] = owner if move_of(node) else self.parts.get(node, owner)
                owners.update((x, owner) for x in node.inputs if x.numel == node.outputs[0].numel and x not in owners)
