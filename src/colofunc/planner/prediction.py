"""`predict`: a plan's time and memory, from layers that were measured."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from colofunc.core.errors import Error, check_count
from colofunc.core.stores import amount
from colofunc.planner import orders
from colofunc.planner.balance import balance
from colofunc.planner.estimate import Estimate, Training, microbatch_rows
from colofunc.planner.grid import Grid
from colofunc.planner.hardware import Cluster
from colofunc.planner.layers import Layers, Table
from colofunc.planner.output import size
from colofunc.planner.plan import Plan
from colofunc.planner.presets import cluster_for


@dataclass(frozen=True)
class Prediction:
    """What a plan is expected to take. It prints as the plan's code, under a comment with these figures."""

    plan: Plan
    seconds: float  # of a step
    peak_bytes: int  # of tensors, on the fullest rank
    by_kind: Mapping[str, int] = field(hash=False, repr=False)  # of that memory
    compiled: bool = False  # whether the figures come from the compiler's programs, and not from the layers

    def __str__(self) -> str:
        figures = f"{self.seconds:.3g} s a step, and {size(self.peak_bytes)} on the fullest rank"
        return f"# Predicted: {figures}.\n{self.plan}"


def prediction_of(estimate: Estimate, table: Table, budget: int | None, limits: Any = 0) -> Prediction:
    """The fullest rank is the one with the least room under its limit."""
    cuts = [table.names[start] for start in estimate.starts[1:]]
    memory = estimate.memory(budget)
    fullest = (sum(memory.values(), -limits)).argmax()
    by_kind = {kind: int(sizes[fullest]) for kind, sizes in memory.items()}
    plan = dataclasses.replace(estimate.plan, cuts=cuts, remat=budget)
    return Prediction(plan, estimate.time(budget), sum(by_kind.values()), by_kind)


def predict(
    plan: Plan,
    layers: Layers,
    *,
    cluster: Cluster | str | os.PathLike[str],
    rows: int,
    moments: float = 2,
    overlap: bool = True,
) -> Prediction:
    """The time and memory of a step on a batch of `rows`, if the function is this chain of layers.

    >>> from colofunc.planner import Layer
    >>> layers = [Layer(f"layers/{index}/*", forward=time) for index, time in enumerate([3.0, 1.0, 1.0, 1.0])]
    >>> found = predict(Plan(pp=2, microbatches=4), layers, cluster="h100", rows=4)
    >>> found.plan.cuts, round(found.seconds)
    (('layers/1/*',), 45)

    The layers are one rank's shares at the plan's `tp`, as timed on the cluster's first device. On other devices they
    scale with the speed of matmuls, unless `layers` is a dict with a chain for each device's name. A plan with no cuts
    gets the best ones. `moments` is the size of the optimizer's state over that of the params. With `overlap=False`
    nothing is computed while ranks communicate.
    """
    if not isinstance(plan, Plan):
        raise Error(f"predict(): the first argument is a cf.planner.Plan, not {plan!r:.80}.")
    check_count("predict()", "rows", rows)
    if isinstance(moments, bool) or not isinstance(moments, int | float) or not 0 <= moments < math.inf:
        raise Error(f"predict(): moments is a number, such as 2 for Adam or 0 for plain SGD, not {moments!r}.")
    cluster = cluster_for("predict()", cluster, plan.pp * plan.dp * plan.tp)
    table, grid = Table(layers, cluster), Grid(cluster, plan.pp, plan.dp, plan.tp)
    training = Training(rows, moments, overlap=overlap)
    if microbatch_rows(plan, training) < 1:
        raise Error(f"predict(): {rows} rows are too few for {plan.microbatches} microbatches on dp={plan.dp}.")

    placement = orders.outline(plan.schedule, plan.pp, plan.chunks)[0] if plan.pp > 1 else (0,)
    if unknown := [cut for cut in plan.cuts if cut not in table.names]:
        raise Error(f"predict(): the cut {unknown[0]!r} names no layer. The layers are {table.names!r:.200}.")
    starts = (0, *map(table.names.index, plan.cuts)) if plan.cuts else None
    starts = starts or balance(table, grid, placement, microbatch_rows(plan, training))
    if starts is None or len(starts) != len(placement) or list(starts) != sorted(set(starts)):
        raise Error(
            f"predict(): the plan has {len(placement)} stages, each of which needs a layer, but there are {len(table)} "
            f"layers and the cuts {list(plan.cuts)}. Name, in order, the layer that starts each stage after the first."
        )
    estimate = Estimate(plan, starts, table, grid, training)
    if plan.remat is not None and plan.remat < (least := estimate.least_activations.max()):
        raise Error(f"predict(): the activations need about {amount(int(least))}, more than remat={plan.remat}.")
    return prediction_of(estimate, table, plan.remat)
