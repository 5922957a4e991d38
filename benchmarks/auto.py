"""Races `cf.auto`'s plan against the candidates, on 2 ranks: `python -m benchmarks.auto [MODEL ...]`.

The candidates are listed here, and do not come from the search: each kind of parallelism, with several numbers of
microbatches, and with recomputation where a limit needs it. A candidate fits if its programs' tensors do. All run in
turns, and those near the best then run many more turns against auto's plan. Only those turns are reported.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import colofunc as cf
from benchmarks import meters
from colofunc.models import gpt, llama
from colofunc.planner import Cluster, Plan, calibrate
from colofunc.planner.forecast import Forecast
from colofunc.runtime.world import from_all

_OPTIMIZER = cf.optim.adamw(1e-4)
_PIPELINES = ((8, "1f1b"), (8, "zb-h1"), (4, "zb-v"), (8, "zb-v"))
_HEATS, _FINALISTS = 3, 3  # turns that all candidates get, and how many of them go on


class Model(NamedTuple):
    loss: Callable[..., torch.Tensor]
    params: Any
    batch: Any
    layouts: dict[str, cf.P]  # by hand
    tight: float  # the second limit, as a share of what auto's plan takes with none
    splits: bool = True  # into microbatches


def _language(module: Any, config: Any, rows: int, length: int, tight: float) -> Model:
    text = torch.randint(config.vocabulary, (rows, length + 1))
    batch = {"tokens": text[:, :-1], "targets": text[:, 1:]}
    return Model(
        functools.partial(module.loss, config=config), module.init(config), batch, module.layouts(config), tight
    )


def _convolutions(width: int = 32, blocks: int = 6) -> Model:
    """Batch norm rules out microbatches."""

    def loss(params: Any, batch: Any) -> torch.Tensor:
        x = batch["images"]
        for weight in params["blocks"]:
            x = F.batch_norm(F.conv2d(x, weight, padding=1), None, None, training=True).relu()
        return F.cross_entropy(x.mean((2, 3)) @ params["head"], batch["labels"])

    weights = [torch.randn(width, width if index else 3, 3, 3) * 0.1 for index in range(blocks)]
    batch = {"images": torch.randn(16, 3, 32, 32), "labels": torch.randint(10, (16,))}
    return Model(
        loss, {"blocks": weights, "head": torch.randn(width, 10)}, batch, {"blocks/*": cf.P("tp")}, 0.75, False
    )


MODELS: dict[str, Callable[[], Model]] = {
    "deep": lambda: _language(
        gpt, gpt.Config(vocabulary=512, length=96, layers=4, heads=4, width=96, bias=False), 16, 96, 0.4
    ),
    "wide": lambda: _language(
        llama, llama.Config(vocabulary=2048, layers=2, heads=8, width=384, hidden=1024), 8, 32, 0.9
    ),
    "convolutions": _convolutions,
}


def _candidates(model: Model) -> list[Plan]:
    plans = [
        *(Plan(dp=2, microbatches=count) for count in (1, 2, 4, 8)),
        *(Plan(dp=2, zero=3, microbatches=count) for count in (1, 4)),
        *(Plan(tp=2, layouts=model.layouts, microbatches=count) for count in (1, 4)),
        *(Plan(pp=2, microbatches=count, schedule=name) for count, name in _PIPELINES),
    ]
    if model.splits:
        return [plan for plan in plans if plan.microbatches * plan.dp <= len(model.batch["tokens"])]
    return [*(plan for plan in plans if plan.microbatches == 1), Plan(pp=2)]


def _step(model: Model, plan: Plan) -> Any:
    return cf.train_step(plan(model.loss), _OPTIMIZER, mesh=plan.mesh)


def _started(model: Model, plan: Plan) -> Callable[[], None]:
    step = _step(model, plan)
    states = [step(step.init(model.params, model.batch), model.batch)[0]]
    return lambda: states.append(step(states.pop(), model.batch)[0])


def _fitting(model: Model, plan: Plan, limit: int, cluster: Cluster) -> Plan | None:
    """The plan, with as much recomputation as the limit needs."""
    for _ in range(2):
        try:
            found = Forecast(_step(model, plan), (model.params, model.batch), cluster=cluster)
        except cf.Error:
            break
        if found.peak_bytes <= limit:
            return plan
        budget = (plan.remat or found.by_kind["activations"] + found.by_kind["temporary"]) - (found.peak_bytes - limit)
        if budget <= 0 or plan.schedule != "1f1b":  # what a W action reads is kept in any case
            break
        plan = dataclasses.replace(plan, remat=int(0.9 * budget))
    return None


def _race(runs: dict[Plan, Callable[[], None]], plans: list[Plan], turns: int) -> dict[Plan, list[float]]:
    times: dict[Plan, list[float]] = {plan: [] for plan in plans}
    for turn in range(turns):
        for plan in plans[turn % len(plans) :] + plans[: turn % len(plans)]:
            times[plan].append(max(from_all(meters.timed(runs[plan], torch.device("cpu"))[0])))
    return times


def _ratio(times: list[float], others: list[float]) -> float:
    """Steps of one turn meet the same load on the machine, so dividing first cancels most of the noise."""
    return statistics.median(a / b for a, b in zip(times, others))


def _label(plan: Plan) -> str:
    kind = "tp" if plan.tp > 1 else f"pp {plan.schedule}" if plan.pp > 1 else f"zero {plan.zero}" if plan.zero else "dp"
    return kind + " keep=step" * (plan.keep == "step") + f" x{plan.microbatches}" + " remat" * bool(plan.remat)


def _measure(names: list[str], turns: int) -> None:
    cluster = calibrate()
    for name in names:
        torch.manual_seed(0)
        model, runs, limit = MODELS[name](), dict[Plan, Callable[[], None]](), None
        for _ in range(2):
            options = {"params": model.params, "batch": model.batch, "optimizer": _OPTIMIZER, "cluster": cluster}
            plans = _candidates(model)
            if limit and cf.rank() == 1:  # while rank 0 searches
                plans = [found for plan in plans if (found := _fitting(model, plan, limit, cluster))]
            chosen, plans = cf.auto(model.loss, memory=limit, **options).predictions[0], from_all(plans)[1]
            runs |= {plan: _started(model, plan) for plan in dict.fromkeys([*plans, chosen.plan]) if plan not in runs}
            heats = _race(runs, plans, _HEATS)
            finalists = sorted(plans, key=lambda plan: _ratio(heats[plan], heats[plans[0]]))[:_FINALISTS]
            times = _race(runs, list(dict.fromkeys([chosen.plan, *finalists])), turns)
            ratios = {plan: _ratio(times[chosen.plan], times[plan]) for plan in finalists or times}
            best, medians = (
                max(ratios, key=ratios.__getitem__),
                {plan: statistics.median(times[plan]) for plan in times},
            )
            title = f"{name}, no limit"
            if limit:
                peak = meters.peak_bytes(functools.partial(_started, model, chosen.plan), torch.device("cpu"))
                title = f"{name}, {limit / 1e6:.1f} MB allowed and {max(from_all(peak)) / 1e6:.1f} used"
            if cf.rank() == 0:
                print(
                    f"{title}: auto's {_label(chosen.plan)} takes {medians[chosen.plan] * 1e3:.1f} ms "
                    f"({chosen.seconds * 1e3:.1f} predicted). The best of {len(plans)} that fit, {_label(best)}, takes "
                    f"{medians[best] * 1e3:.1f} ms. Ratio {ratios[best]:.2f}",
                    flush=True,
                )
            limit = int(model.tight * chosen.peak_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto", description=__doc__.partition(":")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)} (default: all)")
    parser.add_argument("--turns", type=int, default=21, help="of the finalists (default: 21)")
    options = parser.parse_args()
    if not set(options.models) <= set(MODELS) or options.turns < 1:
        parser.error(f"the models are {', '.join(MODELS)}, and --turns is at least 1")
    cf.launch(_measure, 2, options.models or list(MODELS), options.turns)


if __name__ == "__main__":
    main()
