"""Whether building a step grows in line with the model's depth, and memory stays level over a long run."""

import argparse
import resource
import time
from functools import partial

import torch

import colofunc as cf
from benchmarks import comparisons, workload
from colofunc.core.heap import resident
from colofunc.models import llama
from colofunc.planner.blueprint import META, blueprint

MESH = cf.Mesh("cpu", pp=2, dp=16, tp=4)


def _build(layers: int, microbatches: int) -> None:
    config = llama.Config(layers=layers, remat=True)
    loss = cf.shard(partial(llama.loss, config=config), params=llama.layouts(config))
    loss = cf.pipeline(cf.zero(cf.precision(loss, compute=torch.bfloat16)), microbatches=microbatches)
    step = cf.train_step(loss, cf.optim.chain(cf.optim.clip_by_global_norm(1.0), cf.optim.adamw(1e-3)))
    batch = dict.fromkeys(("tokens", "targets"), torch.empty(16 * microbatches, 2048, dtype=torch.int64, device=META))
    blueprint("growth", step, (partial(llama.init, config), batch), {}, MESH, META).built(0)


def _cost(layers: int, microbatches: int) -> tuple[float, int]:
    """The CPU time and the memory to trace, partition and build one rank's step, once torch has warmed up."""
    _build(2, 2)
    before, start = resident(), time.process_time()
    _build(layers, microbatches)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def _levels(name: str, plan: str, steps: int) -> list[int]:
    """Resident memory after each tenth of the run."""
    work, levels = workload.load(name), []
    step = comparisons.COMPARISONS[plan][comparisons.OURS](work, cf.Mesh("cpu", dp=2))
    for number in range(1, steps + 1):
        step(number % len(work.batches))
        if number % max(1, steps // 10) == 0:
            levels.append(resident())
    return levels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="*", default=[8, 80], help="depths of a Llama (default: 8 80)")
    parser.add_argument("--microbatches", type=int, default=4, help="of that Llama (default: 4)")
    parser.add_argument("--steps", type=int, default=2000, help="of the long run, or 0 for none (default: 2000)")
    parser.add_argument("--workload", default="small", help="of the long run (default: small)")
    parser.add_argument("--compare", default="zero3", choices=list(comparisons.COMPARISONS), help="its plan")
    options = parser.parse_args()
    for layers in options.layers:
        seconds, held = cf.launch(_cost, 1, layers, options.microbatches)[0]
        each = f"{seconds / layers:.3f} s and {held / layers / 1e6:.2f} MB a layer"
        print(f"{layers} layers: {seconds:.1f} s and {held / 1e6:.0f} MB to build, or {each}", flush=True)
    if options.steps:
        for rank, levels in enumerate(cf.launch(_levels, 2, options.workload, options.compare, options.steps)):
            print(f"Rank {rank}, resident MB by tenths of {options.steps} steps:", *(f"{x / 1e6:.1f}" for x in levels))


if __name__ == "__main__":
    main()
