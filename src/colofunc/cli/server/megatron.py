"""Megatron's `PUT /api`. Its texts are whole sequences: the prompt, what follows, and any special token."""

from typing import Any

from pydantic import Field

from colofunc.cli.server.protocol import MOST_PROMPTS, Body, Served, finite
from colofunc.cli.server.service import Item, Order, Refusal

_SPELLING = {"prompt": "prompts", "max_tokens": "tokens_to_generate", "stop_tokens": "stop_token"}


class Api(Body):
    spelling = _SPELLING

    prompts: list[Any] = Field(min_length=1, max_length=MOST_PROMPTS)
    tokens_to_generate: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float = 0.0  # here 0 turns it off, and likewise the decay
    top_p_decay: float = 0.0
    top_p_bound: float = 0.0
    logprobs: bool = False
    add_BOS: bool = False
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    random_seed: int = Field(-1, ge=-1, lt=2**63)
    beam_width: int | None = Field(None, ge=1, le=256)
    stop_token: int | None = None
    length_penalty: float | None = None
    no_log: bool = False  # no request is ever logged
    prevent_newline_after_colon: bool = False

    def items(self, served: Served) -> list[Item]:
        tokenizer, scores = served.model.tokenizer, self.tokens_to_generate == 0
        start = (tokenizer.start or served.model.ends[:1]) if self.add_BOS else ()
        for field, wrong, why in (
            ("prompts", not all(isinstance(prompt, str) for prompt in self.prompts), "each must be a string"),
            ("tokens_to_generate", scores and not self.logprobs, "0 scores the prompts, which needs logprobs"),
            ("tokens_to_generate", scores and self.beam_width, "beams need at least 1"),
            ("top_p_decay", self.top_p_decay and not self.top_p, "it needs top_p"),
            ("top_p_bound", self.top_p_bound > self.top_p, "it must not exceed top_p"),
            ("add_BOS", self.add_BOS and not start, "the tokenizer has no token that begins or ends a text"),
            ("prevent_newline_after_colon", self.prevent_newline_after_colon, "this server has no such rule"),
        ):
            if wrong:
                raise Refusal(400, f"{field}: {why}.", field)
        served.service.check_size(
            "beam_width" if self.beam_width else "prompts", len(self.prompts) * (self.beam_width or 1)
        )
        asked = {name: getattr(self, name) for name in ("temperature", "top_k", "beam_width", "length_penalty")}
        asked |= {name: getattr(self, name) or None for name in ("top_p", "top_p_decay", "top_p_bound")}
        asked |= {"max_tokens": self.tokens_to_generate, "n": self.beam_width, "prompt_logprobs": self.logprobs}
        asked["stop"] = "\n" if self.stop_on_eol else "\n\n" if self.stop_on_double_eol else None
        asked["stop_tokens"] = None if self.stop_token is None else [self.stop_token]
        seeds = [None if self.random_seed < 0 else self.random_seed + index for index in range(len(self.prompts))]
        return [self.item(served, prompt, 64, start, seed=seed, **asked) for prompt, seed in zip(self.prompts, seeds)]

    def reply(self, served: Served, order: Order) -> Any:
        pairs = [(request, completion) for request in order.requests for completion in request.completions]
        spell = served.service.engine.segments
        prompts = {request.id: spell(request.prompt) for request in order.requests}  # once for all its beams
        segments = [prompts[request.id] + spell(made.tokens, after=request.prompt) for request, made in pairs]
        found: dict[str, Any] = {"text": ["".join(each) for each in segments], "segments": segments}
        if self.beam_width:
            found["scores"] = [finite(made.score) for _, made in pairs]
        if self.logprobs:
            found["logprobs"] = [[*map(finite, request.prompt_logprobs[1:] + made.logprobs)] for request, made in pairs]
        return found if self.beam_width else {"logprobs": None} | found
