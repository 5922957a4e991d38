"""The integer program: a placement for each kind of leaf, and for each site the row of its table that follows."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable

from colofunc.core.layout import Placement, Split
from colofunc.graph import ops
from colofunc.graph.cost import flops
from colofunc.graph.ir import Value
from colofunc.planner.tensor.candidates import candidates
from colofunc.planner.tensor.line import Line, Transfer
from colofunc.planner.tensor.repeats import Repeats, Site
from colofunc.planner.tensor.tables import Row, further, tables

_WORTH = 6  # all-reduces that splitting a typical matmul of the layers is taken to be worth, at the least
_SLIGHT = 1 / 32  # of the layers' largest matmul. A smaller one, such as an adapter's or a router's, is not typical.
_UPDATE_PASSES = 8  # over a trained leaf's bytes in a step: its gradient, and the optimizer's reads and writes
_TIE = 1e-3  # of a small collective, between a leaf's candidates: of equals, the earlier wins
_MOST_BRANCHES = 10_000  # a limit in seconds would give ranks different answers


class _Program:
    """Variables between 0 and 1, by name. Costs are in seconds."""

    def __init__(self) -> None:
        self.columns: dict[Hashable, int] = {}
        self.costs: list[float] = []
        self.whole: list[bool] = []
        self.rows: list[tuple[list[int], list[int], float, float]] = []

    def add(self, name: Hashable, cost: float, whole: bool = False) -> int:
        self.columns[name] = len(self.costs)
        self.costs.append(cost)
        self.whole.append(whole)
        return self.columns[name]

    def require(self, plus: list[int], minus: list[int], least: float = 0, most: float = 0) -> None:
        self.rows.append((plus, minus, least, most))

    def solved(self, unit: float) -> set[Hashable] | None:
        """The variables that are 1. HiGHS wants costs of moderate size, so they are counted in `unit`s."""
        from scipy import optimize, sparse

        entries = [
            (sign, row, column)
            for row, (plus, minus, _, _) in enumerate(self.rows)
            for sign, columns in ((1.0, plus), (-1.0, minus))
            for column in columns
        ]
        signs, rows, columns = zip(*entries)
        matrix = sparse.csr_matrix((signs, (rows, columns)), (len(self.rows), len(self.costs)))
        found = optimize.milp(
            [cost / unit for cost in self.costs],
            integrality=self.whole,
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(matrix, *zip(*(row[2:] for row in self.rows))),
            options={"mip_rel_gap": 0, "node_limit": _MOST_BRANCHES},
        )
        return None if found.x is None else {name for name, column in self.columns.items() if found.x[column] > 0.5}


def solve(repeats: Repeats, line: Line) -> tuple[dict[int, Split], Counter[Transfer]]:
    """The split of each kind of leaf that has one, and the collectives that follow."""
    leaves = candidates(repeats, line)
    if all(len(options) == 1 for options in leaves.values()):
        return {}, Counter()
    offered = dict(leaves)
    rows, program = tables(repeats, line, offered), _Program()
    unit = line.seconds(Transfer("all_reduce", 1 << 10))
    _add_placements(program, repeats, line, offered, unit)
    _add_sites(program, repeats, line, offered, rows)
    moves = _add_traffic(program, repeats, line, rows)
    chosen, traffic = program.solved(unit) or set(), Counter[Transfer]()
    for name, transfers in moves.items():
        traffic.update(transfers * (name in chosen))
    for site, table in rows.items():
        traffic.update(x for row, (_, its) in enumerate(table) if (site, row) in chosen for x in its.inner * site.count)
    splits = {kind: p for kind, own in leaves.items() for p in own if isinstance(p, Split) and (kind, p) in chosen}
    return splits, traffic


def _add_placements(
    program: _Program, repeats: Repeats, line: Line, offered: dict[int, list[Placement]], unit: float
) -> None:
    """Each kind has one placement. Only the leaves' need be declared whole numbers: the tables settle the rest."""
    touched: Counter[int] = Counter()
    for leaf in repeats.leaves:
        touched[repeats.kinds[leaf.used]] += leaf.used.bytes * (_UPDATE_PASSES if leaf.gradient else 1)
    for kind, options in offered.items():
        costs = [line.rates.thrift * touched[kind] * line.held(line.layout(p)) / line.rates.memory for p in options]
        ties = [unit * _TIE * index * (kind in touched) for index in range(len(options))]
        columns = [program.add((kind, p), a + b, kind in touched) for p, a, b in zip(options, costs, ties)]
        program.require(columns, [], 1, 1)


