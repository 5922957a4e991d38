"""The pages' commands, in blocks and in sentences, go through the real parsers. Nothing is started."""

import argparse
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from manual import surface
from manual.pages import PAGES, ROOT
from torch.distributed import run as torchrun

from colofunc import cli
from colofunc.cli import options
from colofunc.cli.settings import Settings

MAKEFILE = (ROOT / "Makefile").read_text()
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


class Parsed(Exception):
    pass


def colofunc(words):
    arguments = cli._parse(words)
    if arguments.command == "train":
        if arguments.config:
            arguments.config.write_text(PAGES["training.md"].blocks("toml")[0].text)
        Settings(**options.given(arguments))


def python(words):
    if words[0] != "-m":
        assert (ROOT / words[0]).exists()
    elif words[1] == "colofunc":
        colofunc(words[2:])
    else:
        spec = find_spec(words[1])
        path = Path(spec.origin)
        files = [path.with_name("cli.py")] if spec.submodule_search_locations else [path]
        if words[2:] and "parse_args" in files[0].read_text():
            benchmark(words[1], words[2:])


def benchmark(module, words):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        raise Parsed(parse(parser, *args))

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "argv", [module, *words]),
        pytest.raises(Parsed),
    ):
        runpy.run_module(module, run_name="__main__")


def launcher(words):
    found = torchrun.get_args_parser().parse_args(words)
    if found.module:
        python(["-m", found.training_script, *found.training_script_args])


def make(words):
    assert re.search(rf"^{words[0]}:", MAKEFILE, re.MULTILINE)
    for word in words[1:]:
        name, _, value = word.partition("=")
        assert f"$({name})" in MAKEFILE
        if words[0] == "bench":
            benchmark("benchmarks", shlex.split(value))


def pip(words):
    extras = re.findall(r"\[(.*)\]", words[-1])
    assert words[0] == "install" and all(extra in EXTRAS for found in extras for extra in found.split(","))


def curl(words):
    route = f"{words[words.index('-X') + 1]} {re.search(r'[0-9](/[a-z][^ ]*)', ' '.join(words))[1]}"
    surface.bodies()[route].parse(words[words.index("-d") + 1].encode())


def srun(words):
    check(words[next(index for index, word in enumerate(words) if word in CHECKS) :])


CHECKS = {"colofunc": colofunc, "python": python, "torchrun": launcher, "make": make, "pip": pip}
CHECKS |= {"curl": curl, "srun": srun}


def check(words):
    CHECKS[Path(words[0]).name](words[1:])


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("block", [block for page in PAGES.values() for block in page.blocks("sh")], ids=str)
def test_a_block_of_commands_parses(block):
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for line in block.text.replace("\\\n", "").splitlines():
        if (words := shlex.split(line, comments=True)) and not re.match(r"\w+=\$\(", line):
            check(words)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_the_commands_in_sentences_exist(page):
    commands = surface.commands()
    for span in page.spans:
        if re.match(r"(python|make|pip) \S", span):
            check(shlex.split(span))
        elif span.startswith("colofunc ") and not span.startswith("colofunc --"):  # these have placeholders
            command = max((name for name in commands if f"{span} ".startswith(f"{name} ")), key=len)
            assert command != "colofunc" and set(re.findall(r"--[\w-]+", span)) <= set(surface.flags(commands[command]))


@pytest.mark.parametrize("command", surface.commands())
def test_the_manual_has_every_flag(command):
    pages = [page for page in PAGES.values() if " ".join(command.split()[:2]) in page.text]
    shown = {flag for page in pages for flag in re.findall(r"--[\w-]+", page.text)}
    flags = [flag for flag in surface.flags(surface.commands()[command]) if re.match("--(?!no-)", flag)]
    assert pages and [flag for flag in flags if flag not in shown] == []


@pytest.mark.parametrize("block", [block for page in PAGES.values() for block in page.blocks("toml", "json")], ids=str)
def test_a_file_parses(block):
    if block.language == "json":
        assert json.loads(block.text)
    else:
        Path("run.toml").write_text(block.text)
        assert Settings(**options.given(cli._parse(["train", "--config", "run.toml"]))) != Settings()
