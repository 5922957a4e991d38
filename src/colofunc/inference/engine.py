"""The engine: requests go in, and each step gives what is new."""

import contextlib
import dataclasses
import itertools
import math
import reprlib
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from colofunc.api.call import Call
from colofunc.api.placed import Placed
from colofunc.api.runner import Runner
from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.mesh import Mesh
from colofunc.data import Tokenizer
from colofunc.inference import weights
from colofunc.inference.decoders import Params, decoder_of
from colofunc.inference.pipeline import Pipeline
from colofunc.inference.results import Completion, Request, Update
from colofunc.inference.scheduler import Scheduler, blocks_for
from colofunc.inference.settings import Settings, number
from colofunc.inference.tasks import Beams, Task
from colofunc.inference.text import Text
from colofunc.runtime import world

Prompt = str | Sequence[int] | torch.Tensor

_LENGTH = 4096  # for a model whose positions have no end


def _cache_bytes(mesh: Mesh) -> int:
    """The most that a rank's cache takes unless `blocks` is given. A training state needs the rest."""
    if mesh.device.type != "cuda":
        return 1 << 30
    own = torch.cuda.get_device_properties(mesh.device).total_memory // 10
    return min(world.from_all(own)) if mesh.size > 1 else own


class Stats(NamedTuple):
    """How full the engine is, and what it has done."""

    blocks: int
    free_blocks: int
    waiting: int  # requests
    running: int
    generated: int  # tokens, since the engine was made
    paused: int  # times that a request gave its blocks to an older one


