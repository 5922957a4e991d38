"""A request at work: its sequences, and what sampling and beam search make of each new token."""

import copy
import math
from dataclasses import dataclass, field, replace

from colofunc.data import Tokenizer
from colofunc.inference.blocks import Pool
from colofunc.inference.results import Completion, Reason, Request, Update
from colofunc.inference.sampling import Ask, Pick
from colofunc.inference.text import Text


@dataclass(eq=False)
class Branch:
    """One sequence: the prompt and a completion."""

    index: int
    tokens: list[int]
    completion: Completion
    text: Text
    total: float = 0.0  # the completion's log-probability
    fed: int = 0  # tokens whose keys are in the cache, or on their way
    blocks: list[int] = field(default_factory=list)
    pick: Pick | None = None  # a beam's, which waits for the others'

    def copy(self) -> "Branch":
        """It holds no blocks."""
        old = self.completion
        new = replace(old, tokens=[*old.tokens], logprobs=[*old.logprobs], top_logprobs=[*old.top_logprobs])
        return Branch(self.index, [*self.tokens], new, copy.copy(self.text), self.total, self.fed)


class Task:
    """Samples `n` completions, or none if the prompt is only scored."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, key: tuple[int, ...]) -> None:
        self.request, self.settings, self._key = request, request.settings, key
        self.lane, self.pool = 0, Pool(0)  # until it is admitted
        self.turn = 0  # changes when it gives up its blocks, so that results on their way are dropped
        self.branches = [
            Branch(index, [*request.prompt], completion, Text(tokenizer, request.prompt, self.settings.stop))
            for index, completion in enumerate(self._first_completions())
        ]
        if self.settings.prompt_logprobs:
            request.prompt_logprobs.append(None)
            request.prompt_top_logprobs += [None] * bool(self.settings.top_logprobs)

    def _first_completions(self) -> list[Completion]:
        return self.request.completions if self.settings.max_tokens else self.request.completions[:1]

    @property
    def width(self) -> int:
        """The most branches that it will have from now on."""
        return len(self.branches)

    @property
    def scoring(self) -> bool:
        return self.settings.prompt_logprobs and len(self.request.prompt_logprobs) < len(self.request.prompt)

    def asks(self, branch: Branch, start: int, stop: int) -> list[tuple[int, Ask]]:
        """The positions among these whose logits are needed."""
        prompt, settings = self.request.prompt, self.settings
        unscored = range(max(start, len(self.request.prompt_logprobs) - 1), min(stop, len(prompt) - 1))
        found = [(at, Ask(settings, settings.top_logprobs, prompt[at + 1])) for at in unscored if self.scoring]
        return [*found, (stop - 1, self._ask(branch))] if stop == len(branch.tokens) else found

    def _ask(self, branch: Branch) -> Ask:
        key = (*self._key, branch.index, len(branch.tokens))
        return Ask(self.settings, self.settings.top_logprobs, None, key, branch.completion.tokens)

    def take(self, branch: Branch, position: int, pick: Pick) -> list[Update]:
        """Takes in what came of the logits at a position."""
        if math.isnan(pick.logprob):
            self.request.error = f"The logits after token {position} are NaN or infinite. Look for such weights."
            return self.end("error")
        if position >= len(self.request.prompt) - 1:
            return self._advance(branch, pick)
        self.request.prompt_logprobs.append(pick.logprob)
        self.request.prompt_top_logprobs += [pick.top] * bool(self.settings.top_logprobs)
        return [] if self.scoring or self.settings.max_tokens else self.end("length")

    def _advance(self, branch: Branch, pick: Pick) -> list[Update]:
        text, made = self._extend(branch, pick), branch.completion
        if made.finish_reason:
            self.pool.release(branch.blocks)
            self.branches.remove(branch)
        tops = made.top_logprobs[-1:]
        return [Update(self.request, branch.index, [pick.token], text, [pick.logprob], tops, made.finish_reason)]

    def _extend(self, branch: Branch, pick: Pick) -> str:
        """Appends a token, and gives the new text."""
        made, settings = branch.completion, self.settings
        branch.tokens.append(pick.token)
        branch.total += pick.logprob
        made.tokens.append(pick.token)
        made.logprobs.append(pick.logprob)
        if settings.top_logprobs:
            made.top_logprobs.append(dict([*pick.top.items()][: settings.top_logprobs]))
        ends = pick.token in (settings.stop_tokens or ())
        text = "" if ends else branch.text.add(pick.token)
        if ends or branch.text.stopped or len(made.tokens) == settings.max_tokens:
            text += branch.text.end()
            made.finish_reason = "stop" if ends or branch.text.stopped else "length"
        made.text += text
        return text

    def release(self) -> None:
        """Gives up its blocks. Its tokens stay, and can be fed again."""
        self.turn += 1
        for branch in self.branches:
            self.pool.release(branch.blocks)
            branch.fed, branch.blocks, branch.pick = 0, [], None

    def end(self, reason: Reason) -> list[Update]:
        """Ends the completions that are still open."""
        self.release()
        self.branches, updates = [], []
        for index, completion in enumerate(self.request.completions):
            if not completion.finish_reason:
                completion.finish_reason = reason
                updates.append(Update(self.request, index, [], "", [], [], reason))
        return updates


class Beams(Task):
    """Beam search, by the rules of transformers' defaults."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, key: tuple[int, ...]) -> None:
        super().__init__(request, tokenizer, key)
        self._finished: list[Branch] = []

    def _first_completions(self) -> list[Completion]:
        return [Completion()]

    @property
    def width(self) -> int:
        return self.settings.beam_width or 1

    def _ask(self, branch: Branch) -> Ask:
        # Enough that the beams are full again even if they all come from this one, and its likeliest tokens end it.
        count = self.width * (2 if self.settings.stop else 1) + len(self.settings.stop_tokens or ())
        return Ask(self.settings, max(count, self.settings.top_logprobs), token=0)

    def _score(self, branch: Branch) -> float:
        return branch.total / len(branch.completion.tokens) ** self.settings.length_penalty

    def _advance(self, branch: Branch, pick: Pick) -> list[Update]:
        branch.pick = pick
        if any(each.pick is None for each in self.branches):
            return []
        options = [
            (each, Pick(*item, each.pick.top)) for each in self.branches if each.pick for item in each.pick.top.items()
        ]
        options.sort(key=lambda option: -(option[0].total + option[1].logprob))
        alive: list[Branch] = []
        for place, (parent, choice) in enumerate(options):
            self._extend(child := parent.copy(), choice)
            if not child.completion.finish_reason:
                child.blocks = self.pool.share(parent.blocks)
                alive.append(child)
            elif place < self.width:
                self._finished.append(child)
            if len(alive) == self.width or (place >= self.width and child.completion.finish_reason == "length"):
                break
        for parent in self.branches:
            self.pool.release(parent.blocks)
        self.branches, self._finished = alive, sorted(self._finished, key=self._score, reverse=True)[: self.width]
        if alive and (len(self._finished) < self.width or self._score(alive[0]) > self._score(self._finished[-1])):
            return []
        return self._report()

    def _report(self) -> list[Update]:
        best = [replace(each.completion, score=self._score(each)) for each in self._finished[: self.settings.n]]
        self.request.completions[: len(best)] = best
        updates = [
            Update(self.request, index, made.tokens, made.text, made.logprobs, made.top_logprobs, made.finish_reason)
            for index, made in enumerate(best)
        ]
        return updates + self.end("length")  # a tiny vocabulary may have fewer sequences than were asked for
