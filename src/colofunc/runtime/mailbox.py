"""Messages between two CPU ranks of one host, through a file in memory.

gloo takes even these through TCP, on a thread that competes with the rank for its core. Here the sender copies a
message into the file and posts its place in a pipe. The receiver copies it out when it needs it, and answers with one
byte. A message is the bytes of a list of dense tensors, so a bucket needs no packing.
"""

import contextlib
import ctypes
import os
import select
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from colofunc.runtime import world

Tensor = torch.Tensor

_NOTE = struct.Struct("qq")  # a message's offset and size
_ALIGNMENT = 64
_MOST_BUFFERS = 1024  # in one system call
_AHEAD_BYTES = 1 << 25  # unread, beyond which a sender starts no new program
_SPIN_SECONDS = 2e-3  # waking a sleeping core takes longer than most messages do


class Ends(NamedTuple):
    """The descriptors that one side holds."""

    file: int
    notes: int
    receipts: int

    def close(self) -> None:
        for descriptor in self:
            os.close(descriptor)


def new_ends() -> tuple[Ends, Ends]:
    """A sender's and a receiver's."""
    with contextlib.ExitStack() as undo:

        def opened(*descriptors: int) -> tuple[int, ...]:
            for descriptor in descriptors:
                undo.callback(os.close, descriptor)
            return descriptors

        (file,) = opened(os.memfd_create("colofunc mailbox"))
        notes, receipts = (opened(*os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)) for _ in range(2))
        ends = Ends(file, notes[1], receipts[0]), Ends(os.dup(file), notes[0], receipts[1])
        undo.pop_all()
    return ends


def _memory(tensors: Sequence[Tensor]) -> list[Any]:
    """Valid while the tensors live."""
    if not all(map(Tensor.is_contiguous, tensors)):
        raise ValueError(f"a message must be dense, and this one has the strides {[x.stride() for x in tensors]}")
    return [(ctypes.c_char * x.nbytes).from_address(x.data_ptr()) for x in tensors]


def _copy(transfer: Callable[[int, list[Any], int], int], file: int, buffers: list[Any], offset: int) -> None:
    for start in range(0, len(buffers), _MOST_BUFFERS):
        size = sum(map(len, some := buffers[start : start + _MOST_BUFFERS]))
        if transfer(file, some, offset) != size:
            raise MemoryError("no shared memory is left for a message between ranks")
        offset += size


class _Side:
    def __init__(self, ends: Ends, peer: int) -> None:
        self._ends, self._peer = ends, peer

    def __del__(self) -> None:
        self._ends.close()

    def _patiently(self, call: Callable[[int, Any], Any], pipe: int, argument: Any) -> Any:
        """`os.read` or `os.write`, once the pipe is ready. It fails as gloo does."""
        sleep_at = time.monotonic() + _SPIN_SECONDS
        while True:
            try:
                if result := call(pipe, argument):
                    return result
                raise BrokenPipeError
            except BrokenPipeError:
                raise RuntimeError(f"Connection closed by peer: rank {self._peer} has ended.") from None
            except BlockingIOError:
                pass
            if time.monotonic() < sleep_at:
                os.sched_yield()
                continue
            poller, seconds = select.poll(), world.timeout().total_seconds()
            poller.register(pipe, select.POLLIN if call is os.read else select.POLLOUT)
            if not poller.poll(min(1000 * seconds, 2**31 - 1)):
                raise RuntimeError(f"Timed out waiting {seconds:g} s for rank {self._peer}.")


class Outbox(_Side):
    def __init__(self, ends: Ends, peer: int) -> None:
        super().__init__(ends, peer)
        self._unread: deque[tuple[int, int]] = deque()  # the spans of the file that are in use, oldest first

    def send(self, tensors: Sequence[Tensor]) -> None:
        """Does not wait for the receiver, unless the pipe is full: that takes about 4000 unread messages."""
        if self._unread:
            with contextlib.suppress(BlockingIOError):
                self._forget(os.read(self._ends.receipts, len(self._unread)))
        size = sum(map(len, buffers := _memory(tensors)))
        _copy(os.pwritev, self._ends.file, buffers, offset := self._room(size))
        self._patiently(os.write, self._ends.notes, _NOTE.pack(offset, size))

    def keep_pace(self) -> None:
        """Bounds the file of a rank that only sends. Call it between programs, where waiting cannot deadlock."""
        while sum(end - start for start, end in self._unread) > _AHEAD_BYTES:
            self._forget(self._patiently(os.read, self._ends.receipts, len(self._unread)))

    def _forget(self, receipts: bytes) -> None:
        for _ in receipts:
            self._unread.popleft()

    def _room(self, size: int) -> int:
        """The first gap, which keeps the file small and in the cache."""
        offset = 0
        for start, end in sorted(self._unread):
            if start - offset >= size:
                break
            offset = end
        self._unread.append((offset, offset + size + -size % _ALIGNMENT))
        return offset


class Inbox(_Side):
    def __init__(self, ends: Ends, peer: int) -> None:
        super().__init__(ends, peer)
        self._targets: deque[Sequence[Tensor]] = deque()
        self._filled = 0

    def receive(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """Messages go to targets in the order of these calls, whichever is waited for first."""
        self._targets.append(tensors)
        count = self._filled + len(self._targets)

        def wait() -> None:
            while self._filled < count:
                self._fill_next()

        return wait

    def _fill_next(self) -> None:
        offset, size = _NOTE.unpack(self._patiently(os.read, self._ends.notes, _NOTE.size))
        tensors = self._targets.popleft()
        self._filled += 1
        if size != (room := sum(map(len, buffers := _memory(tensors)))):
            raise RuntimeError(
                f"Rank {self._peer} sent {size} bytes where {room} were expected. "
                "Every rank must make the same calls, in the same order."
            )
        _copy(os.preadv, self._ends.file, buffers, offset)
        with contextlib.suppress(BrokenPipeError):  # the sender may have finished
            os.write(self._ends.receipts, b".")
