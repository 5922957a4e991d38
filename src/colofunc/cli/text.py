"""Text out, safe for a terminal."""

import sys
import threading
import unicodedata

from tqdm import tqdm

import colofunc as cf

tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a rank that is killed would leak


def printable(text: str) -> str:
    """The text with an escape for each character that a terminal would obey, or that stdout cannot encode."""

    def shown(character: str) -> str:
        joiner = character in "\u200c\u200d"  # invisible, but part of the spelling of Persian and of emoji
        obeyed = unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp") and character not in "\n\t" and not joiner
        return character.encode("unicode_escape").decode() if obeyed else character

    encoding = sys.stdout.encoding or "utf-8"
    return "".join(map(shown, text)).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    """Rank 0 prints it, above any progress bar."""
    if cf.rank() == 0:
        tqdm.write(printable(text))
        print(end="", flush=True)