def _add_sites(
    program: _Program, repeats: Repeats, line: Line, offered: dict[int, list[Placement]], rows: dict[Site, list[Row]]
) -> None:
    """A site takes the row that has the placements of its inputs, and its outputs get that row's."""
    work = _work(repeats, line)
    for site, table in rows.items():
        having: dict[tuple[int, Placement], list[int]] = defaultdict(list)
        outputs, (real, more) = [repeats.kinds[value] for value in site.node.outputs], work.get(site, (0, 0))
        for number, (given, outcome) in enumerate(table):
            made = dict(zip(outputs, outcome.outputs))
            if any(p not in offered[kind] or given.get(kind, p) != p for kind, p in made.items()):
                continue
            seconds = (
                real * outcome.share + more / outcome.ways + sum(map(line.seconds, further(site, outcome, repeats)))
            )
            column = program.add((site, number), site.count * seconds)
            for item in (given | made).items():
                having[item].append(column)
        for kind in dict.fromkeys(
            repeats.kinds[x] for x in (*site.node.inputs, *site.node.outputs) if x in repeats.kinds
        ):
            for placement in offered[kind]:
                program.require(having[kind, placement], [program.columns[kind, placement]])


def _work(repeats: Repeats, line: Line) -> dict[Site, tuple[float, float]]:
    """The seconds of each matmul with its backward pass, and how many more it is taken to last.

    Lighter ops count for nothing. To split those between blocks takes sequence parallelism, which is no layout of the
    params. If the model is too small for a split of its layers to pay, their work counts for more, until it does.
    """
    seconds, weights, ratios = {}, {}, []
    for site in repeats.distinct:
        if count := flops(site.node):
            passes = 1 + sum(value in repeats.trained for value in site.node.inputs[:2])
            seconds[site] = passes * count / line.rates.flops
            if found := [value for value in site.node.inputs if repeats.is_weight(value)]:
                weights[site] = not repeats.layered.isdisjoint(found)
    layers = [site for site, layered in weights.items() if layered] or list(weights)
    if not layers:
        return {site: (time, 0) for site, time in seconds.items()}
    largest = max(seconds[site] for site in layers)
    for site in [site for site in layers if seconds[site] >= largest * _SLIGHT]:
        least = min(
            x.bytes for x in (*site.node.inputs, *site.node.outputs) if not repeats.is_weight(x) or x.node is site.node
        )
        ratios += [line.seconds(Transfer("all_reduce", least)) / (seconds[site] * (1 - 1 / line.size))] * site.count
    factor = max(1, _WORTH * statistics.median_high(ratios))
    # Outside the layers that goes for a head, which widens its input, and not for a pooler.
    minor = {site for site in weights if site not in layers and site.node.outputs[0].numel <= site.node.inputs[0].numel}
    return {site: (time, 0 if site in minor else time * (factor - 1)) for site, time in seconds.items()}


def _add_traffic(
    program: _Program, repeats: Repeats, line: Line, rows: dict[Site, list[Row]]
) -> dict[Hashable, list[Transfer]]:
    """A value is moved once for all its readers, and the terms of its gradient are added up before they are.

    Gives the collectives that each of the new variables stands for.
    """
    moves: dict[Hashable, list[Transfer]] = {}
    readers: dict[tuple[str, Value], dict[tuple[Site, int], None]] = defaultdict(dict)
    for node, site in repeats.sites.items():
        for slot, value in enumerate(node.inputs):
            readers["forward", value][site, slot] = None
            while value.node and value.node.op in (ops.RESHAPE, ops.PERMUTE):
                value = value.node.inputs[0]
            readers["backward", value][site, slot] = None
    for (way, sharing), count in Counter((way, tuple(found)) for (way, _), found in readers.items()).items():
        for site, slot in sharing:
            needing: dict[Transfer, list[int]] = defaultdict(list)
            for number, (_, outcome) in enumerate(rows[site]):
                for at, transfer in sorted(getattr(outcome, way)):
                    if at == slot and (site, number) in program.columns:
                        needing[transfer].append(program.columns[site, number])
            for transfer, columns in needing.items():
                if (name := (way, sharing, transfer)) not in program.columns:
                    program.add(name, count * line.seconds(transfer))
                    moves[name] = [transfer] * count
                program.require([program.columns[name]], columns, 0, 1)
    return moves
