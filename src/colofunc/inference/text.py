"""The text of tokens that come one at a time."""

from collections.abc import Sequence

from colofunc.data import Tokenizer

_BROKEN = "\ufffd"  # what a tokenizer gives for the first bytes of a character
_CONTEXT = 4  # tokens of the prompt. Some tokenizers drop the space before the first token that they see.


class Text:
    """Gives whole characters, and nothing of a stop string. A shallow copy goes its own way.

    >>> text = Text(Tokenizer("bytes"), [], ["ab"])
    >>> [text.add(token) for token in "éaxab".encode()], text.stopped
    (['', 'é', '', 'ax', '', ''], True)
    """

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._decode, self._stops = tokenizer.decode if tokenizer else lambda _: "", stops
        self._held = ""  # it could be the start of a stop string
        self._settle(tuple(prompt[-_CONTEXT:]))

    def _settle(self, tokens: tuple[int, ...]) -> None:
        """Later tokens are decoded after these, whose own text is behind us."""
        while (text := self._decode(tokens)).endswith(_BROKEN):  # they start or end inside a character
            tokens = tokens[1:]
        self._context, self._taken = tokens, len(text)
        self._open: tuple[int, ...] = ()

    def add(self, token: int) -> str:
        """The text that can now be shown."""
        self._open += (token,)
        text = self._decode(self._context + self._open)
        whole = text.rstrip(_BROKEN)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if new and whole == text:
            self._settle(self._open)
        return self._release(new)

    def end(self) -> str:
        """What was held back for tokens that will not come."""
        if self.stopped:
            return ""
        return self._release(self._decode(self._context + self._open)[self._taken :]) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        # The stop that is complete first wins, so that the result does not depend on where tokens end.
        if found := [(place + len(stop), place) for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_start_of(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of(stop: str, text: str) -> int:
    """The first place from which the rest of `text` begins `stop`."""
    place = text.find(stop[0], max(0, len(text) - len(stop)))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
