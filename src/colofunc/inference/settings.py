"""What a request asks for."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from colofunc.core.errors import Error

_MOST_STOPS, _LONGEST_STOP = 64, 1024
# The least and the most of each number. Integer bounds ask for an integer.
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, 2**31),
    "n": (1, 1024),
    "temperature": (0.0, 1e6),
    "top_k": (0, 2**31),
    "top_p": (0.0, 1.0),
    "top_p_decay": (0.0, 1.0),
    "top_p_bound": (0.0, 1.0),
    "seed": (-(2**63), 2**64 - 1),
    "presence_penalty": (-100.0, 100.0),
    "frequency_penalty": (-100.0, 100.0),
    "top_logprobs": (0, 256),
    "beam_width": (1, 256),
    "length_penalty": (-10.0, 10.0),
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {  # the values of sampling's settings that beam search can honour
    "temperature": (0, 1),
    "top_k": (0,),
    "top_p": (1,),
    "top_p_decay": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
}
_OPTIONAL = ("max_tokens", "seed", "beam_width")


def number(name: str, value: Any, least: float, most: float) -> Any:
    """The value as Python's own int, if the bounds are ints, or else as its float."""
    whole = isinstance(least, int)
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real) or not least <= value <= most:  # type: ignore[operator]
        shown = "one so large" if isinstance(value, int) and value.bit_length() > 128 else reprlib.repr(value)
        raise Error(f"{name} must be {'an integer' if whole else 'a number'} from {least} to {most}, not {shown}.")
    return int(value) if whole else float(value)  # type: ignore[call-overload]


def _few(name: str, items: Any, what: str) -> Sequence[Any]:
    if not isinstance(items, list | tuple) or len(items) > _MOST_STOPS:
        raise Error(f"{name} must be a list of at most {_MOST_STOPS} {what}, not {reprlib.repr(items)}.")
    return items


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to continue one prompt. A bad value raises `cf.Error`, whose message starts with the field's name.

    >>> Settings(temperature=0.8, top_p=0.95, stop="\\n").stop
    ('\\n',)

    The logits take `logit_bias` and the penalties, then `temperature`, then `top_k`, then `top_p`.
    """

    max_tokens: int | None = 64  # None for as many as fit; 0 to score the prompt alone
    n: int = 1  # completions: independent samples, or the best beams
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0  # keeps the likeliest tokens, up to the one that brings their share to this
    top_p_decay: float = 1.0  # multiplies top_p after each token,
    top_p_bound: float = 0.0  # down to this
    seed: int | None = None  # None for one made of the engine's seed and the request's id
    presence_penalty: float = 0.0  # is taken off the logit of each token that the completion has,
    frequency_penalty: float = 0.0  # and this for each time that it has it
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)  # is added to these tokens' logits

    stop: str | Sequence[str] = ()  # the text ends before the first of these
    stop_tokens: Sequence[int] | None = None  # None for the tokenizer's end of text

    prompt_logprobs: bool = False  # whether to score the prompt's tokens too
    top_logprobs: int = 0  # how many of the likeliest tokens to list at each place

    beam_width: int | None = None  # asks for beam search
    length_penalty: float = 1.0  # a beam's score is its summed log-probability / length ** length_penalty

    def __post_init__(self) -> None:
        settled = {
            name: number(name, value, *bounds)
            for name, bounds in _RANGES.items()
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL
        }
        settled["stop"] = tuple(_few("stop", [self.stop] if isinstance(self.stop, str) else self.stop, "strings"))
        if odd := [each for each in settled["stop"] if not isinstance(each, str) or not 0 < len(each) <= _LONGEST_STOP]:
            raise Error(f"stop must have strings of 1 to {_LONGEST_STOP} characters, not {reprlib.repr(odd[0])}.")
        if self.stop_tokens is not None:
            tokens = _few("stop_tokens", self.stop_tokens, "tokens")
            settled["stop_tokens"] = tuple(number("stop_tokens: each", token, 0, 2**31) for token in tokens)
        if not isinstance(self.logit_bias, Mapping):
            raise Error(f"logit_bias must be a dict from tokens to numbers, not {reprlib.repr(self.logit_bias)}.")
        settled["logit_bias"] = {
            number("logit_bias: each key", token, 0, 2**31): number("logit_bias: each value", bias, -1e9, 1e9)
            for token, bias in self.logit_bias.items()
        }
        if not isinstance(self.prompt_logprobs, bool):
            raise Error(f"prompt_logprobs must be True or False, not {reprlib.repr(self.prompt_logprobs)}.")
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        self._check_beams()

    def _check_beams(self) -> None:
        if self.beam_width is None:
            if self.length_penalty != 1:
                raise Error("length_penalty ranks beams. Give a beam_width too, or leave it out.")
            return
        if self.n > self.beam_width:
            raise Error(f"n is {self.n}, but beam_width keeps only {self.beam_width} completions.")
        for name, values in _NEUTRAL.items():
            if getattr(self, name) not in values:
                raise Error(f"{name} is for sampling, and beam_width asks for beam search. Leave one of them out.")

    def top_p_after(self, count: int) -> float:
        """For a completion that has `count` tokens."""
        return min(self.top_p, max(self.top_p * math.pow(self.top_p_decay, count), self.top_p_bound))
