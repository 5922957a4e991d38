"""The trainer's data: token files, from text or as they were prepared, and the rows that it trains and validates on."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from torch.utils.data import ConcatDataset, Subset

import colofunc as cf
from colofunc.cli.settings import OUR_MODELS, Settings
from colofunc.data import IndexedDataset, Tokenizer
from colofunc.data.indexed import stem

_SCANNED = 1 << 28  # tokens of a file that are checked before the run. In a larger one, each is when it is read.
_PROBE = "The 3 naïve cafés, e.g. 東京's,\n\tare OPEN."


@dataclass(frozen=True)
class Source:
    name: str  # as the user knows it
    dataset: IndexedDataset

    def parts(self, held_out: float, length: int) -> list[numpy.ndarray]:
        """The tokens to train on, then those held out, if any are."""
        tokens, shares = self.dataset.tokens, [1 - held_out, held_out] if held_out else [1]
        if len(tokens) < (least := round((length + 1) / min(shares))):
            raise cf.Error(
                f"{self.name} is too short: it has {len(tokens):,} tokens, and needs {least:,}. "
                f"Give more text{', a smaller --length, or --held-out 0' if held_out else ', or a smaller --length'}."
            )
        return cf.data.split(tokens, shares)


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    validation: list[Source]
    tokenizer: Tokenizer | None  # prepared files may not say

    def size(self, settings: Settings) -> int:
        """The tokens to train on."""
        return sum(len(source.parts(settings.held_out or 0, settings.length)[0]) for source in self.sources)

    def rows(self, settings: Settings, vocabulary: int) -> tuple[Any, Any]:
        """The datasets to train and to validate on. The second may be empty."""
        length = settings.length
        parts = [source.parts(settings.held_out or 0, length) for source in self.sources]
        held_out = [source.parts(0, length)[0] for source in self.validation] or [x for own in parts for x in own[1:]]
        sets = [cf.data.pack(own[0], length, stride=settings.stride, vocabulary=vocabulary) for own in parts]
        train = cf.data.blend(sets, settings.weights, seed=settings.seed) if settings.weights else ConcatDataset(sets)
        if not held_out:
            return train, []
        whole: Any = ConcatDataset([cf.data.pack(tokens, length, vocabulary=vocabulary) for tokens in held_out])
        return train, Subset(whole, range(0, len(whole), -(-len(whole) // settings.eval_rows)))

    def digest(self) -> str:
        """Tells other data from the same data in another place. Of a large file it reads 1024 spread blocks."""
        found = hashlib.sha256((self.tokenizer.alphabet if self.tokenizer else "").encode())
        for tokens in (source.dataset.tokens for source in self.sources):
            found.update(str(len(tokens)).encode())
            for start in range(0, len(tokens), max(1 << 15, len(tokens) >> 10)):
                found.update(tokens[start : start + (1 << 15)].astype("<i4").tobytes())
        return found.hexdigest()

    def vocabulary(self) -> int | None:
        """The tokenizer's, or else what the tokens need, if that is quick to find."""
        sets = [source.dataset for source in (*self.sources, *self.validation)]
        if self.tokenizer or any(len(each.tokens) > _SCANNED for each in sets):
            return self.tokenizer.vocabulary if self.tokenizer else None
        return 1 + max(int(each.tokens.max(initial=0)) for each in sets)

    def check(self, vocabulary: int) -> None:
        for source in (*self.sources, *self.validation):
            tokens = source.dataset.tokens[:_SCANNED]
            if tokens.dtype.kind == "f":
                raise cf.Error(f"{source.name} holds floats, and not tokens.")
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocabulary:
                position = tokens.argmin() if tokens.min() < 0 else tokens.argmax()
                raise cf.Error(
                    f"{source.name} has the token {tokens[position]} at position {position:,}, which is outside the "
                    f"model's vocabulary of {vocabulary:,}. Prepare it with the model's tokenizer."
                )


def load(settings: Settings, scratch: Path) -> Corpus:
    """Text is tokenized into `scratch`. Without weights, all the texts of a flag are one source."""
    data = settings.data or [_help_topics(scratch)]
    if settings.weights and len(settings.weights) != len(data):
        raise cf.Error(f"--weights has {len(settings.weights)} numbers, and --data {len(data)} files. Give one each.")
    paths = [*data, *settings.val_data]
    prepared = {path: IndexedDataset(path) for path in paths if _is_prepared(path)}
    texts = [path for path in paths if path not in prepared]
    tokenizer = _tokenizer(settings, prepared, bool(texts))
    done: dict[tuple[str, ...], IndexedDataset] = {}

    def tokenized(files: Iterable[str], tokenizer: Any) -> IndexedDataset:
        if (files := tuple(files)) not in done:
            how = {name: getattr(settings, name) for name in ("documents", "key", "encoding")}
            done[files] = cf.data.prepare(files, scratch / str(len(done)), tokenizer=tokenizer, **how)
        return done[files]

    if tokenizer == "characters":
        tokenizer = tokenized(texts, tokenizer).tokenizer  # one alphabet for all

    def sources(paths: list[str], apart: bool) -> list[Source]:
        joined = [] if apart else [path for path in paths if path not in prepared]
        found = [Source(", ".join(joined), tokenized(joined, tokenizer))] if joined else []
        others = [path for path in paths if path not in joined]
        return found + [Source(x, prepared[x] if x in prepared else tokenized([x], tokenizer)) for x in others]

    assert not isinstance(tokenizer, str)
    return Corpus(sources(data, bool(settings.weights)), sources(settings.val_data, False), tokenizer)


def _help_topics(scratch: Path) -> str:
    from pydoc_data.topics import topics

    scratch.mkdir(exist_ok=True)
    (path := scratch / "topics.txt").write_text("\n".join(topics.values()), "utf-8-sig")
    return str(path)


def _is_prepared(path: str) -> bool:
    if os.path.exists(path) and not os.path.isdir(path):
        return path.endswith(".idx") or (path.endswith(".bin") and os.path.exists(f"{stem(path)}.idx"))
    return any(os.path.exists(path + suffix) for suffix in (".idx", ".bin"))


def _tokenizer(settings: Settings, prepared: dict[str, IndexedDataset], has_text: bool) -> Tokenizer | str | None:
    """The one that the flag, the model and the prepared files agree on."""
    name = settings.tokenizer or (None if settings.model in OUR_MODELS else settings.model)
    noted = {path: found for path, dataset in prepared.items() if (found := dataset.tokenizer)}
    if name not in (None, "characters"):
        wanted = Tokenizer(str(name))
    elif noted:
        wanted = next(iter(noted.values()))
    elif prepared and (has_text or name):
        raise cf.Error(f"{next(iter(prepared))} does not say what its tokens mean. Name its --tokenizer.")
    else:
        return "characters" if has_text else None
    for path, own in noted.items():
        if not _alike(own, wanted) or (name == "characters" and not own.alphabet):
            raise cf.Error(
                f"{path} was prepared with the tokenizer {own.name}, and the run has "
                f"{'another alphabet' if own.alphabet and wanted.alphabet else name or wanted.name}. "
                "Prepare all the data with one tokenizer, which is the model's."
            )
    return wanted


def _alike(one: Tokenizer, other: Tokenizer) -> bool:
    """One tokenizer goes by many names."""
    if one == other or one.alphabet or other.alphabet:
        return one == other
    return one.vocabulary == other.vocabulary and numpy.array_equal(one.encode(_PROBE), other.encode(_PROBE))
