"""OpenAI's `POST /v1/completions`."""

import asyncio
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
            found = request.completions
            if len(found) > self.n:
                found = sorted(found, key=lambda each: -statistics.fmean(each.logprobs or [0]))[: self.n]
            for completion in found:
                choices.append(_Choice(self, served, len(choices), prompt, request).add(completion))
        return _heading(served) | {"choices": choices, "usage": _usage(order.requests)}

    async def events(self, served: Served, order: Order) -> AsyncIterator[Any]:
        counted = self.stream_options and self.stream_options.include_usage
        heading, choices = _heading(served) | ({"usage": None} if counted else {}), dict[int, _Choice]()
        async for update in order.updates():
            number = update.request.id - order.requests[0].id
            if (index := number * self.n + update.index) not in choices:
                choices[index] = _Choice(self, served, index, self.prompts[number], update.request)
            add = choices[index].add  # which takes a while if it lists a prompt
            choice = add(update) if self.logprobs is None else await asyncio.to_thread(add, update)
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
    """Writes one choice, whole or in parts. With `echo`, the first part begins with the prompt."""

    def __init__(self, body: Completions, served: Served, index: int, prompt: Any, request: Request) -> None:
        self._engine, self._index, self._request = served.service.engine, index, request
        self._echo, self._lists = body.echo, body.logprobs is not None
        self._skipped = len(served.model.start) if isinstance(prompt, str) else 0  # the client did not send these
        tokens = request.prompt[self._skipped :]
        self._prompt = prompt if isinstance(prompt, str) else served.model.tokenizer.decode(tokens)
        self._before, self._offset = ([], 0) if body.echo else (tokens, len(self._prompt))
        self._text = Text(self._engine.tokenizer, self._before)

    def add(self, new: Completion | Update) -> dict[str, Any]:
        text, rows = new.text, _rows(new.tokens, new.logprobs, new.top_logprobs)
        if self._echo:
            request, self._echo, text = self._request, False, self._prompt + text
            rows = _rows(request.prompt, request.prompt_logprobs, request.prompt_top_logprobs)[self._skipped :] + rows
        lists = self._listed(rows) if self._lists else None
        return {"index": self._index, "text": text, "logprobs": lists, "finish_reason": new.finish_reason}

    def _listed(self, rows: list[Any]) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in rows:
            own = self._text.add(token)
            named = None if logprob is None else self._named((top or {}) | {token: logprob}, token, own)
            for column, value in zip(found.values(), (own, finite(logprob), named, self._offset)):
                column.append(value)
            self._before, self._offset = [*self._before[-3:], token], self._offset + len(own)
        return found

    def _named(self, top: dict[int, float], chosen: int, own: str) -> dict[str, float | None]:
        """Several tokens may spell the same, as the halves of characters do. Then all but one go by their ids."""
        found: dict[str, float | None] = {}
        for token, logprob in top.items():
            name = own if token == chosen else self._engine.segments([token], after=self._before)[0]
            found[f"token_id:{token}" if name in found or (name == own and token != chosen) else name] = finite(logprob)
        return found


def _rows(tokens: Sequence[int], logprobs: Sequence[Any], tops: Sequence[Any]) -> list[Any]:
    return list(zip(tokens, logprobs, tops or [None] * len(tokens)))
