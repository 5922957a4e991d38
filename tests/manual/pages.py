"""The manual's pages, and the one way in which their examples are run."""

import doctest
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

_ran = set()  # here and not in a page, since simulated ranks are given copies of those


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.path.name}:{self.line}"

    def run(self, names):
        if self.language == "python":
            exec(compile("\n" * self.line + self.text, self.path, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(self.text, names, str(self), str(self.path), self.line)
            report = []
            failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
            assert attempted and not failed, "".join(report)
            names.update(test.globs)
        _ran.add(self)


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @property
    def text(self):
        return self.path.read_text("utf-8")

    @property
    def prose(self):
        return FENCE.sub("", self.text)

    @property
    def spans(self):
        """The code inside sentences and tables."""
        return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", self.prose)]

    def blocks(self, *languages):
        text = self.text
        found = (Block(self.path, text.count("\n", 0, x.start()) + 1, *x.groups()) for x in FENCE.finditer(text))
        return [block for block in found if block.language in languages or not languages]

    def run(self, *marks, **names):
        """Runs the Python blocks in turn, or for each mark the one that contains it, and gives the names after that.

        `names` are those that the page takes for granted.
        """
        names, blocks = {"__name__": "__main__"} | names, self.blocks("python", "pycon")
        for block in map(self.block, marks) if marks else blocks:
            block.run(names)
        return names

    def block(self, mark):
        (found,) = [block for block in self.blocks() if mark in block.text]
        return found

    def not_run(self):
        return [str(block) for block in self.blocks("python", "pycon") if block not in _ran]


PAGES = {path.name: Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
