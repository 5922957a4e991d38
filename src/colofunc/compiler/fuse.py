"""Joins ops that one kernel does faster, once partitioning has shown that nothing moves between them."""

from collections import Counter, defaultdict

import torch

from colofunc.compiler.task import Task
from colofunc.core.program import Instruction, Register
from colofunc.graph import adamw, ops
from colofunc.graph.ir import Graph, Node, Value, name_of

aten = torch.ops.aten


def fuse_updates(graph: Graph) -> Graph:
    """`param + adamw(param, ...).update` becomes one step, which can run in place. Other sums take their factors."""
    readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.outputs})
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    steps: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if node.origin.role == "update" and node not in steps and len(node.inputs) == 2 and _adds(node, *node.inputs):
            steps[node] = _scaled_sum(node, readers)
        if node.op is not adamw.ADAMW:
            continue
        (param, grad, mu, nu, *settings), (update, *moments) = node.args, node.outputs
        sums = [reader for reader in readers[update] if reader and _adds(reader, param, update)]
        alike = len({(x.shape, x.dtype, x.layout) for x in (param, grad, mu, nu)}) == 1
        if sums and sums == readers[update] and alike:
            new = sums[0].outputs[0]
            steps[node] = Node(adamw.STEP, ((param, mu, nu, grad), *settings), {}, (new, *moments), node.origin)
            steps[sums[0]] = None
            for other in sums[1:]:  # as when the optimizer also keeps an average of the new weights
                steps[other] = Node(ops.PLACE, (new,), {}, other.result, other.origin)
    nodes = [fused for node in graph.nodes if (fused := steps.get(node, node))]
    return Graph(graph.inputs, graph.constants, nodes).pruned(graph.outputs)


def _scaled_sum(node: Node, readers: dict[Value, list[Node | None]]) -> Node:
    """`x + y * number` in one pass. A sum is written over its first term, so in a new state that is the old one."""
    (first, second), out = node.inputs, node.outputs[0]
    wide = out.dtype in (torch.float32, torch.float64)  # in a narrower dtype, a kernel may round the factor
    if not wide or len({(x.shape, x.dtype, x.layout) for x in (first, second, out)}) > 1:
        return node
    if None in readers[out] and _from_state(second) and not _from_state(first):
        first, second = second, first
    product, options = second.made_by(aten.mul.Tensor), {}
    if product and len(readers[second]) == 1 and type(product.args[1]) is float and product.args[0].dtype == out.dtype:
        second, options = product.args[0], {"alpha": product.args[1]}
    return Node(aten.add.Tensor, (first, second), options, out, node.origin, node.stage)


def _from_state(value: Value) -> bool:
    while value.node and value.node.origin.role == "update" and (tensors := [x for x in value.node.inputs if x.shape]):
        value = tensors[0]
    return value.node is None


def _adds(node: Node, *terms: Value) -> bool:
    return name_of(node.op) == "add" and set(node.inputs) == set(terms) and node.arg("alpha") == 1


def fuse_sums(tasks: list[Task], outputs: list[Register | None]) -> list[Task]:
    """A matmul or a scatter whose result is only added to something adds it there itself: a bias, or an accumulator."""
    readers = Counter([*outputs, *(register for task in tasks for register in task.reads)])
    fused: list[Task] = []
    for task in tasks:
        add = task.instruction
        if fused and add.call is torch.add and add.kwargs.get("alpha", 1) == 1 and len(task.reads) == 2:
            term = fused[-1].instruction.results
            if isinstance(term, Register) and term in add.args and readers[term] == 1:
                other = add.args[add.args[0] is term]
                if (term.shape, term.dtype) == (task.writes[0].shape, other.dtype):
                    task = _absorb(fused, other, add, readers) or task
        fused.append(task)
    return fused


def _absorb(tasks: list[Task], other: Register, add: Instruction, readers: Counter[Register | None]) -> Task | None:
    """Takes the tasks that make a term off the list, and gives one that adds it to `other`."""
    term = tasks[-1].instruction
    if term.call is torch.mm:
        tasks.pop()
        return Task(
            Instruction(torch.addmm, (other, *term.args), add.results, source=term.source), in_place=torch.Tensor.addmm_
        )
    if term.call is ops.ADD_AT.kernel and other.shape == term.args[0].shape and readers[term.args[0]] == 1:
        for index in range(len(tasks) - 2, max(len(tasks) - 16, -1), -1):
            base = tasks[index].instruction
            if base.results is term.args[0] and base.call is torch.full and base.args[1] == 0:
                del tasks[-1], tasks[index]
                return Task(
                    Instruction(term.call, (other, *term.args[1:]), add.results, source=term.source),
                    in_place=ops.add_at,
                )
    return None
