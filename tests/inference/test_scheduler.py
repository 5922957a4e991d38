"""The scheduler under random traffic, with a model that is only a cache of its tokens."""

import random
from collections import deque

import pytest

from colofunc.inference import Completion, Request, Settings
from colofunc.inference.sampling import Pick
from colofunc.inference.scheduler import Scheduler, blocks_for
from colofunc.inference.tasks import Beams, Task


def random_task(draw, number):
    kind = draw.choice([{}, {"n": 3}, {"beam_width": 3}, {"max_tokens": 0}])
    scored = "max_tokens" in kind or draw.random() < 0.3
    settings = Settings(**{"max_tokens": draw.randint(1, 20), "stop_tokens": [0], "prompt_logprobs": scored} | kind)
    prompt = draw.choices(range(1, 20), k=draw.randint(1 + scored, 12))
    request = Request(number, prompt, settings, [Completion() for _ in range(settings.n)])
    return (Beams if settings.beam_width else Task)(request, None, ())


def run(work, cache, size):
    """Each row must find its own sequence in the cache."""
    cache.update({target: dict(cache[source]) for source, target in work.copies})
    for tokens, start, blocks in work.chunks:
        for position, token in enumerate(tokens, start):
            cache.setdefault(blocks[position // size], {})[position % size] = token
    tables = [chunk.blocks for chunk in work.chunks for _ in chunk.tokens]
    for row in work.rows:
        seen = [cache[tables[row.place][at // size]][at % size] for at in range(row.position + 1)]
        assert seen == row.branch.tokens[: row.position + 1]


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_with_its_own_keys_and_every_block_returns(seed):
    draw = random.Random(seed)
    lanes, stages, size, sequences, tokens = (draw.randint(1, most) for most in (2, 4, 4, 12, 9))
    tasks = [random_task(draw, number) for number in range(25)]
    blocks = max(
        blocks_for(length := len(task.request.prompt), [length + task.settings.max_tokens - 1] * task.width, size)
        for task in tasks
    )
    scheduler, caches = Scheduler(lanes, blocks, size, sequences, tokens), [{} for _ in range(lanes)]
    coming, flights = deque(tasks), deque([None] * (stages - 1))
    while coming or scheduler.waiting or any(scheduler.running):
        if coming and draw.random() < 0.5:
            scheduler.waiting.append(coming.popleft())
        if (leaving := draw.choice(tasks)).branches and leaving not in coming and draw.random() < 0.02:
            scheduler.remove(leaving)
            leaving.end("cancelled")
        flights.append(batch := scheduler.batch(stages))
        assert any(flights) or not (scheduler.waiting or any(scheduler.running))  # no deadlock
        for work, cache in zip(batch or (), caches):
            assert work.tokens <= tokens and len(work.chunks) <= sequences
            run(work, cache, size)
        for row in [row for work in flights.popleft() or () for row in work.rows]:
            if row.turn == row.task.turn:
                top = dict(zip(draw.sample(range(20), 4), sorted((-draw.random() for _ in range(4)), reverse=True)))
                row.task.take(row.branch, row.position, Pick(next(iter(top)), -1.0, top))
                if not row.task.branches:
                    scheduler.remove(row.task)
    assert [pool.free for pool in scheduler.pools] == [blocks] * lanes
    for request in (task.request for task in tasks):
        assert request.done
        if request.settings.prompt_logprobs and "cancelled" not in {x.finish_reason for x in request.completions}:
            assert len(request.prompt_logprobs) == len(request.prompt)
