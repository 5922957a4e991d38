"""One engine for many clients. Rank 0 takes their orders, and before each step tells the other ranks of them."""

import asyncio
import contextlib
import math
import pickle
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import colofunc as cf
from colofunc.inference import Engine, Request, Settings, Update
from colofunc.runtime import watch, world

_IDLE_SECONDS = 0.25  # between the messages of an idle server, which keep its ranks within their timeout
_DRAIN_SECONDS = 5  # for the requests that are under way when the server is told to stop

Item = tuple[list[int], Settings]


class Refusal(Exception):
    """An answer other than 200."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.field = status, message, field


class Order:
    """What one client asked for. The engine's thread fills it in, and never waits for the client's."""

    def __init__(self, items: list[Item], streams: bool) -> None:
        self.items, self._streams = items, streams
        self.sequences = sum(settings.beam_width or settings.n for _, settings in items)
        self.requests: list[Request] = []
        self.abandoned = False
        self._open = sum(settings.n for _, settings in items)
        self._news: deque[Update | Refusal | None] = deque()  # None after the last
        self._loop, self._wake = asyncio.get_running_loop(), asyncio.Event()

    def add(self, update: Update) -> None:
        self._open -= bool(update.finish_reason)
        if update.finish_reason == "error":
            self.tell(Refusal(500, str(update.request.error)))
        elif self._streams:
            self.tell(update)
        if not self._open:
            self.tell(None)

    def tell(self, news: Update | Refusal | None) -> None:
        self._news.append(news)
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._wake.set)

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when all requests are done. It gives nothing before that, unless the order streams."""
        while True:
            while not self._news:
                self._wake.clear()
                await self._wake.wait()
            if (news := self._news.popleft()) is None:
                return
            if isinstance(news, Refusal):
                raise news
            yield news


class _Changes(NamedTuple):
    submitted: list[Item]
    cancelled: list[int]
    last: bool


class Service:
    """`capacity` counts sequences, from when they are accepted until their reply is written."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine, self.capacity = engine, capacity
        self.stats, self.stopping = engine.stats, False
        self._lock, self._orders = threading.Lock(), set[Order]()
        self._inbox: queue.SimpleQueue[Order] = queue.SimpleQueue()  # each when it comes, and again when it goes
        self._by_request: dict[int, Order] = {}
        self._deadline = math.inf
        self._group = world.process_group(tuple(range(cf.world_size())), "cpu") if engine.mesh.size > 1 else None

    @property
    def held(self) -> int:
        return sum(order.sequences for order in self._orders)

    def check_size(self, field: str, sequences: int) -> None:
        if sequences > self.capacity:
            message = f"{field}: this asks for {sequences} sequences, and the server holds {self.capacity} at most."
            raise Refusal(400, message, field)

    @contextlib.contextmanager
    def accepted(self, items: list[Item], streams: bool) -> Iterator[Order]:
        """For the clients' thread. What is not done when the block ends is cancelled."""
        order = Order(items, streams)
        with self._lock:
            if self.stopping:
                raise Refusal(503, "The server is stopping.")
            if self.held + order.sequences > self.capacity:
                raise Refusal(429, f"The queue holds {self.held} of its {self.capacity} sequences. Try again soon.")
            self._orders.add(order)
            self._inbox.put(order)
        try:
            yield order
        finally:
            with self._lock:
                self._orders.remove(order)
            order.abandoned = True
            self._inbox.put(order)

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Every rank runs it, until rank 0's `should_stop` has been true and the last requests have had their time."""
        try:
            while self._turn(should_stop()):
                pass
        finally:
            with self._lock:
                self.stopping = True
                for order in self._orders:
                    order.tell(Refusal(503, "The server stopped before this request was done."))

    def _turn(self, stop: bool) -> bool:
        if stop and not self.stopping:
            with self._lock:
                self.stopping, self._deadline = True, time.monotonic() + _DRAIN_SECONDS
        owners, changes = self._collect() if cf.rank() == 0 else ([], None)
        if (changes := self._from_rank_0(changes)) is not None:
            if changes.last:
                return False
            for number in changes.cancelled:
                self.engine.cancel(number)
                self._by_request.pop(number, None)
            for order, request in zip(owners, [self.engine.submit(*item) for item in changes.submitted]):
                order.requests.append(request)
                self._by_request[request.id] = order
        updates = self._step()
        self.stats = self.engine.stats
        for update in updates if cf.rank() == 0 else ():
            self._by_request[update.request.id].add(update)
        return True

    def _step(self) -> list[Update]:
        """A failure costs the requests that were running. Several ranks may by then be in different calls, and end."""
        try:
            return self.engine.step()
        except Exception as error:
            if self._group is not None:
                raise
            traceback.print_exc()
            refusal = Refusal(500, f"The engine failed with this request in its batch: {type(error).__name__}.")
        if (device := self.engine.mesh.device).type == "cuda":
            torch.cuda.synchronize(device)  # raises if the GPU can no longer be used
        # Requests start in their order and the youngest is paused first, so those that were running are the oldest.
        orders = dict.fromkeys(self._by_request.values())
        unfinished = [order for order in orders for request in order.requests if not request.done]
        for order in set(unfinished[: max(self.engine.stats.running, 1)]):
            for request in order.requests:
                self.engine.cancel(request)
            order.tell(refusal)
        self.engine.free_cache()  # the step may have taken it over, and not given it back
        return []

    def _collect(self) -> tuple[list[Order], _Changes | None]:
        """What the clients have done since the last step, with the order of each new item. Idle, it waits a while."""
        orders: dict[Order, None] = {}
        with contextlib.suppress(queue.Empty):
            idle = not (self.engine.busy or self.stopping)
            orders[self._inbox.get(idle, min(_IDLE_SECONDS, world.timeout().total_seconds() / 8))] = None
            for _ in range(self._inbox.qsize()):
                orders[self._inbox.get_nowait()] = None
        new = [order for order in orders if not order.abandoned]
        cancelled = [request.id for order in orders for request in order.requests]  # a new one has none
        last = self.stopping and (time.monotonic() > self._deadline or not (new or self.engine.busy))
        changes = _Changes([item for order in new for item in order.items], cancelled, last)
        return [order for order in new for _ in order.items], changes if any(changes) else None

    def _from_rank_0(self, item: Any) -> Any:
        """None, the usual case, costs one small message. They go between the hosts, and wait for no device."""
        if self._group is None:
            return item
        watch.programs += 1  # or a rank that is always found here would seem to have waited all along
        sent = bytearray() if item is None else bytearray(pickle.dumps(item))
        dist.broadcast(size := torch.tensor([len(sent)], device="cpu"), 0, self._group)
        if not size:
            return None
        data = sent or bytearray(int(size))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._group)
        return item or pickle.loads(data)
