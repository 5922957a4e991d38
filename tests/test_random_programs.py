"""Transforms keep the meaning, and compose. `COLOFUNC_TEST_SEEDS=0:1000` runs more programs."""

import math
import os

import pytest
from harness import uncompiled_regions
from random_programs import Case
from simulator import simulate

import colofunc as cf
from colofunc.api import sharing
from colofunc.compiler import overlap
from colofunc.runtime import transport

SEEDS = range(*map(int, os.environ.get("COLOFUNC_TEST_SEEDS", "0:18").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore:colofunc has no partitioning rule")


@pytest.mark.parametrize("seed", SEEDS)
def test_on_simulated_ranks(seed, monkeypatch):
    """Buckets and messages shrink with the tensors, so that there are many of them."""
    monkeypatch.setattr(overlap, "_LEAST_BYTES", [1, 300, 1000, 1 << 21][seed // 2 % 4])
    monkeypatch.setattr(transport, "_CHUNK_BYTES", 64 if seed % 7 else 1 << 20)
    monkeypatch.setattr(sharing, "_LEAST_BYTES", 100 if seed % 4 else 1 << 16)
    print(case := Case(seed))
    kind = transport.Transport if seed % 3 else transport.Pairwise
    monkeypatch.setattr(kind, "alone_bytes", 100 if seed % 5 else 1 << 18)
    with uncompiled_regions():
        case.check(simulate(case.sizes, case.found, transport=kind, alike=True))


def _found(cases):
    with uncompiled_regions():
        return [case.found(cf.Mesh("cpu", **case.sizes)) for case in cases]


def test_on_gloo_ranks():
    cases = [case for seed in SEEDS if (case := Case(seed + 10**6, most_ranks=4)).ranks == 4]
    cases = cases[: math.ceil(len(SEEDS) / 12)]
    assert cases
    for case, ranks in zip(cases, zip(*cf.launch(_found, 4, cases))):
        print(case)
        case.check(list(ranks))


def test_the_first_seeds_draw_every_transform():
    notes = "\n".join(str(Case(seed)) for seed in range(18))
    drawn = ["shard(", "zero(", "pipeline(", "accumulate(", "precision(", "freeze(", "compress(", "'dtype': "]
    drawn += ["'policy': ", "self.offload={'offload': 'cpu'", "self.offload={'offload': 'disk'"]
    assert [each for each in drawn if each not in notes] == []
