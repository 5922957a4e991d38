"""The `colofunc` command. It checks all that it is given before any rank starts."""

import argparse
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

import colofunc as cf
from colofunc.cli import data, text, train

__all__ = ["main"]

_AXES = {
    "dp": (train.BATCH, "rows in a batch"),
    "tp": (train.MODEL.heads, "heads"),
    "pp": (train.MODEL.layers, "layers"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise cf.Error(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="colofunc", description="Functional transforms for distributed training on PyTorch.")
    about = "Train a small GPT on the characters of a text, and print a sample."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("train", help=about, description=about)
    add.set_defaults(run=_train)
    data.add_parser(commands)
    add.add_argument("--data", metavar="FILE", type=Path, help="a text file (default: Python's own help topics)")
    add.add_argument(
        "--mesh",
        metavar="pp=2,dp=2,tp=2",
        default="dp=-1",
        help="ranks of pipeline, data and tensor parallelism (default: one process, or all of torchrun's as dp)",
    )
    add.add_argument("--steps", metavar="N", type=int, default=2000, help="updates to make (default: 2000)")
    add.add_argument("--out", metavar="DIR", type=Path, help="where metrics.jsonl goes (default: a new runs/N)")
    add.add_argument("--seed", metavar="N", type=int, default=0, help="of weights, batches and the sample (default: 0)")
    return parser


def _already_a_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _mesh(given: str) -> cf.Mesh:
    sizes: dict[str, int] = {}
    for entry in given.split(","):
        axis, _, size = map(str.strip, entry.partition("="))
        if not (size.isdecimal() and int(size) > 0) and size != "-1":
            raise cf.Error(f"--mesh: {entry!r} is not an axis with a positive size. Write it as in pp=2,dp=2,tp=2.")
        if axis not in _AXES:
            raise cf.Error(f"--mesh: there is no axis {axis!r}. The axes are dp (data), tp (tensor) and pp (pipeline).")
        if axis in sizes:
            raise cf.Error(f"--mesh: {axis!r} is given twice.")
        sizes[axis] = int(size)
    mesh = cf.Mesh(None, **sizes)
    for axis, ranks in mesh.shape.items():
        most, things = _AXES[axis]
        if ranks > most:
            raise cf.Error(f"--mesh: {axis}={ranks} is more ranks than the {most} {things} that they would share.")
    if _already_a_rank() and mesh.size != cf.world_size():
        raise cf.Error(f"--mesh {given} has {mesh.size} ranks, but the launcher started {cf.world_size()}.")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _already_a_rank() else mesh.size
    return cf.Mesh("cuda" if torch.cuda.device_count() >= local_ranks else "cpu", **mesh.shape)


def _claim(folder: Path | None) -> Path:
    """The path of a metrics file that is empty and writable."""
    if folder is None:
        folder = next(path for number in itertools.count(1) if not os.path.lexists(path := Path("runs", str(number))))
    log = folder / "metrics.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            if file.tell():
                raise cf.Error(f"--out: {folder} already has a run. Name another folder, or delete {log}.")
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise cf.Error(f"--out: cannot write in {folder}: {cause}. Name another folder.") from error
    return log


def _train(options: argparse.Namespace) -> None:
    if options.steps < 1:
        raise cf.Error(f"--steps must be at least 1, not {options.steps}.")
    if not 0 <= options.seed < 2**63:
        raise cf.Error(f"--seed must be from 0 to 2**63 - 1, not {options.seed}.")
    mesh = _mesh(options.mesh)
    corpus = text.load(options.data, train.MODEL.length)
    log = _claim(options.out) if cf.rank() == 0 else None
    if mesh.size == 1 or _already_a_rank():
        train.run(corpus, mesh, options.steps, options.seed, log)
    else:
        cf.launch(train.run, mesh.size, corpus, mesh, options.steps, options.seed, log)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    try:
        options = _parser().parse_args(argv)
        options.run(options)
    except (cf.Error, OSError) as error:
        print(f"colofunc: error: {text.printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ncolofunc: interrupted", file=sys.stderr)
        return 130
    return 0
