"""Compiles the launches of the cases for GPUs, with none present: `python tests/kernels/ahead.py [NAME [ARCH]]`.

NAME is part of a case's name. It prints a line of JSON for each, and at last the kernels that no case has launched.
"""

import importlib
import json
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import torch
import triton
from colofunc_kernels import gpu
from colofunc_kernels.launching import recording
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature


def compiled(launch, arch):
    """With the signature, constants and alignments that Triton itself takes from the arguments at a launch."""
    kernel, target = launch.kernel, GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, launch.options, *bind(*launch.args, **launch.options))
    return triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)


def make(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def name_of(kernel):
    return f"{kernel.fn.__module__.removeprefix(gpu.__name__ + '.')}.{kernel.fn.__name__}"


def all_kernels():
    """The package's Triton functions that no other one calls."""
    modules = [importlib.import_module(each.name) for each in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")]
    found = {x for module in modules for x in vars(module).values() if isinstance(x, JITFunction)}
    found = {x for x in found if x.fn.__module__.startswith(gpu.__name__)}
    called = {name for x in found for name in re.findall(r"(\w+)\(", x.src.partition("(")[2])}
    return {name_of(x) for x in found if x.fn.__name__ not in called}


def main(wanted="", *archs):
    files = sorted(Path(__file__).parent.glob("cases_*.py"))
    cases = [case for file in files for case in runpy.run_path(str(file))["CASES"] if wanted in case.__name__]
    for arch in map(int, archs or (80, 90)):
        missing, seen = all_kernels(), set()
        for case in cases:
            with recording(divmod(arch, 10)) as launches:
                case(make)
            for launch in launches:
                missing.discard(name := name_of(launch.kernel))
                if (binary := compiled(launch, arch)).hash not in seen:
                    seen.add(binary.hash)
                    found = {"kernel": name, "case": case.__name__, "arch": arch, "shared": binary.metadata.shared}
                    print(json.dumps(found | {"bytes": len(binary.asm["cubin"]), "grid": launch.grid}), flush=True)
        print(json.dumps({"arch": arch, "missing": sorted(missing)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
