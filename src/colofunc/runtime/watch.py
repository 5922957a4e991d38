"""Finds the rank that the others wait for. A timeout alone would name only those that waited.

A thread in each rank looks at what the rank is doing. While no program starts, it posts that to the job's store.
A rank that has waited for most of the timeout reads all the posts. It only reports: the timeout ends the job.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from colofunc.core.mesh import rank, world_size

_POSTS = 16  # in one timeout
_SILENT, _REPORT = 0.5, 0.7  # of the timeout: when a post is too old, and when a wait is reported
_FRAMES, _SHOWN = 12, 4  # of a stack; of the stalled ranks
_LAUNCH = os.path.join(os.path.dirname(__file__), "launch.py")
_COMMUNICATION = (
    os.path.dirname(dist.__file__) + os.sep,
    *(os.path.join(os.path.dirname(__file__), name) for name in ("transport.py", "mailbox.py", "stopping.py")),
)

programs = 0  # that communicate, begun by this rank


class Post(NamedTuple):
    time: float
    programs: int
    communicating: bool
    stack: str


class Stall(NamedTuple):
    text: str
    silent: list[int]  # the ranks that could not say where they are


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def diagnose(posts: list[Post], own: int, since: float, asynchronous: bool) -> Stall | None:
    """Whom rank `own` waits for, if it waits. A rank that has not posted since `since` is silent.

    On a GPU a host runs ahead, and waits wherever it next reads a result. So there the count of programs decides.
    """
    silent = [number for number, post in enumerate(posts) if post.time < since]
    busy = {number: post.programs for number, post in enumerate(posts) if not post.communicating}
    least = min(busy.values(), default=0)
    stalled = silent or [number for number, count in busy.items() if count == least]
    if own in stalled or not (posts[own].communicating or asynchronous):
        return None
    if silent:
        text = f"{_named(silent)} stalled, and gave no answer: stopped, swapped out, or holding Python's lock."
        return Stall(text, silent)
    text = f"{_named(stalled)} stalled, while the others waited."
    if not stalled:
        text = "all ranks waited for each other. Every rank must make the same calls, in the same order."
        stalled = sorted({post.stack: number for number, post in reversed(list(enumerate(posts)))}.values())
    stacks = [f"\nTraceback of rank {number}:\n{posts[number].stack.rstrip()}" for number in stalled[:_SHOWN]]
    return Stall(text + "".join(stacks), [])


class Watch:
    """Watches the thread that makes it. `report` is called in each rank that waits."""

    def __init__(self, store: dist.Store, timeout: Callable[[], float], report: Callable[[Stall], None] | None) -> None:
        self._store, self._timeout, self._report = store, timeout, report
        self._rank, self._keys = rank(), [f"post/{number}" for number in range(world_size())]
        self._watched, self._ended = threading.get_ident(), threading.Event()
        self._agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._post()
        self._thread = threading.Thread(target=self._run, name="colofunc watch", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(1)

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._watched)

    def _position(self) -> tuple[object, ...]:
        return (programs, frame.f_code, frame.f_lasti) if (frame := self._frame()) else (programs,)

    def _post(self) -> None:
        frames = traceback.extract_stack(self._frame(), _FRAMES)
        start = max((index for index, frame in enumerate(frames) if frame.filename == _LAUNCH), default=0)
        stack = traceback.StackSummary.from_list(frames[start:])
        post = Post(time.time(), programs, stack[-1].filename.startswith(_COMMUNICATION), "".join(stack.format()))
        self._store.set(self._keys[self._rank], json.dumps(post))

    def _run(self) -> None:
        position, reported = self._position(), False
        arrived = posted = time.monotonic()
        while not self._ended.wait(min(1, self._timeout() / _POSTS)):
            if self._agent not in (None, os.getppid()):  # torchrun was killed, and nothing else would end this rank
                os._exit(1)
            now, timeout, before, position = time.monotonic(), self._timeout(), position, self._position()
            if position != before:
                arrived, reported = now, False
            with contextlib.suppress(RuntimeError):  # the store ends with the job
                if position[0] == before[0] and now - posted >= timeout / _POSTS:
                    posted = now
                    self._post()
                if not reported and now - arrived >= _REPORT * timeout:
                    reported = True
                    self._look(now - arrived, timeout)

    def _look(self, waited: float, timeout: float) -> None:
        if not self._store.check(self._keys):
            return
        posts = [Post(*json.loads(post)) for post in self._store.multi_get(self._keys)]
        if stall := diagnose(posts, self._rank, time.time() - _SILENT * timeout, torch.cuda.is_initialized()):
            if self._report:
                self._report(stall)
            if self._store.add(f"said/{int(time.time() / timeout)}/{stall.text.splitlines()[0]}", 1) == 1:
                heading = (
                    f"colofunc: rank {self._rank} has waited {waited:.0f} of COLOFUNC_TIMEOUT's {timeout:g} seconds"
                )
                print(f"{heading}: {stall.text}", file=sys.stderr, flush=True)
