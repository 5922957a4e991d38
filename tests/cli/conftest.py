import json
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from colofunc.cli import main

TINY = "--layers 1 --heads 2 --width 8 --length 8 --batch 4 --eval-rows 4 --sample 0"


@dataclass
class Trainer:
    """`colofunc train` on a short text, with a tiny model."""

    data: Path
    out: Path

    def words(self, more=""):
        return ["train", "--data", str(self.data), "--out", str(self.out), *TINY.split(), *more.split()]

    def __call__(self, more=""):
        assert main(self.words(more)) == 0
        return self.records()

    def records(self):
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    def at(self, out):
        return Trainer(self.data, out)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Escape characters are common enough in it to turn up in any sample."""
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(topics["specialnames"][:3000].replace(" ", "\x1b"), "utf-8")
    return path


@pytest.fixture
def trainer(data, tmp_path):
    return Trainer(data, tmp_path / "my run é")
