import re
from pathlib import Path

import torch

import colofunc as cf

PAGE = Path(__file__).parents[2] / "docs" / "planner.md"


def test_the_examples_run():
    first, large, measured = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    printed = []
    exec(first + measured, scope := {"print": printed.append})
    assert scope["metrics"]["loss"].isfinite() and "mesh = cf.Mesh(pp=1, dp=1, tp=1)" in str(printed[0])
    assert len(printed[1].plan.cuts) == 3
    exec(large, scope := {"cf": cf, "torch": torch, "loss": lambda params, batch: None})
    assert scope["mesh"].size == 1024
