"""The `colofunc` command. It checks all that it can before any rank starts."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import colofunc as cf
from colofunc.cli import calibrate, checkpoint, data, doctor, generate, options, plan, serve, start
from colofunc.cli.text import printable

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise cf.Error(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="colofunc", description="Functional transforms for distributed training on PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (start, plan, calibrate, generate, serve, data, checkpoint, doctor):
        command.add_parser(commands)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    found, unknown = _parser().parse_known_args(argv)
    if unknown:
        flags = map(options.flag, options.FIELDS) if found.command == "train" else ()
        hint = options.suggestion(unknown[0].partition("=")[0], flags)
        raise cf.Error(f"unrecognized arguments: {' '.join(unknown)}. {hint}See `colofunc {found.command} --help`.")
    return found


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    try:
        arguments = _parse(argv)
        arguments.run(arguments)
    except (cf.Error, OSError) as error:
        print(f"colofunc: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ncolofunc: interrupted", file=sys.stderr)
        return 130
    return 0
