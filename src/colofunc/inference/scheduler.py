"""Continuous batching: which tokens run next, and in which blocks their keys go.

Requests are admitted in their order, and the oldest are served first. One that needs a block when none is free takes
those of the youngest, which waits at the head of the queue and later feeds its tokens again. No request needs more
than a whole pool, so the oldest can always go on.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from colofunc.inference.blocks import Pool
from colofunc.inference.sampling import Ask
from colofunc.inference.tasks import Branch, Task


class Chunk(NamedTuple):
    """Tokens of one sequence."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: list[int]  # of the whole sequence


class Row(NamedTuple):
    """A token whose logits are needed."""

    place: int  # among its lane's tokens
    ask: Ask
    task: Task
    turn: int
    branch: Branch
    position: int


@dataclass
class Work:
    """One lane's part of a batch. A lane is the ranks that share one pool of blocks, and serve the same requests."""

    chunks: list[Chunk] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # from a shared block to a new one, before any write
    tokens: int = 0


Batch = list[Work]


def blocks_for(prompt: int, lengths: list[int], size: int) -> int:
    """The most that sequences of these lengths hold. They share the blocks that lie before the prompt's last token."""
    shared = (prompt - 1) // size
    return shared + sum(-(-length // size) - shared for length in lengths)


class Scheduler:
    def __init__(self, lanes: int, blocks: int, block_size: int, max_sequences: int, step_tokens: int) -> None:
        self.pools = [Pool(blocks) for _ in range(lanes)]
        self.waiting: deque[Task] = deque()
        self.running: list[list[Task]] = [[] for _ in range(lanes)]  # the oldest first
        self.paused = 0  # times that a request gave up its blocks
        self._blocks, self._size, self._sequences, self._tokens = blocks, block_size, max_sequences, step_tokens

    def remove(self, task: Task) -> None:
        (self.running[task.lane] if task in self.running[task.lane] else self.waiting).remove(task)

    def restart(self) -> None:
        """Every running request will feed its tokens again."""
        for tasks in self.running:
            for task in tasks:
                task.release()

    def batch(self, stages: int) -> Batch | None:
        """The next batch, if any token can run. It leaves enough sequences to fill a pipeline's other stages."""
        self._admit()
        batch = [self._fill(tasks, stages) for tasks in self.running]
        return batch if any(work.tokens for work in batch) else None

    def _soon_needs(self, task: Task) -> int:
        """With room for a block of new tokens, so that it is not paused as soon as it has begun."""
        prompt = len(task.request.prompt)
        last = prompt + (task.settings.max_tokens or 0) - 1
        lengths = [min(len(branch.tokens) + self._size, last) for branch in task.branches]
        return blocks_for(prompt, lengths + lengths[:1] * (task.width - len(lengths)), self._size)

    def _admit(self) -> None:
        if not self.waiting:
            return
        needs = [sum(map(self._soon_needs, tasks)) for tasks in self.running]
        widths = [sum(task.width for task in tasks) for tasks in self.running]
        while self.waiting:
            task, need = self.waiting[0], self._soon_needs(self.waiting[0])
            fitting = [
                (width, needs[lane], lane)
                for lane, width in enumerate(widths)
                if not width or (needs[lane] + need <= self._blocks and width + task.width <= self._sequences)
            ]
            if not fitting:
                return
            task.lane = lane = min(fitting)[2]
            task.pool, needs[lane], widths[lane] = self.pools[lane], needs[lane] + need, widths[lane] + task.width
            self.running[lane].append(self.waiting.popleft())

    def _fill(self, tasks: list[Task], stages: int) -> Work:
        work, most = Work(), min(self._sequences, -(-sum(len(task.branches) for task in tasks) // stages))
        for task in tasks:  # from whose end `_make_room` takes some
            for branch, end in self._ready(task):
                if len(work.chunks) == most or work.tokens == self._tokens:
                    return work
                start, stop = branch.fed, min(end, branch.fed + self._tokens - work.tokens)
                if not self._make_room(task, branch, stop, work):
                    return work  # nobody younger is left, and the older ones will finish
                work.chunks.append(Chunk(branch.tokens[start:stop], start, [*branch.blocks]))
                for position, ask in task.asks(branch, start, stop):
                    work.rows.append(Row(work.tokens + position - start, ask, task, task.turn, branch, position))
                branch.fed, work.tokens = stop, work.tokens + stop - start
        return work

    def _ready(self, task: Task) -> list[tuple[Branch, int]]:
        """The branches with tokens to feed, and up to where. The first feeds the prompt for all of them."""
        first, *others = task.branches
        common = len(task.request.prompt) - 1
        if not task.settings.max_tokens or (others and first.fed < common):
            return [(first, common)] if first.fed < common else []
        for branch in others:
            if branch.fed < common:
                branch.fed, branch.blocks = common, task.pool.share(first.blocks)
        return [(branch, len(branch.tokens)) for branch in task.branches if branch.fed < len(branch.tokens)]

    def _make_room(self, task: Task, branch: Branch, stop: int, work: Work) -> bool:
        pool, blocks, tasks = task.pool, branch.blocks, self.running[task.lane]
        shared = bool(branch.fed % self._size) and pool.is_shared(blocks[-1])
        more = -(-stop // self._size) - len(blocks)
        while pool.free < more + shared:
            if tasks[-1] is task:
                return False
            tasks[-1].release()
            self.waiting.appendleft(tasks.pop())
            self.paused += 1
        if shared:
            work.copies.append((blocks[-1], pool.take()))
            pool.release(blocks[-1:])
            blocks[-1] = work.copies[-1][1]
        blocks += [pool.take() for _ in range(more)]
        return True
