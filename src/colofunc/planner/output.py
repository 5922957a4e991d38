"""What every report needs: figures with their units, columns, and a file that is written whole."""

import os
from collections.abc import Sequence

from colofunc.core.errors import Error


def scaled(value: float, base: int, units: Sequence[str]) -> str:
    """To three digits, in the first unit in which that is enough."""
    power = 0
    while value >= 999.5 and power + 1 < len(units):
        value, power = value / base, power + 1
    return f"{value:.{3 if value < 999.5 else 6}g} {units[power]}".strip()


def size(count: float) -> str:
    """
    >>> size(512), size(3 << 29)
    ('512 B', '1.5 GiB')
    """
    return scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def escaped(text: str) -> str:
    """So that a name cannot steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A line for each row, with its cells escaped. `sides` has "<" or ">" for each column.

    >>> aligned([("a", "1"), ("bc", "20")], "<>")
    ['a    1', 'bc  20']
    """
    rows = [[*map(escaped, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(f"{x:{side}{width}}" for x, side, width in zip(row, sides, widths)).rstrip() for row in rows]


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Whatever happens, the file has all of the old text or all of the new."""
    target = os.path.realpath(path)
    draft = f"{target}.{os.getpid()}.partial"
    try:
        if os.path.exists(target) and not os.path.isfile(target):  # a pipe or a terminal must not be replaced
            draft = target
        with open(draft, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        if draft != target:
            os.replace(draft, target)
    except OSError as error:
        if draft != target and os.path.exists(draft):
            os.remove(draft)
        raise Error(f"Cannot write {path}: {error.strerror}.") from None