class Engine:
    """Generates from a `gpt` or a `llama`, for many requests at once, with the weights where they lie.

    >>> from colofunc.models import gpt
    >>> config = gpt.Config(vocabulary=256, length=32, layers=1, heads=2, width=8)
    >>> engine = Engine(config, gpt.init(config), tokenizer="bytes")
    >>> [len(request.tokens) for request in engine.generate(["To be", "or"], max_tokens=3, temperature=0)]
    [3, 3]

    Every rank makes the same calls in the same order, from one thread, and gets the same results.

    Placed `params`, such as a training state's, are used as they lie. Plain or lazy ones are laid out on `mesh`: by the
    model's `layouts` over "tp" and "ep", and by layers over "pp". Any other axis shares out the requests.

    With no `tokenizer`, prompts are tokens and texts are empty. `max_length` bounds a prompt and its completion: by
    default the model's length, or 4096. The cache has `blocks` blocks of `block_size` tokens, by default in up to a
    tenth of a GPU's memory, or 1 GiB on a CPU. A step takes up to `step_tokens` tokens, of up to `max_sequences`
    sequences. `seed` keys the requests that have none.
    """

    def __init__(
        self,
        config: Any,
        params: Params,
        *,
        tokenizer: Tokenizer | str | None = None,
        mesh: Mesh | None = None,
        max_length: int | None = None,
        blocks: int | None = None,
        block_size: int = 16,
        max_sequences: int = 64,
        step_tokens: int = 256,
        seed: int = 0,
    ) -> None:
        self.config, self._decoder = config, decoder_of(config)
        if not isinstance(tokenizer, Tokenizer | str | None):
            raise Error(
                f"Engine(): tokenizer must be a cf.data.Tokenizer or its name, not a {type(tokenizer).__name__}."
            )
        self.tokenizer = Tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self._ends = () if self.tokenizer is None or self.tokenizer.end is None else (self.tokenizer.end,)
        self.max_length: int = self._decoder.length or _LENGTH
        if max_length is not None:
            self.max_length = number("Engine(): max_length", max_length, 1, self._decoder.length or 2**24)
        counts = {"block_size": block_size, "max_sequences": max_sequences, "step_tokens": step_tokens}
        for name, count in (counts if blocks is None else counts | {"blocks": blocks}).items():
            number(f"Engine(): {name}", count, 1, 2**24)
        self._seed = number("Engine(): seed", seed, -(2**63), 2**64 - 1)

        self._shapes = weights.shapes_of(self._decoder)
        weights.check_params(params, self._shapes)
        self.mesh = Runner("Engine()", mesh).mesh_for(Call((params,)))
        self._params = weights.placed(params, self._decoder, self.mesh)
        self._leaves: list[Placed] = tree.leaves(self._params)
        self._pipeline = Pipeline(self._decoder, self._params, self.mesh)
        if blocks is None:
            longest = -(-self.max_length // block_size)
            affordable = _cache_bytes(self.mesh) // (self._pipeline.token_bytes * block_size)
            blocks = max(longest, min(max_sequences * longest, affordable))
        self._blocks, self._block_size = blocks, block_size
        self._pipeline.configure(blocks, block_size, self.max_length, max_sequences, step_tokens)
        self._scheduler = Scheduler(self._pipeline.lanes, blocks, block_size, max_sequences, step_tokens)
        self._tasks: dict[int, Task] = {}
        self._updates: list[Update] = []  # for the next step to give
        self._ids, self._generated = itertools.count(), 0

    @property
    def params(self) -> Params:
        """The weights, placed. Assign the new ones after a training step: nothing is copied or traced again.

        Requests that are under way go on with the new weights, and keep the keys that the old ones made.
        """
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        weights.check_params(params, self._shapes)
        leaves = tree.leaves(params := weights.placed(params, self._decoder, self.mesh))
        pairs = zip(self._shapes, self._leaves, leaves)
        if changed := [f"{path}  {old.form} -> {new.form}" for path, old, new in pairs if old.form is not new.form]:
            raise Error(f"Engine: these params do not lie as the old ones did:{listing(changed)}Make a new engine.")
        self._params, self._leaves = params, leaves
        self._pipeline.swap(params)

    @property
    def stats(self) -> Stats:
        pools, waiting = self._scheduler.pools, len(self._scheduler.waiting)
        blocks, free = self._blocks * len(pools), sum(pool.free for pool in pools)
        return Stats(blocks, free, waiting, len(self._tasks) - waiting, self._generated, self._scheduler.paused)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to tell."""
        return bool(self._tasks or self._updates)

    def check(self, prompt: Prompt, settings: Settings | None = None, **changes: Any) -> tuple[list[int], Settings]:
        """Raises what `submit` would, or gives the prompt's tokens and the settings with nothing left open.

        It changes nothing and does not communicate, so one rank may call it alone, from any thread.
        """
        if not isinstance(settings, Settings | None):
            raise Error(f"settings must be a cf.inference.Settings, not {reprlib.repr(settings)}. Or pass keywords.")
        if unknown := changes.keys() - (names := [field.name for field in dataclasses.fields(Settings)]):
            raise Error(f"{min(unknown)} is not a setting. They are {', '.join(names)}.")
        settings, tokens = dataclasses.replace(settings or Settings(), **changes), self._encode(prompt)
        for name in ("stop_tokens", "logit_bias"):
            self._check_tokens(name, getattr(settings, name) or ())
        if settings.stop and self.tokenizer is None:
            raise Error("stop needs text. Give the engine a tokenizer, or use stop_tokens.")
        ends = settings.stop_tokens
        if ends is None:
            ends = [token for token in self._ends if token < self._decoder.vocabulary]
        return tokens, dataclasses.replace(settings, max_tokens=self._room(len(tokens), settings), stop_tokens=ends)

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise Error("prompt is text, but the engine has no tokenizer. Give it one, or pass tokens.")
            try:
                prompt.encode()
                prompt = self.tokenizer.encode(prompt)
            except (UnicodeError, Error) as error:
                raise Error(f"prompt cannot be encoded: {error}") from None
        tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(tokens, list | tuple) or not tokens:
            raise Error(f"prompt must be text or a list of tokens, and not empty, but it is {reprlib.repr(tokens)}.")
        if len(tokens) > self.max_length:
            raise Error(f"prompt has {len(tokens)} tokens, and the engine takes at most {self.max_length}.")
        return self._check_tokens("prompt", tokens)

    def _check_tokens(self, name: str, tokens: Iterable[Any]) -> list[int]:
        known = range(self._decoder.vocabulary)
        return [x if type(x) is int and x in known else number(f"{name}: each token", x, 0, known[-1]) for x in tokens]

    def _room(self, prompt: int, settings: Settings) -> int:
        """How many tokens to make at most. It refuses a request that the whole cache could not hold."""
        size, wanted, width = self._block_size, settings.max_tokens, settings.beam_width or settings.n
        shared = (prompt - 1) // size
        limits = {f"max_length is {self.max_length}": self.max_length}
        # The last token is never fed, so it needs no place.
        cache = f"the cache has {self._blocks} blocks of {size} tokens" + f" for {width} sequences" * (width > 1)
        each = (self._blocks - shared) // width
        limits[cache] = (shared + each) * size + 1 if each > 0 else prompt
        why, most = min(limits.items(), key=lambda limit: limit[1])
        if blocks_for(prompt, [prompt - 1], size) > self._blocks or (most == prompt and wanted != 0):
            raise Error(f"prompt has {prompt} tokens, which leaves no room: {why}.")
        if wanted is not None and wanted > most - prompt:
            raise Error(
                f"max_tokens is {wanted}, but a prompt of {prompt} tokens leaves room for {most - prompt}: {why}."
            )
        return most - prompt if wanted is None else wanted

    def submit(self, prompt: Prompt, settings: Settings | None = None, **changes: Any) -> Request:
        """Queues a prompt, and gives the request that `step` will fill in. Keywords are fields of `Settings`.

        What could never be served raises `cf.Error`, whose message starts with "prompt" or the field's name.
        """
        return self._queue(*self.check(prompt, settings, **changes))

    def _queue(self, tokens: list[int], settings: Settings) -> Request:
        request = Request(next(self._ids), tokens, settings, [Completion() for _ in range(settings.n)])
        seed, own = (self._seed, request.id + 1) if settings.seed is None else (settings.seed, 0)
        kind = Beams if settings.beam_width and settings.max_tokens else Task
        task = kind(request, self.tokenizer, (*divmod(seed % 2**64, 2**32), own))
        if settings.max_tokens or task.scoring:
            self._tasks[request.id] = task
            self._scheduler.waiting.append(task)
        else:
            self._updates += task.end("length")
        return request

    def cancel(self, request: Request | int) -> None:
        """Ends a request, or the one with that id, if it is not done, and frees its blocks. It gets no more updates."""
        own = request.id if isinstance(request, Request) else request
        self._updates = [update for update in self._updates if update.request.id != own]
        if task := self._tasks.pop(own, None):
            self._scheduler.remove(task)
            task.end("cancelled")

    def step(self) -> list[Update]:
        """Runs one batch, or under a pipeline one stage of each batch in flight, and gives what is new, if anything."""
        self._run()
        updates, self._updates = self._updates, []
        return updates

    def _run(self) -> None:
        if not self._tasks:
            return
        if any(x.cell.donated for x in self._leaves):
            raise Error("Engine: a training step has reused the params' memory. Set engine.params = state.params.")
        try:
            # The cache outlives the caller's modes.
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.mesh.device.type, enabled=False):
                results = self._pipeline.step(self._scheduler.batch(self._pipeline.stages))
            for row, pick in results:
                if row.turn == row.task.turn:
                    self._updates += (updates := row.task.take(row.branch, row.position, pick))
                    self._generated += sum(len(update.tokens) for update in updates)
                    if not row.task.branches:
                        self._scheduler.remove(self._tasks.pop(row.task.request.id))
        except BaseException:  # an interrupt, say
            self._restart()
            raise

    def _restart(self) -> None:
        self._pipeline.clear()
        self._scheduler.restart()

    def free_cache(self) -> None:
        """Gives the cache's memory back until the next step, as for a training step in between.

        Requests that are under way keep their tokens, and compute their keys again from the weights they then find.
        """
        self._restart()
        self._pipeline.caches = []

    def _follow(self, prompts: Iterable[Prompt], settings: Settings | None, changes: Any) -> Generator[Any, None, None]:
        """Gives the list of requests, and then their updates. Those of other requests are kept for `step`."""
        checked = [self.check(prompt, settings, **changes) for prompt in prompts]
        requests = [self._queue(*each) for each in checked]
        own = {request.id for request in requests}
        try:
            yield requests
            while True:
                found = [update for update in self._updates if update.request.id in own]
                self._updates = [update for update in self._updates if update.request.id not in own]
                yield from found
                if not found and own.isdisjoint(self._tasks.keys()):
                    return
                if not found:
                    self._run()
        finally:
            for request in requests:
                self.cancel(request)

    def generate(
        self, prompts: str | Iterable[Prompt], settings: Settings | None = None, **changes: Any
    ) -> list[Request]:
        """Submits each prompt, steps until all are done, and gives their requests. One that failed has an `error`."""
        if not isinstance(prompts, Iterable):
            raise Error(f"prompts must be a list of texts or of lists of tokens, not {reprlib.repr(prompts)}.")
        updates = self._follow([prompts] if isinstance(prompts, str) else prompts, settings, changes)
        requests: list[Request] = next(updates)
        for _ in updates:
            pass
        if failed := [f"prompt {index}: {request.error}" for index, request in enumerate(requests) if request.error]:
            warnings.warn(f"These requests failed:{listing(failed)}".rstrip(), stacklevel=2)
        return requests

    def stream(self, prompt: Prompt, settings: Settings | None = None, **changes: Any) -> Iterator[str]:
        """The text of one completion, piece by piece. Closing the iterator cancels the request."""
        tokens, settings = self.check(prompt, settings, **changes)
        if settings.n > 1 or self.tokenizer is None:
            raise Error("n must be 1 for stream(), which also needs a tokenizer. Use submit() and step().")

        def pieces() -> Iterator[str]:
            with contextlib.closing(self._follow([tokens], settings, {})) as updates:
                (request,) = next(updates)
                yield from (update.text for update in updates if update.text)
            if request.error:
                raise Error(request.error)

        return pieces()

    def score(self, texts: str | Iterable[Prompt]) -> list[list[float]]:
        """For each text, the log-probability of each of its tokens after the first, given those before it."""
        requests = self.generate(texts, max_tokens=0, prompt_logprobs=True)
        return [
            [x for x in request.prompt_logprobs if x is not None]
            + [math.nan] * (len(request.prompt) - len(request.prompt_logprobs))
            for request in requests
        ]

    def beam_search(self, prompts: str | Iterable[Prompt], *, beam_width: int = 4, **changes: Any) -> list[Request]:
        """`generate` with beams. Each request has all of its own, the best first, unless `n` asks for fewer."""
        number("beam_width", beam_width, 1, 256)
        return self.generate(prompts, **{"n": beam_width, **changes}, beam_width=beam_width)

    def segments(self, tokens: Sequence[int], *, after: Sequence[int] = ()) -> list[str]:
        """The text that each token adds to the tokens `after`. A character goes to the token that completes it."""
        text = Text(self.tokenizer, after)
        found = [text.add(token) for token in tokens]
        return [*found[:-1], found[-1] + text.end()] if found else []
