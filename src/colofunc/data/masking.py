"""BERT's objective, as a transform of samples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from colofunc.core.errors import Error, check_count
from colofunc.data.datasets import IGNORED


def bert_masking(
    *, mask: int, vocabulary: int, rate: float = 0.15, special: Iterable[int] = (), continuations: Iterable[int] = ()
) -> Callable[[Any, torch.Generator], dict[str, Tensor]]:
    """A `transform` for `Loader` that makes targets of `rate` of a row's tokens, and at least one.

    >>> row = bert_masking(mask=99, vocabulary=100)(torch.arange(20), torch.Generator().manual_seed(0))
    >>> int((row["targets"] != -100).sum())
    3

    Of those, 80% become `mask`, 10% a random token and 10% stay. A sample is a row of tokens, or a dict with "tokens",
    or with Hugging Face's "input_ids", which gets "labels".
    `special` tokens are never chosen or drawn. To choose whole words, list the tokens that continue one (`##ing`).
    """
    check_count("bert_masking()", "vocabulary", vocabulary)
    if not 0 < rate <= 1 or not isinstance(mask, int) or not 0 <= mask < vocabulary:
        raise Error(
            f"bert_masking(): rate must be above 0 and at most 1, and mask a token below {vocabulary}. "
            f"They are {rate!r} and {mask!r}."
        )
    reserved, continuing = numpy.array([mask, *special]), numpy.array(list(continuations), "i8")
    ordinary = torch.from_numpy(numpy.setdiff1d(numpy.arange(vocabulary), reserved))

    def transform(sample: Any, generator: torch.Generator) -> dict[str, Tensor]:
        row = dict(sample) if isinstance(sample, Mapping) else {"tokens": sample}
        inputs, targets = ("tokens", "targets") if "tokens" in row else ("input_ids", "labels")
        if inputs not in row:
            raise Error(f"bert_masking(): a sample needs 'tokens' or 'input_ids', and has {list(row)}.")
        tokens = torch.as_tensor(row[inputs]).long()
        free = ~numpy.isin(tokens.numpy(), reserved)
        joined = numpy.isin(tokens.numpy(), continuing) & numpy.concatenate([[False], free[:-1]])
        words = numpy.cumsum(free & ~joined) * free  # the number of each token's word, from 1
        chosen = torch.from_numpy(_choose(numpy.bincount(words, minlength=1), rate, generator)[words])
        luck = torch.rand(len(tokens), generator=generator, dtype=torch.float32)
        random = ordinary[torch.randint(len(ordinary), tokens.shape, generator=generator)]
        shown = torch.where(luck < 0.8, mask, torch.where(luck < 0.9, random, tokens))
        return row | {inputs: torch.where(chosen, shown, tokens), targets: torch.where(chosen, tokens, IGNORED)}

    return transform


def _choose(sizes: numpy.ndarray, rate: float, generator: torch.Generator) -> numpy.ndarray:
    """Words in a random order, passing over those that would exceed the count. Word 0 is the special tokens."""
    chosen, left = numpy.zeros(len(sizes), bool), max(round(rate * sizes[1:].sum()), 1)
    order = (torch.randperm(len(sizes) - 1, generator=generator) + 1).tolist()
    for word in order:
        if sizes[word] <= left:
            chosen[word], left = True, left - sizes[word]
        if not left:
            break
    if not chosen.any():  # every word is longer than the count
        chosen[order[:1]] = True
    return chosen
