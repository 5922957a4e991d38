"""Places off the device where a tensor can wait, and amounts of memory, as users write them."""

import os
import re
import tempfile
from dataclasses import dataclass
from typing import Any

from colofunc.core.errors import Error

_UNITS = {
    f"{prefix}{binary}b": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for binary in ("", "i")
} | {"": 1, "b": 1}


@dataclass(frozen=True)
class Store:
    """The host's memory, or a disk. With no folder, that is the system's folder for temporary files."""

    disk: bool = False
    folder: str | None = None

    @property
    def path(self) -> str:
        return self.folder or tempfile.gettempdir()


HOST = Store()


def store_for(caller: str, offload: Any, folder: Any) -> Store | None:
    if offload not in (None, "cpu", "disk"):
        raise Error(f"{caller}: offload must be 'cpu' or 'disk', not {offload!r}.")
    if folder is None:
        return offload and Store(disk=offload == "disk")
    if offload != "disk":
        raise Error(f"{caller}: folder= says where offload='disk' writes, but offload is {offload!r}.")
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"{caller}: folder must be a path, not {folder!r}.")
    return Store(True, os.path.abspath(os.path.expanduser(folder)))


def bytes_in(caller: str, budget: Any) -> int | None:
    """
    >>> bytes_in("", "1.5 KiB"), bytes_in("", "2MB"), bytes_in("", 1e3)
    (1536, 2000000, 1000)
    """
    amount = budget
    if isinstance(budget, str) and (found := re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", budget.lower())):
        amount = float(found[1]) * _UNITS.get(found[2], -1)
    if budget is not None and (type(amount) not in (int, float) or not 0 <= amount < float("inf")):
        raise Error(f"{caller}: budget must be a number of bytes, or text such as '2GiB' or '500MB', not {budget!r}.")
    return None if budget is None else int(amount)


def amount(count: int) -> str:
    """
    >>> amount(1_500_000)
    '1500000 bytes (1.43 MiB)'
    """
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count} bytes" + (f" ({count / 1024**power:.2f} {' KMGT'[power]}iB)" if power else "")
