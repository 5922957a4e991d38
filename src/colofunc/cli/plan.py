"""`colofunc plan`: the best ways to train a language model on a cluster, with no cluster and no weights."""

import argparse
import json
from typing import Any

import torch

import colofunc as cf
from colofunc.cli.options import number
from colofunc.cli.shapes import PRESETS, shapes_of
from colofunc.cli.text import say
from colofunc.core import tree
from colofunc.planner import DEVICES, LINKS, Cluster, Prediction
from colofunc.planner.output import aligned, size

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
_OF_CLUSTER: dict[str, Any] = {"device": "h100", "hosts": 1, "gpus": 8, "within": None, "between": None}
_MOST_DEVICES, _MOST_ROWS, _LONGEST = 1 << 16, 1 << 24, 1 << 22
_COLUMNS = ("mesh", "ZeRO", "microbatches", "schedule", "remat", "step s", "tokens/s/rank", "memory", "from")


def add_parser(commands: Any) -> None:
    about = "List the best plans for training a language model with AdamW on a cluster, which need not exist."
    parser = commands.add_parser("plan", help=about, description=about)
    parser.set_defaults(run=_plan)
    add, count = parser.add_argument, number(int, 1, _MOST_DEVICES)
    add("--model", required=True, help=f"{', '.join(PRESETS)}, or a Hugging Face name, config file or folder")
    add("--device", help=f"{', '.join(DEVICES)} (default: h100)")
    add("--hosts", type=count, help="(default: 1)")
    add("--gpus", type=count, help="of each host (default: 8)")
    add("--within", metavar="LINK", help=f"between a host's devices: {', '.join(LINKS)} (default: the usual one)")
    add("--between", metavar="LINK", help="between hosts (default: the usual one)")
    add("--cluster", metavar="FILE", help="from colofunc calibrate, in the place of the five flags above")
    add("--batch", type=number(int, 1, _MOST_ROWS), help="rows of a step (default: 2 for each device)")
    add("--length", type=number(int, 1, _LONGEST), help="tokens of a row (default: the model's, at most 8192)")
    add("--memory", help="for each rank's tensors, such as 70GiB (default: 90%% of the device's)")
    add("--precision", choices=_DTYPES, help="of matmuls (default: bf16, or else fp16, if the devices have it)")
    add("--json", action="store_true", help="print JSON")


def _cluster(options: argparse.Namespace) -> Cluster:
    given = {name: getattr(options, name) for name in _OF_CLUSTER if getattr(options, name) is not None}
    if options.cluster is not None and given:
        raise cf.Error(f"--cluster describes all of the cluster, so leave --{next(iter(given))} out.")
    found = cf.planner.cluster(**_OF_CLUSTER | given) if options.cluster is None else Cluster.load(options.cluster)
    if found.size > _MOST_DEVICES:
        raise cf.Error(f"a plan is for at most {_MOST_DEVICES} devices, but {found} has {found.size}.")
    return found


def _precision(asked: str | None, cluster: Cluster) -> dict[str, Any]:
    """The options of `cf.precision`, if it is needed."""
    fast = [name for name in ("bf16", "fp16") if all(str(_DTYPES[name])[6:] in x.device.flops for x in cluster.hosts)]
    name = asked or next(iter(fast if cluster.device(0).overlaps else ()), "fp32")
    return {} if name == "fp32" else {"compute": _DTYPES[name]} | ({"loss_scale": "dynamic"} if name == "fp16" else {})


def _plan(options: argparse.Namespace) -> None:
    cluster = _cluster(options)
    model, precision = shapes_of(options.model, options.length), _precision(options.precision, cluster)
    tokens = torch.empty(options.batch or 2 * cluster.size, model.length, dtype=torch.int64, device="meta")
    found = cf.auto(
        cf.precision(model.loss, **precision) if precision else model.loss,
        params=model.params,
        batch={"tokens": tokens, "targets": tokens},
        optimizer=cf.optim.chain(cf.optim.clip_by_global_norm(1.0), cf.optim.adamw(3e-4)),
        cluster=cluster,
        memory=options.memory,
    )
    first = [f"loss = cf.precision(loss, {', '.join(f'{key}={value!r}' for key, value in precision.items())})"]
    plans = [_record(each, tokens.numel() / cluster.size, first if precision else []) for each in found.predictions]
    count = sum(x.numel() for x in tree.leaves(model.params))
    if options.json:
        about = {"model": options.model, "params": count, "ranks": cluster.size, "batch": len(tokens)}
        print(json.dumps(about | {"length": model.length, "plans": plans}, indent=2))
        return
    title = f"{options.model}: {count:,} params, {len(tokens)} rows of {model.length} tokens, on {cluster}"
    table = aligned([_COLUMNS, *map(_cells, plans)], "<" * len(_COLUMNS))
    say("\n".join([title, "", *table, "", "These are predictions. The first plan is:", "", plans[0]["code"]]))


def _record(prediction: Prediction, tokens: float, first: list[str]) -> dict[str, Any]:
    plan = prediction.plan
    return {
        "mesh": plan.mesh.shape,
        **{name: getattr(plan, name) for name in ("zero", "keep", "microbatches", "chunks", "cuts", "remat")},
        "schedule": plan.schedule if plan.pp > 1 else None,
        "seconds": prediction.seconds,
        "tokens_per_second_per_rank": tokens / prediction.seconds,
        "peak_bytes": prediction.peak_bytes,
        "by_kind": dict(prediction.by_kind),
        "compiled": prediction.compiled,
        "code": "\n".join([*first, str(plan)]),
    }


def _cells(plan: dict[str, Any]) -> tuple[str, ...]:
    return (
        " ".join(f"{axis}={count}" for axis, count in plan["mesh"].items()),
        f"{plan['zero'] or '-'}{' keep=step' * (plan['keep'] == 'step')}",
        str(plan["microbatches"]),
        (plan["schedule"] or "-") + (f" x{plan['chunks']}" if plan["chunks"] else ""),
        "-" if plan["remat"] is None else size(plan["remat"]),
        f"{plan['seconds']:.3g}",
        f"{plan['tokens_per_second_per_rank']:,.0f}",
        size(plan["peak_bytes"]),
        "programs" if plan["compiled"] else "layers",
    )
