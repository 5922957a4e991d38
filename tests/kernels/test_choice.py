import importlib
import pickle
import pkgutil
import subprocess
import sys
import warnings

import colofunc_kernels as kernels
import pytest
import torch
import torch.nn.functional as F
from colofunc_kernels.choice import Kernel
from colofunc_kernels.norms import rms_norm_forward

X, CPU = torch.arange(8.0).view(2, 4), torch.device("cpu")
MODULES = [importlib.import_module(f"colofunc_kernels.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)]
KERNELS = {x.__name__: x for module in MODULES for x in vars(module).values() if isinstance(x, Kernel)}


@pytest.fixture
def unchecked(launched, monkeypatch):
    monkeypatch.setattr(rms_norm_forward, "_passed", {})


def test_a_cpu_runs_torch_unless_triton_interprets(launched, monkeypatch):
    assert rms_norm_forward.chosen(X, None, 0.1) and not rms_norm_forward.chosen(X, X[0].double(), 0.1)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert not rms_norm_forward.chosen(X, None, 0.1)


def test_the_switch(launched, monkeypatch):
    with kernels.set_enabled(False):
        kernels.rms_norm(X)
    assert not launched and kernels.available("cpu")
    monkeypatch.setenv("COLOFUNC_KERNELS", "0")
    assert not kernels.available("cpu")


def test_a_kernel_is_checked_once_for_each_dtype_and_disturbs_nothing(unchecked, launched):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        kernels.rms_norm(X)
    kernels.rms_norm(X)
    assert len(launched) == 3
    kernels.rms_norm(X.half())
    assert len(launched) == 5 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda x, *rest: rms_norm_forward.torch(x * 1.1, *rest), "disagrees with torch"),
        (lambda x, *rest: rms_norm_forward.torch(x * torch.nan, *rest), "disagrees with torch"),
        (lambda *_: 1 / 0, "failed .ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_warns_once_and_torch_runs(broken, message, unchecked, monkeypatch):
    monkeypatch.setattr(rms_norm_forward, "triton", broken)
    with pytest.warns(kernels.FallbackWarning, match=f"rms_norm_forward {message}.* torch.float32 on cpu"):
        kernels.rms_norm(X)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(kernels.rms_norm(X), F.rms_norm(X, (4,), eps=1e-6))


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_passes_its_check_and_travels_by_name(name, launched):
    assert KERNELS[name].works(CPU, torch.bfloat16)
    assert pickle.loads(pickle.dumps(KERNELS[name])) is KERNELS[name]


def test_the_package_stands_alone_and_needs_no_triton(launched):
    source = """
import sys
sys.modules["triton"] = sys.modules["colofunc"] = None
import torch, colofunc_kernels
x = torch.ones(2, 3, requires_grad=True)
colofunc_kernels.linear_cross_entropy(colofunc_kernels.rms_norm(x), x, torch.tensor([0, 1])).backward()
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", source], check=True)
