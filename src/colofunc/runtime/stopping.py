"""`stop_signal`: all ranks learn at the same step that the job should end."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from colofunc.core.errors import Error
from colofunc.core.mesh import rank, world_size
from colofunc.runtime import world

# Under `launch`, bytes shared with the launcher: how many blocks each rank is in, and last whether it was signalled.
shared: Any = None


@contextlib.contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[[int, Any], Any]]) -> Iterator[None]:
    """Python lets only the main thread handle signals, so elsewhere this does nothing."""
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Requests:
    """A handler that notes SIGTERM and the first Ctrl-C, and raises at the second."""

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __call__(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.seen:
            raise KeyboardInterrupt
        self.seen.add(number)


class _Vote:
    """A call starts the sum of the ranks' wishes and reads the one before, so that no rank waits for another."""

    def __init__(self, wish: Callable[[], bool]) -> None:
        self._wish, self._stop = wish, False
        self._work: Any = None
        self._total = torch.zeros(1, dtype=torch.int32, device="cpu")
        if world_size() > 1 and not dist.is_initialized():
            world.start()
        self._group = world.process_group(tuple(range(world_size())), "cpu") if world_size() > 1 else None

    def __call__(self) -> bool:
        self.finish()
        if self._group is None:
            self._stop = self._stop or self._wish()
        elif not self._stop:
            self._work = dist.all_reduce(self._total.fill_(self._wish()), group=self._group, async_op=True)
        return self._stop

    def finish(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._work, self._stop = None, bool(self._total)


@contextlib.contextmanager
def stop_signal(*, seconds: float | None = None) -> Iterator[Callable[[], bool]]:
    """Gives `should_stop()`, which turns true after SIGTERM, Ctrl-C or `seconds`, at the same call on every rank.

    >>> with stop_signal(seconds=0) as should_stop:
    ...     should_stop()
    True

    Every rank enters the block, and calls `should_stop()` once a step. A signal may reach any rank, or `launch`. With
    several ranks the answer comes one call late, so that it costs no wait. Save inside the block: there these signals
    do not end the process, except that a second Ctrl-C raises KeyboardInterrupt.
    """
    if seconds is not None and (isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0):
        raise Error(f"stop_signal(): seconds must be a number that is not negative, or None, not {seconds!r}.")
    deadline, requests = time.monotonic() + (math.inf if seconds is None else seconds), Requests()
    flags = bytearray(world_size() + 1) if shared is None else shared
    with handling(dict.fromkeys((signal.SIGTERM, signal.SIGINT), requests)):
        flags[own := rank()] += 1
        try:
            yield (vote := _Vote(lambda: bool(requests.seen or flags[-1]) or time.monotonic() >= deadline))
            vote.finish()
        finally:
            flags[own] -= 1
