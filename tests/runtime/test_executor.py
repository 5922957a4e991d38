import pytest
import torch

import colofunc as cf


def test_a_failure_at_run_time_names_the_line_that_was_traced():
    with pytest.raises((IndexError, RuntimeError), match=r"traced from .*test_executor.py"):
        cf.jit(lambda table, ids: table[ids])(torch.ones(3, 2), torch.tensor([5]))
