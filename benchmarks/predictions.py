"""Checks `cf.explain` against real runs of many plans on 2 ranks: `python -m benchmarks.predictions`.

The machines are measured by `cf.planner.calibrate`, whose probes have nothing to do with these plans.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import colofunc as cf
from benchmarks import gpt, meters
from colofunc import P
from colofunc.api.placed import Cell, Placed
from colofunc.core import compat, tree
from colofunc.models import llama
from colofunc.planner.forecast import Forecast
from colofunc.runtime.mailbox import Outbox
from colofunc.runtime.world import from_all

RANKS = 2


class Model(NamedTuple):
    params: Any
    loss: Callable[..., Any]
    batch: dict[str, torch.Tensor]
    layouts: Any


class Case(NamedTuple):
    model: str
    axis: str
    transforms: Callable[[Model], list[Any]]


class Result(NamedTuple):
    """Pairs of a prediction and a measurement."""

    sent: tuple[int, int]  # by all ranks
    memory: tuple[int, int]  # on the fullest rank
    seconds: tuple[float, float]
    written: int | None  # to sockets, by Linux's count, which has gloo's headers in it


def models(scale: int) -> dict[str, Model]:
    torch.manual_seed(0)
    wide = gpt.workload(gpt.Config(layers=2, width=32 * scale, heads=4, length=16 * scale, vocabulary=256 * scale))
    narrow = gpt.workload(gpt.Config(layers=3, width=16 * scale, heads=4, length=8 * scale, vocabulary=256 * scale))
    config = llama.Config(vocabulary=128 * scale, layers=2, heads=4, kv_heads=2, width=24 * scale, hidden=64 * scale)
    text = torch.randint(config.vocabulary, (4, 32 * scale + 1))
    batch = {"tokens": text[:, :-1].clone(), "targets": text[:, 1:].clone()}
    loss = functools.partial(llama.loss, config=config)
    return {
        "GPT": Model(wide.params, wide.loss, wide.batches[0], wide.tp_specs),
        "small GPT": Model(narrow.params, narrow.loss, narrow.batches[0], narrow.tp_specs),
        "Llama": Model(llama.init(config), loss, batch, llama.layouts(config)),
    }


CASES = {
    "data parallel": Case("GPT", "dp", lambda _: [cf.shard(batch=P("dp"))]),
    "ZeRO-1": Case("GPT", "dp", lambda _: [cf.zero(stage=1)]),
    "ZeRO-3": Case("GPT", "dp", lambda _: [cf.zero(stage=3)]),
    "ZeRO-3, offload": Case("GPT", "dp", lambda _: [cf.zero(stage=3, offload="cpu")]),
    "tensor parallel": Case("GPT", "tp", lambda model: [cf.shard(params=model.layouts)]),
    "1F1B": Case("GPT", "pp", lambda _: [cf.pipeline(microbatches=4)]),
    "GPipe": Case("GPT", "pp", lambda _: [cf.pipeline(microbatches=2, schedule="gpipe")]),
    "ZeRO-2, 2 microbatches": Case("small GPT", "dp", lambda _: [cf.zero(stage=2), cf.accumulate(microbatches=2)]),
    "ZeRO-3, bf16": Case("small GPT", "dp", lambda _: [cf.zero(stage=3), cf.precision(compute=torch.bfloat16)]),
    "ZB-V": Case("small GPT", "pp", lambda _: [cf.pipeline(microbatches=4, schedule="zb-v")]),
    "vocabulary parallel": Case("Llama", "tp", lambda model: [cf.shard(params=model.layouts)]),
    "ring attention": Case("Llama", "cp", lambda _: [cf.shard(batch=P(None, "cp"), attention="ring")]),
    "Ulysses": Case("Llama", "cp", lambda _: [cf.shard(batch=P(None, "cp"), attention="ulysses")]),
    "ZeRO-3, remat": Case("Llama", "dp", lambda _: [cf.zero(stage=3), cf.remat]),
}


class Sent(compat.TorchDispatchMode):
    """Counts the bytes that are handed to gloo or a mailbox. Between two ranks, an all-reduce sends its tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d" and op.overloadpacket.__name__ in ("send", "allreduce_"):
            self.bytes += sum(x.nbytes for x in tree.leaves(args[0]))
        return op(*args, **(kwargs or {}))

    def counting(self, send: Callable[..., None]) -> Callable[..., None]:
        def counted(outbox: Outbox, tensors: list[torch.Tensor]) -> None:
            self.bytes += sum(x.nbytes for x in tensors)
            send(outbox, tensors)

        return counted


