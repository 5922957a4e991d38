"""One face for bytes, characters and Hugging Face's tokenizers."""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy

from colofunc.core.errors import Error

Array = numpy.ndarray

_OURS = ("bytes", "characters")
# For tokenizers whose files do not say which token has a role: the keys of their config, then the usual spellings.
_END = ("eos_token", "sep_token"), ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_MASK = ("mask_token",), ("[MASK]", "<mask>")


@dataclass(frozen=True)
class Tokenizer:
    """`name` is "bytes", "characters" with an `alphabet`, or Hugging Face's: a name, a folder or a tokenizer.json.

    >>> tokenizer = Tokenizer("characters", alphabet="abc")
    >>> tokenizer.encode("cab").tolist(), tokenizer.decode([1, 0]), tokenizer.vocabulary
    ([2, 0, 1], 'ba', 3)

    Text stays text: encoding adds no special token, and makes none from the characters that spell one.
    """

    name: str
    alphabet: str = ""

    def __post_init__(self) -> None:
        if self.name not in _OURS:
            object.__setattr__(self, "name", os.path.abspath(self.name) if os.path.exists(self.name) else self.name)
        if (self.name == "characters") != bool(self.alphabet) or len(set(self.alphabet)) < len(self.alphabet):
            raise Error("Tokenizer(): 'characters', and no other, takes an alphabet, which has each character once.")

    def to_dict(self) -> dict[str, str]:
        """Plain values, from which `Tokenizer(**values)` makes it again."""
        return asdict(self)

    def __reduce__(self) -> Any:
        return Tokenizer, (self.name, self.alphabet)

    @functools.cached_property
    def vocabulary(self) -> int:
        """One more than the largest token."""
        if self.name in _OURS:
            return len(self.alphabet) or 256
        return max(self._loaded[0].get_vocab().values()) + 1

    @functools.cached_property
    def special(self) -> dict[str, int]:
        """The tokens that stand for no text, by their spelling."""
        added = {} if self.name in _OURS else self._loaded[0].get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    @property
    def start(self) -> tuple[int, ...]:
        """The special tokens that transformers puts before a text, as it does for Llama. `encode` does not."""
        if self.name in _OURS:
            return ()
        marked = self._loaded[0].encode("a")
        return tuple(marked.ids[: [*marked.special_tokens_mask, 0].index(0)])

    @property
    def end(self) -> int | None:
        """The special token that ends a document, if there is one."""
        return self._role(*_END)

    @property
    def mask(self) -> int | None:
        """The special token that hides another, if there is one."""
        return self._role(*_MASK)

    def _role(self, keys: Sequence[str], usual: Sequence[str]) -> int | None:
        named = [self._loaded[1].get(key) for key in keys] if self.special else []
        spellings = [each.get("content") if isinstance(each, dict) else each for each in named]
        return next((self.special[each] for each in (*spellings, *usual) if each in self.special), None)

    def encode(self, text: str) -> Array:
        """The tokens of a text, with no special token added."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Array]:
        """`encode` of each text, on all cores if the tokenizer is Hugging Face's."""
        if self.name == "bytes":
            return [numpy.frombuffer(text.encode(), "u1").astype("i8") for text in texts]
        if self.name == "characters":
            return [self._look_up(text) for text in texts]
        encoded = self._loaded[0].encode_batch_fast(list(texts), add_special_tokens=False)
        return [numpy.array(each.ids, "i8") for each in encoded]

    def decode(self, tokens: Iterable[Any]) -> str:
        """The text. A token that the tokenizer lacks, as a model with a larger vocabulary may give, adds nothing."""
        known = range(self.vocabulary)
        numbers = [number for number in map(int, tokens) if number in known]
        if self.name == "bytes":
            return bytes(numbers).decode(errors="replace")
        if self.name == "characters":
            return "".join(self.alphabet[number] for number in numbers)
        return self._loaded[0].decode(numbers, skip_special_tokens=False)

    def _look_up(self, text: str) -> Array:
        tokens = self._table.take(_points(text), mode="clip")
        if (tokens < 0).any():
            raise Error(f"The alphabet lacks the character {text[tokens.argmin()]!r}. Use the tokenizer 'bytes'.")
        return tokens

    @functools.cached_property
    def _table(self) -> Array:
        table = numpy.full(ord(max(self.alphabet)) + 2, -1)
        table[_points(self.alphabet)] = range(len(self.alphabet))
        return table

    @functools.cached_property
    def _loaded(self) -> tuple[Any, dict[str, Any]]:
        try:
            backend, config = _load(self.name)
        except ImportError as error:
            raise Error(
                f"The tokenizer {self.name!r} needs {error.name}: pip install 'colofunc[huggingface]'."
            ) from error
        except Exception as error:  # tokenizers raises plain Exceptions
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Error(
                f"Cannot load the tokenizer {self.name!r}: {cause}. "
                "Give bytes, characters, a tokenizer.json, or a model's folder or Hugging Face name."
            ) from error
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        return backend, config


def _points(text: str) -> Array:
    return numpy.frombuffer(text.encode("utf-32-le"), "<u4")


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    """A `tokenizers.Tokenizer`, and the config that names its special tokens."""
    import tokenizers

    def read(file: str) -> bytes | None:
        if os.path.isdir(name):
            return Path(name, file).read_bytes() if Path(name, file).exists() else None
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(name, file)).read_bytes()
        except huggingface_hub.errors.EntryNotFoundError:
            return None

    if os.path.isfile(name):
        return tokenizers.Tokenizer.from_str(Path(name).read_text("utf-8-sig")), {}
    if name.endswith(".json") or name.startswith((".", os.sep)):
        os.stat(name)  # a path is never sent to the hub
    if definition := read("tokenizer.json"):
        return tokenizers.Tokenizer.from_buffer(definition), json.loads(read("tokenizer_config.json") or "{}")
    import transformers  # converts the older formats

    converted = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(converted) <= len(converted.all_special_ids):  # its class's defaults, which it makes if it finds no files
        raise FileNotFoundError("it has no tokenizer's files")
    return converted.backend_tokenizer, converted.special_tokens_map
