"""From logits to tokens. Each row has its own settings and its own random numbers, so no row depends on another."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from colofunc.inference.results import Top
from colofunc.inference.settings import Settings

_FIRST_LOOK = 64  # likeliest tokens, among which a CPU looks for top_p's cut before it sorts more


class Ask(NamedTuple):
    """What is wanted of one row of logits."""

    settings: Settings
    top: int  # how many of the likeliest tokens to list
    token: int | None = None  # the one to score; None to choose one
    key: tuple[int, ...] = ()  # of the random numbers
    made: Sequence[int] = ()  # the completion so far


class Pick(NamedTuple):
    token: int
    logprob: float  # NaN if the logits were no distribution
    top: Top


def pick(logits: Tensor, asks: Sequence[Ask], top: int) -> Tensor:
    """For each row, in float64: the token, its log-probability, the `top` likeliest tokens, and theirs."""
    logprobs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    tokens = _tensor([ask.token or 0 for ask in asks], logits, torch.int64)
    for draws in (False, True):
        if rows := [row for row, ask in enumerate(asks) if ask.token is None and _draws(ask.settings) == draws]:
            own, index = [asks[row] for row in rows], _tensor(rows, logits, torch.int64)
            scores = _shifted(logprobs if len(rows) == len(asks) else logprobs.index_select(0, index), own)
            tokens.index_copy_(0, index, _draw(scores, own) if draws else _argmax(scores))
    found = [tokens[:, None], logprobs.gather(1, tokens[:, None]), *(logprobs.topk(top)[::-1] if top else ())]
    return torch.cat([x.double() for x in found], 1)


def read(row: list[float], ask: Ask) -> Pick:
    """One row of `pick`'s result."""
    listed = len(row) // 2 - 1
    top = zip(map(int, row[2 : 2 + min(ask.top, listed)]), row[2 + listed :])
    return Pick(int(row[0]), row[1], dict(top))


def _tensor(values: Any, beside: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(values, dtype=dtype or beside.dtype, device="cpu").to(beside.device, non_blocking=True)


def _draws(settings: Settings) -> bool:
    return settings.temperature > 0 and settings.top_k != 1


def _argmax(scores: Tensor) -> Tensor:
    """NumPy's is vectorized, and torch's on a CPU is not."""
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def _shifted(scores: Tensor, asks: Sequence[Ask]) -> Tensor:
    """With the biases and the penalties."""
    places, amounts = list[int](), list[float]()
    for row, (settings, *_, made) in enumerate(asks):
        shifts = dict(settings.logit_bias)
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in Counter(made).items():
                shifts[token] = shifts.get(token, 0) - settings.presence_penalty - count * settings.frequency_penalty
        places += [row * scores.shape[1] + token for token in shifts]
        amounts += shifts.values()
    if not places:
        return scores
    return scores.flatten().index_add(0, _tensor(places, scores, torch.int64), _tensor(amounts, scores)).view_as(scores)


def _draw(scores: Tensor, asks: Sequence[Ask]) -> Tensor:
    vocabulary = scores.shape[1]
    temperatures = _tensor([[max(ask.settings.temperature, 1e-30)] for ask in asks], scores)
    weights = (scores - scores.amax(1, keepdim=True)).div_(temperatures).exp_()
    limits = [
        (min(ask.settings.top_k, vocabulary) or vocabulary, ask.settings.top_p_after(len(ask.made))) for ask in asks
    ]
    if any(limit != (vocabulary, 1) for limit in limits):
        weights.masked_fill_(scores < _least_kept(scores, weights, limits), 0)
    return _race(weights, [ask.key for ask in asks])


def _least_kept(scores: Tensor, weights: Tensor, limits: list[tuple[int, float]], look: int = _FIRST_LOOK) -> Tensor:
    """For each row and its `(top_k, top_p)`, the lowest score that stays: `[rows, 1]`."""
    vocabulary = scores.shape[1]
    look = look if scores.is_cpu else vocabulary  # a GPU sorts quickly, and would have to be asked whether to go on
    count = min(vocabulary, max(k if k < vocabulary else look if p < 1 else 1 for k, p in limits))
    best, order = scores.topk(count)
    sums = weights.gather(1, order).cumsum(1)
    k, p = _tensor([[k] for k, _ in limits], scores, torch.int64), _tensor([[p] for _, p in limits], scores)
    last = k.clamp(max=count) - 1
    total = torch.where(k < vocabulary, sums.gather(1, last), weights.sum(1, keepdim=True))
    crossing = torch.where(p < 1, (sums < p * total).sum(1, keepdim=True), vocabulary)
    least = best.gather(1, crossing.minimum(last)).masked_fill_((k == vocabulary) & (p == 1), -math.inf)
    if scores.is_cpu and count < vocabulary and (rows := (crossing == count).nonzero()[:, 0].tolist()):
        least[rows] = _least_kept(scores[rows], weights[rows], [limits[row] for row in rows], 16 * count)
    return least


def _race(weights: Tensor, keys: Sequence[tuple[int, ...]]) -> Tensor:
    """Draws in proportion to `weights`: first a group of tokens, then one of that group.

    Each draw is a race of exponential times, which rounding changes only in a photo finish. A search of the running
    sum has an edge at every token, and would change thousands of times as often. Two rounds need only
    2 sqrt(vocabulary) numbers, so the host makes them, alike for every device.
    """
    rows, vocabulary = weights.shape
    side = math.isqrt(vocabulary - 1) + 1
    drawn = numpy.stack([numpy.random.default_rng(key).standard_exponential((2, side)) for key in keys], 1)
    times = _tensor(drawn.clip(min=1e-30), weights)
    groups = F.pad(weights, (0, side * side - vocabulary)).view(rows, side, side)
    group = (groups.sum(2) / times[0]).argmax(1)
    member = (groups.gather(1, group.view(-1, 1, 1).expand(-1, 1, side))[:, 0] / times[1]).argmax(1)
    return (group * side + member).clamp_(max=vocabulary - 1)  # a row of NaNs may name the padding
