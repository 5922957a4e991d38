"""Shares a scope's budget among a rank's stages and microbatches, and has Rotor choose the spans to compute again."""

import bisect
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from colofunc.compiler import rotor
from colofunc.compiler.chain import Chain, Sizes
from colofunc.compiler.planning import Planned
from colofunc.compiler.timing import weight_gradients
from colofunc.core.errors import Error
from colofunc.core.stores import amount
from colofunc.graph.ir import Graph, Node, Scope
from colofunc.schedules import Action


class BudgetTooSmall(Error):
    least: int  # that can be met


class _Stage(NamedTuple):
    chain: Chain
    held: int  # the most microbatches between their F and their B
    least: int  # that Rotor needs
    put_off: int  # the most that W actions still have to read, which no plan changes

    @property
    def waiting(self) -> int:
        """The part of `least` that is needed while another stage runs."""
        return min(self.held * self.chain.entering, self.least)


def spans_of(graph: Graph, scope: Scope, sizes: Sizes, planned: Planned) -> list[list[list[Node]]]:
    """For each depth of nesting, the outermost first: the nodes of each span."""
    nodes, weights = _by_stage(graph, scope), weight_gradients(graph) if "W" in planned.schedule.kinds else set()
    ranks, budget = [], scope.budget or 0
    for row in planned.schedule.rows:
        chains = {stage: Chain(nodes[stage], scope, sizes) for stage in sorted({x.stage for x in row} & nodes.keys())}
        late = {stage: sizes.total(x for node in weights & {*nodes[stage]} for x in node.inputs) for stage in chains}
        moments, stages = _moments(row), []
        for stage, chain in chains.items():
            held, lagging = (max(now[a, stage] - now[b, stage] for now in moments) for a, b in ("FB", "BW"))
            stages.append(_Stage(chain, held, rotor.least(chain.links, held), lagging * late[stage]))
        plain = max(
            sum(
                (now["F", stage] - now["B", stage]) * chain.saved + (now["B", stage] - now["W", stage]) * late[stage]
                for stage, chain in chains.items()
            )
            for now in moments
        ) + max((chain.working for chain in chains.values()), default=0)
        # A message from another stage may arrive while an action runs.
        edges = [max(chain.entering, chain.links[-1].gradient) for chain in chains.values() if planned.axis]
        if plain + (arriving := max(edges, default=0)) > budget:
            work = max(stage.least - stage.waiting for stage in stages)  # a rank's stages take turns with this room
            needed = work + arriving + sum(stage.waiting + stage.put_off for stage in stages)
            ranks.append((stages, work, needed, plain + arriving))
    if (least := max((min(needs) for _, _, *needs in ranks), default=0)) > budget:
        error = BudgetTooSmall(
            f"remat(): no plan keeps the activations within {amount(budget)}. The least budget that can be met "
            f"is {amount(least)}. Raise it, or use smaller microbatches."
        )
        error.least = least
        raise error

    levels: list[list[list[Node]]] = []
    for stages, work, needed, _ in ranks:
        wishes = [1 + stage.held * stage.chain.saved for stage in stages]
        for own, wish in zip(stages, wishes):
            chain, memory = own.chain, work + own.waiting + (budget - needed) * wish // sum(wishes)
            around: list[int] = []
            for start, stop in rotor.solve(chain.links, memory, own.held, lent=work * (len(stages) > 1)):
                around = [*(end for end in around if end > start), stop]
                levels += [[] for _ in range(len(around) - len(levels))]
                levels[len(around) - 1].append([*itertools.chain(*chain.parts[start:stop])])
    return levels


def _moments(row: tuple[Action, ...]) -> list[Counter[tuple[str, int]]]:
    """After each action, how many of each kind each stage has done."""
    return list(itertools.accumulate(Counter([(action.kind, action.stage)]) for action in row))


def _by_stage(graph: Graph, scope: Scope) -> dict[int, list[Node]]:
    """The scope's nodes, with the backward ones and those of no stage beside the forward op that they belong to."""
    inside = [node for node in graph.nodes if scope in node.origin.scopes]
    steps = {x.origin.step: x.stage for x in inside if x.origin.role == "forward" and x.stage is not None}
    known, stages = sorted(steps), defaultdict(list)
    for node in inside if any(node.origin.role == "backward" for node in inside) and known else ():
        stages[steps[known[min(bisect.bisect_left(known, node.origin.step), len(known) - 1)]]].append(node)
    return stages
