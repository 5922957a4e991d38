"""What the engine gives back: plain values, equal on all ranks."""

from dataclasses import dataclass, field
from typing import Literal

from colofunc.inference.settings import Settings

Reason = Literal["stop", "length", "cancelled", "error"]
Top = dict[int, float]  # the likeliest tokens at one place, best first, with their log-probabilities


@dataclass
class Completion:
    """One continuation of a prompt. Log-probabilities are the model's own, before any setting has changed them."""

    tokens: list[int] = field(default_factory=list)  # with the stop token, or the one that completed a stop string
    text: str = ""  # without either; empty if the engine has no tokenizer
    logprobs: list[float] = field(default_factory=list)  # of each token
    top_logprobs: list[Top] = field(default_factory=list)  # for each token, if the settings ask for them
    finish_reason: Reason | None = None  # None while it grows
    score: float | None = None  # of a beam


@dataclass
class Request:
    """A prompt and what has come of it so far. The engine fills it in, and forgets it once it is done."""

    id: int
    prompt: list[int]
    settings: Settings = field(repr=False)  # with `max_tokens` and `stop_tokens` settled
    completions: list[Completion]  # `settings.n` of them. Beams appear at the end, the best first.
    # If the settings ask for them: for each token of the prompt, but None for the first, which nothing predicts.
    # They are complete by the request's first update.
    prompt_logprobs: list[float | None] = field(default_factory=list)
    prompt_top_logprobs: list[Top | None] = field(default_factory=list)
    error: str | None = None  # why it failed

    @property
    def done(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    @property
    def text(self) -> str:
        """Of the first completion."""
        return self.completions[0].text

    @property
    def tokens(self) -> list[int]:
        """Of the first completion."""
        return self.completions[0].tokens


@dataclass(frozen=True)
class Update:
    """What one step added to `request.completions[index]`. A completion's last update has its `finish_reason`.

    `text` may lag `tokens`: what could be the start of a stop string or of a character waits for the next token.
    """

    request: Request = field(repr=False)
    index: int
    tokens: list[int]
    text: str
    logprobs: list[float]
    top_logprobs: list[Top]
    finish_reason: Reason | None
