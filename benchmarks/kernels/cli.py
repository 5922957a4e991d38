"""`python -m benchmarks.kernels`: checks and times every Triton kernel, and a training step, on a GPU."""

import argparse
import functools
import importlib.metadata
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import colofunc_kernels as ck
import torch

from benchmarks.kernels import attention_cases, row_cases, step
from benchmarks.kernels.case import Bench, Json, ceilings, failure, measure

GROUPS = [
    *(row_cases.layers, row_cases.losses, row_cases.optimizers, row_cases.movers),
    *(attention_cases.dense, attention_cases.structured, attention_cases.paged),
]
MARGIN = 1.03  # by which ours must be faster than the vendor's, so that noise changes no table
_COLUMNS = ("error", "forward ms", "+ backward", "/ ours", "GB/s", "of copy", "TFLOP/s", "of matmul", "peak GB")
_NO_GPU = (
    "benchmarks.kernels: there is no CUDA GPU here, so nothing was measured. "
    "With --tiny it checks the kernels in Triton's interpreter on a CPU, whose times mean nothing."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the cases with one in their name")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, help="timed runs of each contender (20, or 1 with --tiny)")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, in Triton's interpreter on the CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there, after each case")
    return parser


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _timing(row: Json) -> Json:
    """Of forward and backward together, where there is a backward pass."""
    return row.get("both") or row.get("forward") or {}


def _line(name: str, cells: Sequence[str]) -> str:
    return f"  {name:20}" + "".join(f"{cell:>11}" for cell in cells)


def table(name: str, result: Json, limits: Json) -> str:
    def number(value: float | None, form: str, unit: float | None = 1.0) -> str:
        return format(value / unit, form) if value and unit else "-"

    lines, ours = [name, _line("", _COLUMNS)], _timing(result["contenders"]["ours"])
    for contender, row in result["contenders"].items():
        if "failure" in row:
            lines.append(f"  {contender:20} FAILED: {row['failure']}")
            continue
        timing = _timing(row)
        moved, flops = timing.get("bytes_per_second"), timing.get("flops_per_second")
        cells = [
            "-" if row["error"] is None else f"{row['error']:.1e}",
            *(number(row.get(part, {}).get("seconds"), ".3f", 1e-3) for part in ("forward", "both")),
            number(timing["seconds"], ".2f", ours.get("seconds")),
            *(number(moved, ".0f", 1e9), number(moved, ".0%", limits["bytes_per_second"])),
            *(number(flops, ".1f", 1e12), number(flops, ".0%", limits["flops_per_second"])),
            number(row.get("peak_bytes"), ".2f", 1e9),
        ]
        lines.append(_line(contender, cells) + ("" if row["right"] else "  WRONG"))
    return "\n".join(lines) + "\n"


def verdict(result: Json) -> Json | None:
    """Whether ours should take the place of the vendor's kernel in the compiler's table, for this case."""
    ours, theirs = (result["contenders"].get(name, {}) for name in ("ours", result["vendor"]))
    if not _timing(ours) or not _timing(theirs):
        return None
    speedup = _timing(theirs)["seconds"] / _timing(ours)["seconds"]
    return {"speedup": speedup, "ours_wins": ours["right"] and speedup > MARGIN}


def _summary(report: Json) -> str:
    lines = []
    for name, result in report["cases"].items():
        if found := result["verdict"]:
            choice = "ours wins (see COLOFUNC_PREFER)" if found["ours_wins"] else "the vendor's stays"
            choice = "no verdict from the interpreter" if report["interpreted"] else choice
            lines.append(
                f"{name}: ours has {found['speedup']:.2f} times the speed of torch's {result['vendor']}: {choice}."
            )
    wrong = ", ".join(report["wrong"])
    return "\n".join(
        [*lines, f"Ours failed in: {wrong}." if wrong else f"Ours passed all {len(report['cases'])} checks."]
    )


def _run(bench: Bench, only: Sequence[str], file: Path | None) -> int:
    jobs: dict[str, Callable[[], Json]] = {
        case.name: functools.partial(measure, case, bench) for group in GROUPS for case in group(bench)
    }
    jobs["a training step"] = functools.partial(step.measure, bench)
    if unknown := [text for text in only if not any(text in name for name in jobs)]:
        print(
            f"benchmarks.kernels: no case has {unknown[0]!r} in its name. They are:", *jobs, sep="\n  ", file=sys.stderr
        )
        return 2
    versions, limits = {name: _version(name) for name in ("torch", "triton", "liger-kernel")}, ceilings(bench)
    card = "Triton's interpreter on a CPU, whose times mean nothing" if bench.tiny else torch.cuda.get_device_name()
    report: Json = {"device": card, "interpreted": bench.tiny, "dtype": str(bench.dtype), "versions": versions}
    report |= {"rounds": bench.rounds, "ceilings": limits, "cases": {}, "wrong": []}
    print(f"{card}; {bench.dtype}; {', '.join(f'{name} {found}' for name, found in versions.items() if found)}")
    print("Liger is not installed.\n" * (not versions["liger-kernel"]), end="")
    copy, matmul = limits["bytes_per_second"] / 1e9, limits["flops_per_second"] / 1e12
    print(f"Measured ceilings: a copy moves {copy:.0f} GB/s, and a matmul does {matmul:.1f} TFLOP/s.\n")
    for name in [name for name in jobs if any(text in name for text in only)]:
        try:
            result = jobs[name]()
        except torch.OutOfMemoryError as error:
            result = {
                "kernels": [],
                "vendor": None,
                "contenders": {"ours": {"failure": failure(error), "right": False}},
            }
        report["cases"][name] = result | {"verdict": verdict(result)}
        report["wrong"] += [] if result["contenders"]["ours"]["right"] else [name]
        print(table(name, result, limits), flush=True)
        if file:
            file.write_text(json.dumps(report, indent=1) + "\n")
    print(_summary(report))
    return 1 if report["wrong"] else 0


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a kernel of ours is wrong or fails, and 2 if nothing could be measured."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {args.json}")
    if not args.tiny and not torch.cuda.is_available():
        print(_NO_GPU, file=sys.stderr)
        return 2
    device, dtype = torch.device("cpu" if args.tiny else "cuda"), getattr(torch, args.dtype)
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(args.tiny))),
        ck.set_enabled(True),
        warnings.catch_warnings(),
    ):
        if not ck.available(device):
            print("benchmarks.kernels: Triton is not installed. Run: pip install triton", file=sys.stderr)
            return 2
        warnings.simplefilter("error", ck.FallbackWarning)  # or torch would be timed under our name
        bench = Bench(device, dtype, args.tiny, args.rounds or (1 if args.tiny else 20), not args.no_compile)
        return _run(bench, args.only, args.json)
