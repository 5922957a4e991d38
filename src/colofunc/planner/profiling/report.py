"""What a profile found, over all ranks."""

import dataclasses
import glob
import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from colofunc.core.errors import describe
from colofunc.planner.hardware import Device
from colofunc.planner.output import aligned, size
from colofunc.planner.profiling.account import Account
from colofunc.planner.profiling.live import Tensors

_SHOWN = 10  # groups of tensors
_COMPUTE = ("forward", "backward", "recompute")


class Spread(NamedTuple):
    """Seconds a step, over the ranks."""

    mean: float
    least: float
    most: float
    least_rank: int
    most_rank: int


@dataclass(repr=False)
class Report:
    steps: int  # that were counted
    times: dict[str, Spread]  # "step" is "compute", "waiting", "optimizer" and "outside" together
    ranks: list[dict[str, float]]  # each rank's times, and its "peak_bytes"
    tokens_per_second: float | None
    rows_per_second: float | None
    model_flops: int  # in a step of all ranks
    utilisation: float | None  # the share of the ranks' peak FLOP/s that those come to
    layers: dict[str, tuple[float, float]]  # forward and backward, as `explain` takes them in `times=`
    fullest_rank: int
    peak_bytes: int  # of its tensors
    by_kind: dict[str, int]  # those bytes
    tensors: list[Tensors]  # and the largest of them

    def to_json(self) -> str:
        """The whole report, as text."""
        found = {each.name: getattr(self, each.name) for each in dataclasses.fields(Report)}
        found["times"] = {name: spread._asdict() for name, spread in self.times.items()}
        found["tensors"] = [x._asdict() | {"dtype": str(x.dtype).removeprefix("torch.")} for x in self.tensors]
        return json.dumps(found, indent=2)

    def __repr__(self) -> str:
        step, rate = self.times["step"], self.model_flops / self.times["step"].most / len(self.ranks)
        speeds = [f"{step.most * 1e3:,.2f} ms a step"]
        if self.tokens_per_second or self.rows_per_second:
            unit = "tokens" if self.tokens_per_second else "rows"
            speeds.append(f"{self.tokens_per_second or self.rows_per_second:,.0f} {unit}/s")
        speeds.append(f"{rate / 1e12:,.1f} TFLOP/s a rank" if rate >= 1e12 else f"{rate / 1e9:,.2f} GFLOP/s a rank")
        speeds += [] if self.utilisation is None else [f"model FLOP utilisation {self.utilisation:.1%}"]

        times = [["ms a step", "mean", "share", "least", "rank", "most", "rank"]]
        for name, x in self.times.items():
            if name != "step" and (x.most or name not in _COMPUTE):
                mean, least, most = (f"{seconds * 1e3:,.2f}" for seconds in x[:3])
                share, name = f"{x.mean / step.mean:.0%}", "  " * (name in _COMPUTE) + name
                times.append([name, mean, share, least, str(x.least_rank), most, str(x.most_rank)])
        tensors = [
            [x.kind, size(x.bytes), f"{x.count} x", describe(x.dtype, x.shape), _short(x.source)]
            for x in self.tensors[:_SHOWN]
        ]
        kinds = ", ".join(f"{kind} {size(count)}" for kind, count in self.by_kind.items())
        lines = [
            f"{self.steps} step{'s' * (self.steps > 1)} on {len(self.ranks)} rank{'s' * (len(self.ranks) > 1)}: "
            + ", ".join(speeds),
            "",
            *aligned(times, "<>>>>>>"),
            "",
            f"Tensors at the peak of rank {self.fullest_rank}: {size(self.peak_bytes)}",
            f"  {kinds}",
            "",
            *(f"  {line}" for line in aligned(tensors, "<>><<")),
        ]
        return "\n".join(lines)


def _short(source: str) -> str:
    """With a file's name in the place of its path."""
    op, at, line = source.partition(" at ")
    return op + at + os.path.basename(line)


def fields_of(
    accounts: Sequence[Account], devices: Sequence[Device] | None, peak: float | None, tokens: float | None
) -> dict[str, Any]:
    """Of the report on these ranks. The peak of `devices` is taken for the dtype that does most of the work."""
    ranks = []
    for account in accounts:
        own = account.seconds
        ranks.append({"step": sum(own.values()), "compute": sum(own[name] for name in _COMPUTE), **own})
    times = {}
    for name in ranks[0]:
        each = [own[name] for own in ranks]
        times[name] = Spread(statistics.fmean(each), min(each), max(each), each.index(min(each)), each.index(max(each)))

    first, seconds = accounts[0], times["step"].most
    flops, peaks = round(sum(first.flops.values())), peak and peak * len(accounts)
    if devices and not peak and flops:
        peaks = sum(device.peak(max(first.flops, key=first.flops.__getitem__)) for device in devices)
    layers: dict[str, Any] = {}
    for account in accounts:
        for layer, pair in account.layers.items():
            layers[glob.escape(layer)] = tuple(map(max, pair, layers.get(glob.escape(layer), pair)))
    fullest = max(range(len(accounts)), key=lambda rank: accounts[rank].peak_bytes)
    return {
        "steps": min(account.steps for account in accounts),
        "times": times,
        "ranks": [own | {"peak_bytes": account.peak_bytes} for own, account in zip(ranks, accounts)],
        "tokens_per_second": (tokens or first.tokens) / seconds or None,
        "rows_per_second": first.rows / seconds or None,
        "model_flops": flops,
        "utilisation": flops / seconds / peaks if peaks else None,
        "layers": layers,
        "fullest_rank": fullest,
        "peak_bytes": accounts[fullest].peak_bytes,
        "by_kind": dict(sorted(accounts[fullest].memory.items(), key=lambda item: -item[1])),
        "tensors": accounts[fullest].tensors,
    }
