"""`cf.inference` against `transformers.generate`, in one process and in turns: `python -m benchmarks.inference`.

Both are greedy, in float32, with a cache, and must make the same tokens. Each request makes exactly as many as it asks
for. transformers pads a batch to its longest prompt and runs it to its longest completion, so it is also given the
requests sorted by that length, in smaller batches. The fastest of these in the first run is the one that races.
"""

import argparse
import functools
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

import colofunc as cf
from benchmarks import meters

Requests = Sequence[tuple[list[int], int]]  # each prompt, and the tokens to make

BATCHES = (32, 16, 8)


def draw(vocabulary: int, count: int, prompts: range, completions: range) -> Requests:
    rng = random.Random(0)
    return [(rng.choices(range(vocabulary), k=rng.choice(prompts)), rng.choice(completions)) for _ in range(count)]


def ours(engine: cf.inference.Engine, requests: Requests) -> list[list[int]]:
    made = [engine.submit(prompt, max_tokens=count, temperature=0) for prompt, count in requests]
    while engine.busy:
        engine.step()
    return [request.tokens for request in made]


@torch.inference_mode()
def theirs(model: Any, requests: Requests, size: int) -> list[list[int]]:
    order, made = sorted(range(len(requests)), key=lambda index: requests[index][1]), dict[int, list[int]]()
    for batch in (order[first : first + size] for first in range(0, len(order), size)):
        prompts, counts = zip(*(requests[index] for index in batch))
        longest = max(map(len, prompts))
        rows = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
        options = {"attention_mask": (rows >= 0).long(), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        found = model.generate(rows.clamp(min=0), max_new_tokens=max(counts), **options)[:, longest:].tolist()
        made |= {index: row[:count] for index, row, count in zip(batch, found, counts)}
    return [made[index] for index in range(len(requests))]


def race(model: Any, requests: Requests, rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds. In the first run the engine is new, and traces every shape. transformers is warm."""
    theirs(model, [([0], 2)], 1)
    engine = cf.inference.Engine(*cf.models.from_huggingface(model), mesh=cf.Mesh(model.device))
    runs: dict[str, Callable[[], Any]] = {"colofunc": functools.partial(ours, engine, requests)}
    for size in dict.fromkeys(min(size, len(requests)) for size in BATCHES):
        runs[f"transformers, batches of {size}"] = functools.partial(theirs, model, requests, size)
    names, seconds, results = list(runs), {name: list[float]() for name in runs}, {}
    for number in range(1 + rounds):
        for name in names[::-1] if number % 2 else names:
            taken, results[name] = meters.timed(runs[name], model.device)
            seconds[name].append(taken)
        if others := [name for name in names if results[name] != results["colofunc"]]:
            raise cf.Error(f"colofunc made other tokens than {others[0]}, so their times cannot be compared.")
        names[1:] = [min(names[1:], key=lambda name: seconds[name][0])]
    return seconds


def report(requests: Requests, seconds: dict[str, list[float]]) -> None:
    read, made = sum(len(prompt) for prompt, _ in requests), sum(count for _, count in requests)
    print(f"Requests: {len(requests)}, with {read} tokens to read and {made} to make")
    for name, (first, *rest) in seconds.items():
        later = f", then {statistics.median(rest):.2f} s ({min(rest):.2f} to {max(rest):.2f})" if rest else ""
        print(f"  {name:28} first {first:.2f} s{later}")
    own, best = (times for times in seconds.values() if len(times) > 1)
    first, *rest = (their / our for their, our in zip(best, own))
    print(
        f"  The best of transformers / colofunc: {statistics.median(rest):.2f}, and {first:.2f} in the first run",
        flush=True,
    )


def main(argv: Sequence[str] | None = None) -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face GPT-2 or Llama")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64, help="the longest prompt and completion; the shortest is 4")
    parser.add_argument("--rounds", type=int, default=3)
    if min((given := parser.parse_args(argv)).requests, given.rounds, given.tokens - 3) < 1:
        parser.error("it takes at least 1 request, 1 round and 4 tokens")
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).to(cf.Mesh().device)
    print(f"{given.model} on {model.device}, with {torch.get_num_threads()} threads")
    mixed, middle = range(4, given.tokens + 1), range(given.tokens // 2, given.tokens // 2 + 1)
    for count, lengths in {given.requests: mixed, 1: middle}.items():
        requests = draw(model.config.vocab_size, count, lengths, lengths)
        report(requests, race(model, requests, given.rounds))


if __name__ == "__main__":
    main()
