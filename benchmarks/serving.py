"""The server's blocks and resident memory after rounds of mixed requests, on Linux: `python -m benchmarks.serving`."""

import argparse
import functools
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

WORDS = ["to", "be", "or", "not", "that", "is", "the", "question"]
WRONG: list[dict[str, Any]] = [{"temperature": -1}, {"prompt": [10**9]}, {"max_tokens": 10**6}, {"unknown": 1}]
KINDS = ("whole", "streamed", "megatron", "colossalai", "bad", "oversized", "left early", "left a stream")


def ask(client: httpx.Client, seed: int) -> str:
    """One request, and how it went."""
    rng = random.Random(seed)
    kind, prompt, count = rng.choice(KINDS), " ".join(rng.choices(WORDS, k=rng.randint(1, 8))), rng.randint(1, 8)
    fields: dict[str, Any] = {"prompt": prompt, "max_tokens": 48 if "left" in kind else count}
    match kind:
        case "megatron":
            reply = client.put("/api", json={"prompts": [prompt], "tokens_to_generate": count, "logprobs": True})
        case "colossalai":
            reply = client.post("/generation", json=fields | {"top_k": 40})
        case "bad":
            wrong = rng.choice(WRONG)
            reply = client.post("/v1/completions", json=fields | wrong)
        case "oversized":
            reply = client.post("/v1/completions", content=(b" " * 2**16 for _ in range(33)))
        case "left a stream":
            with client.stream("POST", "/v1/completions", json=fields | {"stream": True}) as reply:
                next(reply.iter_lines())
        case _:
            patience = 0.05 if kind == "left early" else 300
            try:
                reply = client.post("/v1/completions", json=fields | {"stream": kind == "streamed"}, timeout=patience)
            except httpx.TimeoutException:
                return kind
    return kind if "left" in kind else f"{kind} {reply.status_code}"


def load(client: httpx.Client, seeds: range, clients: int) -> tuple[Counter[str], dict[str, Any]]:
    """How the requests went, and the server's health once its last step has ended."""
    with ThreadPoolExecutor(clients) as pool:
        counts = Counter(pool.map(functools.partial(ask, client), seeds))
    for _ in range(100):
        if not any((health := client.get("/health").json())[name] for name in ("queued", "running", "waiting")):
            break
        time.sleep(0.1)
    return counts, health


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in (("--requests", 500), ("--clients", 16), ("--rounds", 4)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args(argv)
    command = [sys.executable, "-m", "colofunc", "serve", "--model", given.model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (address := re.search(r"http://\S+", server.stdout.readline() if server.stdout else "")):
                sys.exit("The server did not start.")
            status, total = Path(f"/proc/{server.pid}/status"), Counter[str]()
            with httpx.Client(base_url=address[0], timeout=300, trust_env=False) as client:
                for first in range(0, given.rounds * given.requests, given.requests):
                    counts, health = load(client, range(first, first + given.requests), given.clients)
                    total += counts
                    resident = int(re.findall(r"VmRSS:\s+(\d+)", status.read_text())[0]) / 1024
                    free = f"{health['free_blocks']} of {health['blocks']} blocks free"
                    print(f"After {total.total()} requests: {free}, {resident:.1f} MiB resident", flush=True)
            print(", ".join(f"{kind}: {count}" for kind, count in sorted(total.items())))
        finally:
            server.terminate()
            server.communicate()
    print(f"After SIGTERM the server's exit status is {server.returncode}.")


if __name__ == "__main__":
    main()
