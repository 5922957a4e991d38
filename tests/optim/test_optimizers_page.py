import functools
import re
from pathlib import Path

import torch
from harness import gpt_batch, train
from simulator import simulate

import colofunc as cf
from colofunc.models import gpt

PAGE = Path(__file__).parents[2] / "docs" / "optimizers.md"


def test_each_example_trains():
    config = gpt.Config(vocabulary=11, length=5, layers=1, heads=1, width=4)
    params, blocks = gpt.init(config), re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)

    def work(mesh):
        names = {"cf": cf, "torch": torch, "mesh": mesh, "loss": cf.zero(functools.partial(gpt.loss, config=config))}
        steps = []
        for block in blocks:
            exec(block, names)
            steps.append(names.pop("step", None) or cf.train_step(names["loss"], names["optimizer"], mesh=mesh))
        return [train(step, params, [gpt_batch()] * 3)[0] for step in (*steps[:2], steps[-1])]

    assert all(losses[-1] < losses[0] for losses in simulate({"dp": 2}, work, alike=True)[0])
