import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_LIMITS = {80: 163 * 1024, 90: 227 * 1024}  # for a block, from CUDA's table of compute capabilities


@pytest.mark.parametrize("arch", SHARED_LIMITS)
def test_every_kernel_compiles_and_fits(arch):
    """In a process of its own: one that first imports Triton under TRITON_INTERPRET cannot compile."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "COLOFUNC_KERNELS": "1"}
    command = [sys.executable, Path(__file__).with_name("ahead.py"), "", str(arch)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    *lines, last = map(json.loads, done.stdout.splitlines())
    assert last == {"arch": arch, "missing": []}
    for line in lines:
        assert line["bytes"] and line["shared"] <= SHARED_LIMITS[arch], line
        assert line["grid"][0] < 2**31 and all(count < 2**16 for count in line["grid"][1:]), line
