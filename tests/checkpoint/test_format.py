"""Version 1 is a promise. `version-1/` was saved once from `tree()` on 4 ranks, and must never be written again."""

import json
import math
from collections import OrderedDict, deque
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
import xxhash
from manual.pages import PAGES
from simulator import simulate

import colofunc as cf
from colofunc import P

FROZEN = Path(__file__).parent / "version-1"
SPECS = {"*/fused": P("dp", cf.parts(3, "tp")), "*/uneven": P(("dp", "tp")), "*/long": P("tp")}


def tree():
    params = {
        "fused": torch.arange(36.0).view(3, 12),
        "uneven": torch.arange(6).to(torch.bfloat16),
        "long": torch.arange(1100),
        "waves": torch.tensor([1 + 2j]),
        "empty": torch.ones(0, 2),
    }
    plain = [None, True, 2**70, "größe", 0.1, math.inf, 1j, b"\xff", (1,), deque([2]), {3}, frozenset([4])]
    return {
        "state": cf.TrainState(params, (), torch.tensor(7), torch.tensor(0)),
        "plain": OrderedDict({7: plain, "numpy": [numpy.arange(2, dtype=numpy.int16), numpy.float32(0.5)]}),
    }


def save_on_four_ranks(folder):
    simulate({"dp": 2, "tp": 2}, lambda mesh: cf.checkpoint.save(folder, cf.place(tree()["state"], SPECS, mesh=mesh)))


def test_version_1_still_loads():
    found, expected = cf.checkpoint.load(FROZEN), tree()
    assert repr(found["plain"]) == repr(expected["plain"]) and type(found["state"]) is cf.TrainState
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)


@pytest.fixture(params=["frozen", "new"])
def folder(request, tmp_path):
    if request.param == "new":
        save_on_four_ranks(tmp_path)
        return tmp_path
    return FROZEN


def test_the_reader_on_the_docs_page_needs_only_safetensors(folder):
    page = PAGES["checkpoints.md"].run("def read")
    for name, x in tree()["state"].params.items():
        assert torch.equal(page["read"](folder, f"{'state/' * (folder == FROZEN)}params/{name}"), x)


def test_the_checksums_are_those_that_the_docs_page_describes(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    stated, block = manifest.pop("checksum"), manifest["block_bytes"]
    assert stated == xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    paths = list(folder.glob("*.safetensors"))
    assert len(paths) == 4
    for path in paths:
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        spans = sorted(item["data_offsets"] for name, item in json.loads(data[8:start]).items() if name[:2] != "__")
        blocks = [data[start:][at : min(at + block, stop)] for first, stop in spans for at in range(first, stop, block)]
        expected = b"".join(map(xxhash.xxh3_64_digest, [data[8:start], *blocks]))
        assert safetensors.torch.load_file(path)["__checksums__"].numpy().tobytes() == expected