class Trial:
    def __init__(self, case: Case, model: Model) -> None:
        loss = functools.reduce(lambda fn, transform: transform(fn), case.transforms(model), model.loss)
        self._model, self._device = model, torch.device("cpu")
        self._step = cf.train_step(loss, cf.optim.adamw(1e-4), mesh=cf.Mesh("cpu", **{case.axis: RANKS}))
        self.seconds: list[float] = []
        self._state = self._step.init(model.params, model.batch)
        self.run()
        self.run()

    def _renewed(self) -> Callable[[], None]:
        """The meter counts only the tensors that it has seen made."""

        def copy(x: torch.Tensor) -> torch.Tensor:
            if not isinstance(x, Placed):
                return x.clone()
            return Placed(x.form, Cell(None if x.cell.piece is None else x.cell.piece.clone()), x.device)

        self._state = tree.map_tensors(copy, self._state)
        return self.run

    def run(self) -> None:
        self._state, _ = self._step(self._state, self._model.batch)

    def time(self) -> None:
        self.seconds.append(max(from_all(meters.timed(self.run, self._device)[0])))

    def result(self, *clusters: cf.planner.Cluster) -> Result:
        """There is a calibration for each timed step. The step whose error is the median stands for them."""
        arguments = self._model.params, self._model.batch
        explained = cf.explain(self._step, *arguments, rank=cf.rank(), cluster=clusters[0])
        forecast = Forecast(self._step, arguments, cluster=clusters[0])
        times = sorted(zip(map(forecast.seconds_on, clusters), self.seconds), key=_error)
        written = from_all(meters.bytes_sent(self.run, self._device))
        with Sent() as sent, mock.patch.object(Outbox, "send", sent.counting(Outbox.send)):
            self.run()
        peak = meters.peak_bytes(self._renewed, self._device)
        predicted = explained.peak_bytes + explained.memory.host  # which on a CPU are the same memory
        return Result(
            (sum(from_all(explained.bytes_sent)), sum(from_all(sent.bytes))),
            (max(from_all(predicted)), max(from_all(peak))),
            times[len(times) // 2],
            None if None in written else sum(written),
        )


def measure(names: list[str], scale: int, rounds: int) -> dict[str, Result]:
    """Every rank calls it. The plans' steps take turns with calibrations, since a shared machine's speed drifts."""
    made = models(scale)
    trials = {name: Trial(CASES[name], made[CASES[name].model]) for name in names}
    clusters = []
    for _ in range(rounds):
        clusters.append(cf.planner.calibrate(cf.Mesh("cpu", ranks=RANKS), rounds=3))
        for trial in trials.values():
            trial.time()
    return {name: trial.result(*clusters) for name, trial in trials.items()}


def _error(pair: tuple[float, float]) -> float:
    return pair[0] / pair[1] - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=8, help="of the models' sizes (default: 8)")
    parser.add_argument("--rounds", type=int, default=7, help="of timed steps (default: 7)")
    parser.add_argument("--plans", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    options = parser.parse_args()
    results = cf.launch(measure, RANKS, options.plans, options.scale, options.rounds)[0]
    print(f"{'predicted, measured':34}{'bytes sent':>24}{'written':>12}{'peak MB':>24}{'ms a step':>24}")
    for name, (sent, memory, seconds, written) in results.items():
        print(
            f"{CASES[name].model + ', ' + name:34}{sent[0]:12}{sent[1]:12}{written or '':12}"
            f"{memory[0] / 1e6:8.1f}{memory[1] / 1e6:8.1f}{_error(memory):+8.1%}"
            f"{seconds[0] * 1e3:8.1f}{seconds[1] * 1e3:8.1f}{_error(seconds):+8.1%}"
        )
    print(f"Bytes sent are equal for {sum(x.sent[0] == x.sent[1] for x in results.values())} of {len(results)} plans.")
    for title, field in (("Peak memory", "memory"), ("Step time", "seconds")):
        errors = [abs(_error(getattr(result, field))) for result in results.values()]
        print(f"{title}: median error {statistics.median(errors):.1%}, largest {max(errors):.1%}.")


if __name__ == "__main__":
    main()
