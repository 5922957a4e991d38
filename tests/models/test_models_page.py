import math
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def test_the_first_example_runs():
    printed = []
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[0], {"print": printed.extend})
    assert printed == pytest.approx([math.log(256)] * 4, rel=0.02)
