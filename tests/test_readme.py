import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, gpt_batch, torch_train
from simulator import simulate

import colofunc as cf

ROOT = Path(__file__).parents[1]


def block(layer, x):
    return x + F.gelu(x @ layer["up"]) @ layer["down"]


def test_the_example_trains_as_torch_does():
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    embed, *weights = torch.randn(9, 11, 11, dtype=torch.float64) / 3
    params = {"embed": embed, "layers": [{"up": up, "down": down} for up, down in zip(weights[::2], weights[1::2])]}
    batches = [gpt_batch(seed, rows=16) for seed in range(2)]

    def work(mesh):
        names = {"block": block, "make_params": lambda: params, "example_batch": batches[0], "batches": batches}
        exec(source, names)
        return cf.unshard(names["state"].params), names["loss"].__wrapped__

    found, plain = simulate({"pp": 2, "dp": 2, "tp": 2}, work, alike=True)[0]
    assert_close(found, torch_train(plain, params, batches, lambda leaves: torch.optim.AdamW(leaves, 3e-4))[1])


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
