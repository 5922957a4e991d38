"""Work in the background that a rank must see through before it ends, and whose failure is the rank's."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable

from colofunc.core.errors import Error

waits: list[Callable[[], None]] = []  # none may communicate, since the other ranks may have gone


def finish() -> None:
    for wait in waits:
        wait()


@atexit.register
def _at_exit() -> None:
    try:
        finish()
    except Error as error:
        print(f"colofunc.Error: {error}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)  # Python ignores an exception here, and would report success
