"""All that the search needs to know of a function and its optimizer, found from shapes alone."""

from dataclasses import replace
from typing import Any

import torch

from colofunc.api import terms
from colofunc.api.call import Call, filled, values_of
from colofunc.api.function import Function, opened
from colofunc.api.jit import loss_of
from colofunc.api.job import Job
from colofunc.compiler.fusions import fuse_kernels
from colofunc.compiler.planning import make_plan
from colofunc.compiler.recompute import recompute
from colofunc.compiler.tracing import Traced, trace, wrapped
from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P
from colofunc.graph import transform
from colofunc.graph.adamw import ADAMW
from colofunc.graph.cost import flops
from colofunc.graph.ir import Value
from colofunc.graph.microbatch import TRANSPOSES
from colofunc.partition.partition import partition
from colofunc.planner.blueprint import META, abstracted
from colofunc.planner.estimate import Training
from colofunc.planner.hardware import Cluster
from colofunc.planner.layers import Table
from colofunc.planner.reading import layers_of
from colofunc.planner.tensor import Rates, tensor_layout
from colofunc.transforms.accumulate import Accumulate
from colofunc.transforms.pipeline import Pipeline
from colofunc.transforms.pipeline.cut import refuse_stacked_layers
from colofunc.transforms.remat import Remat
from colofunc.transforms.shard import Shard
from colofunc.transforms.zero import Zero

_FEW_ROWS = 4
_THRIFT = 16  # enough to split a large leaf whose split alone would not pay, and too little for a norm's gain


def _shapes(abstract: tree.Tree) -> tree.Tree:
    return filled(abstract, [torch.empty(x.shape, dtype=x.dtype, device=META) for x in values_of(abstract)])


