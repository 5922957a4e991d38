"""Predicts AMP's trials of GPT-2 from their profile, and ranks them: `python -m benchmarks.amp trials.json`.

The trials are those of Li et al., "AMP: Automatically Finding Model Parallel Strategies with Heterogeneity Awareness"
(github.com/DachengLi1/AMP). Their scripts say how they ran: Megatron's GPT-2 in fp16, with no
recomputation, under DeepSpeed's 1F1B, which blocks on every message and all-reduces fp32 gradients
after the last microbatch. No figure here comes from a trial's measured time.

The profile times one sample, at several degrees of tensor parallelism, and that tells work from launching. What the
embedding gains under it is one all-reduce, and a block has two. The rest of a block's time is a line in 1 / tp. Its
slope is the work for each sample, and its intercept is paid once a microbatch.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy.stats import spearmanr

import colofunc as cf
from colofunc.planner import Cluster, Device, Host, Layer, Link, Plan, predict

_PROFILE = "forward_s_per_sample_by_tp"
_MOST_BYTES = 1 << 24

# The profile lacks the loss, whose kernels read or write the fp32 logits this often: the maximum 1, a difference 2,
# exp 2, a sum 1 and a quotient 2; and in the backward pass a product 2.
_LOSS_PASSES, _LOSS_BACKWARD_PASSES = 8, 2


class Score(NamedTuple):
    correlation: float  # Spearman's
    place: int  # of the fastest trial among the predictions, from 1
    error: float  # the median of |predicted - measured| / measured


def device_of(name: str, profile: dict[str, list[float]], model: dict[str, int]) -> Device:
    """Two layers are single large kernels: the head is a matmul, and the cast of the logits only moves memory."""
    logits, (head, cast) = model["sequence"] * model["vocabulary"], profile["1"][-2:]
    return Device(name, {"float16": 2 * logits * model["width"] / head}, (2 + 4) * logits / cast, 1 << 40, overhead=0)


def layers_of(
    profile: dict[str, list[float]], model: dict[str, int], device: Device, within: Link, plan: Plan
) -> list[Layer]:
    """The embedding, a transpose, the blocks, a transpose, the norm, the head, and the cast with the loss."""
    length, width, tp = model["sequence"], model["width"], plan.tp
    stream, logits, table = 2 * length * width, 4 * length * model["vocabulary"] / tp, model["vocabulary"] * width / tp

    blocks, times = range(2, 2 + model["layers"]), profile[str(tp)]
    nominal = {int(key): within.time(2 * (int(key) - 1) / int(key) * stream) for key in profile}
    all_reduce = {size: max(profile[str(size)][0] - profile["1"][0], least) for size, least in nominal.items()}
    computing = {size: statistics.fmean(profile[str(size)][2:-4]) - 2 * time for size, time in all_reduce.items()}
    launching = 0.0
    if len(computing) > 1:
        line = statistics.linear_regression([1 / size for size in computing], list(computing.values()))
        launching = min(max(line.intercept, 0), computing[1])
    sent = stream * all_reduce[tp] / nominal[tp] if tp > 1 else 0  # what the nominal link carries in that time

    # The two copies of the embedding are summed in fp16, and only then over dp in fp32.
    tied = (
        {"tied": {"embedding": 2 * table}, "params": 2 * table} if plan.pp > 1 else {"tied": {"embedding": 4 * table}}
    )
    options: list[dict[str, Any]] = [{"forward": time, "output": stream} for time in times]
    options[0] |= tied | {"forward": profile["1"][0], "all_reduces": [sent], "all_reduces_backward": []}
    for index in blocks:
        fixed = min(launching, own := max(times[index] - 2 * all_reduce[tp], 0))
        options[index] |= {
            "forward": own - fixed,
            "fixed": fixed,
            "params": 48 * width**2 / tp,
            "all_reduces": [sent] * 2,
        }
    options[-2] |= tied | {"output": logits / 2, "all_reduces_backward": [sent]}
    options[-1] |= {
        "forward": times[-1] + _LOSS_PASSES * logits / device.bandwidth,
        "backward": times[-1] + _LOSS_BACKWARD_PASSES * logits / device.bandwidth,
    }
    return [Layer(str(index), **each) for index, each in enumerate(options)]


def predictions(trials: dict[str, Any]) -> list[float]:
    """A host may have a profile of its own. The file's is taken as the mean of all hosts'."""
    model, hosts, sources = trials["model"], [], {}
    links = [[Link(0, 8e-9 / host[f"{x}_gbit"]) for x in ("within_host", "between_hosts")] for host in trials["hosts"]]
    usual = Link(0, statistics.fmean(within.beta for within, _ in links))
    for index, (host, (within, between)) in enumerate(zip(trials["hosts"], links)):
        name, source = (f"host {index}", host) if _PROFILE in host else ("all", trials)
        if {len(times) for times in source[_PROFILE].values()} != {model["layers"] + 6}:
            raise cf.Error(f"{_PROFILE} must have a time for each of the {model['layers']} blocks, and 6 more layers")
        hosts.append(Host(device := device_of(name, source[_PROFILE], model), host["gpus"], within, between))
        sources[name] = source[_PROFILE], model, device, usual if source is trials else within

    found, rows, cluster = [], model["global_batch"], Cluster(tuple(hosts))
    for trial in trials["trials"]:
        plan = Plan(
            **{axis: trial[axis] for axis in ("pp", "dp", "tp")},
            microbatches=rows // (trial["dp"] * trial["microbatch_size"]),
            cuts=[str(start) for start in trial["stage_starts"][1:-1]],
        )
        layers = {name: layers_of(*source, plan) for name, source in sources.items()}
        found.append(predict(plan, layers, cluster=cluster, rows=rows, overlap=False).seconds)
    return found


def score(predicted: Sequence[float], measured: Sequence[float]) -> Score:
    """
    >>> score([1.0, 3.0, 2.0], [2.0, 4.0, 1.0])
    Score(correlation=0.5, place=2, error=0.5)
    """
    fastest = predicted[measured.index(min(measured))]
    return Score(
        round(float(spearmanr(predicted, measured).statistic), 6),
        sum(time <= fastest for time in predicted),
        statistics.median(abs(guess - time) / time for guess, time in zip(predicted, measured)),
    )


def scores(trials: dict[str, Any]) -> dict[str, Score]:
    """Over the trials that ran."""
    ran = [trial for trial in trials["trials"] if trial["measured_s"] is not None and trial["measured_s"] != math.inf]
    measured = [float(trial["measured_s"]) for trial in ran]
    if len(set(measured)) < 2 or not all(time > 0 for time in measured):
        raise cf.Error("a ranking needs two trials that ran, with different times above 0")
    found = {"colofunc": score(predictions(trials | {"trials": ran}), measured)}
    if all(trial.get("amp_predicted_s") is not None for trial in ran):
        found["AMP"] = score([float(trial["amp_predicted_s"]) for trial in ran], measured)
    return found


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.amp", description=__doc__.partition(":")[0])
    parser.add_argument("trials", help="a JSON file with the model, the hosts, the profile and the trials")
    path = parser.parse_args(argv).trials
    try:
        with open(path, "rb") as file:
            found = scores(json.loads(file.read(_MOST_BYTES)))
    except (
        cf.Error,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as x:
        cause = f"it lacks {x}" if isinstance(x, KeyError) else str(x).rstrip(".")
        print(f"error: cannot score {path}: {cause}. docs/planner.md gives the format.", file=sys.stderr)
        return 2
    print(f"{'':10}{'Rank correlation':>18}{'Place of the fastest':>22}{'Median error':>14}")
    for name, (correlation, place, error) in found.items():
        print(f"{name:10}{correlation:18.3f}{place:22}{error:14.1%}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
