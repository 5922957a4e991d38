"""OpenAI's `POST /v1/completions`."""

import asyncio
import copy
import itertools
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import Field

from colofunc.cli.server.protocol import MOST_PROMPTS, Body, Fields, Served, finite
from colofunc.cli.server.service import Item, Order, Refusal
from colofunc.inference import Completion, Request, Update
from colofunc.inference.text import Text

_MOST_BIASES = 1024
_MOST_LISTED = 2**20  # log-probabilities in a reply. With `echo` and `n`, little work could ask for gigabytes.
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class StreamOptions(Fields):
    include_usage: bool | None = None


class Completions(Body):
    spelling = {"top_logprobs": "logprobs"}  # noqa: RUF012

    model: str | None = None
    prompt: Any
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    n: int = Field(1, ge=1, le=1024)
    best_of: int | None = Field(None, ge=1, le=1024)
    seed: int | None = None
    stop: Any = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = Field({}, max_length=_MOST_BIASES)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    suffix: str = ""
    user: str = ""
    # These are not OpenAI's. Its client sends them as `extra_body`.
    top_k: int | None = None
    beam_width: int | None = None
    length_penalty: float | None = None

    @property
    def streams(self) -> bool:
        return self.stream

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]

    def items(self, served: Served) -> list[Item]:
        if self.model not in (None, served.name):
            raise Refusal(404, f"model: this server has only {served.name!r}.", "model")
        drawn = self.best_of or self.n
        for field, wrong, why in (
            ("prompt", len(self.prompts) > MOST_PROMPTS, f"a request has at most {MOST_PROMPTS}"),
            ("suffix", self.suffix, "this model only continues text"),
            ("stream_options", self.stream_options and not self.stream, "it needs stream"),
            ("best_of", drawn < self.n, "it must be at least n"),
            ("best_of", drawn > self.n and self.stream, "the best is known only at the end, so it cannot be streamed"),
            ("best_of", drawn > self.n and self.beam_width, "beam_width already gives the best first"),
            ("logit_bias", not all(x.isdecimal() and len(x) < 11 for x in self.logit_bias), "its keys are token ids"),
        ):
            if wrong:
                raise Refusal(400, f"{field}: {why}.", field)
        same = {"max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "beam_width", "length_penalty"}
        asked = {name: getattr(self, name) for name in (*same, "presence_penalty", "frequency_penalty")}
        asked |= {"n": drawn, "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()}}
        asked |= {"top_logprobs": self.logprobs, "prompt_logprobs": self.echo and self.logprobs is not None}
        field = "beam_width" if self.beam_width else "best_of" if self.best_of else "n" if drawn > 1 else "prompt"
        served.service.check_size(field, len(self.prompts) * (self.beam_width or drawn))
        items = [self.item(served, prompt, 16, **asked) for prompt in self.prompts]
        places = drawn * sum(len(tokens) * self.echo + (settings.max_tokens or 0) for tokens, settings in items)
        if self.logprobs is not None and (listed := places * (self.logprobs + 1)) > _MOST_LISTED:
            raise Refusal(
                400, f"logprobs: this asks for {listed} of them, and a reply lists {_MOST_LISTED}.", "logprobs"
            )
        return items

    def reply(self, served: Served, order: Order) -> Any:
        choices: list[Any] = []
        for prompt, request in zip(self.prompts, order.requests):
            if order.abandoned:  # nothing else ends this thread, and it has no place in the queue any more
                return None
            first, found = _Choice(self, served, prompt, request), request.completions
            if len(found) > self.n:
                found = sorted(found, key=lambda each: -statistics.fmean(each.logprobs or [0]))[: self.n]
            for completion in found:
                choices.append(first.fork(len(choices)).add(completion))
        return _heading(served) | {"choices": choices, "usage": _usage(order.requests)}

    async def events(self, served: Served, order: Order) -> AsyncIterator[Any]:
        counted = self.stream_options and self.stream_options.include_usage
        heading, choices = _heading(served) | ({"usage": None} if counted else {}), dict[int, list[_Choice]]()
        async for update in order.updates():
            number = update.request.id - order.requests[0].id
            if number not in choices:
                first = await asyncio.to_thread(_Choice, self, served, self.prompts[number], update.request)
                choices[number] = [first.fork(number * self.n + index) for index in range(self.n)]
            add = choices[number][update.index].add  # which takes a while if it lists a whole beam
            choice = await asyncio.to_thread(add, update) if self.beam_width else add(update)
            if choice["text"] or choice["logprobs"] or update.finish_reason:
                yield heading | {"choices": [choice]}
        if counted:
            yield heading | {"choices": [], "usage": _usage(order.requests)}


def _heading(served: Served) -> dict[str, Any]:
    name, now = f"cmpl-{uuid.uuid4().hex}", int(time.time())
    return {"id": name, "object": "text_completion", "created": now, "model": served.name}


def _usage(requests: Sequence[Request]) -> dict[str, int]:
    read = sum(len(request.prompt) for request in requests)
    made = sum(len(completion.tokens) for request in requests for completion in request.completions)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


class _Choice:
    """Writes one choice, whole or in parts. With `echo`, the first part begins with the prompt.

    Listing a prompt takes a while, so a request's choices are all `fork`s of one.
    """

    def __init__(self, body: Completions, served: Served, prompt: Any, request: Request) -> None:
        skipped = len(served.model.start) if isinstance(prompt, str) else 0  # the client did not send these
        tokenizer, tokens = served.model.tokenizer, request.prompt[skipped:]
        text = prompt if isinstance(prompt, str) else tokenizer.decode(tokens)
        self._index, self._lists = 0, body.logprobs is not None
        self._text, self._offset = Text(tokenizer, () if body.echo else tokens), 0 if body.echo else len(text)
        listed = self._listed(tokens, request.prompt_logprobs[skipped:], request.prompt_top_logprobs[skipped:])
        self._echo = text if body.echo else "", listed

    def fork(self, index: int) -> "_Choice":
        made = copy.copy(self)
        made._index, made._text = index, copy.copy(self._text)
        return made

    def add(self, new: Completion | Update) -> dict[str, Any]:
        (text, rows), self._echo, lists = self._echo, ("", []), None
        if self._lists:
            rows = rows + self._listed(new.tokens, new.logprobs, new.top_logprobs)
            lists = {name: [row[column] for row in rows] for column, name in enumerate(_COLUMNS)}
        return {"index": self._index, "text": text + new.text, "logprobs": lists, "finish_reason": new.finish_reason}

    def _listed(self, tokens: Sequence[int], logprobs: Sequence[Any], tops: Sequence[Any]) -> list[Any]:
        """A row of `_COLUMNS` for each of the `logprobs`."""
        rows = []
        for token, logprob, top in zip(tokens, logprobs, tops or itertools.repeat(None)):
            before, own = copy.copy(self._text), self._text.add(token)
            named = None if logprob is None else _named((top or {}) | {token: logprob}, before, token, own)
            rows.append((own, finite(logprob), named, self._offset))
            self._offset += len(own)
        return rows


def _named(top: dict[int, float], before: Text, chosen: int, own: str) -> dict[str, float | None]:
    """Several tokens may spell the same, as the halves of characters do. Then all but one go by their ids."""
    found: dict[str, float | None] = {}
    for token, logprob in top.items():
        name = own if token == chosen else (text := copy.copy(before)).add(token) or text.end()
        found[f"token_id:{token}" if name in found or (name == own and token != chosen) else name] = finite(logprob)
    return found