class Subject:
    """`args` are the params, the batch and the rest, on the meta device."""

    def __init__(self, fn: Function, args: tuple[Any, ...], optimizer: Any, has_aux: bool, cluster: Cluster) -> None:
        self.fn, self.optimizer, self.has_aux, self.cluster = fn, optimizer, has_aux, cluster
        self._plain, self._transforms = opened("auto()", fn)
        if own := [x for x in self._transforms if isinstance(x, Shard | Zero | Pipeline | Accumulate | Remat)]:
            raise Error(
                f"auto(): the function is already under {type(own[0]).__name__.lower()}(), which auto chooses for "
                "itself. Remove it. To keep accumulate(per_microbatch=True), apply it to what auto returns."
            )
        self.args = _shapes(args := abstracted("auto()", *args))
        if not (lengths := [x.shape[0] for x in values_of(args[1]) if x.shape]) or not all(lengths):
            raise Error("auto(): batch= must hold tensors with rows, at the size of a whole step's batch.")
        self.rows = min((length for length in lengths if length > 1), default=1)

        # A rank runs few rows at once, and the best tensor-parallel layout depends on that.
        self._rows = min(self.rows, max(_FEW_ROWS, self.rows // cluster.size // 2 * 2))
        try:
            self._traced = self._trace({})
        except Exception:  # the number of rows is written into it; any real fault is raised again
            self._rows = self.rows
            self._traced = self._trace({})
        if not any(argument.gradient for argument in self._traced.arguments):
            raise Error("auto(): no gradient reaches any leaf of the params, so there is nothing to train.")
        self.nodes = len(self._traced.graph.nodes)
        self.refusals: dict[str, str] = {}  # why the function cannot have "microbatches", a "pipeline" or "zero"
        self.training = self._training()
        self._try_transforms()

    def _trace(self, sizes: dict[str, int]) -> Traced:
        def fewer(x: torch.Tensor) -> torch.Tensor:
            return x[: len(x) * self._rows // self.rows] if x.dim() and not len(x) % self.rows else x

        params, batch, *rest = self.args
        args, _ = Call((params, tree.map_tensors(fewer, batch), *rest)).abstract()
        fn, mesh = wrapped(self._plain, self._transforms), Mesh(META, **{"pp": 1, "dp": 1, "tp": 1} | sizes)
        return trace(fn, args, {}, mesh, seeded=True, objective=loss_of(self.has_aux))

    def _training(self) -> Training:
        def first_update(grads: tree.Tree, params: tree.Tree) -> tuple[tree.Tree, tree.Tree]:
            return self.optimizer.update(grads, self.optimizer.init(params), params)

        shown = [Value(x.used.shape, x.used.dtype) if x.gradient else None for x in self._traced.arguments]
        trained = filled(Call(self.args).abstract()[0][0], shown, statics=False)
        traced = trace(first_update, (trained, trained), {}, Mesh(META, pp=1, dp=1, tp=1), seeded=True, role="update")
        updates, moments = map(values_of, traced.result)
        if terms.per_rank(traced.result[1]):
            self.refusals["zero"] = "The optimizer reads each rank's own gradient."
        reached = traced.graph.downstream([traced.arguments[0].used])
        leafwise = all(x.made_by(ADAMW) for x in updates) and len(reached.intersection(updates)) == 1
        share = sum(x.bytes for x in moments) / max(sum(x.bytes for x in values_of(trained)), 1)
        holds = not leafwise or bool(transform.scaling_of(self._transforms))
        batch, *rest = (sum(x.bytes for x in values_of(each)) for each in Call(self.args[1:]).abstract()[0])
        return Training(self.rows, share, holds, batch, sum(rest) + sum(x.bytes for x in self._traced.graph.constants))

    def _job(self, traced: Traced, extra: transform.Transform, sizes: dict[str, int]) -> Job:
        job = Job(make_plan(traced, [None] * len(traced.arguments), (*self._transforms, extra), sizes))
        pairs = zip(traced.arguments, job.planned.leaves)
        job.result = traced.result, [job.lay(x.gradient, leaf.gradient) for x, leaf in pairs if x.gradient]
        return job

    def _try_transforms(self) -> None:
        sizes = {"pp": 1, "dp": 1, "tp": 1}
        job = self._job(self._traced, Accumulate(2, False), sizes)
        try:
            if self._rows > 1 and (node := job.build(sizes, 0, META).undivided):
                self.refusals["microbatches"] = f"An op before {node.origin.source} needs all the rows."
        except Error as error:
            self.refusals["microbatches"] = str(error).removeprefix("accumulate(): ").partition(". ")[0] + "."
        params = [leaf for leaf, x in zip(job.planned.leaves, self._traced.arguments) if x.position == 0]
        try:
            refuse_stacked_layers(transform.Plan(self._traced.graph, {}, params, [], []))
        except Error:
            self.refusals["pipeline"] = "Its leaves stack several layers, and a stage owns whole leaves."

    def at(self, tp: int) -> list[tuple[dict[str, P], Table]]:
        """Layouts at a degree of tensor parallelism, each with its layers: the fastest, and one that holds less."""
        if tp == 1:
            return [({}, self._table({}, 1))]
        rates = Rates.of(self.cluster, tp, max(self._traced.graph.nodes, key=flops).outputs[0].dtype)
        fast, lean = (tensor_layout(self._traced, "tp", tp, replace(rates, thrift=x)).specs for x in (1, _THRIFT))
        return [(specs, self._table(specs, tp)) for specs in ([fast] if lean == fast else [fast, lean]) if specs]

    def _table(self, specs: dict[str, P], tp: int) -> Table:
        sizes, traced = {"pp": 1, "dp": min(self._rows, 2), "tp": tp}, self._traced
        if any(node.op in TRANSPOSES for node in traced.graph.nodes):  # a shard_map's shapes follow from the mesh
            traced = self._trace(sizes)
        job = self._job(traced, Shard(specs or None, P("dp"), None), sizes)
        problem = job.planned.problem
        problem.graph = problem.graph.pruned(values_of(job.result))
        device = torch.device("cuda", 0) if self.cluster.device(0).overlaps else torch.device("cpu")
        graph = recompute(fuse_kernels(partition(problem).graph, problem.space.sizes, device), job.planned)
        devices = list(dict.fromkeys(host.device for host in self.cluster.hosts))
        return Table(layers_of(traced, job.planned, graph, self._rows, devices), self.cluster)
